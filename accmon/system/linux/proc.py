"""What every tick asks of Linux, straight from /proc.

psutil has all of it, but importing and asking it made `--once` an eighth slower. A function of a
pid returns None where the process has ended, or this user may not look.
"""

import os
import sys
from collections.abc import Collection

from accmon.system.files import read_bytes

assert sys.platform == "linux"

_MOST_BYTES = 8 << 20


def host_name() -> str:
    return os.uname().nodename


def _memory_bytes(text: bytes, key: bytes) -> int | None:
    _, found, rest = (b"\n" + text).partition(b"\n" + key + b":")
    return int(rest.split(None, 1)[0]) << 10 if found else None


def _used_and_total(free_key: bytes, total_key: bytes) -> tuple[int, int]:
    text = read_bytes("/proc/meminfo", _MOST_BYTES)
    free, total = _memory_bytes(text, free_key), _memory_bytes(text, total_key)
    if free is None or total is None:
        raise FileNotFoundError(f"/proc/meminfo lacks {free_key.decode()}")
    # In some containers more is said to be free than there is.
    return max(total - free, 0), total


def host_memory() -> tuple[int, int]:
    """Bytes used and in all."""
    try:
        return _used_and_total(b"MemAvailable", b"MemTotal")
    except FileNotFoundError:
        # Kernels before 3.14 lack that figure, and psutil estimates it.
        from accmon.system import portable

        return portable.host_memory()


def host_swap() -> tuple[int, int]:
    """Bytes used and in all."""
    return _used_and_total(b"SwapFree", b"SwapTotal")


def host_load_average() -> float:
    return round(os.getloadavg()[0], 2)


def host_cpu_seconds() -> tuple[float, float]:
    """Busy and in all, since the boot."""
    # The columns after these eight are the guests', which user time already includes.
    ticks = [int(each) for each in read_bytes("/proc/stat", 256).split(b"\n")[0].split()[1:9]]
    idle, rate = sum(ticks[3:5]), os.sysconf("SC_CLK_TCK")
    return (sum(ticks) - idle) / rate, sum(ticks) / rate


def boot_time() -> float:
    """Seconds since 1970. It moves when the clock is stepped."""
    return float(read_bytes("/proc/stat", _MOST_BYTES).partition(b"\nbtime ")[2].split()[0])


def all_pids() -> list[int]:
    return [int(name) for name in os.listdir("/proc") if name.isdigit()]


def _text_of(pid: int, name: str) -> str | None:
    try:
        return read_bytes(f"/proc/{pid}/{name}", _MOST_BYTES).decode(errors="replace")
    except (FileNotFoundError, ProcessLookupError, PermissionError):
        return None


def user_id(pid: int) -> int | None:
    """The real one. The owner of /proc/PID is root for a process that may not be dumped."""
    status = _text_of(pid, "status")
    return int(status.partition("\nUid:")[2].split()[0]) if status else None


def arguments(pid: int) -> list[str] | None:
    """Blocks for as long as the process is stuck with its memory map locked."""
    if (text := _text_of(pid, "cmdline")) is None:
        return None
    # A process that retitles itself leaves NULs after its title, and spaces within it.
    text = text.rstrip("\0 ")
    return text.split("\0" if "\0" in text else " ") if text else []


def environment(pid: int, names: Collection[str]) -> dict[str, str] | None:
    """Only the variables that are named, so that no secret is kept. It blocks like `arguments`."""
    if (text := _text_of(pid, "environ")) is None:
        return None
    wanted, pairs = frozenset(names), (entry.partition("=") for entry in text.split("\0"))
    return {name: value for name, equals, value in pairs if equals and name in wanted}
