"""Several recordings as one, in which each moment of a device is taken from one file only."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterator, Sequence, Set
from itertools import islice, pairwise
from operator import attrgetter
from typing import NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from accmon.accounts.events import gap_text
from accmon.accounts.host_accounts import HostAccounts
from accmon.accounts.job import JobAccount, larger
from accmon.accounts.totals import Seconds
from accmon.model.device import id_while_asleep
from accmon.model.events import Event
from accmon.model.filters import Filters
from accmon.model.snapshot import Snapshot
from accmon.model.times import epoch, instant
from accmon.recording.database import Tell
from accmon.recording.query import NeedsDetail, Recording
from accmon.report.machines import Excerpt, by_machine
from accmon.report.slices import MARGIN, Slice, Stretch, slices_of

# An hour's 60 chunks take about 60 ms to read.
_MOST_DETAILED_BREAKS = 8


class Span(NamedTuple):
    """The times of a host's first and last snapshots in one file."""

    recording: Recording
    host: str
    first: float
    last: float


class HostRecord(Struct, frozen=True):
    """All that the files hold of one machine."""

    host: str
    accounts: HostAccounts
    events: list[Event]
    # Where the accounts came from, in order of time. Empty if from no recording.
    slices: list[Slice]

    def pieces(self, needs_detail: NeedsDetail = lambda *_: False) -> Iterator[HostAccounts]:
        """The same accounts, not yet added up."""
        if not self.slices:
            yield self.accounts
        # An hour's sum does not say when in it the readings were missing.
        breaks = [each.time for each in self.events if each.kind in ("gap", "state")]
        breaks = breaks[-_MOST_DETAILED_BREAKS:]

        def is_detailed(first: float, last: float) -> bool:
            return any(first < each <= last for each in breaks) or needs_detail(first, last)

        awake = {id_while_asleep(each.bus_id): id for id, each in self.accounts.devices.items()}
        for each in self.slices:
            for stretch, added in zip(each.stretches, [None, *each.added], strict=True):
                excerpt = stretch.excerpt
                for whole in excerpt.recording.pieces(excerpt.host, *each.bounds, is_detailed):
                    piece = whole.only(added.devices, added.jobs) if added else whole
                    piece.devices = {awake.get(id, id): one for id, one in piece.devices.items()}
                    yield piece

    def snapshots_at(self, moment: float) -> list[Snapshot]:
        """The snapshot taken at that moment, from each file that is used for it."""
        since, until = moment - MARGIN, moment + MARGIN
        return [
            snapshot
            for each in self.slices
            if each.first <= round(1000 * moment) <= each.last
            for excerpt in (stretch.excerpt for stretch in each.stretches)
            for _, snapshot in islice(excerpt.recording.ticks(excerpt.host, since, until), 1)
        ]


def spans_of(recordings: Sequence[Recording], hosts: Sequence[str]) -> list[Span]:
    """In the order of the hosts."""
    spans: dict[str, list[Span]] = {host: [] for host in hosts}
    for recording in recordings:
        for host in recording.hosts():
            if host in spans and (times := recording.span(host)):
                spans[host].append(Span(recording, host, *times))
    return [span for each in spans.values() for span in each]


def combine(spans: Sequence[Span], since: float, until: float, progress: Tell) -> list[HostRecord]:
    """One record for each machine."""
    excerpts = []
    for recording, host, first, last in spans:
        accounts = recording.accounts(host, since, until)
        events = recording.events(host, since, until)
        # A running recorder may have added to it since.
        last = max(min(last, until), accounts.until)
        excerpts.append(Excerpt(recording, host, max(first, since), last, accounts, events))
    return [_record(each, progress) for each in by_machine(excerpts)]


def _record(excerpts: list[Excerpt], progress: Tell) -> HostRecord:
    host = min((each.host for each in excerpts), key=lambda name: (len(name), name))
    devices = [device for each in excerpts for device in each.accounts.devices.values()]
    # For a GPU that one file saw only asleep, the id that it has in the others.
    pairs = ((id_while_asleep(each.bus_id), each.id) for each in devices)
    awake = {asleep: id for asleep, id in pairs if asleep != id}
    slices = slices_of(excerpts, awake)
    total = HostAccounts()
    total.simulated = any(each.accounts.simulated for each in excerpts)
    for before, each in zip([None, *slices], slices, strict=False):
        later = _read(each, before, total.until, awake, progress)
        if before and any(account.findings for account in later.jobs.values()):
            excerpt, end = before.stretches[0].excerpt, total.until
            seam = excerpt.recording.accounts(excerpt.host, end - MARGIN, end + MARGIN)
            _continue_findings(seam, later)
        total.merge(later)
    total.join_sleepers()
    return HostRecord(host, total, _events(host, excerpts, slices), slices)


