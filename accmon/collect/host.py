"""The host's CPU, memory and /dev/shm."""

import os
from functools import cache
from typing import Any

from accmon.model.metrics import unknown
from accmon.model.snapshot import Host
from accmon.system.files import system_path
from accmon.system.machine import shm_usage


@cache
def _kept_open(path: str) -> int:
    return os.open(path, os.O_RDONLY)


def memory() -> tuple[int, int]:
    """Bytes used and in all. Read directly: importing psutil costs a fifth of a one-shot run."""
    cells = os.pread(_kept_open("/proc/meminfo"), 512, 0).split()
    sizes = {name: int(size) << 10 for name, size in zip(cells[0:15:3], cells[1::3], strict=False)}
    # Linux before 3.14 has no MemAvailable.
    free = sizes.get(b"MemAvailable:", sizes[b"MemFree:"] + sizes.get(b"Cached:", 0))
    return sizes[b"MemTotal:"] - free, sizes[b"MemTotal:"]


def _cpu_ticks() -> tuple[int, int]:
    """Busy and in all. The guest columns are left out because user time includes them."""
    ticks = [int(cell) for cell in os.pread(_kept_open("/proc/stat"), 256, 0).split()[1:9]]
    return sum(ticks) - ticks[3] - ticks[4], sum(ticks)


class HostReader:
    def __init__(self) -> None:
        self.name = os.uname().nodename
        self._ticks = _cpu_ticks()

    def read(self) -> Host:
        values: dict[str, Any] = {}
        values["memory_used_bytes"], values["memory_total_bytes"] = memory()
        if shm := shm_usage(system_path("/dev/shm")):
            values["shm_used_bytes"], values["shm_total_bytes"] = shm
        before, self._ticks = self._ticks, _cpu_ticks()
        busy, total = self._ticks[0] - before[0], self._ticks[1] - before[1]
        if total > 0:
            values["cpu_percent"] = round(min(max(100 * busy / total, 0), 100), 1)
        missing = unknown(Host, values, "unsupported")
        if total <= 0:
            missing["cpu_percent"] = "pending"
        return Host(self.name, missing=missing, **values)
