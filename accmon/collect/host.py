"""The host's CPU, memory and /dev/shm."""

from collections.abc import Callable

from accmon import log, system
from accmon.model.metrics import Missing, with_readings
from accmon.model.snapshot import Host


class HostReader:
    def __init__(self) -> None:
        self._cpu_seconds = _attempt(system.host_cpu_seconds)

    def read(self) -> Host:
        readings: dict[str, object] = {"cpu_percent": self._cpu_percent()}
        for name, read in (("memory", system.host_memory), ("shm", system.shm_usage)):
            sizes = _attempt(read)
            used, total = (sizes, sizes) if isinstance(sizes, Missing) else sizes
            readings |= {f"{name}_used_bytes": used, f"{name}_total_bytes": total}
        return with_readings(Host(system.host_name()), readings)

    def _cpu_percent(self) -> float | Missing:
        before, self._cpu_seconds = self._cpu_seconds, _attempt(system.host_cpu_seconds)
        if isinstance(self._cpu_seconds, Missing):
            return self._cpu_seconds
        busy, total = self._cpu_seconds
        if isinstance(before, Missing) or total <= before[1]:
            return Missing("pending")
        return round(min(max(100 * (busy - before[0]) / (total - before[1]), 0), 100), 1)


def _attempt(read: Callable[[], tuple[float, float]]) -> tuple[float, float] | Missing:
    try:
        return read()
    except FileNotFoundError:
        return Missing("unsupported")
    except OSError as error:
        log.exception("reading the host", error)
        return Missing("denied" if isinstance(error, PermissionError) else "error")
