"""Waits for a source on a thread of its own, so that no key ever waits for it."""

import asyncio
import threading
import time
from collections.abc import AsyncIterator, Callable
from functools import partial

from accmon import log
from accmon.accounts.hosts import HostState
from accmon.sources.base import Source, Update

# While the terminal is stalled, the source is left to wait instead of filling memory.
_MOST_WAITING = 256
# A key waits for no more than this many snapshots to go into the accounts.
_SNAPSHOTS_AT_ONCE = 8
_RECEIVE_SECONDS = 2.0
_STOP_SECONDS = 0.7
_LONGEST_HOLD_SECONDS = 0.5
_HOLD_POLL_SECONDS = 0.01

# Gives what is known from before the source began. Its argument shows the user a warning.
PastLoader = Callable[[Callable[[str], None]], list[HostState]]


class Feed:
    def __init__(
        self, source: Source, load_past: PastLoader | None, warn: Callable[[str], object]
    ) -> None:
        """`warn` is called on the event loop."""
        self._source, self._load_past, self._warn = source, load_past, warn
        self._waiting: asyncio.Queue[Update | Exception] = asyncio.Queue()
        self._free_slots = threading.Semaphore(_MOST_WAITING)
        self._unpaused = threading.Event()
        self._unpaused.set()
        self._stopped = False
        self._held_until = 0.0
        self._thread = threading.Thread(target=self._run, name="feed", daemon=True)

    async def updates(self) -> AsyncIterator[Update]:
        """Starts the thread. Raises what the source has raised."""
        self._loop = asyncio.get_running_loop()
        self._thread.start()
        while True:
            update = await self._waiting.get()
            if isinstance(update, Exception):
                raise update
            self._free_slots.release()
            restored = update.restored
            for at in range(0, max(len(update.snapshots), 1), _SNAPSHOTS_AT_ONCE):
                await asyncio.sleep(0)
                while self._is_held:
                    await asyncio.sleep(_HOLD_POLL_SECONDS)
                yield Update(update.snapshots[at : at + _SNAPSHOTS_AT_ONCE], restored)
                restored = ()

    def hold(self) -> None:
        """Do no work until `release`, so that a key is answered first.

        A new screen takes many turns of the event loop, and with 256 hosts each turn would wait
        for their snapshots: over 400 ms in all, where the limit is 100.
        """
        self._held_until = time.monotonic() + _LONGEST_HOLD_SECONDS

    def release(self) -> None:
        self._held_until = 0.0

    @property
    def _is_held(self) -> bool:
        return time.monotonic() < self._held_until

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
                self._deliver(Update(restored=self._load_past(self._deliver_warning)))
            while not self._stopped:
                if self._is_held:
                    time.sleep(_HOLD_POLL_SECONDS)
                elif self._unpaused.is_set():
                    self._deliver(self._source.receive(_RECEIVE_SECONDS))
                else:
                    self._source.pause()
                    self._unpaused.wait()
        except Exception as error:
            log.exception("reading the source", error)
            self._call_on_loop(partial(self._waiting.put_nowait, error))

    def _deliver(self, update: Update) -> None:
        # An empty update still lets a replay's position move on.
        if update.snapshots or update.restored or self._source.playback:
            self._free_slots.acquire()
            self._call_on_loop(partial(self._waiting.put_nowait, update))

    def _deliver_warning(self, text: str) -> None:
        self._call_on_loop(partial(self._warn, text))

    def _call_on_loop(self, callback: Callable[[], object]) -> None:
        if not self._stopped:
            self._loop.call_soon_threadsafe(callback)
