"""The figures of a report, which its text and its page both show.

Every row of hours is a `Use` of some jobs, so that users, hosts and the total agree.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import NamedTuple, TypeVar

from msgspec import Struct

from accmon.accounts.device import DeviceAccount
from accmon.accounts.periods import Period, length, union, without
from accmon.formatting.words import plural
from accmon.model.text import clean
from accmon.output.wording import device_noun
from accmon.report import notices
from accmon.report.contents import ReportedJob, ReportedMachine, UsageReport
from accmon.report.names import Owner, common_name, natural_order

_Key = TypeVar("_Key", bound=Hashable)

_WORST_GROUPS = 5
# "Most wasted" leaves out jobs that kept their devices this busy, however large they are.
_WELL_USED = 0.8
# It also leaves out those with less than this share of all unused time.
_NOTABLE_SHARE = 0.01


class Use(Struct, frozen=True):
    """What some jobs held, in device-seconds. A device that they shared counts once."""

    jobs: Sequence[ReportedJob]
    held: float
    unused: float | None
    # The part of `held` whose utilisation is not known.
    unknown: float
    joules: float | None
    is_estimate: bool

    @property
    def failed(self) -> int:
        return sum(1 for job in self.jobs if job.has_failed)

    @property
    def unused_percent(self) -> float | None:
        known = self.held - self.unknown
        return None if self.unused is None or known <= 0 else 100 * self.unused / known


class Group(Struct, frozen=True):
    """One owner's jobs of one name, in the order in which they began."""

    owner: Owner
    name: str
    use: Use

    @property
    def title(self) -> str:
        jobs = self.use.jobs
        return jobs[0].title if len(jobs) == 1 else self.name

    @property
    def last(self) -> ReportedJob:
        return max(self.use.jobs, key=lambda job: job.account.last_seen)


class DeviceUse(NamedTuple):
    host: str
    account: DeviceAccount
    watched: list[Period]
    held: list[Period]


class Capacity(Struct, frozen=True):
    """How much of some devices' time was taken, in device-seconds."""

    devices: list[DeviceUse]
    watched: float
    held: float
    # How long none of them was free, of those that were being read.
    all_taken: float
    joules: float | None

    @property
    def held_percent(self) -> float | None:
        return min(100 * self.held / self.watched, 100) if self.watched else None


class HostUse(NamedTuple):
    machine: ReportedMachine
    use: Use
    capacity: Capacity

    @property
    def name(self) -> str:
        return self.machine.record.host


class Summary(Struct, frozen=True):
    # Such as "GPU".
    noun: str
    total: Use
    # None where the jobs are only some of those on the devices.
    capacity: Capacity | None
    # The devices' energy, or the jobs' where there is no `capacity`, and whose: "5 of 6 GPUs".
    joules: float | None
    is_estimate: bool
    energy_of: str
    # Whoever has the most unused time comes first.
    owners: dict[Owner, Use]
    groups: list[Group]
    worst: list[Group]
    not_worst: Use
    # Jobs of one name that failed in one way are a group. The latest comes first.
    failures: list[Group]
    # In natural order, without those whose devices the filters leave out.
    hosts: list[HostUse]
    absences: list[notices.Absence]
    findings: list[notices.JobFinding]
    events: list[notices.LikeEvents]


def summarize(report: UsageReport) -> Summary:
    jobs = list(filter(_has_something_to_show, report.jobs))
    on_machine = _by(jobs, lambda job: job.accounts)
    machines = sorted(report.machines, key=lambda each: natural_order(each.record.host))
    every_host = [
        _host_use(each, on_machine.get(each.record.accounts, []), report.filters.by_owner)
        for each in machines
        if each.record.host
    ]
    # A host with no readings may have had the devices or the jobs that were asked for.
    hosts = [
        each
        for each in every_host
        if each.capacity.devices or not each.machine.record.accounts.devices
    ]
    devices = [device for each in hosts for device in each.capacity.devices]
    kinds = {each.account.kind for each in devices}
    noun = clean(device_noun(kinds)) if len(kinds) == 1 else "device"
    capacity = _capacity(devices) if devices and not report.filters.by_owner else None
    total = use_of(jobs)
    energies = [each.account.joules for each in (devices if capacity else jobs)]
    known, whose = (
        len(energies) - energies.count(None),
        plural(len(energies), noun if capacity else "job"),
    )
    owners = {owner: use_of(own) for owner, own in _by(jobs, lambda job: job.owner).items()}
    groups = sorted(_groups(jobs), key=lambda each: _by_waste(each.use))
    worst = [each for each in groups if _is_notable(each.use, total)][:_WORST_GROUPS]
    named = {id(job) for each in worst for job in each.use.jobs}
    failed = _by((job for job in jobs if job.has_failed), lambda job: job.outcome)
    failures = [group for alike in failed.values() for group in _groups(alike)]
    shown = [(each.machine, [one.account for one in each.capacity.devices]) for each in hosts]
    return Summary(
        noun,
        total,
        capacity,
        _sum(energies),
        not capacity and total.is_estimate,
        f"{known} of {whose}" if 0 < known < len(energies) else whose,
        dict(sorted(owners.items(), key=lambda item: _by_waste(item[1]))),
        groups,
        worst,
        use_of([job for job in jobs if id(job) not in named]),
        sorted(failures, key=lambda each: -each.last.account.last_seen),
        hosts,
        notices.absences(report, shown),
        notices.findings(by_importance(jobs)),
        notices.like_events(shown),
    )


