"""Whether a device is free. This is the one rule, for every output."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from msgspec.structs import replace

from accmon.accounts.job import JobAccount
from accmon.accounts.utilization import (
    CLEAR_WORK_PERCENT,
    DESKTOP_BYTES,
    DESKTOP_PERCENT,
    video_percent,
)
from accmon.model.device import NOTABLE_MEMORY_BYTES, Device
from accmon.model.snapshot import FIRST_WINDOW_SECONDS, Job, Process, Snapshot

if TYPE_CHECKING:
    from accmon.model.device import Availability


def with_availability(snapshot: Snapshot, accounts: Mapping[str, JobAccount]) -> tuple[Device, ...]:
    """Its devices. An availability that is already set stands: it was judged before any filter."""
    if all(device.availability != "unknown" for device in snapshot.devices):
        return snapshot.devices
    jobs = {job.id: job for job in snapshot.jobs}
    holders = (job for job in snapshot.jobs if job.state in ("running", "waiting"))
    given = {id for job in holders for id in job.assigned_devices or ()}
    rows: defaultdict[str, list[Process]] = defaultdict(list)
    for row in snapshot.processes:
        rows[row.device].append(row)
    devices = []
    for device in snapshot.devices:
        if device.availability == "unknown":
            found = _judge(device, rows[device.id], jobs)
            if found in ("free", "unknown") and device.id in given:
                found = "allocated"
            elif found == "held" and _has_just_worked(rows[device.id], accounts, snapshot):
                found = "busy"
            device = _with_verdict(device, found)
        devices.append(device)
    return tuple(devices)


def kept_for(snapshot: Snapshot, device: Device) -> Job | None:
    """The waiter for which the device stands idle."""
    waiters = (job for job in snapshot.jobs if job.state == "waiting")
    job = next((job for job in waiters if device.id in (job.assigned_devices or ())), None)
    return job if device.availability == "allocated" else None


def _with_verdict(device: Device, found: "Availability") -> Device:
    """The collector gives a reason in `missing` where the device may have been given out."""
    if "availability" not in device.missing:
        return replace(device, availability=found)
    if found in ("free", "unknown"):
        return device
    missing = {key: why for key, why in device.missing.items() if key != "availability"}
    return replace(device, availability=found, missing=missing)


def _judge(device: Device, rows: Sequence[Process], jobs: Mapping[str, Job]) -> "Availability":
    if why_unusable(device):
        return "unusable"
    if not device.is_read and (device.hidden_processes or not rows):
        # Its rows, if it has any, are only remembered.
        return "unknown"
    desktop, work = split_desktop(device, rows, jobs)
    if not work:
        return _with_no_job(device, desktop)
    return "busy" if _is_working(device, work, bool(desktop)) else "held"


def _has_just_worked(
    rows: Sequence[Process], accounts: Mapping[str, JobAccount], snapshot: Snapshot
) -> bool:
    """A pause between two batches is still `busy`. A desktop's drawing is no such work."""
    for row in rows:
        account = accounts.get(row.job or "") if "G" not in row.type else None
        there = (account.on_devices or {}).get(row.device) if account else None
        if there and 0 <= snapshot.timestamp - (there.last_used or 0) < FIRST_WINDOW_SECONDS:
            return True
    return False


def why_unusable(device: Device) -> str | None:
    """A phrase that can follow the device's label, or None where nothing is seen to be wrong."""
    if device.state in ("lost", "failing"):
        return f"is {device.state}"
    if device.ecc_uncorrected_errors:
        return "has uncorrected ECC errors"
    if device.memory_repair == "failed":
        return "has faulty memory that could not be remapped"
    if device.needs_recovery:
        return f"needs recovery ({device.recovery_action})"
    if device.compute_mode == "prohibited":
        return "has a compute mode that prohibits programs"
    return None


def split_desktop(
    device: Device, rows: Sequence[Process], jobs: Mapping[str, Job]
) -> tuple[list[Process], list[Process]]:
    """The device's rows that are only a desktop's drawing, and the others. `jobs` is by id."""
    desktop: list[Process] = []
    work: list[Process] = []
    draws = device.display_active or any(row.type == "G" for row in rows)
    for row in rows:
        # With no desktop in sight, one that computes and draws is more likely a simulator.
        most_bytes = DESKTOP_BYTES if draws else NOTABLE_MEMORY_BYTES
        is_small = "G" in row.type and (row.device_memory_bytes or 0) < most_bytes
        job = jobs.get(row.job or "") if is_small else None
        (desktop if is_small and (job is None or job.kind == "process") else work).append(row)
    return desktop, work


def _is_working(device: Device, work: Sequence[Process], has_desktop: bool) -> bool:
    if any(row.utilization_percent or row.utilization_peak_percent for row in work):
        return True
    # Under MIG there is no utilisation, and an idle card draws a third of its limit at most.
    limit = device.power_limit_watts if device.mig_enabled else None
    if limit and (device.power_watts or 0) > limit / 2:
        return True
    percents = (
        device.utilization_percent,
        device.utilization_mean_percent,
        video_percent(device),
    )
    instances = (each.utilization_percent for each in device.instances)
    return max(each or 0 for each in (*percents, *instances)) > (
        DESKTOP_PERCENT if has_desktop else 0
    )


def _with_no_job(device: Device, desktop: Sequence[Process]) -> "Availability":
    """The device's own readings may show a job that no list does."""
    # Its mean and peak are left out, since they may be of a job that has just ended.
    utilization, used = device.utilization_percent, device.memory_used_bytes
    if max(utilization or 0, video_percent(device)) > (
        CLEAR_WORK_PERCENT if desktop else DESKTOP_PERCENT
    ):
        return "busy"
    sizes = [row.device_memory_bytes for row in desktop]
    is_comparable = used and not device.memory_shared and None not in sizes
    if is_comparable and (used or 0) - sum(filter(None, sizes)) >= DESKTOP_BYTES:
        return "held"
    is_seen = (
        device.is_dormant or utilization is not None or (used is not None and not device.is_silent)
    )
    return "free" if is_seen and not device.hidden_processes else "unknown"
