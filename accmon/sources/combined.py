"""Several recordings as one, in which each moment of a machine is taken from one file only."""

import math
from collections.abc import Iterator, Sequence
from operator import attrgetter

from msgspec import Struct
from msgspec.structs import replace

from accmon.accounts.events import gap_text
from accmon.accounts.ledger import Ledger
from accmon.model.device import id_while_asleep
from accmon.model.events import Event
from accmon.model.times import epoch
from accmon.recording.pieces import MARGIN, NeedsDetail, pieces
from accmon.recording.reader import Recording


class Stretch(Struct, frozen=True):
    """A time of one recording, with both of its ends."""

    recording: Recording
    first: float
    last: float


class HostRecord(Struct, frozen=True):
    """All that the files hold of one machine."""

    host: str
    ledger: Ledger
    events: list[Event]
    # Where the accounts came from, in order of time.
    stretches: list[Stretch]

    def pieces(self, needs_detail: NeedsDetail) -> Iterator[Ledger]:
        """The same accounts, not yet added up."""
        for each in self.stretches:
            yield from pieces(each.recording, self.host, each.first, each.last, needs_detail)


class _Share(Struct, frozen=True):
    """All that one file holds of a host."""

    recording: Recording
    first: float
    last: float
    ledger: Ledger
    events: list[Event]


def combine(
    recordings: Sequence[Recording], host: str, since: float, until: float
) -> list[HostRecord]:
    """One record for each machine of that name. Files with no device in common are not of one."""
    machines: list[list[_Share]] = []
    for recording in recordings:
        if not (span := recording.span(host)):
            continue
        share = _Share(
            recording,
            max(span[0], since),
            min(span[1], until),
            recording.ledger(host, since, until),
            recording.events(host, since, until),
        )
        same = [each for each in machines if any(_is_same_machine(share, one) for one in each)]
        machines = [each for each in machines if each not in same]
        machines.append([*(one for each in same for one in each), share])
    return [_record(host, shares) for shares in machines]


def _is_same_machine(one: _Share, other: _Share) -> bool:
    # A GPU that has not woken yet goes by its bus address.
    return any(
        id in second.devices or id_while_asleep(device.bus_id) in second.devices
        for first, second in ((one.ledger, other.ledger), (other.ledger, one.ledger))
        for id, device in first.devices.items()
    )


def _record(host: str, shares: list[_Share]) -> HostRecord:
    if len(shares) == 1:
        (only,) = shares
        whole = Stretch(only.recording, only.first, only.last)
        return HostRecord(host, only.ledger, only.events, [whole])
    unbroken = [(share, each) for share in shares for each in _unbroken(host, share, shares)]
    # A file that was narrowed to some devices gives way. Otherwise the one that began first is
    # kept until it stops, so that a job's account has few seams.
    unbroken.sort(key=lambda pair: (-len(pair[0].ledger.devices), pair[1].first, -pair[1].last))
    taken: list[Stretch] = []
    for _, stretch in unbroken:
        taken += _outside(stretch, taken)
        taken.sort(key=attrgetter("first"))
    whole_files = {Stretch(each.recording, each.first, each.last): each.ledger for each in shares}
    ledger, previous = Ledger(), None
    for each in taken:
        later = whole_files.get(each) or each.recording.ledger(host, each.first, each.last)
        if previous and any(account.findings for account in later.jobs.values()):
            seam = previous.recording.ledger(host, ledger.until - MARGIN, ledger.until + MARGIN)
            _continue_findings(seam, later)
        ledger.merge(later)
        previous = each
    return HostRecord(host, ledger, _events(host, shares, taken), taken)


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


def _unbroken(host: str, share: _Share, shares: list[_Share]) -> Iterator[Stretch]:
    """The share, cut at each gap that another file might fill."""
    others = [
        each
        for each in shares
        if each is not share and each.first <= share.last and share.first <= each.last
    ]
    if not others:
        yield Stretch(share.recording, share.first, share.last)
        return
    first = _first_reading(share)
    gaps = {each.time for each in share.events if each.kind == "gap" and each.time > first}
    for resumed in sorted(gaps):
        last = share.recording.ledger(host, first, resumed - MARGIN).until
        if last:
            yield Stretch(share.recording, first, last + MARGIN)
        first = resumed
    yield Stretch(share.recording, first, share.ledger.until + MARGIN)


def _first_reading(share: _Share) -> float:
    """No event says when a host that was out of reach from the start was reached."""
    starts = [point[0] for each in share.ledger.devices.values() for point in each.profile.points]
    first = min(starts, default=share.first)
    failures = (each for each in share.events if each.kind == "state" and each.device is None)
    return first if any(each.time < first for each in failures) else share.first


def _outside(stretch: Stretch, taken: list[Stretch]) -> list[Stretch]:
    """What is left of the stretch. `taken` is in order of time."""
    left, first = [], stretch.first
    for each in taken:
        left.append(replace(stretch, first=first, last=min(stretch.last, each.first - MARGIN)))
        first = max(first, each.last + MARGIN)
    left.append(replace(stretch, first=first))
    return [each for each in left if each.first <= each.last]


def _events(host: str, shares: list[_Share], taken: list[Stretch]) -> list[Event]:
    events = []
    for share in shares:
        for event in share.events:
            owner = next((each for each in taken if each.first <= event.time <= each.last), None)
            if event.kind == "gap":
                if owner and owner.recording is share.recording and owner.first < event.time:
                    events.append(event)
            elif owner is None or owner.recording is share.recording:
                events.append(event)
    last = math.inf
    for stretch in taken:
        if stretch.first - last > 1.5 * MARGIN:
            events.append(Event(stretch.first, host, None, "gap", gap_text(stretch.first - last)))
        last = stretch.last
    return sorted(dict.fromkeys(events), key=attrgetter("time"))
