"""Gives the jobs of our own user's `accmon run` their ends, from the file that each run writes."""

import math
import time
from collections.abc import Iterable, Sequence

from msgspec.structs import replace

from accmon.model.job_report import JobReport
from accmon.model.snapshot import Job
from accmon.system import remembered, tasks
from accmon.system.tasks import Failed, Task

# As long as a finished job is listed, so that a reader that skips snapshots still gets it.
_FINISHED_SECONDS = 10.0
# The file is also read whenever a job has gone. This is for the runs that were never listed.
_POLL_SECONDS = 2.0
# A home directory may be on a server that is down.
_PATIENCE_SECONDS = 0.3


class OwnRuns:
    def __init__(self, earlier: Sequence[Job]) -> None:
        """`earlier` are the jobs of a collector that has crashed."""
        self._reader = remembered.Reader()
        self._task = Task("remembered runs", self._read)
        self._began, self._poll_at = time.time(), time.monotonic() + _POLL_SECONDS
        # By job id. The task fills the last two.
        self._listed = _running(earlier)
        self._finished: dict[str, tuple[float, Job]] = {}
        self._running: set[str] = set()
        self._ended: list[remembered.RememberedRun] = []

    def with_ends(self, jobs: Sequence[Job]) -> list[Job]:
        """A run's job stays listed until its status is known, and then a while as finished."""
        now, present = time.monotonic(), {job.id: job for job in jobs}
        gone = [job for id, job in self._listed.items() if id not in present]
        if gone or now >= self._poll_at:
            self._poll_at = now + _POLL_SECONDS
            tasks.run_all([self._task], _PATIENCE_SECONDS if not self._task.in_flight else 0)
        self._finished = {id: each for id, each in self._finished.items() if each[0] > now}
        self._take_ended(self._listed | _running(jobs))
        if not isinstance(self._task.outcome, Failed):
            held = (job for job in gone if job.id in self._running)
            present |= {job.id: replace(job, devices=(), assigned_devices=None) for job in held}
        for id, (_, job) in self._finished.items():
            if id in present and present[id].devices:
                # Its command has left processes there, so its end waits for theirs.
                self._finished[id] = math.inf, job
            else:
                self._finished[id] = min(self._finished[id][0], now + _FINISHED_SECONDS), job
                present[id] = job
        self._listed = _running(present.values())
        return list(present.values())

    def _read(self) -> None:
        self._ended += [run for run in self._reader.news() if run.job.state == "finished"]
        self._running = {run.job.id for run in self._reader.running.values()}

    def _take_ended(self, listed: dict[str, Job]) -> None:
        if self._task.in_flight:
            return
        ended, self._ended = self._ended, []
        for run in ended:
            job = run.job
            is_news = (job.exit_status is not None or job.exit_signal) and run.ended >= self._began
            if job.id in listed or is_news:
                self._finished[job.id] = math.inf, _finished(job, listed.get(job.id))


def _running(jobs: Iterable[Job]) -> dict[str, Job]:
    return {job.id: job for job in jobs if job.state == "running"}


def _finished(run: JobReport, listed: Job | None) -> Job:
    unseen = Job(run.id, "process", run.name, None, run.application, run.user, run.pid, run.started)
    has_status = run.exit_status is not None
    return replace(
        listed or unseen,
        state="finished",
        detail=run.detail,
        elapsed_seconds=run.duration_seconds if has_status else None,
        exit_status=run.exit_status,
        exit_signal=run.exit_signal,
        assigned_devices=run.assigned_devices,
        devices=(),
        missing={},
    )
