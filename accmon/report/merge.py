"""Several recordings as one, in which each moment of a device is taken from one file only.

Hosts with a device in common are one machine. Its time is cut into slices wherever a file begins,
stops or ends. A slice comes from one file, and the others add the devices and jobs that it lacks.
"""

import math
import re
from bisect import bisect_right
from collections import Counter, defaultdict, deque
from collections.abc import Hashable, Iterator, Sequence, Set
from itertools import accumulate, pairwise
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
from accmon.model.times import epoch, instant
from accmon.recording.database import Tell
from accmon.recording.query import NeedsDetail, Recording

# Times are whole milliseconds, so a bound moved by this much passes one snapshot at most.
_MARGIN = 0.0004
# Any other id, such as a TPU's, is made from a bus address, which other machines have too.
_UUID = re.compile("GPU-[0-9a-fA-F-]{16,}")


class _Share(Struct, frozen=True, eq=False):
    """All that one file holds of a host, in the time that was asked for."""

    recording: Recording
    host: str
    first: float
    last: float
    accounts: HostAccounts
    events: list[Event]


class _Stretch(Struct, frozen=True, eq=False):
    """A time for which one file can speak. Both ends are in it, and are whole milliseconds."""

    share: _Share
    first: int
    last: int
    accounts: HostAccounts


class _Slice(Struct):
    """A time with the same files throughout. The first of them gives all that it has."""

    first: int
    last: int
    stretches: list[_Stretch]
    # What each of the others added.
    added: list[HostAccounts] = []

    @property
    def bounds(self) -> tuple[float, float]:
        return self.first / 1000 - _MARGIN, self.last / 1000 + _MARGIN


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
    # Where the accounts came from, in order of time.
    slices: list[_Slice]

    def pieces(self, needs_detail: NeedsDetail) -> Iterator[HostAccounts]:
        """The same accounts, not yet added up."""
        for each in self.slices:
            for stretch, added in zip(each.stretches, [None, *each.added], strict=True):
                share = stretch.share
                for piece in share.recording.pieces(share.host, *each.bounds, needs_detail):
                    yield piece.only(added.devices, added.jobs) if added else piece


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
    shares = []
    for recording, host, first, last in spans:
        accounts = recording.accounts(host, since, until)
        events = recording.events(host, since, until)
        # A running recorder may have added to it since.
        last = max(min(last, until), accounts.until)
        shares.append(_Share(recording, host, max(first, since), last, accounts, events))
    return [_record(each, progress) for each in _by_machine(shares)]


def _record(shares: list[_Share], progress: Tell) -> HostRecord:
    host = min((each.host for each in shares), key=lambda name: (len(name), name))
    devices = [device for each in shares for device in each.accounts.devices.values()]
    # For a GPU that one file saw only asleep, the id that it has in the others.
    pairs = ((id_while_asleep(each.bus_id), each.id) for each in devices)
    awake = {asleep: id for asleep, id in pairs if asleep != id}
    slices = _slices_of(shares, awake)
    total = HostAccounts()
    total.simulated = any(each.accounts.simulated for each in shares)
    for before, each in zip([None, *slices], slices, strict=False):
        later = _read(each, before, total.until, awake, progress)
        if before and any(account.findings for account in later.jobs.values()):
            share, end = before.stretches[0].share, total.until
            seam = share.recording.accounts(share.host, end - _MARGIN, end + _MARGIN)
            _continue_findings(seam, later)
        total.merge(later)
    return HostRecord(host, total, _events(host, shares, slices), slices)


# Which hosts are one machine.


def _by_machine(shares: Sequence[_Share]) -> list[list[_Share]]:
    """The machines, and the shares of each, in the order given."""
    leaders = list(range(len(shares)))

    def leader_of(at: int) -> int:
        while leaders[at] != at:
            leaders[at] = leaders[leaders[at]]
            at = leaders[at]
        return at

    for one, other in (*_pairs_by_name(shares), *_pairs_by_uuid(shares)):
        leaders[leader_of(one)] = leader_of(other)
    machines: defaultdict[int, list[_Share]] = defaultdict(list)
    for at, share in enumerate(shares):
        machines[leader_of(at)].append(share)
    return list(machines.values())


