"""What Linux can be asked to do for a parent and its children."""

import ctypes
import signal

from accmon.system.files import read_text

_SET_PARENT_DEATH_SIGNAL, _SET_NAME, _SET_CHILD_SUBREAPER = 1, 15, 36
# Looked up now, because the loader's lock may be held when a child of many threads needs it.
_prctl = ctypes.CDLL(None).prctl


def adopt_orphans() -> None:
    _prctl(_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def end_with_parent() -> None:
    """For a child, before its exec. To the kernel, the parent is the thread that forked."""
    _prctl(_SET_PARENT_DEATH_SIGNAL, signal.SIGTERM, 0, 0, 0)


def rename(name: bytes) -> None:
    """For a fork that `pkill` must not take for its parent, by name or by command line."""
    _prctl(_SET_NAME, name, 0, 0, 0)
    cells = (read_text("/proc/self/stat") or "").rpartition(") ")[2].split()
    start, end = map(int, cells[45:47] or (0, 0))
    if room := end - start:
        ctypes.memmove(start, name[: room - 1].ljust(room, b"\0"), room)
