"""A queue of events, and the thread that acts on them in order."""

import threading
import time
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Sequence

from accmon import log
from accmon.formatting.words import plural
from accmon.outputs.events import Notice

MOST_WAITING = 1000


class Action(ABC):
    def __init__(self, name: str, complain: Callable[[str], None]) -> None:
        self._name, self._complain = name, complain
        self.has_failed = False
        # Each with the time.monotonic() of its arrival. Only the thread takes any out.
        self._waiting: deque[tuple[float, Notice]] = deque()
        self._unfinished = self._dropped = 0
        self._changed = threading.Condition()
        threading.Thread(target=self._work, daemon=True).start()

    @abstractmethod
    def _act(self) -> None:
        """Take one or more out of `_waiting`. Call `_note_finished` for them, now or later."""

    def submit(self, notices: Sequence[Notice]) -> None:
        """Never waits."""
        now = time.monotonic()
        with self._changed:
            taken = notices[: max(MOST_WAITING - self._unfinished, 0)]
            self._waiting.extend((now, each) for each in taken)
            self._unfinished += len(taken)
            is_first_drop = not self._dropped and len(taken) < len(notices)
            self._dropped += len(notices) - len(taken)
            self._changed.notify_all()
        if is_first_drop:
            self._fail(f"{MOST_WAITING} events are waiting, so further ones are skipped")

    def wait(self, seconds: float | None = None) -> None:
        """Until all that was submitted has finished. Says what had not by then."""
        with self._changed:
            self._changed.wait_for(lambda: not self._unfinished, seconds)
            left = self._unfinished + self._dropped
        if left:
            self._fail(f"not finished for {plural(left, 'event')}")

    def _work(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._waiting)
            try:
                self._act()
            except Exception as error:
                log.exception("acting on an event", error)
                # The exception's own text could hold a secret.
                self._fail(f"unexpected {type(error).__name__}; please report it")
                self._waiting.popleft()
                self._note_finished(1)

    def _note_finished(self, count: int) -> None:
        with self._changed:
            if self._dropped and self._unfinished - count <= MOST_WAITING // 2:
                self._fail(f"skipped {plural(self._dropped, 'event')}")
                self._dropped = 0
            self._unfinished -= count
            self._changed.notify_all()

    def _fail(self, problem: str) -> None:
        self.has_failed = True
        self._warn(problem)

    def _warn(self, problem: str) -> None:
        self._complain(f"{self._name}: {problem}")
