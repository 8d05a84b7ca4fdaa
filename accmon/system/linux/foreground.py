"""Gives the terminal to a command that makes a process group of its own, as `timeout` does.

Started by a shell, such a command leads the foreground group already, and that call changes
nothing. Under accmon it would move to the background, where it cannot read the terminal.
"""

import os
import stat
import sys
import time
from contextlib import suppress

assert sys.platform == "linux"

# Nothing announces a new group. Programs make theirs as they start.
_LOOKING_SECONDS = 5.0


class Foreground:
    """Create it while accmon still has the caller's descriptors, and use it with TTOU blocked."""

    def __init__(self) -> None:
        # The other programs of a pipeline, such as a pager, share our group and need the terminal.
        self._may_lend = os.getpgrp() == os.getpid() and not any(map(_is_pipe, (0, 1, 2)))
        self._look_until = time.monotonic() + _LOOKING_SECONDS

    @property
    def is_looking(self) -> bool:
        """Whether `lend` should be tried again soon."""
        return self._may_lend and time.monotonic() < self._look_until

    def lend(self, command: int) -> bool:
        """Whether the command's group has just got the terminal."""
        if self._may_lend and os.getpgid(command) == command:
            self._look_until = 0.0
            return _move(os.getpgrp(), command)
        return False

    def take_back(self, command: int) -> None:
        if self._may_lend:
            _move(command, os.getpgrp())


def _is_pipe(descriptor: int) -> bool:
    with suppress(OSError):
        return stat.S_ISFIFO(os.fstat(descriptor).st_mode)
    return False


def _move(holder: int, to: int) -> bool:
    """False where there is no terminal, or another group has it."""
    with suppress(OSError), open("/dev/tty", "rb", 0) as terminal:
        if os.tcgetpgrp(terminal.fileno()) == holder:
            os.tcsetpgrp(terminal.fileno(), to)
            return True
    return False
