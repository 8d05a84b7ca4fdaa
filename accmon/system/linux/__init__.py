"""The host and its processes on Linux, straight from /proc.

psutil has much of it, but importing and asking it made `--once` an eighth slower, and for 320
processes it takes 49 ms a tick, against 7. A function of a pid returns None where the process
has ended, or this user may not look.
"""

import ctypes
import os
import re
import sys
import time
from collections.abc import Collection
from contextlib import suppress
from functools import cache

from accmon import log
from accmon.system.common import Stat as Stat
from accmon.system.files import (
    link_target,
    read_bytes,
    read_record,
    read_system,
    read_text,
    system_path,
)

assert sys.platform == "linux"

TICKS_PER_SECOND = os.sysconf("SC_CLK_TCK")
_PAGE_BYTES = os.sysconf("SC_PAGE_SIZE")
_MOST_BYTES = 8 << 20
_PF_KTHREAD = 0x00200000
# The kernel gives its first PID namespace this fixed inode number.
_INITIAL_PID_NAMESPACE = "pid:[4026531836]"
_PR_SET_PDEATHSIG = 1
_PR_SET_NAME = 15
_PR_SET_CHILD_SUBREAPER = 36
# Looked up now, because the loader's lock may be held when a child of many threads needs it.
_prctl = ctypes.CDLL(None).prctl


# The host


def host_name() -> str:
    return os.uname().nodename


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


def host_load_average() -> float:
    return round(os.getloadavg()[0], 2)


def host_cpu_seconds() -> tuple[float, float]:
    """Busy and in all, since the boot."""
    # The columns after these eight are the guests', which user time already includes.
    ticks = [int(each) for each in read_bytes("/proc/stat", 256).split(b"\n")[0].split()[1:9]]
    total, idle = sum(ticks), sum(ticks[3:5])
    return (total - idle) / TICKS_PER_SECOND, total / TICKS_PER_SECOND


def boot_time() -> float:
    """Seconds since 1970. It moves when the clock is stepped."""
    return float(read_bytes("/proc/stat", _MOST_BYTES).partition(b"\nbtime ")[2].split()[0])


def uptime() -> float:
    """Seconds since the boot, time spent suspended included."""
    return time.clock_gettime(time.CLOCK_BOOTTIME)


@cache
def boot_id() -> int:
    return int((read_text("/proc/sys/kernel/random/boot_id") or "0")[:8], 16)


@cache
def sees_host_pids() -> bool:
    """False in a PID namespace, and also where that cannot be told."""
    try:
        return os.readlink(system_path("/proc/self/ns/pid")) == _INITIAL_PID_NAMESPACE
    except FileNotFoundError:
        # A kernel without PID namespaces has no such link. One with no /proc tells nothing.
        return os.path.isdir("/proc/self") and not _has_container_marker()
    except OSError as error:
        log.exception("reading the PID namespace", error)
        return False


def _has_container_marker() -> bool:
    markers = ("/.dockerenv", "/run/.containerenv", "/.singularity.d", "/run/secrets/kubernetes.io")
    return any(os.path.exists(system_path(marker)) for marker in markers)


@cache
def in_container() -> bool:
    namespace = link_target(system_path("/proc/self/ns/pid"))
    in_namespace = namespace not in (None, _INITIAL_PID_NAMESPACE)
    return _has_container_marker() or (in_namespace and not on_wsl())


@cache
def on_wsl() -> bool:
    return os.path.exists(system_path("/dev/dxg"))


def shm_usage(pid: int | None = None) -> tuple[int, int]:
    """Bytes used and in all of our /dev/shm, or of that process's. Raises OSError."""
    status = os.statvfs(f"/proc/{pid}/root/dev/shm" if pid else system_path("/dev/shm"))
    return (status.f_blocks - status.f_bfree) * status.f_frsize, status.f_blocks * status.f_frsize


# Other processes


def all_pids() -> list[int]:
    return [int(name) for name in os.listdir("/proc") if name.isdigit()]


def stat(pid: int) -> Stat | None:
    """None for a process that has ended or is hidden, and for a kernel thread.

    Raises OSError where the look itself fails, as when no descriptor is left.
    """
    try:
        line = read_record(f"/proc/{pid}/stat", 1024)
    except (FileNotFoundError, ProcessLookupError, PermissionError):
        return None
    # The name may hold anything, brackets too. The fields after it are numbered as in proc(5).
    head, _, tail = line.rpartition(b") ")
    fields = [b"", b"", b"", *tail.split(b" ", 22)]
    if len(fields) < 25 or int(fields[9]) & _PF_KTHREAD:
        return None
    # A zombie with threads left is a process whose main thread alone has ended.
    if fields[3] == b"Z" and fields[20] == b"1":
        return None
    start_ticks = int(fields[22])
    return Stat(
        pid,
        name=head.partition(b"(")[2].decode(errors="replace"),
        parent=int(fields[4]),
        cpu_seconds=(int(fields[14]) + int(fields[15])) / TICKS_PER_SECOND,
        start_ticks=start_ticks,
        started_after_boot=start_ticks / TICKS_PER_SECOND,
        resident_bytes=int(fields[24]) * _PAGE_BYTES,
    )


