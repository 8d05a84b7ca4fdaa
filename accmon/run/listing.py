"""What `accmon queue` lists: everybody's waiting and running runs, and the caller's past ones."""

import os
import time
from collections.abc import Callable, Sequence
from contextlib import closing
from functools import cache

from msgspec import Struct, convert
from msgspec.structs import asdict, fields, replace

from accmon import system
from accmon.formatting import units
from accmon.formatting.text import DASH
from accmon.formatting.words import named
from accmon.model import secrets
from accmon.model.device import Device
from accmon.model.job_report import JobReport
from accmon.model.outcome import outcome_of
from accmon.model.snapshot import Job
from accmon.model.times import epoch, instant
from accmon.system import remembered
from accmon.system.claims import ClaimOwner, Claims, Share
from accmon.system.job_ids import tree_id
from accmon.system.waiters import Waiter, name_of_run, own_command, read_waiters, unseen_claim

_DRIVER_SECONDS = 5.0
# A run whose end nobody saw is listed as if it might have taken this long.
_LONGEST_UNSEEN_SECONDS = 7 * 86_400
_NO_FIGURES = {each.name: None for each in fields(JobReport) if each.required} | {
    "watched_seconds": 0.0,
    "energy_estimated": False,
}


class ListedRun(Struct, frozen=True):
    job: JobReport
    # What it has or waits for, such as "GPU 0-1" or "2 GPUs".
    devices: str = DASH
    # Seconds since 1970. None also where its end was not seen.
    ended: float | None = None

    @property
    def started(self) -> float:
        return epoch(self.job.started or self.job.first_seen)

    def may_have_lasted_until(self, moment: float) -> bool:
        if self.job.state != "finished":
            return True
        return (self.ended or self.started + _LONGEST_UNSEEN_SECONDS) >= moment


def list_runs(warn: Callable[[str], None]) -> list[ListedRun]:
    """Those that run, those that wait in their order, and then the finished by their start."""
    with closing(Claims()) as claims:
        devices, are_all = claims.devices()
        if not are_all:
            devices = list({each.id: each for each in (*devices, *_read_devices(warn))}.values())
        lister = _Lister(devices, claims.notices(Share))
        waiters = read_waiters(claims, [each.id for each in devices])
        running = [lister.claim(*each) for each in claims.outermost(devices).items()]
    waiting = list(map(lister.waiter, waiters))
    try:
        own = remembered.runs()
    except OSError as error:
        warn(f"your finished runs cannot be read: {error.filename}: {error.strerror}")
        own = []
    claimed, finished = {each.job.id for each in running}, []
    for run in own:
        listed = ListedRun(run.job)
        if run.job.state == "finished":
            is_seen = outcome_of(run.job).kind != "unknown"
            finished.append(replace(listed, ended=run.ended if is_seen else None))
        elif run.job.id not in claimed:
            age = round(time.time() - listed.started, 2)
            running.append(replace(listed, job=replace(run.job, duration_seconds=age)))
    running.sort(key=lambda each: -each.job.duration_seconds)
    return [*running, *waiting, *finished]


def _read_devices(warn: Callable[[str], None]) -> Sequence[Device]:
    """A claim or a waiter of accmon 0.2 does not name its devices."""
    from accmon.model.settings import Settings
    from accmon.sources.local import LocalSource

    settings = Settings(topology=False, once=True, gpm=False, chooser=os.getpid())
    deadline = time.monotonic() + _DRIVER_SECONDS
    with closing(LocalSource(settings, "fork")) as source:
        while (seconds := deadline - time.monotonic()) > 0:
            for snapshot in source.receive(seconds).snapshots:
                if snapshot.host.state == "ok":
                    if snapshot.devices or all(b.state != "failed" for b in snapshot.backends):
                        return snapshot.devices
                    deadline = 0
    warn("the drivers cannot be read, so runs of accmon 0.2 may be missing")
    return ()


class _Lister:
    def __init__(self, devices: Sequence[Device], shares: Sequence[Share]) -> None:
        self._devices, self._shares = devices, {each.owner: each.memory_bytes for each in shares}
        self._kind = devices[0].kind.upper() if devices else "GPU"
        self._now, self._uptime, self._boot_time = time.time(), system.uptime(), system.boot_time()
        self._user_name = cache(system.user_name)

    def waiter(self, waiter: Waiter) -> ListedRun:
        job, process = waiter.as_job(self._kind, self._boot_time), waiter.process()
        seconds = self._uptime - waiter.since_boot
        return self._listed(job, process, process, seconds, waiter.asked_for(self._kind))

    def claim(self, owner: ClaimOwner, ids: Sequence[str]) -> ListedRun:
        given = named(each for each in self._devices if each.id in ids)
        if owner in self._shares:
            given = f"{units.size(self._shares[owner])} of {given}"
        process = system.stat(owner.pid)
        if process and owner.is_process(process):
            name = secrets.hide(process.name)
            job = Job(tree_id(owner.pid, owner.start_ticks), "process", name)
            runner, began = system.stat(process.parent), process.started_after_boot
        else:
            job = unseen_claim(owner)
            # Only Linux has claims that cannot be seen, and it counts hundredths from the boot.
            process, runner, began = None, None, owner.start_ticks / 100
        job = replace(job, assigned_devices=tuple(ids), started=instant(self._boot_time + began))
        return self._listed(job, process, runner, self._uptime - began, given)

    def _listed(
        self,
        job: Job,
        process: system.Stat | None,
        runner: system.Stat | None,
        seconds: float,
        devices: str,
    ) -> ListedRun:
        """`runner` is its `accmon run`, unless that has been killed."""
        if process and (user_id := system.user_id(process.pid)) is not None:
            words = secrets.hide_in_arguments((runner and system.arguments(runner.pid)) or [])
            job = replace(
                job,
                name=name_of_run(words) or job.name,
                user=self._user_name(user_id),
                pid=process.pid,
                started=instant(self._boot_time + process.started_after_boot),
                command=own_command(words, user_id),
            )
        now = instant(self._now)
        times = {"first_seen": now, "last_seen": now, "duration_seconds": round(max(seconds, 0), 2)}
        return ListedRun(convert(_NO_FIGURES | asdict(job) | times, JobReport), devices)
