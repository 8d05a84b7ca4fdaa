"""Whether this machine keeps each user's processes from the others."""

import re

from accmon import log
from accmon.system.files import read_bytes, system_path

_MOST_BYTES = 16 << 20


def hides_processes() -> bool:
    """Whether /proc is mounted with hidepid. True also where the look fails."""
    # A container that shares the host's pids has a /proc of its own, and pid 1 has the host's.
    return any(map(_has_hidepid, ("self", "1")))


def _has_hidepid(process: str) -> bool:
    try:
        mounts = read_bytes(system_path(f"/proc/{process}/mounts"), _MOST_BYTES)
    except (FileNotFoundError, PermissionError):
        # There is no /proc, or pid 1 is hidden, which our own mounts then show.
        return False
    except OSError as error:
        log.exception("reading the mounts", error)
        return True
    # The last lies on top. The kernel lists the option only where it is on.
    return any(b"hidepid=" in each for each in re.findall(rb" /proc proc (\S+)", mounts)[-1:])
