"""What Linux can be asked to do when a parent process ends."""

import ctypes
import signal

_SET_PARENT_DEATH_SIGNAL, _SET_CHILD_SUBREAPER = 1, 36
# Looked up now, because the loader's lock may be held when a child of many threads needs it.
_prctl = ctypes.CDLL(None).prctl


def adopt_orphans() -> None:
    _prctl(_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def end_with_parent() -> None:
    """For a child, before its exec. To the kernel, the parent is the thread that forked."""
    _prctl(_SET_PARENT_DEATH_SIGNAL, signal.SIGTERM, 0, 0, 0)
