"""One process, as /proc shows it."""

import os
from typing import NamedTuple

from accmon.system.files import link_target, list_directory, read_bytes, read_text

TICKS_PER_SECOND = os.sysconf("SC_CLK_TCK")
_PAGE_BYTES = os.sysconf("SC_PAGE_SIZE")
_KERNEL_THREAD = 0x00200000


class Stat(NamedTuple):
    pid: int
    name: str
    parent: int
    cpu_ticks: int
    # With the pid, this tells one process from a later one that reuses it.
    start_ticks: int
    resident_bytes: int


class StatFile:
    """Kept open, it is read at half the cost, and can never show a later owner of the pid."""

    def __init__(self, pid: int) -> None:
        """Raises OSError."""
        self._pid = pid
        self._descriptor = os.open(f"/proc/{pid}/stat", os.O_RDONLY)
        self._line = b""
        self._stat: Stat | None = None

    def read(self) -> Stat | None:
        try:
            line = os.pread(self._descriptor, 480, 0)
        except OSError:
            return None
        if line != self._line:
            self._line, self._stat = line, _parse_stat(self._pid, line)
        return self._stat

    def close(self) -> None:
        os.close(self._descriptor)


def stat(pid: int) -> Stat | None:
    """None for a process that has ended or is hidden, and for a kernel thread."""
    try:
        file = StatFile(pid)
    except OSError:
        return None
    try:
        return file.read()
    finally:
        file.close()


def _parse_stat(pid: int, line: bytes) -> Stat | None:
    # The name may hold anything, brackets too.
    head, _, tail = line.rpartition(b") ")
    cells = tail.split(b" ", 22)
    # A zombie with threads left is a process whose main thread alone has ended.
    if len(cells) < 22 or (cells[0] == b"Z" and cells[17] == b"1"):
        return None
    if int(cells[6]) & _KERNEL_THREAD:
        return None
    return Stat(
        pid,
        head.partition(b"(")[2].decode(errors="replace"),
        int(cells[1]),
        int(cells[11]) + int(cells[12]),
        int(cells[19]),
        int(cells[21]) * _PAGE_BYTES,
    )


def all_pids() -> list[int]:
    return [int(name) for name in os.listdir("/proc") if name.isdigit()]


def boot_time() -> int:
    text = read_bytes("/proc/stat", 1 << 22)
    return int(text.partition(b"\nbtime ")[2].split(None, 1)[0])


def status_numbers(pid: int, key: str) -> list[int]:
    """The numbers on one line of a process's status, such as Uid, Tgid or NSpid."""
    _, found, rest = (read_text(f"/proc/{pid}/status") or "").partition(f"\n{key}:")
    return [int(cell) for cell in rest.partition("\n")[0].split()] if found else []


def arguments(pid: int, limit: int) -> list[str]:
    """Blocks for as long as the process is stuck with its memory map locked."""
    text = read_text(f"/proc/{pid}/cmdline", limit) or ""
    return text.rstrip("\0").split("\0") if text.strip("\0") else []


def environment(pid: int, names: tuple[str, ...]) -> dict[str, str] | None:
    """Only the variables that are named, so that no secret is kept. None where unreadable."""
    text = read_text(f"/proc/{pid}/environ", 1 << 21)
    if text is None:
        return None
    entries = f"\0{text}\0"
    found = ((name, *entries.partition(f"\0{name}=")[1:]) for name in names)
    return {name: rest[: rest.index("\0")] for name, present, rest in found if present}


def open_files(pid: int) -> dict[str, str] | None:
    """Each descriptor's link and its target. None where this user may not look."""
    directory = f"/proc/{pid}/fd"
    links = [f"{directory}/{name}" for name in list_directory(directory)]
    targets = {link: target for link in links if (target := link_target(link))}
    if not targets and (links or not os.access(directory, os.R_OK)):
        return None if os.path.exists(directory) else {}
    return targets
