"""What each job did in one tick. A neighbour's work is never credited to it."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from accmon.accounts.utilization import (
    CLEAR_WORK_PERCENT,
    DESKTOP_PERCENT,
    device_utilization,
    is_explained,
    unclaimed_percent,
    video_percent,
    works_without_kernels,
)
from accmon.model.device import Device, Instance
from accmon.model.metrics import metrics_of
from accmon.model.snapshot import FIRST_WINDOW_SECONDS, Job, Process, Snapshot

# A mean and a peak, in percent.
Utilization = tuple[float, float]

_OF_THE_WHOLE_CARD = (
    *("power_watts", "memory_bandwidth_percent"),
    *("pcie_rx_bytes_per_second", "pcie_tx_bytes_per_second"),
)


class JobPlace(Struct, gc=False):
    """One job on one device, in one tick."""

    device: Device
    # Its processes there. There are none on a device that it was given and has not opened.
    rows: tuple[Process, ...]
    utilization: Utilization | None
    # Whether the device's own readings can be nobody else's.
    alone: bool
    # The mean of the device's own figure, and how much of that went to other work. 0 if unknown.
    device_percent: float = 0
    others_percent: float = 0
    # Whether the device's readings are the job's all the same, as beside an idle neighbour.
    owns_readings: bool = False

    @property
    def held_bytes(self) -> int | None:
        """Its processes' memory, or the device's where theirs is unknown and it is alone."""
        sizes = [row.device_memory_bytes for row in self.rows]
        if None not in sizes:
            return sum(filter(None, sizes))
        device = self.device
        return device.memory_used_bytes if self.alone and not device.memory_shared else None


class Usage(Struct, gc=False):
    """One job's share of one tick."""

    opened: bool = False
    # False where the job may have done something that this tick could not see.
    seen: bool = True
    # Whether the tick's seconds count as watched for it.
    watched: bool = False
    # True where its device was clearly at work, and that work may have been this job's.
    may_have_worked: bool = False
    # True where it may be on a device that the snapshot leaves out.
    out_of_view: bool = False
    # Its share of each device that it has open, where there is a figure.
    percents: tuple[float, ...] = ()
    peak: float | None = None
    memory_bytes: int | None = None
    joules: float | None = None
    shared: bool = False
    throttled: bool | None = None
    computing: bool = False
    pids: tuple[int, ...] = ()
    places: tuple[JobPlace, ...] = ()
    # Those that its findings and its limit go by. A MIG instance stands in for its device there.
    judged_places: tuple[JobPlace, ...] = ()

    @property
    def known_percent(self) -> float | None:
        """The mean over its devices. A job that is surely on none uses none of one."""
        if self.percents:
            return sum(self.percents) / len(self.percents)
        return 0.0 if self.seen else None

    @property
    def held_bytes(self) -> int | None:
        """On all of its devices."""
        total = 0
        for place in self.places:
            if (held := place.held_bytes) is None:
                return None
            total += held
        return total if self.opened or self.seen else None

    def why_unknown(self, key: str) -> str:
        """For a figure of the job that is made from that reading of its processes."""
        reasons = (row.missing.get(key) for place in self.places for row in place.rows)
        # A share of 0 that the device's own figures contradict has no reason of its own.
        return next(filter(None, reasons), "invalid" if self.opened else "no_device")


def usage_by_job(
    snapshot: Snapshot, previous: Snapshot | None, joules: Mapping[str, float]
) -> dict[str, Usage]:
    """`previous` is None across a gap. `joules` are the devices' since then, by id."""
    tick = _Tick(snapshot, previous, joules)
    usages = {job.id: Usage() for job in snapshot.jobs}
    for device in snapshot.devices:
        if device.id in tick.rows:
            tick.credit(device, usages)
    for job in snapshot.jobs:
        usage = usages[job.id]
        if not usage.opened:
            usage.seen, usage.watched = tick.is_surely_off_devices(job), tick.covers_interval
        if job.assigned_devices and job.state == "running":
            unopened = tick.unopened_places(job, usage)
            usage.places += unopened
            usage.judged_places += unopened
        if snapshot.hidden_devices:
            _allow_for_hidden_devices(job, usage, snapshot)
    return usages