def children(pid: int) -> list[int]:
    """Those that its main thread started. None are listed without CONFIG_PROC_CHILDREN."""
    return [int(each) for each in (_text_of(pid, f"task/{pid}/children") or "").split()]


def scheduler_seconds(pid: int) -> tuple[float, float] | None:
    """How long its main thread has run, and how long it has waited for a core."""
    if not (fields := (_text_of(pid, "schedstat") or "").split()):
        return None
    return int(fields[0]) / 1e9, int(fields[1]) / 1e9


def is_hidden(pid: int) -> bool:
    """Whether the process exists although /proc does not show it, as under hidepid."""
    try:
        os.kill(pid, 0)
    except (ProcessLookupError, OverflowError):
        return False
    except PermissionError:
        pass
    return not os.access(f"/proc/{pid}/stat", os.R_OK)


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


def environment_holds(pid: int, texts: Collection[str]) -> bool:
    """A quick look, for all of a host's processes. It blocks like `arguments`."""
    environment = _text_of(pid, "environ") or ""
    return any(text in environment for text in texts)


def _text_of(pid: int, name: str) -> str | None:
    try:
        return read_bytes(f"/proc/{pid}/{name}", _MOST_BYTES).decode(errors="replace")
    except (FileNotFoundError, ProcessLookupError, PermissionError):
        return None


def process_of_thread(thread: int) -> int | None:
    return next(iter(_status_numbers(thread, "Tgid")), None)


def innermost_pid(pid: int) -> int | None:
    """The pid that the process has in its own PID namespace."""
    return next(reversed(_status_numbers(pid, "NSpid")), None)


def _status_numbers(pid: int, key: str) -> list[int]:
    _, found, rest = (read_text(f"/proc/{pid}/status") or "").partition(f"\n{key}:")
    return [int(cell) for cell in rest.partition("\n")[0].split()] if found else []


def cgroups_of(pid: int | None, limit: int) -> str | None:
    """The text of a process's cgroup file, or of our own."""
    return read_system(f"/proc/{pid or 'self'}/cgroup", limit)


def shares_namespace(pid: int, kind: str) -> bool:
    """False only where the process is seen to be in another one than we are."""
    own, its = (link_target(f"/proc/{each}/ns/{kind}") for each in ("self", pid))
    return own is None or its is None or own == its


def open_files(pid: int) -> dict[str, str] | None:
    """Each descriptor's link and its target, devices too. None where this user may not look."""
    folder = f"/proc/{pid}/fd"
    try:
        links = [f"{folder}/{name}" for name in os.listdir(folder)]
    except (FileNotFoundError, ProcessLookupError):
        return {}
    except PermissionError:
        return None
    targets = {link: target for link in links if (target := link_target(link))}
    return None if links and not targets else targets


def holder_of_lock(path: str) -> int | None:
    """The pid that has locked the file. Anybody may read /proc/locks."""
    try:
        status = os.stat(path)
    except (FileNotFoundError, NotADirectoryError, PermissionError):
        return None
    file = f"{os.major(status.st_dev):02x}:{os.minor(status.st_dev):02x}:{status.st_ino}"
    match = re.search(rf"(\d+) {file} ", read_text("/proc/locks", 1 << 22) or "")
    return int(match[1]) if match else None


# This process


def close_descriptors_except(kept: Collection[int]) -> None:
    for descriptor in map(int, os.listdir("/proc/self/fd")):
        if descriptor not in kept:
            # The listing's own descriptor is in the list, and is already closed.
            with suppress(OSError):
                os.close(descriptor)


def adopt_orphans() -> None:
    _prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def end_with_parent(number: int) -> None:
    """For a fork. To the kernel, the parent is the thread that forked."""
    _prctl(_PR_SET_PDEATHSIG, number, 0, 0, 0)


def rename_process(name: bytes, title: bytes | None = None) -> None:
    """For a fork that `pkill` must not take for its parent, by name or by command line."""
    _prctl(_PR_SET_NAME, name, 0, 0, 0)
    fields = (read_text("/proc/self/stat") or "").rpartition(") ")[2].split()
    arguments_start, arguments_end = map(int, fields[45:47] or (0, 0))
    if room := arguments_end - arguments_start:
        ctypes.memmove(arguments_start, (title or name)[: room - 1].ljust(room, b"\0"), room)
