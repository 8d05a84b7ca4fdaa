"""The host and its processes through psutil: all of it on macOS and Windows, and on Linux what is
seldom asked.

A function of a pid returns None where the process has ended, or this user may not look.
"""

import os
import signal
import socket
import sys
import time
from collections.abc import Callable, Collection
from functools import cache, lru_cache
from typing import TypeVar

import psutil

from accmon import log
from accmon.errors import Failure
from accmon.model.snapshot import Process
from accmon.model.times import epoch
from accmon.system.common import Stat, Unsupported

_Value = TypeVar("_Value")

# Start times are kept in hundredths of a second, and rounded to thousandths in a snapshot.
_SAME_START_SECONDS = 0.005
# These are part of the user's or the system's time.
_COUNTED_TWICE = ("guest", "guest_nice", "interrupt", "dpc")


# The host


def host_name() -> str:
    return socket.gethostname()


def host_memory() -> tuple[int, int]:
    """Bytes used and in all."""
    memory = psutil.virtual_memory()
    return memory.total - memory.available, memory.total


def host_cpu_seconds() -> tuple[float, float]:
    """Busy and in all, since the boot."""
    times = psutil.cpu_times()._asdict()
    total = sum(seconds for name, seconds in times.items() if name not in _COUNTED_TWICE)
    return total - times["idle"] - times.get("iowait", 0), total


def uptime() -> float:
    """Seconds since about the boot, time spent asleep included."""
    if sys.platform == "win32":
        return time.perf_counter()
    return time.clock_gettime(time.CLOCK_MONOTONIC)


@cache
def boot_time() -> float:
    """It is read once, since these systems do not move a process's start with the clock."""
    return time.time() - uptime()


@cache
def boot_id() -> int:
    """No two boots share a start time, since those count from 1970."""
    return 0


def host_swap() -> tuple[int, int]:
    """Bytes used and in all."""
    try:
        swap = psutil.swap_memory()
    except RuntimeError as error:
        raise Unsupported("working counter of the swap in use") from error
    return swap.used, swap.total


def host_load_average() -> float:
    if sys.platform == "win32":
        # psutil imitates one, which begins at 0.
        raise Unsupported("load average")
    return round(os.getloadavg()[0], 2)


# Other processes


def all_pids() -> list[int]:
    return psutil.pids()


def _ask(pid: int, question: Callable[[psutil.Process], _Value]) -> _Value | None:
    try:
        return question(psutil.Process(pid))
    except (psutil.NoSuchProcess, psutil.AccessDenied):
        return None
    except OSError as error:
        # Windows has many more ways to refuse, each for one odd process, such as a protected one.
        if sys.platform != "win32":
            raise
        log.exception("asking about a process", error)
        return None


def stat(pid: int) -> Stat | None:
    return _ask(pid, _stat_of)


def _stat_of(process: psutil.Process) -> Stat:
    if sys.platform == "win32":
        name, parent = _lasting_facts(process)
    elif process.status() == psutil.STATUS_ZOMBIE:
        raise psutil.ZombieProcess(process.pid)
    else:
        name, parent = process.name(), process.ppid()
    started, times = process.create_time(), process.cpu_times()
    return Stat(
        process.pid,
        name=name[:-4] if name.lower().endswith(".exe") else name,
        parent=parent,
        cpu_seconds=times.user + times.system,
        start_ticks=round(started * 100),
        started_after_boot=started - boot_time(),
        resident_bytes=process.memory_info().rss,
    )


@lru_cache(2048)
def _lasting_facts(process: psutil.Process) -> tuple[str, int]:
    """On Windows its name and parent never change, and finding the parent lists every process."""
    try:
        name = process.name()
    except OSError:
        # The path of its file is not always to be had.
        name = os.path.basename(next(iter(process.cmdline()), ""))
    # It keeps the pid of a parent that has ended, which a younger process may have by now.
    parent = process.ppid()
    parent_started = _ask(parent, psutil.Process.create_time)
    return name, parent if parent_started and parent_started <= process.create_time() else 0


def children(pid: int) -> list[int]:
    """They are wanted only for `scheduler_seconds`."""
    return []


def scheduler_seconds(pid: int) -> tuple[float, float] | None:
    return None


def is_hidden(pid: int) -> bool:
    """Whether the process exists although this user may not look at it."""
    try:
        _stat_of(psutil.Process(pid))
    except (psutil.Error, OSError) as error:
        return not isinstance(error, psutil.NoSuchProcess)
    return False


