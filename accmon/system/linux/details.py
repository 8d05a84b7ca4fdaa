"""What the doctor asks of Linux. Each function raises OSError where it cannot look."""

import os
import re
import resource
import sys
from collections.abc import Collection

from accmon.system.files import read_bytes, system_path

assert sys.platform == "linux"

_MOST_LOG_RECORDS = 200_000
_MOST_MAPS_BYTES = 32 << 20


def _text(path: str, limit: int = 1 << 16) -> str:
    return read_bytes(path, limit).decode(errors="replace")


def kernel_log() -> str:
    """A record a line, as /dev/kmsg spells them."""
    descriptor = os.open(system_path("/dev/kmsg"), os.O_RDONLY | os.O_NONBLOCK)
    records = []
    with open(descriptor, "rb", buffering=0) as log:
        for _ in range(_MOST_LOG_RECORDS):
            try:
                record = log.read(8192)
            except BrokenPipeError:
                # The kernel has overwritten a record; the next read gives the oldest that is left.
                continue
            if not record:
                break
            records.append(record)
    return b"".join(records).decode(errors="replace")


def kernel_parameters() -> list[str]:
    return _text(system_path("/proc/cmdline")).split()


def is_virtual_machine() -> bool:
    return bool(re.search(r"^flags.*\bhypervisor\b", _text(system_path("/proc/cpuinfo")), re.M))


def has_infiniband() -> bool:
    classes = system_path("/sys/class")
    return "infiniband" in os.listdir(classes) and bool(os.listdir(f"{classes}/infiniband"))


def locked_memory_limit() -> int | None:
    """In bytes. None where there is no limit."""
    limit, _ = resource.getrlimit(resource.RLIMIT_MEMLOCK)
    return None if limit == resource.RLIM_INFINITY else limit


def root_of(pid: int) -> str:
    """What to put before a path, to reach the file that the process sees there."""
    return f"/proc/{pid}/root"


def mapped_files(pid: int) -> list[str]:
    """The files that the process has in memory, each once, by its own paths.

    One that has been replaced since then ends in " (deleted)".
    """
    lines = _text(f"/proc/{pid}/maps", _MOST_MAPS_BYTES).splitlines()
    rows = (line.split(None, 5) for line in lines)
    return list(dict.fromkeys(row[5] for row in rows if len(row) == 6))


def starting_variables(pid: int, names: Collection[str]) -> dict[str, str] | None:
    """Those of `names` that the process started with. None where it has overwritten them.

    A process that retitles itself may leave NULs or its title there, before a part that is intact.
    """
    entries = _text(f"/proc/{pid}/environ", 8 << 20).removesuffix("\0").split("\0")
    if not all("=" in entry for entry in entries):
        return None
    pairs = (entry.partition("=") for entry in entries)
    return {name: value for name, _, value in pairs if name in names}


def group_and_session(pid: int) -> tuple[int, int]:
    """The pids of their leaders. One that is in an outer PID namespace is 0."""
    return os.getpgid(pid), os.getsid(pid)


def page_cache_without_cpus() -> int:
    """Bytes of page cache on the NUMA nodes that have memory and no CPU."""
    nodes, total = system_path("/sys/devices/system/node"), 0
    for name in os.listdir(nodes):
        if re.fullmatch("node[0-9]+", name) and not _text(f"{nodes}/{name}/cpulist").strip():
            if not (
                match := re.search(r"FilePages: +([0-9]+) kB", _text(f"{nodes}/{name}/meminfo"))
            ):
                raise OSError(f"the meminfo of NUMA {name} has no FilePages")
            total += int(match[1]) << 10
    return total
