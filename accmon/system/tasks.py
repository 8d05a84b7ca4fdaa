"""Runs calls that may never return. This is accmon's one way to put a deadline on work.

The threads are daemons, because concurrent.futures would wait for a stuck call at exit.
"""

import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import cache
from queue import Empty, SimpleQueue
from types import FunctionType
from typing import Generic, TypeVar

from msgspec import Struct

from accmon import log

Value = TypeVar("Value", covariant=True)

# Work that makes no progress for this long counts as hung. A shorter delay is a busy driver.
HUNG_SECONDS = 2.0
# After this long without progress, the tasks that are queued behind one get further threads.
_BLOCKED_SECONDS = 0.25
_MOST_IDLE_THREADS = 4
# The file name of the stack frame that names a task in a crash report.
CRASH_FRAME_FILE = "<task>"


# A job for a thread. It returns what announces its end, to be called once the thread is idle again.
_Job = Callable[[], Callable[[], None]]

_idle_threads: list[SimpleQueue[_Job]] = []
_running = threading.local()
_barred_until: dict[str, float] = {}


class Failed(Struct, frozen=True):
    """Why a task has no result."""

    # "timeout" or "error", as a reason in `missing`.
    reason: str
    # Completes a sentence such as "Reading it ...".
    what_happened: str
    crashed: bool = False


class Task(Generic[Value]):
    """Work that can be run again and again, but never while its last run is still in flight."""

    def __init__(self, name: str, work: Callable[[], Value]) -> None:
        self.name = name
        # Readings of time.monotonic(). `_progress_at` is None until the work has begun.
        self.started_at = 0.0
        self._progress_at: float | None = None
        self.duration = 0.0
        self.step = ""
        self._work = work
        self._outcome: Value | Failed = Failed("pending", "has not begun")
        self._is_idle = threading.Event()
        self._is_idle.set()

    @property
    def in_flight(self) -> bool:
        return not self._is_idle.is_set()

    @property
    def stalled_seconds(self) -> float:
        progress_at = self._progress_at
        return time.monotonic() - progress_at if self.in_flight and progress_at else 0.0

    @property
    def outcome(self) -> Value | Failed:
        """Of the latest run."""
        if self.in_flight:
            return Failed("timeout", f"has not answered for {self.stalled_seconds:.0f} s")
        return self._outcome

    def start(self) -> None:
        """Run it in the background, unless it is in flight."""
        if self._try_reserve() and not _in_background(self._run_as_job):
            self._fail_for_lack_of_thread()

    def wait(self, seconds: float) -> bool:
        """Whether it has finished by then. A task that waits so is not hung itself."""
        deadline = time.monotonic() + seconds
        while True:
            has_finished = self._is_idle.wait(
                min(deadline - time.monotonic(), _BLOCKED_SECONDS / 2)
            )
            note_progress("waiting")
            if has_finished or time.monotonic() >= deadline:
                return has_finished

    def _try_reserve(self) -> bool:
        if self.in_flight:
            return False
        self.started_at, self._progress_at = time.monotonic(), None
        self._is_idle.clear()
        return True

    def _fail_for_lack_of_thread(self) -> None:
        """Ends a run that was reserved and never began, so that it can be tried again."""
        self._outcome = Failed("error", "got no thread, since the limit (ulimit -u) is reached")
        self._is_idle.set()

    def _run_as_job(self) -> Callable[[], None]:
        began = self._progress_at = time.monotonic()
        _running.task = self
        try:
            if began < _barred_until.get(self.name, 0):
                self._outcome = Failed("error", "crashed", crashed=True)
            else:
                self._outcome = _caller_named(self.name)(self._work)
        except Exception as error:
            log.exception(self.name, error)
            self._outcome = Failed("error", f"failed with {error!r}")
        self.duration = time.monotonic() - began
        return self._is_idle.set


def run_all(tasks: Iterable[Task[object]], patience: float = HUNG_SECONDS) -> None:
    """Returns once each task has finished, or has made no progress for `patience` seconds.

    The tasks take turns on one thread, since clusters limit threads and a driver's lock would
    serialise them anyway. Whenever all that are running are blocked, the threads double.
    Those that get no thread within `patience` fail.
    """
    reserved = [task for task in tasks if task._try_reserve()]
    if not reserved:
        return
    queued, threads = deque(reserved), 0
    give_up_at = time.monotonic() + patience
    ended_threads: SimpleQueue[None] = SimpleQueue()

    def run_queued() -> Callable[[], None]:
        while task := _next_of(queued):
            announce_end = task._run_as_job()
            announce_end()
        return lambda: ended_threads.put(None)

    while not _are_settled(reserved, patience):
        blocked = sum(1 for task in reserved if task.stalled_seconds >= _BLOCKED_SECONDS)
        if not queued or blocked < threads:
            give_up_at = time.monotonic() + patience
        else:
            wanted = min(max(threads, 1), len(queued))
            threads += sum(_in_background(run_queued) for _ in range(wanted))
            while blocked >= threads and time.monotonic() >= give_up_at and queued:
                if task := _next_of(queued):
                    task._fail_for_lack_of_thread()
        with suppress(Empty):
            ended_threads.get(timeout=_BLOCKED_SECONDS / 5)
        note_progress("waiting")
    for task in reserved:
        if task.in_flight:
            log.note(f"{task.name}: no progress for {task.stalled_seconds:.1f} s in {task.step}")


def run(name: str, work: Callable[[], Value], patience: float = HUNG_SECONDS) -> Value | Failed:
    """One call, once."""
    task = Task(name, work)
    run_all([task], patience)
    return task.outcome


def bar(until_by_name: dict[str, float]) -> None:
    """Tasks with these names crashed an earlier process, and are not run before those times."""
    _barred_until.update(until_by_name)


def note_progress(next_step: str) -> float:
    """For work of many calls, before each: it may be slow, but it is not hung. Returns the time."""
    now = time.monotonic()
    if task := getattr(_running, "task", None):
        task._progress_at, task.step = now, next_step
    return now


def _next_of(queued: deque[Task[object]]) -> Task[object] | None:
    try:
        return queued.popleft()
    except IndexError:
        return None


def _are_settled(tasks: Sequence[Task[object]], patience: float) -> bool:
    return all(not task.in_flight or task.stalled_seconds >= patience for task in tasks)


def _in_background(job: _Job) -> bool:
    """False where no thread can be started, as under a cluster's limit."""
    try:
        inbox = _idle_threads.pop()
    except IndexError:
        inbox = SimpleQueue()
        try:
            threading.Thread(target=_serve, args=(inbox,), daemon=True).start()
        except RuntimeError as error:
            log.exception("starting a thread", error)
            return False
    inbox.put(job)
    return True


def _serve(inbox: SimpleQueue[_Job]) -> None:
    stays = True
    while stays:
        announce_end = inbox.get()()
        if stays := len(_idle_threads) < _MOST_IDLE_THREADS:
            _idle_threads.append(inbox)
        announce_end()


def _call(work: Callable[[], Value]) -> Value:
    return work()


@cache
def _caller_named(name: str) -> Callable[[Callable[[], Value]], Value]:
    """After a segfault, its frame in faulthandler's report tells which task was running."""
    return FunctionType(_call.__code__.replace(co_filename=CRASH_FRAME_FILE, co_name=name), {})
