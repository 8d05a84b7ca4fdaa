"""The host's CPU, load, memory, swap and /dev/shm."""

import os
import time
from collections.abc import Callable
from typing import TypeVar

from accmon import log, system
from accmon.model.metrics import Missing, with_readings
from accmon.model.snapshot import Host

_Value = TypeVar("_Value")

# The kernel itself works out the load only this often, and swap is dear to read.
_SLOW_SECONDS = 5.0


class HostReader:
    def __init__(self, unattended: bool) -> None:
        self._unattended = unattended
        self._memory: dict[str, object] = {}
        self._cpu_seconds = _attempt(system.host_cpu_seconds)
        self._slow: dict[str, object] = {}
        self._slow_due = 0.0

    def read(self) -> Host:
        now = time.monotonic()
        if now >= self._slow_due or not self._unattended:
            self._memory = _sizes("memory", system.host_memory) | _sizes("shm", system.shm_usage)
        if now >= self._slow_due:
            self._slow_due = now + _SLOW_SECONDS
            self._slow = _sizes("swap", system.host_swap) | {
                "cpu_count": os.cpu_count() or Missing("unsupported"),
                "load_average": _attempt(system.host_load_average),
            }
        readings = self._memory | self._slow | {"cpu_percent": self._cpu_percent()}
        return with_readings(Host(system.host_name()), readings)

    def _cpu_percent(self) -> float | Missing:
        before, self._cpu_seconds = self._cpu_seconds, _attempt(system.host_cpu_seconds)
        if isinstance(self._cpu_seconds, Missing):
            return self._cpu_seconds
        busy, total = self._cpu_seconds
        if isinstance(before, Missing) or total <= before[1]:
            return Missing("pending")
        return round(min(max(100 * (busy - before[0]) / (total - before[1]), 0), 100), 1)


def _sizes(name: str, read: Callable[[], tuple[int, int]]) -> dict[str, object]:
    sizes = _attempt(read)
    used, total = (sizes, sizes) if isinstance(sizes, Missing) else sizes
    return {f"{name}_used_bytes": used, f"{name}_total_bytes": total}


def _attempt(read: Callable[[], _Value]) -> _Value | Missing:
    try:
        return read()
    except FileNotFoundError:
        return Missing("unsupported")
    except OSError as error:
        log.exception("reading the host", error)
        return Missing("denied" if isinstance(error, PermissionError) else "error")