def _allow_for_hidden_devices(job: Job, usage: Usage, snapshot: Snapshot) -> None:
    """Only the verdict that the job got before the filter covers the devices that were left out."""
    shown = {device.id for device in snapshot.devices}
    if job.devices and not shown.issuperset(job.devices):
        usage.opened, usage.seen, usage.out_of_view = True, False, True
    elif not usage.opened and job.verdict != "never_opened":
        usage.seen, usage.out_of_view = False, True


def _by_device(snapshot: Snapshot | None) -> dict[str, list[Process]]:
    rows: defaultdict[str, list[Process]] = defaultdict(list)
    for process in snapshot.processes if snapshot else ():
        rows[process.device].append(process)
    return dict(rows)


class _Tick:
    """A snapshot beside the one before it, which is None across a gap."""

    def __init__(
        self, snapshot: Snapshot, previous: Snapshot | None, joules: Mapping[str, float]
    ) -> None:
        self._snapshot, self._previous, self._joules = snapshot, previous, joules
        self.rows = _by_device(snapshot)
        self._devices_before = {each.id: each for each in previous.devices} if previous else {}

    @cached_property
    def _rows_before(self) -> dict[str, list[Process]]:
        return _by_device(self._previous)

    @cached_property
    def covers_interval(self) -> bool:
        return all(device.covers_interval for device in self._snapshot.devices)

    def credit(self, device: Device, usages: dict[str, Usage]) -> None:
        by_job: dict[str | None, list[Process]] = {}
        for row in self.rows[device.id]:
            by_job.setdefault(row.job, []).append(row)
        shares = {job: _own_share(own) for job, own in by_job.items()}
        is_contested = False
        if any(not share or not share[1] for share in shares.values()):
            is_contested = self._lasting_unclaimed_percent(device) >= CLEAR_WORK_PERCENT
            shares = self._checked_against_device(device, shares, is_contested)
            if self._works_unmeasured(device):
                is_contested, shares = True, _without_zeros(shares)
        is_read = device.is_read
        shared = is_read and (len(shares) > 1 or device.hidden_processes)
        energies = self._split_energy(device, shares, shared)
        watched = is_read and device.covers_interval
        throttled = None if device.throttle_reasons is None else bool(device.slowdowns)
        whole, _ = device_utilization(device, fresh=True)
        taken = _percent_taken(device, whole or 0, shares.values())
        for job, own in by_job.items():
            if job is None or job not in usages:
                continue
            usage, share = usages[job], shares[job]
            _add_processes(usage, own, share)
            others = taken - share[0] if shared and share else 0
            is_known = not shared or (share is not None and whole is not None)
            owns = is_read and is_known and others <= DESKTOP_PERCENT
            place = JobPlace(device, tuple(own), share, not shared, whole or 0, others, owns)
            on_instance = _on_instance(place, self.rows[device.id]) if device.instances else None
            usage.places += (place,)
            usage.judged_places += (on_instance or place,)
            usage.watched = usage.watched or watched
            usage.may_have_worked = usage.may_have_worked or (is_contested and not share)
            usage.shared = usage.shared or shared
            usage.throttled = usage.throttled or throttled
            if job in energies:
                usage.joules = (usage.joules or 0) + energies[job]

    def _checked_against_device(
        self, device: Device, shares: dict[str | None, Utilization | None], is_contested: bool
    ) -> dict[str | None, Utilization | None]:
        """For where a job has no share, or one of 0."""
        is_unread = device.missing.get("utilization_percent", "unsupported") != "unsupported"
        if is_contested or is_unread:
            # A share of 0 stands only where the device's own figures agree.
            shares = _without_zeros(shares)
        infer = self._share_if_alone if len(shares) == 1 else self._share_beside_desktop
        return {job: share or infer(device, job) for job, share in shares.items()}

    def _works_unmeasured(self, device: Device) -> bool:
        """Whether it does work that neither its utilisation nor any process's share shows."""
        rows = self.rows[device.id]
        if any(row.missing.get("utilization_percent") == "other_engine" for row in rows):
            return True
        # The device's readings may still show the work of a tick ago.
        return works_without_kernels(device, [*rows, *self._rows_before.get(device.id, ())])

    def unopened_places(self, job: Job, usage: Usage) -> tuple[JobPlace, ...]:
        """The devices that the job was given, and is not on."""
        opened, given = {place.device.id for place in usage.places}, job.assigned_devices or ()
        if not opened.issubset(given):
            # Its scheduler numbers the devices in another way, so these may not be its own.
            return ()
        return tuple(
            JobPlace(device, (), self._share_if_absent(device), device.id not in self.rows)
            for device in self._snapshot.devices
            if device.id in given and device.id not in opened
        )

    def _share_if_absent(self, device: Device) -> Utilization | None:
        return (0, 0) if self._lists_every_user(device) else None

    def _lists_every_user(self, device: Device) -> bool:
        """Whether the device's users are all listed, and account for its work."""
        if not device.is_read or device.hidden_processes:
            return False
        return (device.id in self.rows or not device.is_silent) and not self._has_stray_work(device)

    def _split_energy(
        self, device: Device, shares: dict[str | None, Utilization | None], shared: bool
    ) -> dict[str | None, float]:
        """By utilisation, or evenly when all are idle."""
        if (joules := self._joules.get(device.id)) is None:
            return {}
        total = sum([share[0] for share in shares.values() if share])
        if device.hidden_processes or None in shares.values():
            total = max(total, device.utilization_percent or 0)
        return {
            job: joules * (share[0] / total if shared and share and total else 1 / len(shares))
            for job, share in shares.items()
            if share or not shared
        }

    def _share_if_alone(self, device: Device, job: str | None) -> Utilization | None:
        """The device's own figures, where they can be nobody else's."""
        if device.mig_enabled or device.hidden_processes or device.utilization_percent is None:
            return None
        if device.utilization_percent and "utilization_percent" in device.estimated:
            # An upper bound proves no work.
            return None
        # What the device reads now may be the tail of a neighbour that has just left.
        if any(row.job != job for row in self._rows_before.get(device.id, ())):
            return None
        age = self._snapshot.age_of(self.rows[device.id][0]) or 0
        mean, peak = device_utilization(
            device, self._previous is not None or age >= FIRST_WINDOW_SECONDS
        )
        if mean is None or peak is None or not (peak or device.covers_interval):
            return None
        return mean, peak

    def _share_beside_desktop(self, device: Device, job: str | None) -> Utilization | None:
        """ROCm's work has no share. Beside measured drawing, clear work can be nobody else's."""
        rows, earlier = self.rows[device.id], self._rows_before.get(device.id, ())
        own = (row for row in rows if row.job == job)
        if not any(row.missing.get("utilization_percent") == "rocm" for row in own):
            return None
        others = [row for row in rows if row.job != job]
        if (
            device.hidden_processes
            or "utilization_percent" in device.estimated
            or any(row.utilization_percent is None for row in others)
            or any(row.type != "G" for row in (*others, *earlier) if row.job != job)
        ):
            return None
        rest = (device.utilization_percent or 0) - sum(r.utilization_percent or 0 for r in others)
        return (rest, rest) if rest >= CLEAR_WORK_PERCENT else None

    def _lasting_unclaimed_percent(self, device: Device) -> float:
        """Shares lag the device when work begins or ends, so a gap must stand for two ticks."""
        share = unclaimed_percent(device, self.rows.get(device.id, ()))
        if share and (before := self._devices_before.get(device.id)):
            return min(share, unclaimed_percent(before, self._rows_before.get(device.id, ())))
        return share

    def is_surely_off_devices(self, job: Job) -> bool:
        return self._sees_every_user and "verdict" not in job.missing

    @cached_property
    def _sees_every_user(self) -> bool:
        snapshot = self._snapshot
        if not snapshot.devices or any(each.state == "failed" for each in snapshot.backends):
            return False
        return self.covers_interval and all(map(self._lists_every_user, snapshot.devices))

    def _has_stray_work(self, device: Device) -> bool:
        """Work that is nobody's may be that of a process that came and went between two ticks."""
        listed = [*self.rows.get(device.id, ()), *self._rows_before.get(device.id, ())]
        peak = max(device.utilization_peak_percent or 0, device.utilization_percent or 0)
        peak = max(peak, video_percent(device))
        if not listed:
            return peak > 0
        none_worked = all(
            (row.utilization_percent == 0 or row.missing.get("utilization_percent") == "no_samples")
            and not row.utilization_peak_percent
            for row in listed
        )
        # One doubt lasts a job's whole life, so a desktop's unbooked drawing must not raise it.
        work = peak if none_worked else self._lasting_unclaimed_percent(device)
        return work >= CLEAR_WORK_PERCENT


