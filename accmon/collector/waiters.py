"""The waiters of `accmon run --gpus --wait`, as jobs."""

import time
from collections.abc import Mapping, Sequence

from msgspec.structs import replace

from accmon import system
from accmon.accounts.availability import split_desktop
from accmon.collector.processes import ProcessTracker
from accmon.model.device import Device
from accmon.model.snapshot import Job, Process
from accmon.system.claims import ARRIVING, Claims
from accmon.system.waiters import Waiter, name_of_run, own_command, read_waiters

# Reading 100 waiters takes a tenth of a second. So many are read every 5 s, or when jobs change.
_CROWD = 20


class WaitingJobs:
    def __init__(self, claims: Claims, processes: ProcessTracker) -> None:
        self._claims, self._processes = claims, processes
        self._waiters: list[Waiter] = []
        self._due, self._job_ids = 0.0, set[str]()

    def read(
        self, devices: Sequence[Device], rows: Sequence[Process], jobs: Mapping[str, Job]
    ) -> dict[str, Job]:
        """By id, the earliest first. Each is assigned the devices that stand idle for it."""
        if not (devices and self._claims.are_there_any()):
            return {}
        if time.monotonic() >= self._due or jobs.keys() != self._job_ids:
            waiters = read_waiters(self._claims, [each.id for each in devices])
            # One that waits within a claim is part of that claim's job.
            self._waiters = [each for each in waiters if not each.depth]
            self._due, self._job_ids = time.monotonic() + len(waiters) // _CROWD, set(jobs)
        if not self._waiters:
            return {}
        idle = _idle_ids(devices, rows, jobs)
        kind, boot_time, found = devices[0].kind.upper(), system.boot_time(), {}
        for waiter in self._waiters:
            wanted = () if ARRIVING in waiter.device_ids else waiter.device_ids
            kept = tuple(id for id in idle if id in wanted)
            job = replace(waiter.as_job(kind, boot_time), assigned_devices=kept or None)
            if named := self._with_process(job, waiter):
                found[job.id], idle = named, [id for id in idle if id not in kept]
        return found

    def _with_process(self, job: Job, waiter: Waiter) -> Job | None:
        """None where that has ended since the waiters were read."""
        if waiter.notice is None:
            return job
        owner = waiter.notice.process
        process = self._processes.get(owner.pid)
        if not (process and owner.is_process(process.stat)):
            if not self._processes.ended_among([owner.pid]):
                return job
            self._due = 0.0
            return None
        return replace(
            job,
            name=name_of_run(process.arguments) or job.name,
            user=process.user,
            pid=owner.pid,
            started=process.started,
            command=own_command(process.arguments, process.uid),
        )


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
