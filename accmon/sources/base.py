"""What every source of snapshots provides."""

import os
import select
import time
from contextlib import suppress
from typing import TYPE_CHECKING, Protocol

from accmon.model.metrics import unknown
from accmon.model.snapshot import Host, Snapshot
from accmon.model.times import instant

if TYPE_CHECKING:
    from accmon.accounts.watch import Watch
    from accmon.sources.transport import Transport


class Source(Protocol):
    # The hosts that it will speak of, where it names them beforehand.
    hosts: tuple[str, ...] = ()
    # Whether its pids are this machine's, now.
    is_local: bool = False
    # The controls of a source that can move through time.
    transport: "Transport | None" = None

    def read(self, timeout: float) -> list[Snapshot]:
        """Whatever arrives within `timeout`. A host with no readings says why in its `state`."""

    def rest(self, seconds: float) -> None:
        """Nothing is needed for this long. One wake for several snapshots is much cheaper."""
        return

    def past(self) -> "list[Watch]":
        """What replaces a view's memory before it takes the snapshots that were just read."""
        return []

    def interrupt(self) -> None:
        """From another thread: make the read() or rest() under way, or else the next, end soon."""

    def pause(self) -> None:
        """Let go of whatever is being read, until the next read()."""
        return

    def close(self) -> None:
        self.pause()


def status_snapshot(name: str, state: str, detail: str, interval: float) -> Snapshot:
    host = Host(name, state, detail, missing=unknown(Host, {}, "timeout"))  # type: ignore[arg-type]
    return Snapshot(time=instant(time.time()), interval_seconds=interval, host=host)


class Bell:
    """Lets one thread wake another out of select()."""

    def __init__(self) -> None:
        self._heard, self._rung = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)

    def ring(self) -> None:
        with suppress(BlockingIOError):
            os.write(self._rung, b"!")

    def wait(self, timeout: float, *descriptors: int) -> list[int]:
        """The descriptors that have something to read."""
        poll = select.poll()
        for descriptor in (self._heard, *descriptors):
            poll.register(descriptor, select.POLLIN)
        ready = [descriptor for descriptor, _ in poll.poll(max(timeout, 0) * 1000)]
        if self._heard in ready:
            os.read(self._heard, 1 << 16)
            ready.remove(self._heard)
        return ready


class Backoff:
    """Waits twice as long after each failure, and starts over after a minute of success."""

    FIRST, LONGEST, HEALTHY = 1.0, 30.0, 60.0

    def __init__(self) -> None:
        self.retry_at = 0.0
        self._delay = self.FIRST

    def failed(self, started_at: float) -> None:
        now = time.monotonic()
        if now - started_at > self.HEALTHY:
            self._delay = self.FIRST
        self.retry_at, self._delay = now + self._delay, min(2 * self._delay, self.LONGEST)
