"""Device-seconds held and busy, divided among jobs so that they add up by user and by project."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Literal

from msgspec import Struct, field
from msgspec.structs import replace

from accmon.accounts.utilization import device_utilization
from accmon.model.device import Device
from accmon.model.snapshot import Job

if TYPE_CHECKING:
    from accmon.accounts.job import JobAccount


class Seconds(Struct, array_like=True, gc=False):
    held: float = 0.0
    # Weighted by utilisation. None until there is a figure.
    busy: float | None = None
    # The part of `held` that is not known to be busy or unused. 0 in older recordings.
    unmeasured: float = 0.0

    def add(self, held: float, busy: float | None, unmeasured: float) -> None:
        self.held += held
        self.unmeasured += unmeasured
        if busy is not None:
            self.busy = (self.busy or 0.0) + busy

    def plus(self, later: "Seconds") -> "Seconds":
        total = Seconds(self.held, self.busy, self.unmeasured)
        total.add(later.held, later.busy, later.unmeasured)
        return total


class DeviceTime(Struct, array_like=True, gc=False):
    """Jobs of one user or project that share a device divide it, so that their parts add up."""

    own: Seconds = field(default_factory=Seconds)
    user: Seconds = field(default_factory=Seconds)
    project: Seconds = field(default_factory=Seconds)

    def plus(self, later: "DeviceTime") -> "DeviceTime":
        return DeviceTime(
            self.own.plus(later.own), self.user.plus(later.user), self.project.plus(later.project)
        )


class HoldingJob(Struct, gc=False):
    """A job that held a device for `seconds` of a tick, with its share of it in percent."""

    job: Job
    time: DeviceTime
    seconds: float
    percent: float | None


class Total(Struct):
    """The field names are public, in `report --json`."""

    name: str | None
    jobs: int = 0
    jobs_used: int = 0
    watched_seconds: float = 0.0
    active_seconds: float | None = None
    energy_joules: float | None = None
    energy_estimated: bool = False
    device_seconds_held: float | None = None
    device_seconds_busy: float | None = None


def add_device_seconds(device: Device, holders: Sequence[HoldingJob]) -> None:
    """Add a tick of the device to each of its holders."""
    users: defaultdict[object, list[HoldingJob]] = defaultdict(list)
    projects: defaultdict[object, list[HoldingJob]] = defaultdict(list)
    for each in holders:
        if each.percent is None:
            each.time.own.add(each.seconds, None, each.seconds)
        else:
            each.time.own.add(each.seconds, each.seconds * each.percent / 100, 0.0)
        users[each.job.user].append(each)
        projects[each.job.kind, each.job.project].append(each)
    for group in users.values():
        part = _part_of_each(device, group, len(holders))
        for each in group:
            each.time.user.add(*part)
    for group in projects.values():
        part = _part_of_each(device, group, len(holders))
        for each in group:
            each.time.project.add(*part)


def totals_by(key: Literal["user", "project"], accounts: Iterable["JobAccount"]) -> list[Total]:
    """The busiest comes first."""
    members: dict[str | None, list[JobAccount]] = {}
    for account in accounts:
        members.setdefault(getattr(account.job, key), []).append(account)
    totals = [_total(name, key, each) for name, each in members.items()]
    return sorted(totals, key=lambda each: (-(each.active_seconds or 0), each.name or ""))


def device_seconds(key: str, accounts: list["JobAccount"]) -> Seconds:
    """Of all the jobs of one user or one project."""
    if len(accounts) == 1:
        # A filter may have left out the jobs that it divided its devices with.
        return replace(accounts[0].device_time.own, busy=accounts[0].device_seconds_busy)
    parts = Seconds()
    for account in accounts:
        parts = parts.plus(getattr(account.device_time, key))
    if not parts.held and any(each.device_seconds_busy is not None for each in accounts):
        parts.busy = 0.0
    return parts


def _total(name: str | None, key: str, accounts: list["JobAccount"]) -> Total:
    active = [min(a.active_seconds, a.watched_seconds) for a in accounts if a.is_measured]
    joules = [each.joules for each in accounts if each.joules is not None]
    seconds = device_seconds(key, accounts)
    return Total(
        name,
        len(accounts),
        [each.verdict for each in accounts].count("used"),
        sum([each.watched_seconds for each in accounts], 0.0),
        sum(active, 0.0) if active else None,
        sum(joules, 0.0) if joules else None,
        any(each.joules_estimated for each in accounts),
        seconds.held,
        seconds.busy,
    )


def _part_of_each(
    device: Device, group: list[HoldingJob], holders: int
) -> tuple[float, float | None, float]:
    """Held, busy and unmeasured."""
    seconds, percent, is_complete = 0.0, None, True
    for each in group:
        seconds = max(seconds, each.seconds)
        if each.percent is None:
            is_complete = False
        else:
            percent = (percent or 0.0) + each.percent
    if not is_complete and len(group) == holders > 1 and not device.hidden_processes:
        # Whichever of them did the work, it was this group's.
        percent, _ = device_utilization(device, fresh=True)
        is_complete = percent is not None
    seconds /= len(group)
    busy = None if percent is None else seconds * min(percent, 100) / 100
    return seconds, busy, 0.0 if is_complete else seconds - (busy or 0.0)
