"""Device-seconds held and busy: a job's own, and its part of its user's and its project's."""

from collections.abc import Sequence

from msgspec import Struct, field

from accmon.accounts.load import device_load
from accmon.model.device import Device
from accmon.model.snapshot import Job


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


class Holder(Struct, gc=False):
    """A job that held a device for `seconds` of a tick, with its share of it in percent."""

    job: Job
    time: DeviceTime
    seconds: float
    percent: float | None


def add_device_seconds(device: Device, holders: Sequence[Holder]) -> None:
    """Add a tick of the device to each of its holders."""
    users: dict[str | None, list[Holder]] = {}
    projects: dict[tuple[str, str | None], list[Holder]] = {}
    for each in holders:
        job, seconds, percent = each.job, each.seconds, each.percent
        if percent is None:
            each.time.own.add(seconds, None, seconds)
        else:
            each.time.own.add(seconds, seconds * percent / 100, 0.0)
        users.setdefault(job.user, []).append(each)
        projects.setdefault((job.kind, job.project), []).append(each)
    for group in users.values():
        part = _part_of_each(device, group, len(holders))
        for each in group:
            each.time.user.add(*part)
    for group in projects.values():
        part = _part_of_each(device, group, len(holders))
        for each in group:
            each.time.project.add(*part)


def _part_of_each(
    device: Device, group: list[Holder], holders: int
) -> tuple[float, float | None, float]:
    """Held, busy and unmeasured."""
    seconds, percent, is_complete = 0.0, None, True
    for each in group:
        if each.seconds > seconds:
            seconds = each.seconds
        if each.percent is None:
            is_complete = False
        else:
            percent = (percent or 0.0) + each.percent
    if not is_complete and len(group) == holders > 1 and not device.hidden_processes:
        # Whichever of them did the work, it was this group's.
        percent, _ = device_load(device, fresh=True)
        is_complete = percent is not None
    seconds /= len(group)
    busy = None if percent is None else seconds * min(percent, 100) / 100
    return seconds, busy, 0.0 if is_complete else seconds - (busy or 0.0)
