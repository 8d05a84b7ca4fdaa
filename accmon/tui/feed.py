"""Reads a source on a thread of its own, so that no key ever waits for it."""

import threading
from collections.abc import Callable

from accmon.accounts.watch import Watch
from accmon.errors import Failure
from accmon.model.snapshot import Snapshot
from accmon.sources.base import Source

Batch = tuple[list[Watch], list[Snapshot]]

# While the terminal is stalled, the source is left to wait instead of filling memory.
_MOST_WAITING = 256


class Feed:
    def __init__(self, source: Source, past: Callable[[], list[Watch]]) -> None:
        self._source, self._past = source, past
        source.keeps_history = True
        self._changed = threading.Condition()
        self._batches: list[Batch] = []
        self._paused = self._stopped = False
        self._thread = threading.Thread(target=self._run, name="feed", daemon=True)
        self.failure: Failure | None = None

    def start(self, notify: Callable[[], None]) -> None:
        """`notify` is called, from the thread, when there is something new to take."""
        self._notify = notify
        self._thread.start()

    def take(self) -> list[Batch]:
        with self._changed:
            batches, self._batches = self._batches, []
            self._changed.notify()
        return batches

    def set_paused(self, paused: bool) -> None:
        with self._changed:
            self._paused = paused
            self._changed.notify()
        self._source.interrupt()

    def stop(self) -> None:
        self._stopped = True
        self.set_paused(False)
        if self._thread.is_alive():
            self._thread.join(0.7)

    def _run(self) -> None:
        try:
            watches = self._past()
            while not self._stopped:
                if self._paused:
                    self._source.pause()
                    self._wait_until(lambda: not self._paused)
                elif len(self._batches) >= _MOST_WAITING:
                    self._wait_until(lambda: self._paused or not self._batches)
                else:
                    update = self._source.receive(2.0)
                    self._deliver(([*watches, *update.restored], list(update.snapshots)))
                    watches = []
        except Exception as error:
            self.failure = error if isinstance(error, Failure) else Failure(f"unexpected {error!r}")
            self._notify()

    def _wait_until(self, condition: Callable[[], bool]) -> None:
        with self._changed:
            self._changed.wait_for(lambda: self._stopped or condition())

    def _deliver(self, batch: Batch) -> None:
        # An empty batch still lets a replay's position move on.
        if not any(batch) and self._source.playback is None:
            return
        with self._changed:
            first = not self._batches
            self._batches.append(batch)
        if first and not self._stopped:
            self._notify()
