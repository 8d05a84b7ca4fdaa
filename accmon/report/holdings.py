"""When each job held each device, and its part of the time that went unused.

A recording stores only sums, for a minute or an hour, so the periods are rebuilt from those.
Where jobs share a device, its unused time is divided among them, so that the parts add up.
"""

from collections import defaultdict
from collections.abc import Collection, Iterator
from itertools import pairwise
from typing import NamedTuple

from msgspec import Struct, field
from msgspec.structs import replace

from accmon.accounts.host_accounts import HostAccounts
from accmon.accounts.job import JobAccount, added
from accmon.accounts.periods import Period, union
from accmon.accounts.totals import DeviceTime, Seconds
from accmon.report.desktops import Desktops
from accmon.report.merge import HostRecord


class Holding(Struct):
    """One job's time on the devices that the report covers."""

    # By device id.
    periods: dict[str, list[Period]] = {}
    # Its parts of the seconds that went unused, and of those whose utilisation is unknown.
    unused: float | None = None
    unknown: float = 0.0
    # Its time and energy, without the devices that are filtered out or its time as a desktop.
    time: DeviceTime = field(default_factory=DeviceTime)
    joules: float = 0.0
    is_narrowed: bool = False
    was_desktop: bool = False


class Holdings(NamedTuple):
    # By job id.
    jobs: dict[str, Holding]
    # By device id, when it was being read.
    watched: dict[str, list[Period]]


class _Shares(NamedTuple):
    """The fractions of a device's time that were busy and unknown, from 0 to 1."""

    busy: float
    unknown: float

    @property
    def unused(self) -> float:
        return max(1 - self.busy - self.unknown, 0)


class _Hold(NamedTuple):
    """One job on one device, in one piece."""

    start: float
    end: float
    job: str
    user: str | None
    own: _Shares
    # Of all its user's jobs on that device. The sum may be known where each job's share is not.
    users: _Shares


def holdings_of(record: HostRecord, wanted: Collection[str]) -> Holdings:
    """Each job's time on the `wanted` devices, and on any that the record has no account of."""
    pieces = list(record.pieces())
    desktops = Desktops(record, (part for piece in pieces for part in piece.jobs.values()))
    unwanted = record.accounts.devices.keys() - wanted
    jobs: defaultdict[str, Holding] = defaultdict(Holding)
    holds: defaultdict[str, list[_Hold]] = defaultdict(list)
    watched: dict[str, list[Period]] = {id: [] for id in wanted}
    for piece in pieces:
        for id in piece.devices.keys() & wanted:
            seconds = max(piece.devices[id].watched_seconds, piece.devices[id].measured_seconds)
            watched[id].append((piece.until - seconds, piece.until))
        for id, part in piece.jobs.items():
            if part in desktops:
                jobs[id].was_desktop = True
            elif part.device_seconds_held and (places := _places(part, record.accounts)):
                kept = [place for place in places if place not in unwanted]
                jobs[id].is_narrowed |= kept != places
                jobs[id].joules += (part.joules or 0) * _energy_share(piece, kept, places)
                for place, hold in _holds(part, places):
                    if place in kept:
                        holds[place].append(hold)
    for device, each in holds.items():
        for period, present in _overlaps(each):
            _divide(period[1] - period[0], present, jobs)
        for hold in each:
            jobs[hold.job].periods.setdefault(device, []).append((hold.start, hold.end))
    for holding in jobs.values():
        holding.periods = {id: union(each) for id, each in holding.periods.items()}
    return Holdings(dict(jobs), {id: union(each) for id, each in watched.items()})


def corrected(account: JobAccount, holding: Holding, has_desktop: bool) -> JobAccount:
    """The account without its time on filtered-out devices, or as a desktop.

    `has_desktop` says whether its user also ran a desktop.
    """
    stored, time = account.device_time, holding.time
    if not (holding.is_narrowed or holding.was_desktop):
        # The recorder gave part of the user's time to the desktop.
        if has_desktop:
            return replace(account, device_time=replace(stored, user=time.user))
        return account
    share = time.own.held / (stored.own.held or 1)
    held, busy, unmeasured = stored.project.held, stored.project.busy, stored.project.unmeasured
    project = Seconds(held * share, busy and busy * share, unmeasured * share)
    account = replace(account, device_time=replace(time, project=project))
    if holding.is_narrowed:
        account.joules = account.joules and min(holding.joules, account.joules)
        if (known := time.own.held - time.own.unmeasured) > 0:
            account.percent_seconds = account.measured_seconds * 100 * (time.own.busy or 0) / known
    return account


