"""Runs a whole tick on one thread, because waking another costs more than most lanes' work.

The collector's life is a generator that yields the lanes that are due. A runner does their work
in turn and resumes it. When that takes long, the lanes not yet begun get their own threads after
all, and a new runner carries on, so the one that is stuck holds up nothing.
"""

import signal
import threading
from collections import deque
from collections.abc import Callable, Generator
from contextlib import suppress
from typing import Any, NoReturn

from accmon.system.lanes import Lane, Result

Steps = Generator[list[Lane[Any]], None, Result]

_HEAD_START_SECONDS = 0.1


class Relay:
    def __init__(self, steps: Steps[None]) -> None:
        self._steps = steps
        self._lock = threading.Lock()
        self._baton: deque[Lane[Any]] | None = None

    def run(self) -> NoReturn:
        """Call it before any other thread exists, so that the alarm interrupts none of them."""
        signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGALRM})
        while True:
            threading.Thread(target=self._carry, name="relay", daemon=True).start()
            _drain(self._take_baton(), Lane.dispatch)

    def _take_baton(self) -> deque[Lane[Any]]:
        while True:
            signal.sigwait({signal.SIGALRM})
            with self._lock:
                waiting, self._baton = self._baton, None
            if waiting is not None:
                return waiting

    def _carry(self) -> None:
        for lanes in self._steps:
            waiting = deque([lane for lane in lanes if lane.book()])
            self._baton = waiting
            signal.setitimer(signal.ITIMER_REAL, _HEAD_START_SECONDS)
            _drain(waiting, Lane.run)
            with self._lock:
                if self._baton is not waiting:
                    return
                self._baton = None
                signal.setitimer(signal.ITIMER_REAL, 0)


def _drain(waiting: deque[Lane[Any]], handle: Callable[[Lane[Any]], None]) -> None:
    # Two threads may be taking, and popleft gives each lane to exactly one of them.
    with suppress(IndexError):
        while waiting:
            handle(waiting.popleft())