def _short_names(names: set[str]) -> dict[str, str]:
    """gpu01.lab.example is gpu01, unless there is a gpu01.elsewhere too."""
    shorts = {name: name.partition(".")[0] for name in names if "." in name}
    counts = Counter(shorts.values())
    return {name: each for name, each in shorts.items() if each in names and counts[each] == 1}


def _pairs_by_name(shares: Sequence[_Share]) -> Iterator[tuple[int, int]]:
    """Those with one name, and a device or a process in common. Two machines may share a name."""
    shorts = _short_names({each.host for each in shares})
    names = [shorts.get(each.host, each.host) for each in shares]
    first_with: dict[Hashable, int] = {}
    for at, (name, share) in enumerate(zip(names, shares, strict=True)):
        jobs = (each.job for each in share.accounts.jobs.values())
        for key in (*share.accounts.devices, *((job.id, job.pid) for job in jobs if job.pid)):
            yield at, first_with.setdefault((name, key), at)
        if share.accounts.devices:
            first_with.setdefault(name, at)
    for at, (name, share) in enumerate(zip(names, shares, strict=True)):
        if not share.accounts.devices:
            yield at, first_with.setdefault(name, at)
        # A GPU that has not woken yet goes by its bus address.
        for device in share.accounts.devices.values():
            yield at, first_with.get((name, id_while_asleep(device.bus_id)), at)


def _pairs_by_uuid(shares: Sequence[_Share]) -> Iterator[tuple[int, int]]:
    """Those that had a GPU at the same time. At another, it may have been in another machine."""
    spans: defaultdict[str, list[tuple[float, float, int]]] = defaultdict(list)
    for at, share in enumerate(shares):
        for id in filter(_UUID.fullmatch, share.accounts.devices):
            # Without a load, as under MIG, it has no points.
            points = share.accounts.devices[id].profile.points
            first = min((each.start for each in points), default=share.first)
            spans[id].append((first, max((each.end for each in points), default=share.last), at))
    for of_device in spans.values():
        end, holder = 0.0, 0
        for first, last, at in sorted(of_device):
            if first < end:
                yield at, holder
            end, holder = max((end, holder), (last, at))


# Which files each moment comes from.


def _slices_of(shares: list[_Share], awake: dict[str, str]) -> list[_Slice]:
    """In order of time. `awake` has the true id of each GPU that went by its bus address."""
    stretches = _stretches(shares)
    waiting = deque(sorted(stretches, key=lambda each: (each.first, -each.last)))
    cuts = {cut for each in stretches for cut in (each.first, each.first + 1, each.last + 1)}
    slices: list[_Slice] = []
    # Of those with the same devices and jobs, only the first that has not ended can be needed.
    alike: defaultdict[object, deque[_Stretch]] = defaultdict(deque)
    for first, end in pairwise(sorted(cuts)):
        while waiting and waiting[0].first == first:
            accounts = waiting[0].accounts
            alike[frozenset(accounts.devices), frozenset(accounts.jobs)].append(waiting.popleft())
        for key, group in list(alike.items()):
            while group and group[0].last < first:
                group.popleft()
            if not group:
                del alike[key]
        present = [group[0] for group in alike.values()]
        if not (needed := _needed(present, first, end - 1, awake)):
            continue
        if slices and slices[-1].stretches == needed:
            slices[-1].last = end - 1
        else:
            slices.append(_Slice(first, end - 1, needed))
    return slices