def use_of(jobs: Sequence[ReportedJob]) -> Use:
    held = sum(map(length, _held_periods(jobs).values()), 0.0)
    return Use(
        jobs,
        held,
        held and _sum(job.holding.unused for job in jobs),
        sum(job.holding.unknown for job in jobs),
        _sum(job.account.joules for job in jobs),
        any(job.account.joules_estimated for job in jobs),
    )


def by_importance(jobs: Iterable[ReportedJob]) -> list[ReportedJob]:
    """Those that failed, those with findings, and then those that held most."""

    def importance(job: ReportedJob) -> tuple[bool, bool, float]:
        return job.has_failed, bool(job.account.findings), job.account.device_seconds_held

    return sorted(jobs, key=importance, reverse=True)


def _has_something_to_show(job: ReportedJob) -> bool:
    """Not a desktop, a task that was suspended throughout, or a wait that is over."""
    if job.holding.was_desktop and not job.holding.periods:
        return False
    is_waiting = job.account.job.state == "waiting" and job.current
    return bool(job.account.ticks or is_waiting or job.outcome.kind != "unknown")


def _by(
    jobs: Iterable[ReportedJob], key: Callable[[ReportedJob], _Key]
) -> dict[_Key, list[ReportedJob]]:
    found: dict[_Key, list[ReportedJob]] = {}
    for job in jobs:
        found.setdefault(key(job), []).append(job)
    return found


def _groups(jobs: Iterable[ReportedJob]) -> list[Group]:
    in_order = sorted(jobs, key=lambda job: job.start)
    namesakes = _by(in_order, lambda job: (job.owner, common_name(job.account)))
    return [Group(*key, use_of(each)) for key, each in namesakes.items()]


def _by_waste(use: Use) -> tuple[float, float]:
    return -(use.unused or 0), -use.held


def _is_notable(use: Use, total: Use) -> bool:
    least = max(_NOTABLE_SHARE * (total.unused or 0), (1 - _WELL_USED) * use.held)
    return (use.unused or 0) > least


def _held_periods(jobs: Iterable[ReportedJob]) -> dict[tuple[object, str], list[Period]]:
    """By machine and device."""
    periods: defaultdict[tuple[object, str], list[Period]] = defaultdict(list)
    for job in jobs:
        for device, each in job.holding.periods.items():
            periods[job.accounts, device] += each
    return {key: union(each) for key, each in periods.items()}


def _host_use(machine: ReportedMachine, jobs: list[ReportedJob], only_theirs: bool) -> HostUse:
    held, devices = _held_periods(jobs), []
    for account, host, _, accounts in machine.devices:
        own = held.get((accounts, account.id), [])
        if own or not only_theirs:
            devices.append(DeviceUse(host, account, machine.holdings.watched[account.id], own))
    return HostUse(machine, use_of(jobs), _capacity(devices))


def _capacity(devices: list[DeviceUse]) -> Capacity:
    free = union(period for each in devices for period in without(each.watched, each.held))
    taken = union(period for each in devices for period in each.held)
    return Capacity(
        devices,
        sum(length(each.watched) for each in devices),
        sum(length(each.held) for each in devices),
        length(without(taken, free)),
        _sum(each.account.joules for each in devices),
    )


def _sum(values: Iterable[float | None]) -> float | None:
    known = [each for each in values if each is not None]
    return sum(known) if known else None
