"""What `accmon why` asks of Linux: how threads fare with the scheduler, and who may read whom."""

import os
import re
import sys
from typing import NamedTuple

from accmon.system import linux
from accmon.system.files import read_system, read_text

assert sys.platform == "linux"

_MOST_STAT_BYTES = 1 << 20


class MainThread(NamedTuple):
    """Its seconds are counted from its start."""

    cpu_seconds: float
    # Ready to run, and waiting for a core. Some kernels do not count it.
    queue_seconds: float | None
    is_in_disk_wait: bool


class Quota(NamedTuple):
    """A cgroup's limit on CPU time, and its counters."""

    cores: float
    periods: int
    throttled_periods: int
    cpu_seconds: float | None


def main_thread(pid: int) -> MainThread | None:
    # From the state on, which is the third field in proc(5).
    if not (
        fields := (read_text(f"/proc/{pid}/task/{pid}/stat") or "").rpartition(") ")[2].split()
    ):
        return None
    ran, queued = linux.scheduler_seconds(pid) or (0, 0)
    return MainThread(
        (int(fields[11]) + int(fields[12])) / linux.TICKS_PER_SECOND,
        queued if ran else None,
        fields[0] == "D",
    )


def bytes_moved(pid: int) -> tuple[int, int] | None:
    """Read and written, by its reaped children too. None for another user's process."""
    counts = _numbers(read_text(f"/proc/{pid}/io"))
    return (counts["rchar:"], counts["wchar:"]) if counts else None


def allowed_cpus(pid: int) -> set[int]:
    try:
        return os.sched_getaffinity(pid)
    except (ProcessLookupError, PermissionError):
        return set()


def idle_seconds() -> dict[int, float]:
    """Of each CPU, since the boot. One that waits for a disk is free for other work."""
    text = read_text("/proc/stat", _MOST_STAT_BYTES) or ""
    rows = re.findall(r"^cpu(\d+) \d+ \d+ \d+ (\d+) (\d+)", text, re.M)
    return {int(cpu): (int(idle) + int(io)) / linux.TICKS_PER_SECOND for cpu, idle, io in rows}


def quota_of(cgroup: str) -> Quota | None:
    """None where it sets no limit. Version 2 has cpu.max, and version 1 the other two files."""
    limit = read_system(f"{cgroup}/cpu.max") or " ".join(
        read_system(f"{cgroup}/cpu.cfs_{name}_us") or "" for name in ("quota", "period")
    )
    if not (match := re.fullmatch("([0-9]+) ([1-9][0-9]*)", limit)):
        return None
    counts = _numbers(read_system(f"{cgroup}/cpu.stat"))
    if "nr_throttled" not in counts:
        return None
    used = None
    if "usage_usec" in counts:
        used = counts["usage_usec"] / 1e6
    elif nanoseconds := read_system(f"{cgroup}/cpuacct.usage"):
        used = int(nanoseconds) / 1e9
    return Quota(int(match[1]) / int(match[2]), counts["nr_periods"], counts["nr_throttled"], used)


def may_read_memory(pid: int) -> bool:
    """The kernel checks this as it does py-spy's reads. Nothing is read."""
    try:
        os.close(os.open(f"/proc/{pid}/mem", os.O_RDONLY))
    except PermissionError:
        return False
    except (FileNotFoundError, ProcessLookupError):
        # It has ended, which is no refusal.
        return True
    return True


def ptrace_scope() -> int:
    """Yama's setting. 1 allows only a process's ancestors, 2 only root, and 3 nobody."""
    return int(read_system("/proc/sys/kernel/yama/ptrace_scope") or 0)


def _numbers(text: str | None) -> dict[str, int]:
    return {name: int(value) for name, value in re.findall(r"^(\S+) (\d+)$", text or "", re.M)}
