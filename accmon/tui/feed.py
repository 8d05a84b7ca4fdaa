"""Waits for a source on a thread of its own, so that no key ever waits for it."""

import threading
from collections.abc import Callable
from dataclasses import dataclass

from textual.message import Message

from accmon.accounts.watch import Watch
from accmon.sources.base import Source, Update

# While the terminal is stalled, the source is left to wait instead of filling memory.
_MOST_UNACKNOWLEDGED = 256
_RECEIVE_SECONDS = 2.0
_STOP_SECONDS = 0.7

# Gives what is known from before the source began. Its argument shows the user a warning.
PastLoader = Callable[[Callable[[str], None]], list[Watch]]


class Feed:
    @dataclass
    class Received(Message):
        update: Update

    @dataclass
    class Warned(Message):
        text: str

    @dataclass
    class Failed(Message):
        error: Exception

    def __init__(
        self,
        source: Source,
        load_past: PastLoader | None,
        post: Callable[[Message], object],
    ) -> None:
        self._source, self._load_past, self._post = source, load_past, post
        self._free_slots = threading.Semaphore(_MOST_UNACKNOWLEDGED)
        self._unpaused = threading.Event()
        self._unpaused.set()
        self._stopped = False
        self._thread = threading.Thread(target=self._run, name="feed", daemon=True)

    def start(self) -> None:
        self._thread.start()

    def acknowledge(self) -> None:
        """Call this once for each update that has been applied."""
        self._free_slots.release()

    def set_paused(self, paused: bool) -> None:
        if paused:
            self._unpaused.clear()
        else:
            self._unpaused.set()
        self._source.interrupt()

    def stop(self) -> None:
        self._stopped = True
        self._free_slots.release()
        self.set_paused(False)
        if self._thread.is_alive():
            self._thread.join(_STOP_SECONDS)

    def _run(self) -> None:
        try:
            if self._load_past:
                self._deliver(Update(restored=self._load_past(self._warn)))
            while not self._stopped:
                if self._unpaused.is_set():
                    self._deliver(self._source.receive(_RECEIVE_SECONDS))
                else:
                    self._source.pause()
                    self._unpaused.wait()
        except Exception as error:
            self._post(self.Failed(error))

    def _warn(self, text: str) -> None:
        self._post(self.Warned(text))

    def _deliver(self, update: Update) -> None:
        # An empty update still lets a replay's position move on.
        if update.snapshots or update.restored or self._source.playback:
            self._free_slots.acquire()
            if not self._stopped:
                self._post(self.Received(update))
