"""What psutil gives on any system. On Linux it is imported only where it is needed.

A function of a pid returns None where the process has ended, or this user may not look.
"""

import os
import socket
from collections.abc import Callable, Collection
from typing import TypeVar

import psutil

from accmon.errors import Failure
from accmon.model.snapshot import Process
from accmon.model.times import epoch

_Value = TypeVar("_Value")

# Start times are kept in hundredths of a second, and rounded to thousandths in a snapshot.
_SAME_START_SECONDS = 0.005


def host_name() -> str:
    return socket.gethostname()


def host_memory() -> tuple[int, int]:
    """Bytes used and in all."""
    memory = psutil.virtual_memory()
    return memory.total - memory.available, memory.total


def host_cpu_seconds() -> tuple[float, float]:
    """Busy and in all, since the boot."""
    times = psutil.cpu_times()._asdict()
    # User time already includes the guests'.
    total = sum(seconds for name, seconds in times.items() if not name.startswith("guest"))
    return total - times["idle"] - times.get("iowait", 0), total


def boot_time() -> float:
    """Seconds since 1970. It moves when the clock is stepped."""
    return psutil.boot_time()


def host_swap() -> tuple[int, int]:
    """Bytes used and in all."""
    swap = psutil.swap_memory()
    return swap.used, swap.total


def host_load_average() -> float:
    return round(psutil.getloadavg()[0], 2)


def all_pids() -> list[int]:
    return psutil.pids()


def _ask(pid: int, question: Callable[[psutil.Process], _Value]) -> _Value | None:
    try:
        return question(psutil.Process(pid))
    except (psutil.NoSuchProcess, psutil.AccessDenied):
        return None


def user_id(pid: int) -> int | None:
    return _ask(pid, lambda process: process.uids().real)


def working_folder(pid: int) -> str | None:
    return _ask(pid, psutil.Process.cwd)


def arguments(pid: int) -> list[str] | None:
    """Blocks for as long as the process is stuck with its memory map locked."""
    words = _ask(pid, psutil.Process.cmdline)
    # A process that retitles itself leaves empty words where its arguments were.
    while words and not words[-1]:
        words.pop()
    return words and [_as_text(word) for word in words]


def environment(pid: int, names: Collection[str]) -> dict[str, str] | None:
    """Only the variables that are named, so that no secret is kept. It blocks like `arguments`."""
    variables = _ask(pid, psutil.Process.environ)
    if variables is None:
        return None
    return {name: _as_text(variables[name]) for name in names if name in variables}


def _as_text(word: str) -> str:
    """psutil gives bytes that are no text as lone surrogates, which many JSON parsers refuse."""
    return os.fsencode(word).decode(errors="replace")


def listening_ports(pid: int) -> frozenset[int] | None:
    connections = _ask(pid, lambda process: process.net_connections("tcp"))
    if connections is None:
        return None
    return frozenset(each.laddr.port for each in connections if each.status == psutil.CONN_LISTEN)


def send_signal(target: Process, number: int) -> None:
    """To exactly the process that the user saw, and not to a later one with its pid."""
    try:
        process = psutil.Process(target.pid)
        if process.status() == psutil.STATUS_ZOMBIE and process.num_threads() == 1:
            raise psutil.NoSuchProcess(target.pid)
        started = target.started
        if started is None or abs(process.create_time() - epoch(started)) > _SAME_START_SECONDS:
            raise Failure(f"Not sent: {target.pid} is now a different process.")
        process.send_signal(number)
    except psutil.AccessDenied:
        raise Failure(f"Not sent: {target.pid} belongs to another user.") from None
    except psutil.NoSuchProcess:
        raise Failure(f"Not sent: {target.pid} has already ended.") from None