def _needed(
    present: list[_Stretch], first: int, last: int, awake: dict[str, str]
) -> list[_Stretch]:
    """The best for that time, and then those that have a device or a job more."""

    def rank(each: _Stretch) -> tuple[bool, int, int, int]:
        # A first snapshot covers no time, and a file that was narrowed to some devices gives way.
        # Otherwise the one that began first is kept, so that a job's account has few seams.
        return each.first == first, -len(each.accounts.devices), each.first, -each.last

    needed: list[_Stretch] = []
    devices, jobs = set[str](), set[str]()
    for each in sorted(present, key=rank):
        own_devices = {awake.get(id, id) for id in each.accounts.devices}
        other_jobs = (each.accounts.jobs[id] for id in each.accounts.jobs.keys() - jobs)
        if (
            not needed
            or not own_devices <= devices
            or any(j.first_seen <= last / 1000 and first / 1000 <= j.last_seen for j in other_jobs)
        ):
            needed.append(each)
            devices |= own_devices
            jobs |= each.accounts.jobs.keys()
    return needed


def _stretches(shares: list[_Share]) -> list[_Stretch]:
    """A share is whole, unless another might fill one of its gaps."""
    shares = sorted((each for each in shares if each.accounts.until), key=attrgetter("first"))
    ends_before = accumulate((each.last for each in shares), max, initial=-math.inf)
    starts_after = [*(each.first for each in shares[1:]), math.inf]
    stretches: list[_Stretch] = []
    for share, end_before, start_after in zip(shares, ends_before, starts_after, strict=False):
        if end_before < share.first and share.last < start_after:
            stretches.append(_stretch(share, share.first, share.last, share.accounts))
        else:
            stretches += _between_gaps(share)
    return stretches


def _stretch(share: _Share, first: float, last: float, accounts: HostAccounts) -> _Stretch:
    # --since and --until may lie between two milliseconds.
    ends = math.ceil(round(1000 * first, 2)), math.floor(round(1000 * last, 2))
    return _Stretch(share, *ends, accounts)


def _between_gaps(share: _Share) -> Iterator[_Stretch]:
    first = _first_reading(share)
    gaps = sorted({each.time for each in share.events if each.kind == "gap" and each.time > first})
    for start, end in zip([first, *gaps], [*gaps, share.last + 2 * _MARGIN], strict=True):
        accounts = (
            share.recording.accounts(share.host, start, end - _MARGIN) if gaps else share.accounts
        )
        if accounts.until:
            yield _stretch(share, start, accounts.until, accounts)


def _first_reading(share: _Share) -> float:
    """No event says when a host that was out of reach from the start was reached."""
    profiles = (each.profile for each in share.accounts.devices.values())
    first = min((point.start for each in profiles for point in each.points), default=share.first)
    failures = (each for each in share.events if each.kind == "state" and each.device is None)
    return first if any(each.time < first for each in failures) else share.first


# The accounts of one slice.


def _read(
    time: _Slice,
    before: _Slice | None,
    counted_until: float,
    awake: dict[str, str],
    progress: Tell,
) -> HostAccounts:
    """Also fills in its `added`."""

    def accounts_of(stretch: _Stretch) -> HostAccounts:
        if (stretch.first, stretch.last) == (time.first, time.last):
            return stretch.accounts
        if before and stretch not in before.stretches and stretch.first < 1000 * counted_until:
            return _taking_over(stretch.share, counted_until, *time.bounds)
        return stretch.share.recording.accounts(stretch.share.host, *time.bounds)

    total = accounts_of(time.stretches[0])
    for stretch in time.stretches[1:]:
        other = accounts_of(stretch)
        taken = {awake.get(id, id) for id in total.devices}
        new = {id for id in other.devices if awake.get(id, id) not in taken}
        added = _lacking(total, other, new)
        if ids := _straddlers(other, new) - added.jobs.keys():
            added.jobs |= _on_devices(stretch.share, new, *time.bounds, progress).only((), ids).jobs
        _add_beside(total, added)
        time.added.append(added)
    return total


