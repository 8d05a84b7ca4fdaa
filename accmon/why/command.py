"""`accmon why -- COMMAND`: starts it as `run` does, and watches it once it is at work.

No fault in the watching reaches the command. Once it has been watched at work, nothing is read.
"""

import math
import os
import shlex
import sys
import threading
import time
from collections.abc import Callable
from contextlib import closing
from typing import TYPE_CHECKING, NoReturn

from msgspec.structs import replace

from accmon import log, system
from accmon.errors import Failure
from accmon.formatting.text import shorten
from accmon.model import secrets
from accmon.model.filters import Filters
from accmon.model.settings import Followed, Settings
from accmon.system.tasks import Failed, Task

if sys.platform == "linux" and system.IS_LINUX:
    from accmon.run import supervisor
    from accmon.run.ancestor import Ancestor
    from accmon.system.linux.scheduling import ptrace_scope
else:
    from accmon.run import portable as supervisor  # type: ignore[no-redef, unused-ignore]

if TYPE_CHECKING:
    from accmon.model.snapshot import Job, Snapshot
    from accmon.sources.local import LocalSource
    from accmon.why.answer import Answer
    from accmon.why.sampler import Runner

# Its first seconds on a device go to loading its model, and to its first batch.
_WARM_UP_SECONDS = 5.0
# A job that hangs from its start never gets to work. Compiling may take about this long.
_PATIENCE_SECONDS = 60.0
# A command on no device has hung if it uses under this share of a core for half of that time.
_HUNG_CORES = 0.03
# A pipe that nobody reads holds the command's status back no longer.
_ENDING_SECONDS = 5.0
# Of a limit on CPU time, this much is kept for the answer and for the status.
_CPU_SECONDS_KEPT = 0.5
_POLL_SECONDS = 0.25
_LONGEST_NAME = 40


def launch(
    words: list[str],
    settings: Settings,
    seconds: float,
    tell: Callable[[str], None],
    show: Callable[["Answer"], None],
    at_end: Callable[[list["Answer"]], None] | None,
) -> NoReturn:
    """Exits with the command's status. `at_end` may write to stdout, after the command has."""
    started, kept = time.time(), (1,) if at_end else ()
    below: tuple[Runner, int] | None = None
    if sys.platform == "linux" and system.IS_LINUX and ptrace_scope() == 1:
        ancestor = Ancestor()
        command = supervisor.Supervisor(words, {}, None, kept, ancestor)
        below = (ancestor, ancestor.parent_pid) if ancestor.pid else None
    else:
        command = supervisor.Supervisor(words, {}, None, kept)
    watcher = _Watcher(words, seconds, tell, show, below)
    if command.start_error:
        tell(f"cannot run {secrets.hide(words[0])}: {command.start_error}")
    else:
        watcher.start(settings, Followed(os.getpid(), command.pid, started))
    status = command.wait(lambda: None)
    ending = Task("ending the watching", lambda: watcher.end(at_end))
    ending.start()
    ending.wait(_ENDING_SECONDS)
    command.end(status)


