"""Waits for a source on a thread of its own, so that no key ever waits for it."""

import threading
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from queue import Empty, Queue

from accmon import log
from accmon.accounts.hosts import HostState
from accmon.sources.base import Source, Update

# While the terminal is stalled, the source is left to wait instead of filling memory.
_MOST_WAITING = 256
# A key waits for no more than this many snapshots to go into the accounts.
_SNAPSHOTS_AT_ONCE = 8
_RECEIVE_SECONDS = 2.0
_CLOSE_SECONDS = 0.7

# Gives what is known from before the source began. Its argument shows the user a warning.
PastLoader = Callable[[Callable[[str], None]], list[HostState]]


class Feed:
    def __init__(self, source: Source, load_past: PastLoader | None = None) -> None:
        """Starts the thread."""
        self._source, self._load_past = source, load_past
        # Called on any thread, when there is an update or a warning, or the feed has ended.
        self.on_news: Callable[[], None] = lambda: None
        self.warnings: deque[str] = deque()
        self.has_ended = False
        self._waiting: Queue[Update | Exception] = Queue(_MOST_WAITING)
        self._unpaused = threading.Event()
        self._unpaused.set()
        source.ask_for_past()
        self._thread = threading.Thread(target=self._run, name="feed", daemon=True)
        self._thread.start()

    def take(self, timeout: float = 0) -> Update | None:
        """The next update, if it comes in time. Raises what the source has raised."""
        try:
            update = self._waiting.get(timeout=timeout)
        except Empty:
            return None
        if isinstance(update, Exception):
            raise update
        return update

    def set_paused(self, paused: bool) -> None:
        if paused:
            self._unpaused.clear()
        else:
            self._unpaused.set()
        self._source.interrupt()

    def end(self) -> None:
        """Whoever reads the feed is to quit. A signal's handler may call this."""
        self.has_ended = True
        self.on_news()

    def close(self) -> None:
        self.has_ended = True
        self.set_paused(False)
        # The thread may be waiting for room.
        with suppress(Empty):
            self._waiting.get_nowait()
        self._thread.join(_CLOSE_SECONDS)

    def _run(self) -> None:
        try:
            if self._load_past:
                self._deliver(Update(restored=self._load_past(self._warn)))
            while not self.has_ended:
                if self._unpaused.is_set():
                    self._deliver(self._source.receive(_RECEIVE_SECONDS))
                else:
                    self._source.pause()
                    self._unpaused.wait()
        except Exception as error:
            log.exception("reading the source", error)
            self._put(error)

    def _deliver(self, update: Update) -> None:
        snapshots = update.snapshots
        # An empty update still lets a replay's position move on.
        if snapshots or update.restored or self._source.playback:
            self._put(Update(snapshots[:_SNAPSHOTS_AT_ONCE], update.restored))
        for at in range(_SNAPSHOTS_AT_ONCE, len(snapshots), _SNAPSHOTS_AT_ONCE):
            self._put(Update(snapshots[at : at + _SNAPSHOTS_AT_ONCE]))

    def _put(self, news: Update | Exception) -> None:
        if not self.has_ended:
            self._waiting.put(news)
            self.on_news()

    def _warn(self, text: str) -> None:
        self.warnings.append(text)
        self.on_news()