def _taking_over(share: _Share, counted_until: float, since: float, until: float) -> HostAccounts:
    """Watchers tick out of step, so part of its first interval is in the accounts already."""
    lead, first = next(share.recording.ticks(share.host, since, until), (None, None))
    if not (lead and first and first.seconds_since(lead) and lead.timestamp < counted_until):
        return share.recording.accounts(share.host, since, until)
    # With no counter to start from, energy comes from power.
    devices = tuple(replace(each, energy_joules=None) for each in lead.devices)
    accounts = HostAccounts(replace(lead, time=instant(counted_until), devices=devices))
    accounts.account_for(first)
    accounts.merge(share.recording.accounts(share.host, first.timestamp + _MARGIN, until))
    return accounts


def _on_devices(
    share: _Share, ids: set[str], since: float, until: float, progress: Tell
) -> HostAccounts:
    """As if only those had been recorded. It is slow, as every snapshot has to be read."""
    filters, accounts = Filters(devices=tuple(ids)), HostAccounts()
    for lead, snapshot in share.recording.ticks(share.host, since, until):
        accounts.previous = lead and filters.apply(lead)
        accounts.account_for(filters.apply(snapshot))
        done = (snapshot.timestamp - since) / (until - since)
        progress(f"dividing the jobs of {share.recording.path} by device: {done:.0%}")
    return accounts


def _places(account: JobAccount, accounts: HostAccounts) -> set[str]:
    """The job's devices, of those that this watcher saw."""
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
    """A job has another id inside its container. One that had its device alone is the same too."""
    is_like = known.command == other.command or None in (known.command, other.command)
    return is_like or not known.joules_estimated


def _less_users_time(account: JobAccount, beside: list[JobAccount]) -> JobAccount:
    """A user's two jobs on one device hold it once, though neither watcher saw both."""
    overlaps = [_overlap(each, account) for each in beside if each.job.user == account.job.user]
    if not overlaps:
        return account
    time = account.device_time
    alone = max(1 - sum(overlaps) / (account.last_seen - account.first_seen), 0)
    user = Seconds(time.user.held * alone, time.user.busy, time.user.unmeasured * alone)
    return replace(account, device_time=replace(time, user=user))


def _add_beside(total: HostAccounts, more: HostAccounts) -> None:
    """`more` has none of the devices of `total`. A job that is in both was on those of both."""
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
    # Its load is the mean over its devices.
    counts = [(len(each.on_devices or ()) or 1, each) for each in (one, other)]
    weight = sum(count * each.measured_seconds for count, each in counts)
    total = sum(count * each.percent_seconds for count, each in counts)
    both.percent_seconds = weight and total * both.measured_seconds / weight
    return both


# Findings and events, across the slices.


def _continue_findings(seam: HostAccounts, later: HostAccounts) -> None:
    """Each file dates a finding from what it saw. One that stood in both at the seam is one."""
    for id in seam.jobs.keys() & later.jobs.keys():
        standing = {each.kind: each.since for each in seam.jobs[id].findings}
        later.jobs[id].findings = tuple(
            replace(each, since=standing[each.kind])
            if each.kind in standing and epoch(each.since) <= seam.until
            else each
            for each in later.jobs[id].findings
        )


def _events(host: str, shares: list[_Share], slices: list[_Slice]) -> list[Event]:
    if len(shares) == 1:
        return shares[0].events
    events = [
        event._replace(host=host)
        for share in shares
        for event in share.events
        if _is_taken(event, share, slices)
    ]
    for before, after in pairwise(slices):
        if after.first - before.last > 1:
            text = gap_text((after.first - before.last) / 1000)
            events.append(Event(after.first / 1000, host, None, "gap", text))
    return sorted(dict.fromkeys(events), key=attrgetter("time"))


def _is_taken(event: Event, share: _Share, slices: list[_Slice]) -> bool:
    """Whether that device, or the host, comes from this share at that time, or from none."""
    moment = round(1000 * event.time)
    at = bisect_right(slices, moment, key=attrgetter("first")) - 1
    if at < 0 or slices[at].last < moment:
        return event.kind != "gap"
    best, *others = slices[at].stretches
    if best.share is share:
        return event.kind != "gap" or best.first < moment
    pairs = zip(others, slices[at].added, strict=True)
    return any(each.share is share and event.device in added.devices for each, added in pairs)
