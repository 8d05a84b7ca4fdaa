"""A job's CPU time, and its waits for cores and storage, over a window. Linux only."""

import sys
import time
from collections.abc import Collection, Sequence

from msgspec import Struct

from accmon import system
from accmon.accounts.limit.readings import HostReadings, ThreadUse
from accmon.system.cgroups import cgroup_folders
from accmon.system.linux import scheduling

assert sys.platform == "linux"

# PyTorch names a loader's workers so.
_WORKER_NAME = "pt_data_worker"
# The kernel counts CPU time in hundredths of a second, so a shorter life gives no figure.
_SHORTEST_SECONDS = 0.2


class _Poll(Struct, frozen=True):
    at: float
    process: system.Stat
    thread: scheduling.MainThread


class _Polled(Struct):
    """The first and last poll of one process, and how many found it waiting for storage."""

    first: _Poll
    last: _Poll
    count: int = 0
    in_disk_wait: int = 0
    cpus: set[int] = set()

    @property
    def seconds(self) -> float:
        return self.last.at - self.first.at

    def use(self, with_all_threads: bool) -> ThreadUse:
        def percent(before: float, after: float) -> float:
            return round(100 * (after - before) / self.seconds, 1)

        first, last = self.first, self.last
        before, after = first.thread.queue_seconds, last.thread.queue_seconds
        return ThreadUse(
            first.process.pid,
            percent(first.process.cpu_seconds, last.process.cpu_seconds)
            if with_all_threads
            else percent(first.thread.cpu_seconds, last.thread.cpu_seconds),
            None if before is None or after is None else percent(before, after),
            round(100 * self.in_disk_wait / self.count, 1),
        )


class _Counters(Struct, frozen=True):
    """The counters of the host's CPUs, the job's cgroups and its I/O, at one moment."""

    at: float
    idle_seconds: dict[int, float]
    quotas: dict[str, scheduling.Quota]
    # Read and written.
    bytes_moved: tuple[int, int] | None


class CpuMeter:
    def __init__(self, family: Sequence[int], on_devices: Collection[int]) -> None:
        self._polled: dict[int, _Polled] = {}
        self._cgroups = {each for pid in on_devices for each in cgroup_folders(pid, "cpu")}
        self.poll(family)
        self._first = self._last = self._counters()

    def poll(self, family: Sequence[int]) -> None:
        """Call it often: few kernels count time in state D, and workers end with each epoch."""
        self._family = family
        for pid in family:
            if (process := system.stat(pid)) and (thread := scheduling.main_thread(pid)):
                poll = _Poll(time.monotonic(), process, thread)
                if (polled := self._polled.get(pid)) is None:
                    polled = self._polled[pid] = _Polled(
                        poll, poll, cpus=scheduling.allowed_cpus(pid)
                    )
                polled.last = poll
                polled.count += 1
                polled.in_disk_wait += thread.is_in_disk_wait

    def stop(self) -> None:
        self._last = self._counters()

    def _counters(self) -> _Counters:
        quotas = {each: quota for each in self._cgroups if (quota := scheduling.quota_of(each))}
        moved = _bytes_moved(self._family)
        return _Counters(time.monotonic(), scheduling.idle_seconds(), quotas, moved)

    def named_as_workers(self) -> set[int]:
        return {pid for pid, each in self._polled.items() if each.last.process.name == _WORKER_NAME}

    def readings(self, ranks: Collection[int], workers: Collection[int] | None) -> HostReadings:
        """Call it after `stop`. `workers` is None where they cannot be identified."""
        first, last = self._first, self._last
        seconds = last.at - first.at
        of_ranks, of_workers = self._measured(ranks), self._measured(workers or ())
        cpus = {cpu for each in (*of_ranks, *of_workers) for cpu in each.cpus}
        allowed, free, throttled = self._cores(cpus, seconds) if cpus else (None, None, None)
        read = written = None
        if first.bytes_moved and last.bytes_moved:
            read, written = (
                round((after - before) / seconds) if after >= before else None
                for before, after in zip(first.bytes_moved, last.bytes_moved, strict=True)
            )
        uses = tuple(each.use(with_all_threads=True) for each in _concurrent(of_workers))
        return HostReadings(
            main_threads=tuple(each.use(with_all_threads=False) for each in of_ranks),
            loader_workers=None if workers is None or (workers and not uses) else uses,
            throttled_percent=throttled,
            allowed_cores=allowed,
            free_cores=free,
            read_bytes_per_second=read,
            write_bytes_per_second=written,
        )

    def _measured(self, pids: Collection[int]) -> list[_Polled]:
        found = filter(None, map(self._polled.get, sorted(pids)))
        return [each for each in found if each.seconds >= _SHORTEST_SECONDS]

    def _cores(self, cpus: set[int], seconds: float) -> tuple[float, float | None, float | None]:
        """How many it may use, how many of those nobody used, and how often it was throttled."""
        idle_before, idle = self._first.idle_seconds, self._last.idle_seconds
        allowed, throttled = float(len(cpus)), 0.0
        free = None
        if cpus <= idle.keys() & idle_before.keys():
            free = sum(idle[cpu] - idle_before[cpu] for cpu in cpus) / seconds
        for cgroup, after in self._last.quotas.items():
            before = self._first.quotas.get(cgroup, after)
            allowed = min(allowed, after.cores)
            if periods := after.periods - before.periods:
                share = (after.throttled_periods - before.throttled_periods) / periods
                throttled = max(throttled, 100 * share)
            if free is None or before.cpu_seconds is None or after.cpu_seconds is None:
                free = None
            else:
                free = min(free, after.cores - (after.cpu_seconds - before.cpu_seconds) / seconds)
        return (
            allowed,
            None if free is None else round(min(max(free, 0), allowed), 1),
            round(throttled, 1) if self._cgroups else None,
        )


def _concurrent(workers: list[_Polled]) -> list[_Polled]:
    """As many workers as ever ran together, since a loader starts new ones each epoch."""
    together = (
        sum(each.first.at <= one.first.at <= each.last.at for each in workers) for one in workers
    )
    return sorted(workers, key=lambda each: -each.seconds)[: max(together, default=0)]


def _bytes_moved(family: Sequence[int]) -> tuple[int, int] | None:
    """Bytes read and written. An ended worker's counts pass to its parent, so the sums hold."""
    counts = list(filter(None, map(scheduling.bytes_moved, family)))
    return (sum(each[0] for each in counts), sum(each[1] for each in counts)) if counts else None
