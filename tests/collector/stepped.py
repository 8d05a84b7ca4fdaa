"""A collector on a clock of the test's own, so that a period or a retry takes no real seconds.

It has a process to itself, which runs this file, since a process loads NVML only once.
"""

import os
import subprocess
import sys
import time

from accmon.accounts.host_accounts import HostAccounts
from accmon.model.settings import Settings
from accmon.model.wire import encode
from accmon.system.tasks import Task
from tests.machine import REPOSITORY, Stream
from tests.terminal import PATIENCE

# The driver's samples come in real time, six a second.
_REAL_SECONDS_FOR_A_SAMPLE = 0.2


class SteppedCollector(Stream):
    """It ticks only when asked, each time one interval later. Its snapshots have been judged."""

    def __init__(self, machine, interval=1, needs_samples=False):
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        command = sys.executable, "-m", __name__, interval
        super().__init__(machine.spawn(*command, cwd=REPOSITORY, bufsize=0, **pipes))
        self._interval = interval
        self._pause = _REAL_SECONDS_FOR_A_SAMPLE if needs_samples else 0
        self._until_tick = 0

    def next(self):
        self._step("tick", self._until_tick)
        self._until_tick = self._interval
        return super().next()

    def between_ticks(self):
        """The reading in the middle of a long interval."""
        self._until_tick /= 2
        self._step("between_ticks", self._until_tick)
        assert self.process.stdout.readline() == b"\n"

    def until(self, condition, seconds=60):
        for _ in range(int(seconds / self._interval)):
            if condition(snapshot := self.next()):
                return snapshot
        raise AssertionError(f"no such snapshot came; the last was {snapshot}")

    def _step(self, name, seconds):
        time.sleep(self._pause if seconds else 0)
        self.process.stdin.write(f"{name} {seconds}\n".encode())


class _Clock:
    """Takes the place of the system's clocks. It runs as they do, and can be set forward."""

    def __init__(self):
        self._ahead = 0
        for name in ("time", "monotonic", "clock_gettime"):
            setattr(time, name, self._ahead_of(getattr(time, name)))

    def _ahead_of(self, real):
        return lambda *which: real(*which) + self._ahead

    def skip_to(self, moment):
        self._ahead += max(moment - time.monotonic(), 0)


def _note_background_tasks():
    started, start = [], Task.start

    def start_and_note(task):
        started.append(task)
        start(task)

    Task.start = start_and_note
    return started


def _serve(interval):
    background = _note_background_tasks()
    clock = _Clock()
    # Only now, since a module may keep the clock that it finds when it is imported.
    from accmon.collector.collector import Collector

    collector, accounts = Collector(Settings(interval)), HostAccounts()
    while collector.waiting_for():
        pass
    stepped_at = time.monotonic()
    for name, seconds in map(str.split, sys.stdin):
        clock.skip_to(stepped_at + float(seconds))
        stepped_at = time.monotonic()
        snapshot = getattr(collector, name)()
        # Work that takes real time must not fall behind the clock on a machine under load.
        while background:
            background.pop().wait(PATIENCE)
        print(encode(accounts.add(snapshot)) if snapshot else "", flush=True)
    os._exit(0)


if __name__ == "__main__":
    _serve(float(sys.argv[1]))
