"""This machine, through a collector that is restarted whenever it dies or goes silent."""

import os
import re
import signal
import threading
import time
from collections import defaultdict
from functools import partial

from msgspec.structs import replace

from accmon import log, system
from accmon.backoff import Backoff
from accmon.model.settings import Settings
from accmon.model.snapshot import BadSnapshot, Snapshot, overdue_after, status_snapshot
from accmon.model.wire import decode, encode
from accmon.sources import collector_entry
from accmon.sources.base import Source, Update
from accmon.sources.pipes import LineSplitter
from accmon.system.child import Child, Start
from accmon.system.tasks import CRASH_FRAME_FILE

# The collector says something about once a second, whatever its interval and its drivers do.
_SILENT_SECONDS = 2.5
_REPLACE_AFTER_SECONDS = 6.0
# A new interpreter can be slow to start, as from a network home directory.
_FIRST_WORD_SECONDS = 20.0
# A crashed task is tried again after these waits, which double. Each try may cost a restart.
_FIRST_CRASH_WAIT, _LONGEST_CRASH_WAIT = 5.0, 900.0
# For a larger buffer, the C library maps fresh memory each time.
_READ_BYTES = 120 << 10
_CRASHED_TASK = re.compile(rf'File "{CRASH_FRAME_FILE}", line \S+ in (.+)')


