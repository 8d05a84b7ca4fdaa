"""Device-seconds held and busy: a job's own, and its part of its user's and its project's."""

from collections.abc import Sequence

from msgspec import Struct, field

from accmon.accounts.load import device_load
from accmon.model.snapshot import Device, Job


class Seconds(Struct, array_like=True):
    held: float = 0.0
    # Weighted by utilisation. None until there is a figure.
    busy: float | None = None

    def add(self, held: float, busy: float | None) -> None:
        self.held += held
        if busy is not None:
            self.busy = (self.busy or 0.0) + busy

    def plus(self, later: "Seconds") -> "Seconds":
        total = Seconds(self.held, self.busy)
        total.add(later.held, later.busy)
        return total


class DeviceTime(Struct, array_like=True):
    """Jobs of one user or project that share a device divide it, so that their parts add up."""

    own: Seconds = field(default_factory=Seconds)
    user: Seconds = field(default_factory=Seconds)
    project: Seconds = field(default_factory=Seconds)

    def plus(self, later: "DeviceTime") -> "DeviceTime":
        return DeviceTime(
            self.own.plus(later.own), self.user.plus(later.user), self.project.plus(later.project)
        )


class Holder(Struct):
    """A job that held a device for `seconds` of a tick, with its share of it in percent."""

    job: Job
    time: DeviceTime
    seconds: float
    percent: float | None


def book(device: Device, holders: Sequence[Holder]) -> None:
    """Add a tick of the device to each of its holders."""
    users: dict[str | None, list[tuple[Holder, Seconds]]] = {}
    projects: dict[tuple[str, str | None], list[tuple[Holder, Seconds]]] = {}
    for each in holders:
        job, time = each.job, each.time
        time.own.add(each.seconds, _busy(each.seconds, each.percent))
        users.setdefault(job.user, []).append((each, time.user))
        projects.setdefault((job.kind, job.project), []).append((each, time.project))
    for group in (*users.values(), *projects.values()):
        percents = [each.percent for each, _ in group if each.percent is not None]
        percent = min(sum(percents), 100) if percents else None
        is_everybody = len(group) == len(holders) > 1 and not device.hidden_processes
        if is_everybody and len(percents) < len(group):
            # Whichever of them did the work, it was this group's.
            percent, _ = device_load(device, fresh=True)
        seconds = max([each.seconds for each, _ in group]) / len(group)
        busy = _busy(seconds, percent)
        for _, part in group:
            part.add(seconds, busy)


def _busy(seconds: float, percent: float | None) -> float | None:
    return None if percent is None else seconds * percent / 100