def _places(part: JobAccount, machine: HostAccounts) -> list[str]:
    """The devices that its held time was summed over."""
    if part.on_devices:
        return list(part.on_devices)
    ids = list(dict.fromkeys(part.devices + (part.job.assigned_devices or ())))
    return [id for id in ids if id in machine.devices] or ids


def _energy_share(piece: HostAccounts, kept: list[str], places: list[str]) -> float:
    if kept == places:
        return 1
    joules = {id: piece.devices[id].joules or 0 for id in places if id in piece.devices}
    whole = sum(joules.values())
    return sum(joules.get(id, 0) for id in kept) / whole if whole else len(kept) / len(places)


def _holds(part: JobAccount, places: list[str]) -> Iterator[tuple[str, _Hold]]:
    """Its hold of each device, estimated from its total held time and its work on each."""
    time, job, on_devices = part.device_time, part.job, part.on_devices or {}
    even = 1 / len(places)
    work = sum(each.percent_milliseconds for each in on_devices.values())
    shares = [on_devices[id].percent_milliseconds / work if work else even for id in places]
    # More work on one device means higher utilisation if it held all throughout, else more time.
    is_throughout = time.own.held * even >= 0.99 * part.watched_seconds
    fits = all(0 < time.own.held * each <= part.watched_seconds for each in shares)
    start = min(part.first_seen, part.last_seen - part.watched_seconds)
    has_now = job.devices + (job.assigned_devices or ()) if job.state == "running" else ()
    for id, share in zip(places, shares, strict=True):
        seconds, end = (
            time.own.held * (share if fits and not is_throughout else even),
            part.last_seen,
        )
        if id not in has_now:
            # It left before the piece ended: at its last work there, or as early as it can have.
            last_used = on_devices[id].last_used if on_devices else None
            end = min(max(start + seconds, last_used or 0), end)
        more = (time.own.busy or 0) * (share - even) / seconds if is_throughout else 0
        users = _shares(time.user if time.user.held else time.own, more)
        yield id, _Hold(end - seconds, end, job.id, job.user, _shares(time.own, more), users)


def _shares(seconds: Seconds, more_busy: float) -> _Shares:
    if seconds.busy is None:
        return _Shares(0, 1)
    busy = min(max(seconds.busy / seconds.held + more_busy, 0), 1)
    return _Shares(busy, min(seconds.unmeasured / seconds.held, 1 - busy))


def _overlaps(holds: list[_Hold]) -> Iterator[tuple[Period, Collection[_Hold]]]:
    """Each period in which the same jobs held the device, with one hold of each."""
    waiting = sorted(holds, key=lambda each: -each.start)
    present: dict[str, _Hold] = {}
    for start, end in pairwise(sorted({moment for each in holds for moment in each[:2]})):
        while waiting and waiting[-1].start <= start:
            hold = waiting.pop()
            if hold.end >= present.get(hold.job, hold).end:
                present[hold.job] = hold
        present = {id: each for id, each in present.items() if each.end > start}
        if present:
            yield (start, end), present.values()


def _divide(seconds: float, present: Collection[_Hold], jobs: dict[str, Holding]) -> None:
    """Divide a device's unused time among users, then their jobs, by how idle each was."""
    by_user: defaultdict[str | None, list[_Hold]] = defaultdict(list)
    for hold in present:
        by_user[hold.user].append(hold)
    users = [(_mean([each.users for each in holds]), holds) for holds in by_user.values()]
    not_busy = max(1 - sum(shares.busy for shares, _ in users), 0)
    unknown = min(sum(shares.unknown for shares, _ in users), not_busy)
    of_users = sum(shares.unused for shares, _ in users)
    for shares, holds in users:
        unused = seconds * (not_busy - unknown) * shares.unused / (of_users or 1)
        of_jobs = sum(each.own.unused for each in holds)
        for hold in holds:
            holding = jobs[hold.job]
            if hold.users.unknown < 1:
                part = hold.own.unused / of_jobs if of_jobs else 1 / len(holds)
                holding.unused = added(holding.unused, unused * part)
            holding.unknown += seconds * unknown / len(present)
            _add(holding.time.own, seconds, hold.own)
            _add(holding.time.user, seconds / len(holds), hold.users)


def _mean(shares: list[_Shares]) -> _Shares:
    if len(shares) == 1:
        return shares[0]
    return _Shares(*(sum(each) / len(shares) for each in zip(*shares, strict=True)))


def _add(total: Seconds, seconds: float, shares: _Shares) -> None:
    busy = seconds * shares.busy if shares.unknown < 1 else None
    total.add(seconds, busy, seconds * shares.unknown)
