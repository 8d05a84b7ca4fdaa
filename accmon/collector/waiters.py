"""The waiters of `accmon run --gpus --wait`, as jobs."""

from collections.abc import Mapping, Sequence

from msgspec.structs import replace

from accmon import system
from accmon.accounts.availability import split_desktop
from accmon.collector.processes import ProcessTracker
from accmon.model.device import Device
from accmon.model.snapshot import Job, Process
from accmon.system.claims import ARRIVING, Claims
from accmon.system.waiters import Waiter, name_of_run, read_waiters


def waiting_jobs(
    claims: Claims,
    processes: ProcessTracker,
    devices: Sequence[Device],
    rows: Sequence[Process],
    jobs: Mapping[str, Job],
) -> dict[str, Job]:
    """By id, the earliest first. Each is assigned the devices that stand idle for it."""
    if not (devices and claims.is_anyone_waiting()):
        return {}
    # One that waits within a claim is part of that claim's job.
    waiters = [each for each in read_waiters(claims, [d.id for d in devices]) if not each.depth]
    idle = _idle_ids(devices, rows, jobs)
    kind, boot_time, found = devices[0].kind.upper(), system.boot_time(), {}
    for waiter in waiters:
        wanted = () if ARRIVING in waiter.device_ids else waiter.device_ids
        kept, idle = [id for id in idle if id in wanted], [id for id in idle if id not in wanted]
        job = replace(waiter.as_job(kind, boot_time), assigned_devices=tuple(kept) or None)
        found[job.id] = _with_process(job, waiter, processes)
    return found


def _idle_ids(
    devices: Sequence[Device], rows: Sequence[Process], jobs: Mapping[str, Job]
) -> list[str]:
    running = (job for job in jobs.values() if job.state == "running")
    given = {id for job in running for id in job.assigned_devices or ()}
    return [
        device.id
        for device in devices
        if device.id not in given
        and not split_desktop(device, [row for row in rows if row.device == device.id], jobs)[1]
    ]


def _with_process(job: Job, waiter: Waiter, processes: ProcessTracker) -> Job:
    process = processes.get(waiter.notice.process.pid) if waiter.notice else None
    if not (waiter.notice and process and waiter.notice.process.is_process(process.stat)):
        return job
    name = name_of_run(process.arguments) or job.name
    return replace(job, name=name, user=process.user, pid=process.stat.pid, started=process.started)
