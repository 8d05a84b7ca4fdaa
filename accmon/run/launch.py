"""`accmon run` from start to end: claims devices, starts the command, follows it, and sums up.

The command starts before anything slow is imported, and no fault in the watching reaches it.
"""

import os
import shlex
import sys
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, NoReturn

from accmon import log, system
from accmon.errors import NOT_EXECUTABLE, NOT_FOUND, Failure
from accmon.formatting.text import shorten, to_ascii
from accmon.model import secrets
from accmon.model.settings import Followed
from accmon.run.plan import DeviceRequest, RunPlan
from accmon.run.report import ReportFile
from accmon.system.tasks import Failed, Task

if sys.platform == "linux" and system.IS_LINUX:
    from accmon.run import supervisor
else:
    from accmon.run import portable as supervisor  # type: ignore[no-redef, unused-ignore]

if TYPE_CHECKING:
    from accmon.run.queue import Claim
    from accmon.run.tracker import JobTracker

# A pipe that nobody reads, or a dead file system, holds the command's status back no longer.
_SUMMING_UP_SECONDS = 10.0
# Of a limit on CPU time, this much is kept for passing signals on and for the status.
_CPU_SECONDS_KEPT = 0.3
_LONGEST_NAME = 60


class _NotFound(Failure):
    status = NOT_FOUND


class _NotExecutable(Failure):
    status = NOT_EXECUTABLE


def launch(plan: RunPlan, tell: Callable[[str], None]) -> NoReturn:
    """Exits with the command's status. Raises Failure only before the command has started."""
    _Run(plan, tell).to_end()


class _Run:
    def __init__(self, plan: RunPlan, tell: Callable[[str], None]) -> None:
        """Starts the command."""
        self._plan, self._tell = plan, tell
        path = plan.report_path
        try:
            descriptor = supervisor.descriptor_named(path) if path else None
            self._report = ReportFile(path, descriptor) if path else None
            self._claim = claim = self._claim_devices(plan.request) if plan.request else None
            self._began, self._started = time.monotonic(), time.time()
            self._command = supervisor.Supervisor(
                plan.words,
                variables=claim.variables if claim else {},
                on_start=claim.on_start if claim else None,
                kept=() if descriptor is None else (descriptor,),
            )
        except KeyboardInterrupt:
            supervisor.end_as_interrupted()
        self._tracker: JobTracker | None = None

    def to_end(self) -> NoReturn:
        if error := self._command.start_error:
            self._tell(f"cannot run {secrets.hide(self._plan.words[0])}: {error}")
        else:
            self._follow()
        status = self._command.wait(self._on_warning)
        seconds = time.monotonic() - self._began
        if self._claim:
            self._claim.end()
        if self._tracker:
            self._sum_up_in_time(self._tracker, status, seconds)
        self._command.end(status)

    def _claim_devices(self, request: DeviceRequest) -> "Claim | None":
        from accmon.run.chooser import choose_here

        if request.wait:
            _refuse_unless_runnable(self._plan.words[0])
        return choose_here(request, self._plan.settings, "fork", self._tell).claim

    def _follow(self) -> None:
        plan = self._plan
        try:
            from accmon.run.tracker import JobTracker

            program, *arguments = secrets.hide_in_arguments(plan.words)
            name = shorten(shlex.join([os.path.basename(program), *arguments]), _LONGEST_NAME)
            followed = Followed(os.getpid(), self._command.pid, self._started)
            self._tracker = JobTracker(
                followed, name, plan.settings, plan.filters, self._after_update
            )
        except Exception as error:
            log.exception("starting to watch", error)
            self._tell(f"the command runs, but cannot be watched: {error!r}")

    def _after_update(self, tracker: "JobTracker") -> None:
        if supervisor.cpu_seconds_left() < _CPU_SECONDS_KEPT:
            raise Failure("accmon has reached the limit on CPU time")
        if self._report:
            self._report.refresh(lambda: tracker.so_far().account)

    def _on_warning(self) -> None:
        if self._report and self._tracker:
            self._report.keep_current()
            self._tracker.look_now()

    def _sum_up_in_time(self, tracker: "JobTracker", status: int, seconds: float) -> None:
        def sum_up() -> None:
            try:
                self._sum_up(tracker, status, seconds)
            except Exception as error:
                log.exception("summing up", error)
                self._tell(str(error) if isinstance(error, Failure) else f"no summary: {error!r}")

        task = Task("summing up", sum_up)
        task.start()
        if task.wait(_SUMMING_UP_SECONDS) and isinstance(task.outcome, Failed):
            # It got no thread. The report is worth the risk of a wait.
            sum_up()

    def _sum_up(self, tracker: "JobTracker", status: int, seconds: float) -> None:
        job = tracker.finish(seconds, status)
        account = job.account
        if account.verdict != "used" and self._command.has_left_processes():
            account.miss(account.ticks or 1)
            job.unwatched = "it has left processes running, which may yet use a GPU"
        # First the report, since whoever reads stderr may have stopped reading.
        try:
            if self._report:
                self._report.finish(account)
        finally:
            text = tracker.summary_of(job)
            self._tell(to_ascii(text) if self._plan.ascii else text)


def _refuse_unless_runnable(program: str) -> None:
    """A misspelt command must not wait for hours first."""
    import shutil

    if not shutil.which(program):
        exists = shutil.which(program, os.F_OK) or (os.sep in program and os.path.exists(program))
        failure, why = (_NotExecutable, "executable") if exists else (_NotFound, "found")
        raise failure(f"cannot run {secrets.hide(program)}: it is not {why}, so it is not queued")
