"""Several recordings as one, in which each moment of a device is taken from one file only.

A machine's time is cut wherever a file begins, stops or ends. Each slice comes from one file,
and the others add the devices and jobs that it lacks.
"""

import math
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate, pairwise
from operator import attrgetter
from typing import NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from accmon.accounts.beside import add_beside, lacking, straddlers
from accmon.accounts.events import gap_text
from accmon.accounts.ledger import Ledger
from accmon.model.device import id_while_asleep
from accmon.model.events import Event
from accmon.model.times import epoch
from accmon.recording.pieces import MARGIN, NeedsDetail, pieces
from accmon.recording.reader import Recording
from accmon.sources.machines import Share, by_machine


class Span(NamedTuple):
    """The times of a host's first and last snapshots in one file."""

    recording: Recording
    host: str
    first: float
    last: float


class _Stretch(Struct, frozen=True, eq=False):
    """A time for which one file can speak. Both ends are in it, and are whole milliseconds."""

    share: Share
    first: int
    last: int
    ledger: Ledger


class _Slice(Struct):
    """A time with the same files throughout. The first of them gives all that it has."""

    first: int
    last: int
    stretches: list[_Stretch]
    # What each of the others added.
    added: list[Ledger] = []

    @property
    def bounds(self) -> tuple[float, float]:
        return self.first / 1000 - MARGIN, self.last / 1000 + MARGIN


class HostRecord(Struct, frozen=True):
    """All that the files hold of one machine."""

    host: str
    ledger: Ledger
    events: list[Event]
    # Where the accounts came from, in order of time.
    slices: list[_Slice]

    def pieces(self, needs_detail: NeedsDetail) -> Iterator[Ledger]:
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
        ledger, events = recording.ledger(host, since, until), recording.events(host, since, until)
        # A running recorder may have added to it since.
        last = max(min(last, until), ledger.until)
        shares.append(Share(recording, host, max(first, since), last, ledger, events))
    return [_record(each, progress) for each in by_machine(shares)]


def _record(shares: list[Share], progress: Callable[[str], None]) -> HostRecord:
    host = min((each.host for each in shares), key=lambda name: (len(name), name))
    devices = [device for each in shares for device in each.ledger.devices.values()]
    # For a GPU that one file saw only asleep, the id that it has in the others.
    pairs = ((id_while_asleep(each.bus_id), each.id) for each in devices)
    awake = {asleep: id for asleep, id in pairs if asleep != id}
    slices = _slices(_stretches(shares), awake)
    total = Ledger()
    total.simulated = any(each.ledger.simulated for each in shares)
    for before, each in zip([None, *slices], slices, strict=False):
        later = _read(each, awake, progress)
        if before and any(account.findings for account in later.jobs.values()):
            share, end = before.stretches[0].share, total.until
            seam = share.recording.ledger(share.host, end - MARGIN, end + MARGIN)
            _continue_findings(seam, later)
        total.merge(later)
    return HostRecord(host, total, _events(host, shares, slices), slices)


def _stretches(shares: list[Share]) -> list[_Stretch]:
    """A share is whole, unless another might fill one of its gaps."""
    shares = sorted((each for each in shares if each.ledger.until), key=attrgetter("first"))
    ends_before = accumulate((each.last for each in shares), max, initial=-math.inf)
    starts_after = [*(each.first for each in shares[1:]), math.inf]
    stretches: list[_Stretch] = []
    for share, end_before, start_after in zip(shares, ends_before, starts_after, strict=False):
        if end_before < share.first and share.last < start_after:
            stretches.append(_stretch(share, share.first, share.last, share.ledger))
        else:
            stretches += _between_gaps(share)
    return stretches


def _stretch(share: Share, first: float, last: float, ledger: Ledger) -> _Stretch:
    # --since and --until may lie between two milliseconds.
    ends = math.ceil(round(1000 * first, 2)), math.floor(round(1000 * last, 2))
    return _Stretch(share, *ends, ledger)


def _between_gaps(share: Share) -> Iterator[_Stretch]:
    first = _first_reading(share)
    gaps = sorted({each.time for each in share.events if each.kind == "gap" and each.time > first})
    for start, end in zip([first, *gaps], [*gaps, share.last + 2 * MARGIN], strict=True):
        ledger = share.recording.ledger(share.host, start, end - MARGIN) if gaps else share.ledger
        if ledger.until:
            yield _stretch(share, start, ledger.until, ledger)


def _first_reading(share: Share) -> float:
    """No event says when a host that was out of reach from the start was reached."""
    starts = [point[0] for each in share.ledger.devices.values() for point in each.profile.points]
    first = min(starts, default=share.first)
    failures = (each for each in share.events if each.kind == "state" and each.device is None)
    return first if any(each.time < first for each in failures) else share.first


def _slices(stretches: list[_Stretch], awake: dict[str, str]) -> list[_Slice]:
    starting: defaultdict[int, list[_Stretch]] = defaultdict(list)
    for each in stretches:
        starting[each.first].append(each)
    cuts = {cut for each in stretches for cut in (each.first, each.first + 1, each.last + 1)}
    slices: list[_Slice] = []
    present: list[_Stretch] = []
    for first, end in pairwise(sorted(cuts)):
        present = [each for each in present + starting[first] if each.last >= first]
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
        return each.first == first, -len(each.ledger.devices), each.first, -each.last

    needed: list[_Stretch] = []
    devices, jobs = set[str](), set[str]()
    for each in sorted(present, key=rank):
        own_devices = {awake.get(id, id) for id in each.ledger.devices}
        other_jobs = (each.ledger.jobs[id] for id in each.ledger.jobs.keys() - jobs)
        if (
            not needed
            or not own_devices <= devices
            or any(j.first_seen <= last / 1000 and first / 1000 <= j.last_seen for j in other_jobs)
        ):
            needed.append(each)
            devices |= own_devices
            jobs |= each.ledger.jobs.keys()
    return needed


def _read(time: _Slice, awake: dict[str, str], progress: Callable[[str], None]) -> Ledger:
    """Also fills in its `added`."""

    def ledger_of(stretch: _Stretch) -> Ledger:
        if (stretch.first, stretch.last) == (time.first, time.last):
            return stretch.ledger
        return stretch.share.recording.ledger(stretch.share.host, *time.bounds)

    total = ledger_of(time.stretches[0])
    for stretch in time.stretches[1:]:
        other, share = ledger_of(stretch), stretch.share
        taken = {awake.get(id, id) for id in total.devices}
        new = {id for id in other.devices if awake.get(id, id) not in taken}
        added = lacking(total, other, new)
        if ids := straddlers(other, new) - added.jobs.keys():
            part = share.recording.ledger_of_devices(share.host, *time.bounds, new, progress)
            added.jobs |= part.only((), ids).jobs
        add_beside(total, added)
        time.added.append(added)
    return total


def _continue_findings(seam: Ledger, later: Ledger) -> None:
    """Each file dates a finding from what it saw. One that stood in both at the seam is one."""
    for id in seam.jobs.keys() & later.jobs.keys():
        standing = {each.kind: each.since for each in seam.jobs[id].findings}
        later.jobs[id].findings = tuple(
            replace(each, since=standing[each.kind])
            if each.kind in standing and epoch(each.since) <= seam.until
            else each
            for each in later.jobs[id].findings
        )


def _events(host: str, shares: list[Share], slices: list[_Slice]) -> list[Event]:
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


def _is_taken(event: Event, share: Share, slices: list[_Slice]) -> bool:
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
