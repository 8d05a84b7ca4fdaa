"""Remembers a run for `accmon queue`, and sends the message of `--notify`."""

import os
import time
from collections.abc import Callable

from msgspec.structs import replace

from accmon import log, system
from accmon.accounts.events import end_event
from accmon.formatting.commands import differences
from accmon.formatting.text import shorten, shorten_middle
from accmon.model import secrets
from accmon.model.job_report import JobReport
from accmon.model.snapshot import Job, status_snapshot
from accmon.run.plan import RunPlan
from accmon.run.tracker import TrackedJob
from accmon.system import remembered
from accmon.system.command_lines import arguments_of, unwrapped
from accmon.system.job_names import job_name
from accmon.system.run_arguments import command_text

# Arguments up to the first length are sent whole: which of them will differ from a later run's is
# not yet known.
_FEW_ARGUMENTS, _MOST_ARGUMENTS = 80, 200
# Runs that started within this time of each other may be of one sweep.
_SWEEP_SECONDS = 86_400


class Ending:
    def __init__(self, plan: RunPlan, tell: Callable[[str], None]) -> None:
        self._plan, self._tell = plan, tell
        self._words = secrets.hide_in_arguments(plan.words)
        self._command = command_text(self._words)
        # As everybody sees it, and so without its arguments.
        self._name = plan.name or shorten(job_name(self._words), 256)

    def remember_start(self, job: Job, started: float) -> None:
        """Notes the start, without figures, in case accmon is killed before the run ends."""
        self.remember(TrackedJob.never_watched(job, started, 0.0))

    def remember(self, tracked: TrackedJob) -> None:
        job = self._report_of(tracked)
        try:
            remembered.remember(job)
        except OSError as error:
            log.exception("remembering the run", error)
            if job.state == "finished":
                folder = system.state_folder()
                self._tell(f"this run is not remembered in {folder}: {error.strerror}")

    def notify(self, tracked: TrackedJob, seconds: float) -> None:
        """Returns once every webhook has the message, or after `seconds`."""
        # Its HTTP client is slow to import.
        from accmon.output.events import notice_of
        from accmon.output.notify import notifiers

        deadline = time.monotonic() + seconds
        snapshot = tracked.latest or status_snapshot(system.host_name(), "starting", "", 1.0)
        event = end_event(snapshot, self._report_of(tracked), self._telling_arguments())
        notice = notice_of(event._replace(time=time.time()), snapshot.simulated)
        senders = notifiers(self._plan.notify, self._tell)
        for each in senders:
            each.submit([notice])
        for each in senders:
            each.wait(deadline - time.monotonic())

    def _report_of(self, tracked: TrackedJob) -> JobReport:
        return replace(JobReport(**tracked.record()), name=self._name)

    def _telling_arguments(self) -> str:
        whole = " ".join(arguments_of(unwrapped(self._words)))
        if len(whole) > _FEW_ARGUMENTS:
            whole = differences([self._command, *self._siblings()])[self._command] or whole
        return shorten_middle(whole, _MOST_ARGUMENTS)

    def _siblings(self) -> list[str]:
        try:
            runs = remembered.runs()
        except OSError as error:
            log.exception("reading the remembered runs", error)
            return []
        since = time.time() - _SWEEP_SECONDS
        return [
            each.job.command
            for each in runs
            if each.job.command
            and each.job.name == self._name
            and each.runner_pid != os.getpid()
            and (each.job.state != "finished" or each.ended >= since)
        ]