# The accounts of one slice.


def _read(
    time: Slice,
    before: Slice | None,
    counted_until: float,
    awake: dict[str, str],
    progress: Tell,
) -> HostAccounts:
    """The slice's accounts, from all its files. Also fills in its `added`."""

    def accounts_of(stretch: Stretch) -> HostAccounts:
        if (stretch.first, stretch.last) == (time.first, time.last):
            return stretch.accounts
        if before and stretch not in before.stretches and stretch.first < 1000 * counted_until:
            return _taking_over(stretch.excerpt, counted_until, *time.bounds)
        return stretch.excerpt.recording.accounts(stretch.excerpt.host, *time.bounds)

    total = accounts_of(time.stretches[0])
    for stretch in time.stretches[1:]:
        other = accounts_of(stretch)
        taken = {awake.get(id, id) for id in total.devices}
        new = {id for id in other.devices if awake.get(id, id) not in taken}
        added = _lacking(total, other, new)
        if ids := _straddlers(other, new) - added.jobs.keys():
            added.jobs |= (
                _on_devices(stretch.excerpt, new, *time.bounds, progress).only((), ids).jobs
            )
        _add_beside(total, added)
        time.added.append(added)
    return total


def _taking_over(
    excerpt: Excerpt, counted_until: float, since: float, until: float
) -> HostAccounts:
    """The accounts of a file that takes over from another at `counted_until`.

    Two recorders tick out of step, so part of its first interval has been counted already.
    """
    lead, first = next(excerpt.recording.ticks(excerpt.host, since, until), (None, None))
    if not (lead and first and first.seconds_since(lead) and lead.timestamp < counted_until):
        return excerpt.recording.accounts(excerpt.host, since, until)
    # With no counter to start from, energy comes from power.
    devices = tuple(replace(each, energy_joules=None) for each in lead.devices)
    accounts = HostAccounts(replace(lead, time=instant(counted_until), devices=devices))
    accounts.account_for(first)
    accounts.merge(excerpt.recording.accounts(excerpt.host, first.timestamp + MARGIN, until))
    return accounts


def _on_devices(
    excerpt: Excerpt, ids: set[str], since: float, until: float, progress: Tell
) -> HostAccounts:
    """The accounts as if only those devices had been recorded. Slow: it reads every snapshot."""
    filters, accounts = Filters(devices=tuple(ids)), HostAccounts()
    for lead, snapshot in excerpt.recording.ticks(excerpt.host, since, until):
        accounts.previous = lead and filters.apply(lead)
        accounts.account_for(filters.apply(snapshot))
        done = (snapshot.timestamp - since) / (until - since)
        progress(f"dividing the jobs of {excerpt.recording.path} by device: {done:.0%}")
    return accounts


def _places(account: JobAccount, accounts: HostAccounts) -> set[str]:
    """The job's devices, of those that this file has."""
    return {*account.devices, *(account.job.assigned_devices or ())} & accounts.devices.keys()


def _straddlers(other: HostAccounts, new: Set[str]) -> set[str]:
    """The jobs that were on some of the `new` devices, and on others too."""
    places = {id: _places(account, other) for id, account in other.jobs.items()}
    return {id for id, each in places.items() if each & new and each - new}


def _lacking(known: HostAccounts, other: HostAccounts, new: Set[str]) -> HostAccounts:
    """The `new` devices of `other`, their jobs, and the jobs that `known` could not see."""
    on_device: defaultdict[str, list[JobAccount]] = defaultdict(list)
    for account in known.jobs.values():
        for id in _places(account, known):
            on_device[id].append(account)
    found = other.only(new, ())
    for id, account in other.jobs.items():
        places = _places(account, other)
        if places and places <= new:
            found.jobs[id] = account
        elif id not in known.jobs:
            beside = [j for each in places for j in on_device[each] if _overlap(j, account) > 0]
            if not any(_may_be_same(each, account) for each in beside):
                found.jobs[id] = _less_users_time(account, beside)
    return found


