"""What each job did in one tick. A neighbour's load is never credited to it."""

from dataclasses import dataclass

from accmon.model.snapshot import FIRST_WINDOW_SECONDS, Device, Job, Process, Snapshot

Rows = dict[str | None, list[Process]]

_MORE_THAN_A_DESKTOP = 30


@dataclass(slots=True, eq=False, repr=False)
class Usage:
    """One job's share of one tick."""

    opened: bool = False
    # False where the job may have done something that this tick could not see.
    seen: bool = True
    # Whether any device that it has open could be read.
    on_read_device: bool = False
    # The mean over the devices that it has open, or over those with a figure.
    percent: float | None = None
    peak: float | None = None
    memory_bytes: int | None = None
    joules: float | None = None
    shared: bool = False
    throttled: bool | None = None
    computing: bool = False
    pids: tuple[int, ...] = ()

    @property
    def known_percent(self) -> float | None:
        """A job that is surely on no device uses none of one."""
        return 0.0 if self.percent is None and self.seen else self.percent


def device_joules(device: Device, before: Device | None, seconds: float) -> float | None:
    if before and device.energy_joules is not None and before.energy_joules is not None:
        # The counter restarts with the driver, and on some cards it never leaves 0.
        joules = device.energy_joules - before.energy_joules
        if seconds and joules >= 0 and device.energy_joules:
            return joules
    return None if device.power_watts is None else device.power_watts * seconds


def device_load(device: Device, fresh: bool) -> tuple[float | None, float | None]:
    """Mean and peak. The sample buffer counts only if `fresh`: all of it is about this tick."""
    now = device.utilization_percent
    if not fresh or device.utilization_mean_percent is None:
        return now, now
    return device.utilization_mean_percent, max(device.utilization_peak_percent or 0, now or 0)


def usage_by_job(snapshot: Snapshot, previous: Snapshot | None, seconds: float) -> dict[str, Usage]:
    """`seconds` have been watched since `previous`."""
    rows: dict[str, Rows] = {}
    for process in snapshot.processes:
        rows.setdefault(process.device, {}).setdefault(process.job, []).append(process)
    usages = {job.id: Usage() for job in snapshot.jobs}
    percents: dict[str, list[float]] = {}
    earlier = {device.id: device for device in previous.devices} if previous and seconds else {}
    for device in snapshot.devices:
        if here := rows.get(device.id):
            loads = {
                job: _load(own) or _load_if_alone(device, here, snapshot, previous, seconds)
                for job, own in here.items()
            }
            joules = device_joules(device, earlier.get(device.id), seconds)
            _credit(device, here, loads, joules, usages, percents)
    for id, values in percents.items():
        usages[id].percent = sum(values) / len(values)
    for job in snapshot.jobs:
        if not usages[job.id].opened:
            usages[job.id].seen = _is_surely_off_devices(job, snapshot, previous, rows)
    return usages


def _load(own: list[Process]) -> tuple[float, float] | None:
    """From the driver's own figures. Some work is proof enough; none is only if all are known."""
    total = peak = 0.0
    complete = True
    for process in own:
        if process.utilization_percent is None:
            complete = False
        else:
            total += process.utilization_percent
            peak = max(peak, process.utilization_peak_percent or 0)
    return (min(total, 100), min(max(peak, total), 100)) if complete or total or peak else None


def _load_if_alone(
    device: Device, here: Rows, snapshot: Snapshot, previous: Snapshot | None, seconds: float
) -> tuple[float, float] | None:
    if device.instances and device.kind == "gpu":
        return None
    if len(here) > 1 or device.hidden_processes:
        return None
    ((job, own),) = here.items()
    if previous and seconds:
        # What the device reads now may be the tail of a neighbour that has just left.
        if any(each.device == device.id and each.job != job for each in previous.processes):
            return None
        fresh = True
    else:
        fresh = (snapshot.age_of(own[0]) or 0) >= FIRST_WINDOW_SECONDS
    mean, peak = device_load(device, fresh)
    return None if mean is None or peak is None else (mean, peak)


def _credit(
    device: Device,
    here: Rows,
    loads: dict[str | None, tuple[float, float] | None],
    joules: float | None,
    usages: dict[str, Usage],
    percents: dict[str, list[float]],
) -> None:
    shared = device.is_read and (len(here) > 1 or device.hidden_processes)
    throttled = None if device.throttle_reasons is None else bool(device.slowdowns)
    all_load = sum(load[0] for load in loads.values() if load)
    if device.hidden_processes or None in loads.values():
        all_load = max(all_load, device.utilization_percent or 0)
    for job, own in here.items():
        if job is None or job not in usages:
            continue
        usage, load = usages[job], loads[job]
        usage.opened = True
        usage.on_read_device = usage.on_read_device or device.is_read
        usage.shared = usage.shared or shared
        usage.throttled = usage.throttled or throttled
        for process in own:
            usage.pids += (process.pid,)
            usage.computing = usage.computing or process.type != "G"
            if process.device_memory_bytes is not None:
                usage.memory_bytes = (usage.memory_bytes or 0) + process.device_memory_bytes
        if load:
            percents.setdefault(job, []).append(load[0])
            usage.peak = max(usage.peak or 0, load[1])
        else:
            usage.seen = False
        if joules is not None and (load or not shared):
            part = load[0] / all_load if shared and load and all_load else 1 / len(here)
            usage.joules = (usage.joules or 0) + joules * part


def _is_surely_off_devices(
    job: Job, snapshot: Snapshot, previous: Snapshot | None, rows: dict[str, Rows]
) -> bool:
    if job.pid is None and job.kind == "boinc" and job.detail:
        return False
    if not snapshot.devices or any(each.state == "failed" for each in snapshot.backends):
        return False
    for device in snapshot.devices:
        if device.hidden_processes or device.state not in ("ok", "asleep"):
            return False
        # Work that is nobody's may be that of a process that came and went between two ticks.
        if _has_stray_work(device, rows.get(device.id, {}), previous, job):
            return False
    return True


def _has_stray_work(device: Device, here: Rows, previous: Snapshot | None, job: Job) -> bool:
    load = max(device.utilization_peak_percent or 0, device.utilization_percent or 0)
    before = [each for each in previous.devices if each.id == device.id] if previous else []
    # A load that stands from one tick to the next is not that of a process that neither saw.
    if not load or all(each.utilization_percent for each in (device, *before)):
        return False
    listed = [process for own in here.values() for process in own]
    listed += [each for each in previous.processes if each.device == device.id] if previous else []
    if not listed:
        return True
    # A desktop's drawing is not always booked to it, and one doubt would last a task's whole life.
    idle = all(
        each.utilization_percent == 0 and not each.utilization_peak_percent for each in listed
    )
    return idle and load >= _MORE_THAN_A_DESKTOP and job.kind == "process"
