"""A clock for an action, which jumps ahead whenever the action's thread waits."""

import math
import threading
from collections import deque

from accmon.output.actions import Clock
from tests.snapshots import START
from tests.terminal import PATIENCE


class SimulatedClock(Clock):
    """It stands at 0, which is START, until it is run."""

    def __init__(self):
        self._now = self._end = 0
        self._steps = deque()
        self._has_stopped = threading.Event()
        self._running = threading.Event()

    def now(self):
        return self._now

    def unix_time(self):
        return START + self._now

    def run(self, steps, seconds):
        """Call each (second, function) on the action's thread, and stop after `seconds`."""
        self._steps, self._end = deque(sorted(steps, key=lambda step: step[0])), seconds
        self._running.set()
        assert self._has_stopped.wait(PATIENCE)

    def run_freely(self):
        self._end = math.inf
        self._running.set()

    def wait(self, condition, seconds):
        due = math.inf if seconds is None else self._now + seconds
        if not self._running.is_set():
            condition.wait(0.001)
        elif self._steps and self._steps[0][0] <= due:
            self._now, step = self._steps.popleft()
            step()
        elif due < self._end:
            self._now = due
        else:
            self._now = self._now if self._end == math.inf else self._end
            self._has_stopped.set()
            condition.wait()
