"""Runs a command on macOS and Windows. linux/supervisor.py says what each name is for."""

import errno
import math
import os
import shutil
import signal
import subprocess
import sys
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from typing import NoReturn

from accmon import system
from accmon.errors import NOT_EXECUTABLE, NOT_FOUND

__all__ = [
    "Supervisor",
    "cpu_seconds_left",
    "descriptor_named",
    "end_as_interrupted",
    "has_left_processes",
]

# Windows runs no signal handler during a wait.
_WAIT_SECONDS = 0.2


class Supervisor:
    def __init__(
        self,
        words: list[str],
        variables: Mapping[str, str | None] | None = None,
        on_start: Callable[[int], None] | None = None,
        kept: Collection[int] = (),
    ) -> None:
        """The command shares our console, and so gets Ctrl-C by itself. It outlives us."""
        self.pid, self.start_error, self._status = 0, None, NOT_FOUND
        self._process: subprocess.Popen[bytes] | None = None
        self._signals: list[int] = []
        for number in system.STOP_SIGNALS:
            if signal.getsignal(number) != signal.SIG_IGN:
                signal.signal(number, lambda number, _: self._signals.append(number))
        environment = {**os.environ, **(variables or {})}
        try:
            self._process = subprocess.Popen(
                # Windows would look beside our own python.exe first, and not at all for a .bat.
                [shutil.which(words[0]) or words[0], *words[1:]],
                env={name: value for name, value in environment.items() if value is not None},
                close_fds=False,
            )
        except OSError as error:
            self.start_error = error.strerror
            self._status = NOT_FOUND if error.errno == errno.ENOENT else NOT_EXECUTABLE
        else:
            self.pid = self._process.pid
            if on_start:
                on_start(self.pid)

    def wait(self, on_warning: Callable[[], None]) -> int:
        while self._process:
            with suppress(subprocess.TimeoutExpired):
                status = self._process.wait(_WAIT_SECONDS)
                return 128 - status if status < 0 else status
            while self._signals:
                number = self._signals.pop(0)
                on_warning()
                if sys.platform != "win32" and number != signal.SIGINT:
                    self._process.send_signal(number)
        return self._status

    def end(self, status: int) -> NoReturn:
        # A status of Windows' has 32 bits without a sign, and os._exit takes them with one.
        os._exit(status - (1 << 32) if status >> 31 else status)


def descriptor_named(path: str) -> int | None:
    return None


def end_as_interrupted() -> NoReturn:
    os._exit(128 + signal.SIGINT)


def has_left_processes(pid: int, age: float) -> bool:
    """Only Linux tells whose an orphan was."""
    return False


def cpu_seconds_left() -> float:
    return math.inf