class _Watcher:
    def __init__(
        self,
        words: list[str],
        seconds: float,
        tell: Callable[[str], None],
        show: Callable[["Answer"], None],
        below: "tuple[Runner, int] | None",
    ) -> None:
        self._words, self._seconds, self._below = words, seconds, below
        self._tell, self._show = tell, show
        self._has_ended = threading.Event()
        self._answers: list[Answer] = []
        # When it was last measured, and the command's CPU seconds by then.
        self._cpu_used = time.monotonic(), 0.0
        self._task = Task("watching the command", self._watch)

    def start(self, settings: Settings, followed: Followed) -> None:
        self._pid = followed.leader
        try:
            from accmon.sources.local import LocalSource

            self._source = LocalSource(replace(settings, followed=followed), "fork")
        except Exception as error:
            self._give_up(error)
        else:
            self._task.start()
            if not self._task.in_flight and isinstance(failed := self._task.outcome, Failed):
                self._tell(f"the command runs, but its watching {failed.what_happened}")

    def end(self, at_end: Callable[[list["Answer"]], None] | None) -> None:
        self._has_ended.set()
        self._task.wait(_ENDING_SECONDS - 1)
        if at_end:
            at_end(self._answers)

    def _is_stopped(self) -> bool:
        return self._has_ended.is_set() or supervisor.cpu_seconds_left() < _CPU_SECONDS_KEPT

    def _give_up(self, error: Exception) -> None:
        log.exception("watching the command", error)
        is_explained = isinstance(error, Failure)
        self._tell(str(error) if is_explained else f"the command cannot be watched: {error!r}")

    def _watch(self) -> None:
        try:
            with closing(self._source) as source:
                self._answer(*self._wait_for_work(source))
        except Exception as error:
            self._give_up(error)

    def _answer(self, job: "Job", snapshot: "Snapshot") -> None:
        from accmon.why.watch import Watch

        job = replace(job, name=self._name())
        watch = Watch([job], snapshot, lambda timeout: self._source.receive(timeout).snapshots)
        # An ancestor can become py-spy only once, and no other py-spy would be allowed.
        with_stacks = not (self._below and self._answers)
        self._answers = watch.answers(self._seconds, self._is_stopped, with_stacks, self._below)
        self._show(self._answers[0])

    def _has_hung(self) -> bool:
        """Whether its processes used next to no CPU over the last period that was measured."""
        from accmon.why.processes import ProcessTree

        now, (then, before) = time.monotonic(), self._cpu_used
        if now - then < _PATIENCE_SECONDS / 2:
            return False
        stats = filter(None, map(system.stat, ProcessTree().family([self._pid])))
        used = sum(each.cpu_seconds for each in stats)
        self._cpu_used = now, used
        return 0 <= used - before < _HUNG_CORES * (now - then)

    def _wait_for_work(self, source: "LocalSource") -> "tuple[Job, Snapshot]":
        """Wait until it works on a device. Raises Failure if it ends first.

        If it hangs before it opens one, say where, and wait on.
        """
        from accmon.accounts.host_accounts import HostAccounts
        from accmon.run.summary import why_none_was_read

        accounts, problem = HostAccounts(with_profiles=False), None
        opened = worked = 0.0
        remind_at = time.monotonic() + _PATIENCE_SECONDS
        while not self._is_stopped():
            for snapshot in map(accounts.add, source.receive(_POLL_SECONDS).snapshots):
                problem = why_none_was_read(snapshot, Filters())
                job = next((each for each in snapshot.jobs if each.pid == self._pid), None)
                if not job:
                    continue
                if not (usage := accounts.usages[job.id]).opened:
                    if not (problem or self._answers) and self._has_hung():
                        self._answer(job, snapshot)
                    continue
                opened += accounts.last_seconds
                # Where its work cannot be measured, there is nothing more to wait for.
                if usage.peak != 0:
                    worked += accounts.last_seconds
                if (
                    worked >= min(self._seconds / 2, _WARM_UP_SECONDS)
                    or opened >= _PATIENCE_SECONDS
                ):
                    return job, snapshot
            if not opened and time.monotonic() >= remind_at:
                remind_at = math.inf
                self._tell(problem or "still waiting for the command to open a GPU")
        if not self._has_ended.is_set():
            raise Failure("accmon has reached the limit on CPU time")
        what = "had worked on a GPU for a few seconds" if opened else "was seen on a GPU"
        lack = "" if self._answers else ", so there is no answer"
        raise Failure(problem or f"{self._name()} ended before it {what}{lack}")

    def _name(self) -> str:
        program, *arguments = secrets.hide_in_arguments(self._words)
        return shorten(shlex.join([os.path.basename(program), *arguments]), _LONGEST_NAME)
