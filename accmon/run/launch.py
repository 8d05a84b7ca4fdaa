"""`accmon run` from start to end: claims devices, starts the command, follows it, and sums up.

The command starts before anything slow is imported, and no fault in the watching reaches it.
"""

import os
import shlex
import signal
import sys
import time
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, NoReturn

from msgspec.structs import replace

from accmon import log, system
from accmon.errors import NOT_EXECUTABLE, NOT_FOUND, Failure
from accmon.formatting.text import shorten, shorten_middle, to_ascii
from accmon.model import secrets
from accmon.model.settings import Followed
from accmon.model.snapshot import Job
from accmon.run.plan import Cancelled, DeviceRequest, RunPlan
from accmon.run.report import ReportFile
from accmon.system.tasks import Failed, Task

if sys.platform == "linux" and system.IS_LINUX:
    from accmon.run import supervisor
else:
    from accmon.run import portable as supervisor  # type: ignore[no-redef, unused-ignore]

if TYPE_CHECKING:
    from accmon.run.ending import Ending
    from accmon.run.queue import Claim
    from accmon.run.tracker import JobTracker, TrackedJob

# A pipe that nobody reads, or a dead file system, holds the command's status back no longer.
_STEP_SECONDS = 10.0
# Enough for a second try after no answer. After Ctrl-C, somebody waits at the terminal.
_NOTIFY_SECONDS, _INTERRUPTED_NOTIFY_SECONDS = 15.0, 3.0
_ENDING_SECONDS = _NOTIFY_SECONDS + 5
# Of a limit on CPU time, this much is kept for passing signals on and for the status.
_CPU_SECONDS_KEPT = 0.3
_LONGEST_NAME, _LONGEST_CAUSE = 60, 300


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
        self._tracker: JobTracker | None = None
        self._claim: Claim | None = None
        # The ids of the devices that were claimed.
        self._given: tuple[str, ...] | None = None
        self._is_start_remembered = False
        path = plan.report_path
        try:
            descriptor = supervisor.descriptor_named(path) if path else None
            self._report = ReportFile(path, descriptor) if path else None
            if plan.request:
                self._claim_devices(plan.request)
            self._began, self._started = time.monotonic(), time.time()
            self._command = supervisor.Supervisor(
                plan.words,
                variables=self._claim.variables if self._claim else {},
                on_start=self._claim.on_start if self._claim else None,
                kept=() if descriptor is None else (descriptor,),
            )
        except KeyboardInterrupt:
            supervisor.end_as_interrupted()

    def to_end(self) -> NoReturn:
        if error := self._command.start_error:
            error = f"cannot run {secrets.hide(self._plan.words[0])}: {error}"
            self._tell(error)
        else:
            self._follow()
        status = self._command.wait(self._on_warning)
        seconds = time.monotonic() - self._began
        if self._claim:
            self._claim.end()
        self._in_parallel(lambda: self._sum_up(status, seconds, error), seconds=_ENDING_SECONDS)
        self._command.end(status)

    def _claim_devices(self, request: DeviceRequest) -> None:
        from accmon.run.chooser import choose_here

        self._started = time.time()
        try:
            if request.wait:
                _refuse_unless_runnable(self._plan.words[0])
            choice = choose_here(request, self._plan.settings, "fork", self._tell)
        except KeyboardInterrupt:
            self._end_unstarted(request, None, signal.SIGINT, None)
            raise
        except Cancelled as cancelled:
            self._end_unstarted(request, None, cancelled.by, None)
            raise
        except Failure as failure:
            self._end_unstarted(request, failure.status, None, str(failure))
            raise
        self._claim, self._given = choice.claim, tuple(each.id for each in choice.devices)

    def _job(self, pid: int | None) -> Job:
        """What is known of it without watching. `pid` is None for a command that never started."""
        from accmon.system.command_lines import unwrapped
        from accmon.system.job_ids import id_of
        from accmon.system.run_arguments import command_text

        plan = self._plan
        words = secrets.hide_in_arguments(plan.words)
        # Wrappers must not push the script out of sight.
        program, *arguments = unwrapped(words) if len(shlex.join(words)) > _LONGEST_NAME else words
        # The runs of a sweep mostly differ in their last arguments.
        line = shorten_middle(shlex.join([os.path.basename(program), *arguments]), _LONGEST_NAME)
        job = Job(id_of(pid or os.getpid()), "process", plan.name or line, None, plan.name, pid=pid)
        return replace(job, assigned_devices=self._given, command=command_text(words))

    @property
    def _ending(self) -> "Ending":
        from accmon.run.ending import Ending

        return Ending(self._plan, self._tell)

    # While the command runs

    def _follow(self) -> None:
        plan = self._plan
        try:
            # Before the slow import, by the end of which the command may be gone.
            job = self._job(self._command.pid)
            from accmon.run.tracker import JobTracker

            followed = Followed(os.getpid(), self._command.pid, self._started)
            self._tracker = JobTracker(
                followed, job, plan.settings, plan.filters, self._after_update
            )
        except Exception as error:
            log.exception("starting to watch", error)
            self._tell(f"the command runs, but cannot be watched: {error!r}")

    def _after_update(self, tracker: "JobTracker") -> None:
        if supervisor.cpu_seconds_left() < _CPU_SECONDS_KEPT:
            raise Failure("accmon has reached the limit on CPU time")
        if self._report:
            self._report.refresh(tracker.so_far)
        if not self._is_start_remembered:
            self._is_start_remembered = True
            self._ending.remember_start(tracker.job, self._started)

    def _on_warning(self) -> None:
        if self._report and self._tracker:
            self._report.keep_current()
            self._tracker.look_now()

    # At the end

    def _sum_up(self, status: int, seconds: float, start_error: str | None) -> None:
        by = _signal_name(self._command.ending_signal)
        if (tracker := self._tracker) is None:
            job = self._job(None if start_error else self._command.pid)
            self._publish(_unwatched(job, self._started, status, by, start_error), True)
            return
        tracked = tracker.finish(seconds, status, by)
        account = tracked.account
        if account.verdict != "used" and self._command.has_left_processes():
            account.miss(account.ticks or 1)
            tracked.unwatched = "it has left processes running, which may yet use a GPU"
        self._publish(tracked, True, lambda: self._print_summary(tracker, tracked))

    def _print_summary(self, tracker: "JobTracker", tracked: "TrackedJob") -> None:
        # First the report, since whoever reads stderr may have stopped reading.
        try:
            if self._report:
                self._report.finish(tracked)
        finally:
            text = tracker.summary_of(tracked)
            self._tell(to_ascii(text) if self._plan.ascii else text)

    def _end_unstarted(
        self, request: DeviceRequest, status: int | None, by: int | None, cause: str | None
    ) -> None:
        """A refusal with no wait is not remembered: a script may ask again every second."""
        if request.wait or self._plan.notify:
            job = self._job(None)
            self._publish(
                _unwatched(job, self._started, status, _signal_name(by), cause), request.wait
            )

    def _publish(self, tracked: "TrackedJob", remembers: bool, *more: Callable[[], None]) -> None:
        steps = [*more]
        if remembers:
            steps.append(lambda: self._ending.remember(tracked))
        if self._plan.notify:
            is_interrupted = tracked.account.job.exit_signal == "SIGINT"
            patience = _INTERRUPTED_NOTIFY_SECONDS if is_interrupted else _NOTIFY_SECONDS
            steps.append(lambda: self._ending.notify(tracked, patience))
        self._in_parallel(
            *steps, seconds=_NOTIFY_SECONDS + 1 if self._plan.notify else _STEP_SECONDS
        )

    def _in_parallel(self, *steps: Callable[[], None], seconds: float) -> None:
        """Runs the steps in parallel, and waits for them for at most `seconds`."""

        def attempt(step: Callable[[], None]) -> None:
            try:
                step()
            except Exception as error:
                log.exception("summing up", error)
                self._tell(str(error) if isinstance(error, Failure) else f"no summary: {error!r}")

        deadline = time.monotonic() + seconds
        tasks = [Task("summing up", partial(attempt, step)) for step in steps]
        for task in tasks:
            task.start()
        for task, step in zip(tasks, steps, strict=True):
            if task.wait(max(deadline - time.monotonic(), 0)) and isinstance(task.outcome, Failed):
                # It got no thread. The report is worth the risk of a wait.
                attempt(step)


def _unwatched(
    job: Job, started: float, status: int | None, by: str | None, cause: str | None
) -> "TrackedJob":
    from accmon.run.tracker import TrackedJob

    job = replace(job, state="finished", exit_status=status, exit_signal=by)
    tracked = TrackedJob.never_watched(job, started, time.time() - started)
    tracked.cause = cause and shorten(" ".join(cause.split()), _LONGEST_CAUSE)
    return tracked


def _signal_name(number: int | None) -> str | None:
    """Real-time signals have only their numbers."""
    names = {each.value: each.name for each in signal.Signals}
    return names.get(number, f"signal {number}") if number else None


def _refuse_unless_runnable(program: str) -> None:
    """A misspelt command must not wait for hours first."""
    import shutil

    if not shutil.which(program):
        exists = shutil.which(program, os.F_OK) or (os.sep in program and os.path.exists(program))
        failure, why = (_NotExecutable, "executable") if exists else (_NotFound, "found")
        raise failure(f"cannot queue {secrets.hide(program)}: it is not {why}")
