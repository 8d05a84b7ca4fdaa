"""What each job did in one tick. A neighbour's load is never credited to it."""

from dataclasses import dataclass

from accmon.model.snapshot import FIRST_WINDOW_SECONDS, Device, Job, Process, Snapshot

Rows = dict[str | None, list[Process]]


@dataclass(slots=True, eq=False, repr=False)
class Usage:
    """One job's share of one tick."""

    opened: bool = False
    # False where the job may have done something that this tick could not see.
    seen: bool = True
    # The mean over the devices that it has open, or over those with a figure.
    percent: float | None = None
    peak: float | None = None
    memory_bytes: int | None = None
    joules: float | None = None
    shared: bool = False
    throttled: bool | None = None
    computing: bool = False
    pids: tuple[int, ...] = ()


def device_joules(device: Device, before: Device | None, seconds: float) -> float | None:
    if before and device.energy_joules is not None and before.energy_joules is not None:
        # The counter restarts with the driver.
        joules = device.energy_joules - before.energy_joules
        if seconds and joules > 0:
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
            usages[job.id].seen = _is_surely_off_devices(job, snapshot, rows)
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
    shared = len(here) > 1 or device.hidden_processes
    throttled = None if device.throttle_reasons is None else bool(device.slowdowns)
    all_load = sum(load[0] for load in loads.values() if load)
    if device.hidden_processes or None in loads.values():
        all_load = max(all_load, device.utilization_percent or 0)
    for job, own in here.items():
        if job is None or job not in usages:
            continue
        usage, load = usages[job], loads[job]
        usage.opened = True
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


def _is_surely_off_devices(job: Job, snapshot: Snapshot, rows: dict[str, Rows]) -> bool:
    if job.pid is None and job.kind == "boinc" and job.detail:
        return False
    if not snapshot.devices or any(each.state == "failed" for each in snapshot.backends):
        return False
    for device in snapshot.devices:
        if device.hidden_processes or device.state not in ("ok", "asleep"):
            return False
        # A burst with nobody listed is a process that came and went between two ticks.
        burst = device.utilization_peak_percent and not device.utilization_percent
        if burst and device.id not in rows and job.kind == "process":
            return False
    return True