class LocalSource(Source):
    is_local = True

    def __init__(self, settings: Settings, start: Start = "spawn") -> None:
        super().__init__()
        self._settings, self._is_command_line = settings, start == "fork"
        # By the time of a restart there may be other threads.
        self._restart: Start = "spawn" if start == "fork" else start
        self._dying: Child | None = None
        self._status_due = 0.0
        self._choosers_job: str | None = None
        self._forget_failures()
        self._start_collector(start)

    def _forget_failures(self) -> None:
        self._backoff = Backoff()
        self._crashes = defaultdict[str, Backoff](
            partial(Backoff, _FIRST_CRASH_WAIT, _LONGEST_CRASH_WAIT)
        )
        self._latest: Snapshot | None = None

    def _start_collector(self, start: Start) -> None:
        self._collector: Child | None = None
        self._lines = LineSplitter()
        self._crashed_task: str | None = None
        self._error: str | None = None
        self._problem: str | None = None
        # Seconds that we have waited. They leave out any time in which we were stopped ourselves.
        self._silence = _SILENT_SECONDS - _FIRST_WORD_SECONDS
        self._since_snapshot: float | None = None
        barred_until = {name: each.retry_at for name, each in self._crashes.items()}
        settings = replace(self._settings, barred_until=barred_until, earlier=self._latest)
        try:
            self._collector = collector_entry.start(start)
        except OSError as error:
            log.exception("starting the collector", error)
            self._problem = f"The collector cannot be started: {error.strerror}"
            self._backoff.failed(time.monotonic())
        else:
            self._collector.send(encode(settings).encode() + b"\n")

    def receive(self, timeout: float) -> Update:
        if self._collector is None:
            self._restart_when_due(timeout)
        snapshots = self._read(self._collector, timeout) if self._collector else []
        if self._problem and time.monotonic() >= self._status_due:
            interval = self._settings.interval
            self._status_due = time.monotonic() + interval
            snapshots.append(status_snapshot(system.host_name(), "failed", self._problem, interval))
        return Update(snapshots, choosers_job=self._choosers_job)

    def _read(self, collector: Child, timeout: float) -> list[Snapshot]:
        timeout = min(timeout, max(_SILENT_SECONDS - self._silence, 0.5))
        began, was_silent = time.monotonic(), self._silence >= _SILENT_SECONDS
        has_spoken = self._wakeup.wait(timeout, collector.output)
        waited = min(time.monotonic() - began, timeout)
        self._silence = 0.0 if has_spoken else self._silence + waited
        if self._since_snapshot is not None:
            self._since_snapshot += waited
        snapshots = self._take_lines(collector) if has_spoken else []
        is_back = was_silent and has_spoken and self._collector is not None
        if is_back and not snapshots and self._settings.interval > _REPLACE_AFTER_SECONDS:
            # Its next snapshot is far off, and a new collector gives one at once.
            self._stop_collector()
        elif self._collector:
            self._check_lateness(collector)
        return snapshots

    def _take_lines(self, collector: Child) -> list[Snapshot]:
        data, snapshots = os.read(collector.output, _READ_BYTES), []
        try:
            for line in self._lines.feed(data):
                if snapshot := self._take(line):
                    snapshots.append(snapshot)
        except BadSnapshot as error:
            self._error, data = str(error), b""
        if not data:
            self._handle_collector_exit(collector)
        return snapshots

    def _take(self, line: bytes) -> Snapshot | None:
        if line.startswith(b"{") and line.endswith(b"}"):
            snapshot = decode(line)
            self._status_due = 0.0
            if snapshot.host.state == "ok":
                self._latest, self._since_snapshot = snapshot, 0.0
            return snapshot
        text = line.decode(errors="replace")
        if text.startswith("#error "):
            self._error = text.removeprefix("#error ")
        elif text.startswith("#chooser "):
            self._choosers_job = text.removeprefix("#chooser ")
        elif match := _CRASHED_TASK.search(text):
            self._crashed_task = match[1]
        return None

    def _check_lateness(self, collector: Child) -> None:
        self._problem = None
        if self._silence >= _REPLACE_AFTER_SECONDS:
            self._error = "it stopped answering"
            self._handle_collector_exit(collector)
        elif self._silence >= _SILENT_SECONDS:
            self._problem = f"The collector has not answered for {self._silence:.0f} s."
        elif (self._since_snapshot or 0) > overdue_after(self._settings.interval):
            self._problem = f"The drivers are slow: no readings for {self._since_snapshot:.0f} s."

    def _stop_collector(self) -> None:
        if collector := self._collector:
            collector.stop()
            self._collector, self._dying, self._problem, self._silence = None, collector, None, 0.0

    def _handle_collector_exit(self, collector: Child) -> None:
        self._stop_collector()
        if name := self._crashed_task:
            log.note(f"the collector crashed in {name}")
            # The next collector leaves that task out for a while, so it can start at once.
            crashes = self._crashes[name]
            crashes.failed(max(crashes.retry_at, collector.started_at))
            return
        if self._error:
            cause = self._error
        elif collector.status and collector.status < 0:
            cause = f"{signal.strsignal(-collector.status)}".lower()
        else:
            cause = f"exit status {collector.status}" if collector.status else "it was killed"
        log.note(f"the collector ended with status {collector.status}")
        self._backoff.failed(collector.started_at)
        self._problem, self._status_due = f"The collector ended: {cause}", 0.0

    def _restart_when_due(self, timeout: float) -> None:
        if self._dying and not self._dying.has_ended():
            # It is stuck in the kernel, where a second collector would only join it.
            self._wakeup.wait(min(timeout, 0.1))
            self._silence += min(timeout, 0.1)
            if self._silence >= _SILENT_SECONDS:
                self._problem = "The last collector is stuck in the driver, and cannot be ended."
        elif (wait := self._backoff.retry_at - time.monotonic()) > 0:
            self._wakeup.wait(min(wait, timeout))
        else:
            self._start_collector(self._restart)

    def ask_for_tick(self) -> None:
        if self._collector:
            self._collector.send(b"\n")

    def pause(self) -> None:
        self._stop_collector()
        # A reset in the meantime may cure a GPU that crashed the driver.
        self._forget_failures()

    def close(self) -> None:
        self.pause()
        # In a program that lives on, a collector that is stuck now would later stay as a zombie.
        if self._dying and not (self._is_command_line or self._dying.has_ended()):
            threading.Thread(target=_reap, args=(self._dying,), daemon=True).start()


def _reap(collector: Child) -> None:
    while not collector.has_ended():
        time.sleep(0.5)
