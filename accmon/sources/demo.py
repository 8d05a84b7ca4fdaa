"""A simulated machine. Every snapshot says that it is one."""

import time
from collections.abc import Callable

from accmon.accounts.hosts import HostState
from accmon.demo.machines import MACHINES
from accmon.demo.simulation import Machine, snapshot_at
from accmon.sources.base import Source, Update

# Seconds ago: long enough for findings, in coarse steps, and the last minute second by second.
_PAST = (*range(900, 65, -5), *range(65, 0, -1))


class DemoSource(Source):
    def __init__(self, name: str, interval: float, clock: Callable[[], float] = time.time) -> None:
        self._machines = MACHINES[name]
        super().__init__([each.name for each in self._machines] if len(self._machines) > 1 else ())
        self._interval, self._clock = interval, clock
        self._began = clock()
        self._due = 0.0
        self._owes_past = False

    def ask_for_past(self) -> None:
        self._owes_past = True

    def receive(self, timeout: float) -> Update:
        self._wakeup.wait(min(timeout, self._due - time.monotonic()))
        # The wait counts whole milliseconds, and may end a little early.
        if time.monotonic() < self._due - 0.002:
            return Update()
        self._due = time.monotonic() + self._interval
        now = self._clock()
        snapshots = [snapshot_at(each, self._began, now, self._interval) for each in self._machines]
        if self._owes_past:
            self._owes_past = False
            return Update(snapshots, [self._past(machine) for machine in self._machines])
        return Update(snapshots)

    def _past(self, machine: Machine) -> HostState:
        """The last 15 minutes, so that the view starts with full graphs and with findings."""
        host_state = HostState(machine.name)
        for ago in _PAST:
            host_state.add(snapshot_at(machine, self._began, self._began - ago, 1.0))
        return host_state
