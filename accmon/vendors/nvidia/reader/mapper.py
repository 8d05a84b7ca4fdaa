"""Keeps the GPUs' topology: mapped in the background, and again if some of it was left out."""

import time
from collections.abc import Sequence

from accmon.model.metrics import Missing
from accmon.system import tasks
from accmon.system.tasks import HUNG_SECONDS, Failed, Task
from accmon.vendors.nvidia.reader import topology
from accmon.vendors.nvidia.reader.gpu import Gpu

_FIRST_RETRY_SECONDS, _LONGEST_RETRY_SECONDS = 10.0, 600.0
# Most hosts are mapped within this, which saves them a tick.
_BRIEF_WAIT_SECONDS = 0.1


class Mapper:
    def __init__(self, gpus: Sequence[Gpu]) -> None:
        self.task = Task("nvidia/topology", self._map)
        self._gpus = gpus
        self._included: set[int] = set()
        self._layouts: dict[int, dict[str, object]] = {}
        self._has_holes = False
        self._retry_seconds = _FIRST_RETRY_SECONDS

    def keep_up(self, wait: bool) -> None:
        usable = {gpu.index for gpu in self._gpus if gpu.is_usable}
        if self.task.in_flight or not usable:
            return
        if usable <= self._included:
            if not self._has_holes or time.monotonic() - self.task.started_at < self._retry_seconds:
                return
            self._retry_seconds = min(2 * self._retry_seconds, _LONGEST_RETRY_SECONDS)
        self._included, self._has_holes = usable, True
        if wait:
            tasks.run_all([self.task])
        else:
            self.task.start()
            self.task.wait(_BRIEF_WAIT_SECONDS)

    def _map(self) -> None:
        layouts = topology.map_gpus(
            [
                (opened.handle, gpu.bus_id)
                if (opened := gpu.opened) and gpu.index in self._included
                else None
                for gpu in self._gpus
            ]
        )
        self._layouts |= {index: each for index, each in enumerate(layouts) if each}
        self._has_holes = any(
            topology.UNKNOWN_PATH in str(each["links"]) for each in layouts if each
        )

    def readings_of(self, gpu: Gpu) -> dict[str, object]:
        if gpu.index in self._layouts:
            return self._layouts[gpu.index]
        outcome, reason = self.task.outcome, "pending"
        is_slow_only = self.task.in_flight and self.task.stalled_seconds < HUNG_SECONDS
        if isinstance(outcome, Failed) and not is_slow_only:
            reason = outcome.reason
        return dict.fromkeys(topology.KEYS, Missing(reason))
