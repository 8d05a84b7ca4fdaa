"""Gives the jobs of our own user's `accmon run` their ends, from the file that each run writes."""

import math
import time
from collections.abc import Iterable, Sequence

from msgspec.structs import replace

from accmon import system
from accmon.collector.processes import ProcessTracker
from accmon.model.job_report import JobReport
from accmon.model.snapshot import Job
from accmon.system import remembered, tasks
from accmon.system.job_ids import lives, tree_id
from accmon.system.run_arguments import run_arguments
from accmon.system.tasks import Task

# A finished job is listed this long, so that a reader that skips snapshots still gets it.
_FINISHED_SECONDS = 10.0
# After its command's end, a run that lives on has this long to write the status.
_STATUS_SECONDS = 15.0
# The file is also read whenever a run's job has gone. This is for those that were never listed.
_POLL_SECONDS = 2.0
# A home directory may be on a server that is down.
_PATIENCE_SECONDS = 0.3


class OwnRuns:
    def __init__(self, processes: ProcessTracker, since: float) -> None:
        """Runs that ended before `since`, in seconds since 1970, are left to `accmon queue`."""
        self._processes, self._reader = processes, remembered.Reader()
        # What the task has read, and `_take_ended` has not taken.
        self._unread: list[remembered.RememberedRun] = []
        self._task = Task("remembered runs", lambda: self._unread.extend(self._reader.new_runs()))
        self._since, self._poll_at = since, time.monotonic() + _POLL_SECONDS
        # The rest are by job id. The pid and the id of the `accmon run` above each, if it has one.
        self._runners: dict[str, tuple[int, str] | None] = {}
        self._listed: dict[str, Job] = {}
        # Until when each that has gone is kept for its status, and each that has one is listed.
        self._kept_until: dict[str, float] = {}
        self._finished: dict[str, tuple[float, Job]] = {}

    def with_ends(self, jobs: Sequence[Job]) -> list[Job]:
        """A run's job stays listed until its status is known, and then a while as finished."""
        now, present = time.monotonic(), {job.id: job for job in jobs}
        gone = [job for id, job in self._listed.items() if id not in present and self._runners[id]]
        # Before the reading, since a run writes and then exits.
        awaited = [job for job in gone if self._may_yet_get_status(job, now)]
        if gone or now >= self._poll_at:
            self._poll_at = now + _POLL_SECONDS
            tasks.run_all([self._task], _PATIENCE_SECONDS)
        self._take_ended(self._listed | _running(jobs))
        if self._task.in_flight:
            awaited = [job for job in gone if now < self._kept_until[job.id]]
        present |= {job.id: _awaiting(job) for job in awaited}
        for id, (until, job) in list(self._finished.items()):
            if until <= now:
                del self._finished[id]
            elif not (id in present and present[id].devices):
                # Until now its command, or what that had left running, was on a device.
                self._finished[id], present[id] = (min(until, now + _FINISHED_SECONDS), job), job
        self._listed = _running(present.values())
        self._runners = {
            id: self._runners[id] if id in self._runners else self._runner_of(job)
            for id, job in self._listed.items()
        }
        self._kept_until = {job.id: self._kept_until[job.id] for job in awaited}
        return list(present.values())

    def _runner_of(self, job: Job) -> tuple[int, str] | None:
        leader = self._processes.get(job.pid) if job.kind == "process" and job.pid else None
        parent = leader.ancestors[0] if leader and leader.ancestors else None
        if parent and parent.uid == system.own_user_id() and run_arguments(parent.arguments):
            return parent.stat.pid, tree_id(parent.stat.pid, parent.stat.start_ticks)
        return None

    def _may_yet_get_status(self, job: Job, now: float) -> bool:
        if job.id not in self._kept_until or (job.pid and lives(job.pid, job.id)):
            self._kept_until[job.id] = now + _STATUS_SECONDS
        runner = self._runners[job.id]
        return runner is not None and lives(*runner) and now < self._kept_until[job.id]

    def _take_ended(self, listed: dict[str, Job]) -> None:
        while self._unread:
            run = self._unread.pop()
            job = run.job
            if job.state == "finished" and (job.id in listed or run.ended >= self._since):
                self._finished[job.id] = math.inf, _finished(job, listed.get(job.id))


def _awaiting(job: Job) -> Job:
    """These last ticks would lower the mean of a job that has worked to its end."""
    missing = {"verdict": "gone"} if job.devices else job.missing
    return replace(job, devices=(), assigned_devices=None, missing=missing)


def _running(jobs: Iterable[Job]) -> dict[str, Job]:
    return {job.id: job for job in jobs if job.state == "running"}


def _finished(run: JobReport, listed: Job | None) -> Job:
    unseen = Job(run.id, "process", run.name, None, run.application, run.user, run.pid, run.started)
    return replace(
        listed or unseen,
        state="finished",
        detail=run.detail,
        elapsed_seconds=run.duration_seconds,
        exit_status=run.exit_status,
        exit_signal=run.exit_signal,
        command=run.command,
        assigned_devices=run.assigned_devices,
        devices=(),
        missing={},
    )
