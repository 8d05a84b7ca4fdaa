"""This machine, through a collector that is restarted whenever it dies or goes silent."""

import os
import re
import signal
import time

from accmon import system
from accmon.model.settings import Settings
from accmon.model.snapshot import Snapshot
from accmon.model.wire import BadSnapshot, decode
from accmon.sources.backoff import Backoff
from accmon.sources.base import Source, Update, status_snapshot
from accmon.sources.child import PIPE_BYTES, Child
from accmon.sources.lines import LineSplitter

# The collector has deadlines of its own, so only a stopped or wedged one is ever this late.
_SILENCE_SECONDS = 8.0


class LocalSource(Source):
    is_local = True

    def __init__(self, settings: Settings) -> None:
        super().__init__()
        self._settings = settings
        self._crashed: tuple[str, ...] = ()
        self._backoff = Backoff()
        self._dying: Child | None = None
        self._adopt(Child(settings))

    def _adopt(self, child: Child) -> None:
        self._child: Child | None = child
        self._lines = LineSplitter()
        self._culprit: str | None = None
        self._error: str | None = None
        self._heard_at = time.monotonic()
        self._last_size = 0

    def rest(self, seconds: float) -> None:
        # A collector that fills its pipe would miss ticks.
        ticks = 1 + seconds / self._settings.interval
        if self._child and 0 < self._last_size * ticks < self._child.pipe_bytes:
            self._wakeup.wait(seconds)

    def receive(self, timeout: float) -> Update:
        return Update(self._read(timeout))

    def _read(self, timeout: float) -> list[Snapshot]:
        if self._child is None and not self._restart(timeout):
            return []
        assert self._child is not None
        if not self._wakeup.wait(timeout, self._child.output):
            if time.monotonic() - self._heard_at > self._settings.interval + _SILENCE_SECONDS:
                self._error = "it stopped answering"
                return self._bury(self._child)
            return []
        data = os.read(self._child.output, PIPE_BYTES)
        self._heard_at, self._last_size = time.monotonic(), len(data)
        try:
            snapshots = [each for line in self._lines.feed(data) if (each := self._take(line))]
        except BadSnapshot as error:
            self._error, data = str(error), b""
        return snapshots if data else self._bury(self._child)

    def _take(self, line: bytes) -> Snapshot | None:
        if line.startswith(b"{") and line.endswith(b"}"):
            return decode(line)
        text = line.decode(errors="replace")
        if text.startswith("#error "):
            self._error = text.removeprefix("#error ")
        elif match := re.search(r'File "<lane>", line \S+ in (.+)', text):
            self._culprit = match[1]
        return None

    def _bury(self, child: Child) -> list[Snapshot]:
        child.stop()
        self._child, self._dying = None, child
        if self._culprit and self._culprit not in self._crashed:
            # The next collector leaves that work out, so there is no reason to wait.
            self._crashed += (self._culprit,)
            return []
        self._backoff.failed(child.started_at)
        if self._error:
            cause = self._error
        elif child.status and child.status < 0:
            cause = f"{signal.strsignal(-child.status)}".lower()
        else:
            cause = f"exit status {child.status}"
        detail = f"The collector ended: {cause}"
        return [status_snapshot(system.host_name(), "failed", detail, self._settings.interval)]

    def _restart(self, timeout: float) -> bool:
        wait = self._backoff.retry_at - time.monotonic()
        # One that is stuck in the kernel cannot be killed, and a second would only join it.
        if self._dying and not self._dying.has_ended():
            wait = timeout
        if wait > 0:
            self._wakeup.wait(min(wait, timeout))
            return False
        self._adopt(Child(self._settings._replace(crashed=self._crashed)))
        return True

    def pause(self) -> None:
        if self._child:
            self._child.stop()
            self._child, self._dying = None, self._child
        # A reset in the meantime may cure a GPU that crashed the driver.
        self._crashed, self._backoff = (), Backoff()
