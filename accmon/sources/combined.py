"""Several recordings as one, in which each moment of a device is taken from one file only."""

from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise
from operator import attrgetter
from typing import NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from accmon.accounts.beside import add_beside, lacking, straddlers
from accmon.accounts.events import gap_text
from accmon.accounts.host_accounts import HostAccounts
from accmon.model.device import id_while_asleep
from accmon.model.events import Event
from accmon.model.filters import Filters
from accmon.model.times import epoch, instant
from accmon.recording.pieces import MARGIN, NeedsDetail, pieces
from accmon.recording.reader import Recording
from accmon.sources.machines import Share, by_machine
from accmon.sources.slices import Slice, Stretch, slices_of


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
    slices: list[Slice]

    def pieces(self, needs_detail: NeedsDetail) -> Iterator[HostAccounts]:
        """The same accounts, not yet added up."""
        for each in self.slices:
            for stretch, added in zip(each.stretches, [None, *each.added], strict=True):
                share = stretch.share
                for piece in pieces(share.recording, share.host, *each.bounds, needs_detail):
                    yield piece.only(added.devices, added.jobs) if added else piece


def spans_of(recordings: Sequence[Recording], hosts: Sequence[str]) -> list[Span]:
    """In the order of the hosts."""
    spans: dict[str, list[Span]] = {host: [] for host in hosts}
    for recording in recordings:
        for host in recording.hosts():
            if host in spans and (times := recording.span(host)):
                spans[host].append(Span(recording, host, *times))
    return [span for each in spans.values() for span in each]


def combine(
    spans: Sequence[Span], since: float, until: float, progress: Callable[[str], None]
) -> list[HostRecord]:
    """One record for each machine."""
    shares = []
    for recording, host, first, last in spans:
        accounts, events = (
            recording.accounts(host, since, until),
            recording.events(host, since, until),
        )
        # A running recorder may have added to it since.
        last = max(min(last, until), accounts.until)
        shares.append(Share(recording, host, max(first, since), last, accounts, events))
    return [_record(each, progress) for each in by_machine(shares)]


def _record(shares: list[Share], progress: Callable[[str], None]) -> HostRecord:
    host = min((each.host for each in shares), key=lambda name: (len(name), name))
    devices = [device for each in shares for device in each.accounts.devices.values()]
    # For a GPU that one file saw only asleep, the id that it has in the others.
    pairs = ((id_while_asleep(each.bus_id), each.id) for each in devices)
    awake = {asleep: id for asleep, id in pairs if asleep != id}
    slices = slices_of(shares, awake)
    total = HostAccounts()
    total.simulated = any(each.accounts.simulated for each in shares)
    for before, each in zip([None, *slices], slices, strict=False):
        later = _read(each, before, total.until, awake, progress)
        if before and any(account.findings for account in later.jobs.values()):
            share, end = before.stretches[0].share, total.until
            seam = share.recording.accounts(share.host, end - MARGIN, end + MARGIN)
            _continue_findings(seam, later)
        total.merge(later)
    return HostRecord(host, total, _events(host, shares, slices), slices)


def _read(
    time: Slice,
    before: Slice | None,
    counted_until: float,
    awake: dict[str, str],
    progress: Callable[[str], None],
) -> HostAccounts:
    """Also fills in its `added`."""

    def ledger_of(stretch: Stretch) -> HostAccounts:
        if (stretch.first, stretch.last) == (time.first, time.last):
            return stretch.accounts
        if before and stretch not in before.stretches and stretch.first < 1000 * counted_until:
            return _taking_over(stretch.share, counted_until, *time.bounds)
        return stretch.share.recording.accounts(stretch.share.host, *time.bounds)

    total = ledger_of(time.stretches[0])
    for stretch in time.stretches[1:]:
        other = ledger_of(stretch)
        taken = {awake.get(id, id) for id in total.devices}
        new = {id for id in other.devices if awake.get(id, id) not in taken}
        added = lacking(total, other, new)
        if ids := straddlers(other, new) - added.jobs.keys():
            added.jobs |= _on_devices(stretch.share, new, *time.bounds, progress).only((), ids).jobs
        add_beside(total, added)
        time.added.append(added)
    return total


def _taking_over(share: Share, counted_until: float, since: float, until: float) -> HostAccounts:
    """Watchers tick out of step, so part of its first interval is in the accounts already."""
    lead, first = next(share.recording.ticks(share.host, since, until), (None, None))
    if not (lead and first and first.seconds_since(lead) and lead.timestamp < counted_until):
        return share.recording.accounts(share.host, since, until)
    # With no counter to start from, energy comes from power.
    devices = tuple(replace(each, energy_joules=None) for each in lead.devices)
    accounts = HostAccounts(replace(lead, time=instant(counted_until), devices=devices))
    accounts.account_for(first)
    accounts.merge(share.recording.accounts(share.host, first.timestamp + MARGIN, until))
    return accounts


def _on_devices(
    share: Share, ids: set[str], since: float, until: float, progress: Callable[[str], None]
) -> HostAccounts:
    """As if only those had been recorded. It is slow, as every snapshot has to be read."""
    filters, accounts = Filters(devices=tuple(ids)), HostAccounts()
    for lead, snapshot in share.recording.ticks(share.host, since, until):
        accounts.previous = lead and filters.apply(lead)
        accounts.account_for(filters.apply(snapshot))
        done = (snapshot.timestamp - since) / (until - since)
        progress(f"dividing the jobs of {share.recording.path} by device: {done:.0%}")
    return accounts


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


def _events(host: str, shares: list[Share], slices: list[Slice]) -> list[Event]:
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


def _is_taken(event: Event, share: Share, slices: list[Slice]) -> bool:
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
