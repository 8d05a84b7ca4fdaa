"""How busy a process's PyTorch loader workers are. They are on no device, so no driver lists them.

Only a process that PyTorch has named a worker counts. Any other child may be computing rewards or
compiling kernels, and would give a wrong cause.
"""

from collections.abc import Iterator

from accmon import system
from accmon.model.snapshot import Loader

_WORKER_NAME = "pt_data_worker"
# Less than this is a worker of a loader that is not in use now, such as that for validation.
_AT_WORK_PERCENT = 5
_MOST_CHILDREN = 256


class LoaderMeter:
    """For one process."""

    def __init__(self) -> None:
        # By pid and start: when it was read, and its seconds on a core and waiting for one.
        self._before: dict[tuple[int, int], tuple[float, float, float]] = {}

    def read(self, pid: int, uptime: float) -> Loader | None:
        """Since the last reading, or since a newer worker began."""
        before, self._before, uses = self._before, {}, []
        for worker in _workers_under(pid):
            if (times := system.scheduler_seconds(worker.pid)) is None:
                continue
            key, (ran, waited) = (worker.pid, worker.start_ticks), times
            self._before[key] = uptime, ran, waited
            since, ran_before, waited_before = before.get(key, (worker.started_after_boot, 0, 0))
            # A worker that has just begun is always busy, as it fills its queue.
            if (seconds := uptime - since) >= 1:
                uses.append(((ran - ran_before) / seconds, (waited - waited_before) / seconds))
        uses = [each for each in uses if 100 * sum(each) >= _AT_WORK_PERCENT] or uses
        if not uses:
            return None
        cpu, queue = (min(round(100 * sum(c) / len(uses)), 100) for c in zip(*uses, strict=True))
        return Loader(len(uses), cpu, queue)


def _workers_under(pid: int, depth: int = 2) -> Iterator[system.Stat]:
    """With a fork server, they are its grandchildren."""
    for child in filter(None, map(system.stat, system.children(pid)[:_MOST_CHILDREN])):
        if child.name == _WORKER_NAME:
            yield child
        elif depth > 1:
            yield from _workers_under(child.pid, depth - 1)
