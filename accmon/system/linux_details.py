"""What the doctor asks of Linux. Each function raises OSError where it cannot look."""

import os
import re
import resource

from accmon.system.files import read_bytes, system_path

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
    """The files that the process has in memory, each once, by its own paths."""
    lines = _text(f"/proc/{pid}/maps", _MOST_MAPS_BYTES).splitlines()
    rows = (line.split(None, 5) for line in lines)
    return list(dict.fromkeys(row[5].removesuffix(" (deleted)") for row in rows if len(row) == 6))