def _overlap(one: JobAccount, other: JobAccount) -> float:
    return min(one.last_seen, other.last_seen) - max(one.first_seen, other.first_seen)


def _may_be_same(known: JobAccount, other: JobAccount) -> bool:
    """Whether two ids may be one job, as seen from inside and outside its container.

    They are if the commands match, or if `known` had its device to itself.
    """
    is_like = known.command == other.command or None in (known.command, other.command)
    return is_like or not known.joules_estimated


def _less_users_time(account: JobAccount, beside: list[JobAccount]) -> JobAccount:
    """A user's two jobs on one device hold it once, though neither file has both."""
    overlaps = [_overlap(each, account) for each in beside if each.job.user == account.job.user]
    if not overlaps:
        return account
    time = account.device_time
    alone = max(1 - sum(overlaps) / (account.last_seen - account.first_seen), 0)
    user = Seconds(time.user.held * alone, time.user.busy, time.user.unmeasured * alone)
    return replace(account, device_time=replace(time, user=user))


def _add_beside(total: HostAccounts, more: HostAccounts) -> None:
    """Add the accounts of other devices for the same time. A job may be in both."""
    total.until = max(total.until, more.until)
    total.devices |= more.devices
    for id, account in more.jobs.items():
        total.jobs[id] = _on_both(total.jobs[id], account) if id in total.jobs else account


def _on_both(one: JobAccount, other: JobAccount) -> JobAccount:
    """Device-seconds and energy add up, as they do over time. The job's own seconds do not."""
    both = replace(one)
    both.merge(other)
    both.first_seen = min(one.first_seen, other.first_seen)
    both.last_seen = max(one.last_seen, other.last_seen)
    both.watched_seconds = max(one.watched_seconds, other.watched_seconds)
    both.measured_seconds = max(one.measured_seconds, other.measured_seconds)
    both.active_seconds = max(one.active_seconds, other.active_seconds)
    both.holding_seconds = min(one.holding_seconds, other.holding_seconds)
    both.throttled_seconds = larger(one.throttled_seconds, other.throttled_seconds)
    if one.peak_memory_bytes and other.peak_memory_bytes:
        both.peak_memory_bytes = one.peak_memory_bytes + other.peak_memory_bytes
    # Its utilisation is the mean over its devices.
    counts = [(len(each.on_devices or ()) or 1, each) for each in (one, other)]
    weight = sum(count * each.measured_seconds for count, each in counts)
    total = sum(count * each.percent_seconds for count, each in counts)
    both.percent_seconds = weight and total * both.measured_seconds / weight
    return both


# Findings and events, across the slices.


def _continue_findings(seam: HostAccounts, later: HostAccounts) -> None:
    """Give a finding that lasts from one file into the next its start from the first."""
    for id in seam.jobs.keys() & later.jobs.keys():
        standing = {each.kind: each.since for each in seam.jobs[id].findings if not each.until}
        later.jobs[id].findings = tuple(
            replace(each, since=standing[each.kind])
            if each.kind in standing and epoch(each.since) <= seam.until
            else each
            for each in later.jobs[id].findings
        )


def _events(host: str, excerpts: list[Excerpt], slices: list[Slice]) -> list[Event]:
    if len(excerpts) == 1:
        return excerpts[0].events
    events = [
        event._replace(host=host)
        for excerpt in excerpts
        for event in excerpt.events
        if _is_taken(event, excerpt, slices)
    ]
    for before, after in pairwise(slices):
        if after.first - before.last > 1:
            text = gap_text((after.first - before.last) / 1000)
            events.append(Event(after.first / 1000, host, None, "gap", text))
    return sorted(dict.fromkeys(events), key=attrgetter("time"))


def _is_taken(event: Event, excerpt: Excerpt, slices: list[Slice]) -> bool:
    """Whether that device, or the host, comes from this excerpt at that time, or from none."""
    moment = round(1000 * event.time)
    at = bisect_right(slices, moment, key=attrgetter("first")) - 1
    if at < 0 or slices[at].last < moment:
        return event.kind != "gap"
    best, *others = slices[at].stretches
    if best.excerpt is excerpt:
        return event.kind != "gap" or best.first < moment
    pairs = zip(others, slices[at].added, strict=True)
    return any(each.excerpt is excerpt and event.device in added.devices for each, added in pairs)