def _percent_taken(device: Device, whole: float, shares: Iterable[Utilization | None]) -> float:
    """By all of its jobs together, and by work that clearly is none of theirs."""
    booked = sum([share[0] for share in shares if share])
    is_all = is_explained(whole, booked, has_desktop=False) and not device.hidden_processes
    return booked if is_all else max(whole, booked)


def _on_instance(place: JobPlace, rows: Sequence[Process]) -> JobPlace | None:
    """`rows` are the whole device's. A GPU instance's compute instances share its readings."""
    device, job = place.device, place.rows[0].job
    own = next((each for each in device.partitions if each.id == place.rows[0].instance), None)
    if own is None or (percent := own.utilization_percent) is None or not device.is_read:
        return None
    ids = {each.id for each in device.partitions if each.gpu_instance_id == own.gpu_instance_id}
    if device.hidden_processes or any((row.instance in ids) != (row.job == job) for row in rows):
        return None
    readings: dict[str, Any] = {key: getattr(own, key) for key in metrics_of(Instance)}
    readings |= dict.fromkeys(("utilization_mean_percent", "utilization_peak_percent"), percent)
    readings |= dict.fromkeys(_OF_THE_WHOLE_CARD)
    instance = replace(device, **readings)
    return JobPlace(instance, place.rows, (percent, percent), True, percent, owns_readings=True)


def _without_zeros(
    shares: dict[str | None, Utilization | None],
) -> dict[str | None, Utilization | None]:
    return {job: share if share and share[1] else None for job, share in shares.items()}


def _own_share(rows: list[Process]) -> Utilization | None:
    """From the driver's own figures. Some work is proof enough; none is only if all are known."""
    shares = [row.utilization_percent for row in rows if row.utilization_percent is not None]
    total = sum(shares, 0.0)
    peak = max(0.0, *[row.utilization_peak_percent or 0 for row in rows], total)
    if len(shares) < len(rows) and not peak:
        return None
    return min(total, 100), min(peak, 100)


def _add_processes(usage: Usage, rows: list[Process], share: Utilization | None) -> None:
    usage.opened = True
    for row in rows:
        usage.pids += (row.pid,)
        usage.computing = usage.computing or row.type != "G"
        if row.device_memory_bytes is not None:
            usage.memory_bytes = (usage.memory_bytes or 0) + row.device_memory_bytes
    if share:
        usage.percents += (share[0],)
        usage.peak = max(usage.peak or 0, share[1])
    else:
        usage.seen = False
