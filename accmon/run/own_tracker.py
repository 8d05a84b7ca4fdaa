"""Keeps the account of this very process and its descendants, for a stretch of its life."""

import os
import sys
import threading
import time

from msgspec.structs import replace

from accmon.accounts.job import JobAccount
from accmon.model import secrets
from accmon.model.filters import Filters
from accmon.model.settings import Followed, Settings
from accmon.model.snapshot import Snapshot
from accmon.model.times import instant
from accmon.run.tracker import Following

_FIRST_TICK_SECONDS = 5.0
_LAST_TICK_SECONDS = 2.0
_CLOSING_SECONDS = 1.0


class Tracking(Following):
    def __init__(self, settings: Settings) -> None:
        self._has_begun = threading.Event()
        self._began = time.monotonic()
        pid, script = os.getpid(), os.path.basename(next(iter(sys.argv), ""))
        name = secrets.hide(script) if script not in ("", "-", "-c") else "python"
        super().__init__(settings, Followed(pid, pid, time.time()), Filters(), name)

    @property
    def seconds(self) -> float:
        return time.monotonic() - self._began

    def wait_until_watched(self) -> None:
        """A driver that is slow or hung must not hold the work up for long."""
        self._has_begun.wait(_FIRST_TICK_SECONDS)
        with self._lock:
            if not self._has_begun.is_set():
                self._begin()

    def _begin(self) -> None:
        self._began, self._followed = time.monotonic(), replace(self._followed, started=time.time())
        self._has_begun.set()

    def _add(self, whole: Snapshot) -> None:
        if self._has_begun.is_set():
            pid, started = self._followed.leader, instant(self._followed.started)
            jobs = (replace(job, started=started) if job.pid == pid else job for job in whole.jobs)
            super()._add(replace(whole, jobs=tuple(jobs)))
            return
        # It is not counted, since the first reading looks back at work from before the stretch.
        self.latest = whole
        if whole.host.state != "starting":
            self._begin()

    def _take_last_tick(self) -> None:
        """Whatever the verdict, since the process lives on, and may now be at its peak."""
        asked_at, deadline = time.time(), time.monotonic() + _LAST_TICK_SECONDS
        self._source.ask_for_tick()
        while time.monotonic() < deadline and (latest := self.latest) and latest.devices:
            if latest.timestamp >= asked_at:
                break
            self._take(0.05)

    def stop(self) -> JobAccount:
        """Returns once the collector has ended."""
        seconds, self._ended = self.seconds, True
        self._source.interrupt()
        self._thread.join(_LAST_TICK_SECONDS + _CLOSING_SECONDS)
        return self.finish(None, seconds)