def user_id(pid: int) -> int | None:
    if sys.platform == "win32":
        from accmon.system.windows import id_of_account

        return _ask(pid, lambda process: id_of_account(process.username()))
    return _ask(pid, lambda process: process.uids().real)


def working_folder(pid: int) -> str | None:
    return _ask(pid, psutil.Process.cwd)


def arguments(pid: int) -> list[str] | None:
    """None are given for a process that keeps them from this user, as Windows' own do."""
    if (words := _ask(pid, psutil.Process.cmdline)) is None:
        return [] if psutil.pid_exists(pid) else None
    # A process that retitles itself leaves empty words where its arguments were.
    while words and not words[-1]:
        words.pop()
    return [_as_text(word) for word in words]


def environment(pid: int, names: Collection[str]) -> dict[str, str] | None:
    """Only the variables that are named, so that no secret is kept."""
    variables = _ask(pid, psutil.Process.environ)
    if variables is None:
        return None
    return {name: _as_text(variables[name]) for name in names if name in variables}


def starting_variables(pid: int, names: Collection[str]) -> dict[str, str] | None:
    return environment(pid, names)


def _as_text(word: str) -> str:
    """psutil gives bytes that are no text as lone surrogates, which many JSON parsers refuse."""
    return os.fsencode(word).decode(errors="replace")


def listening_ports(pid: int) -> frozenset[int] | None:
    connections = _ask(pid, lambda process: process.net_connections("tcp"))
    if connections is None:
        return None
    return frozenset(each.laddr.port for each in connections if each.status == psutil.CONN_LISTEN)


def is_same_process(process: psutil.Process, seen: Process) -> bool:
    """As against a later one with its pid."""
    if seen.started is None:
        return False
    return abs(process.create_time() - epoch(seen.started)) <= _SAME_START_SECONDS


def send_signal(target: Process, name: str) -> None:
    """To exactly the process that the user saw, and not to a later one with its pid."""
    try:
        process = psutil.Process(target.pid)
        if process.status() == psutil.STATUS_ZOMBIE and process.num_threads() == 1:
            raise psutil.NoSuchProcess(target.pid)
        if not is_same_process(process, target):
            raise Failure(f"Not sent: {target.pid} is now a different process.")
        anywhere = {"KILL": process.kill, "STOP": process.suspend, "CONT": process.resume}
        if name in anywhere:
            anywhere[name]()
        else:
            process.send_signal(signal.Signals[f"SIG{name}"])
    except psutil.AccessDenied:
        raise Failure(f"Not sent: {target.pid} belongs to another user.") from None
    except psutil.NoSuchProcess:
        raise Failure(f"Not sent: {target.pid} has already ended.") from None


# What only Linux has. Its own files say what each of these means.


@cache
def sees_host_pids() -> bool:
    return True


@cache
def in_container() -> bool:
    return False


@cache
def on_wsl() -> bool:
    return False


def shares_namespace(pid: int, kind: str) -> bool:
    return True


def innermost_pid(pid: int) -> int | None:
    return pid


def process_of_thread(thread: int) -> int | None:
    return None


def cgroups_of(pid: int | None, limit: int) -> str | None:
    return None


def environment_holds(pid: int, texts: Collection[str]) -> bool:
    return False


def open_files(pid: int) -> dict[str, str] | None:
    return None


def holder_of_lock(path: str) -> int | None:
    return None


def shm_usage(pid: int | None = None) -> tuple[int, int]:
    raise Unsupported("file system for shared memory")


def kernel_log() -> str:
    raise Unsupported("log of Xids that accmon reads")


def kernel_parameters() -> list[str]:
    raise Unsupported("kernel command line")


def is_virtual_machine() -> bool:
    raise Unsupported("list of the CPU's flags that accmon reads")


def has_infiniband() -> bool:
    raise Unsupported("list of InfiniBand cards that accmon reads")


def locked_memory_limit() -> int | None:
    raise Unsupported("limit on locked memory that accmon reads")


def page_cache_without_cpus() -> int:
    raise Unsupported("page cache in a GPU's memory")


def group_and_session(pid: int) -> tuple[int, int]:
    raise Unsupported("process groups that accmon reads")


def mapped_files(pid: int) -> list[str]:
    raise Unsupported("list of a process's libraries that accmon reads")


def root_of(pid: int) -> str:
    return ""
