"""A simulated machine. Every snapshot says that it is one."""

import time
from collections.abc import Callable

from accmon.accounts.watch import Watch
from accmon.demo.machines import MACHINES
from accmon.demo.simulation import snapshot_at
from accmon.model.snapshot import Snapshot
from accmon.sources.base import Bell, Source

# Seconds ago: ten minutes in coarse steps, and then the last one second by second.
_PAST = (*range(600, 65, -5), *range(65, 0, -1))


class DemoSource(Source):
    def __init__(self, name: str, interval: float, clock: Callable[[], float] = time.time) -> None:
        self._machines = MACHINES[name]
        self.hosts = tuple(each.name for each in self._machines) if name == "lab" else ()
        self._interval, self._clock = interval, clock
        self._began = clock()
        self._due = 0.0
        self._bell = Bell()
        self._recalled = False

    def read(self, timeout: float) -> list[Snapshot]:
        self._bell.wait(min(timeout, self._due - time.monotonic()))
        if time.monotonic() < self._due - 0.002:
            return []
        self._due = time.monotonic() + self._interval
        now = self._clock()
        return [snapshot_at(each, self._began, now, self._interval) for each in self._machines]

    def past(self) -> list[Watch]:
        watches = []
        for machine in () if self._recalled else self._machines:
            watches.append(Watch(machine.name))
            for ago in _PAST:
                watches[-1].add(snapshot_at(machine, self._began, self._began - ago, 1.0))
        self._recalled = True
        return watches

    def interrupt(self) -> None:
        self._bell.ring()
