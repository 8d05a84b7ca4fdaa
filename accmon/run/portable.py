"""`run` on macOS and Windows. supervisor.py and survivors.py say what each name is for."""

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
from accmon.system.portable_range_locks import RangeLocks

# Windows runs no signal handler during a wait.
_WAIT_SECONDS = 0.2


class Supervisor:
    def __init__(
        self,
        words: list[str],
        variables: Mapping[str, str | None],
        on_start: Callable[[int], None] | None,
        kept: Collection[int],
    ) -> None:
        """The command shares our console, and so gets Ctrl-C by itself. It outlives us."""
        self.pid, self.start_error, self._status = 0, None, NOT_FOUND
        self._process: subprocess.Popen[bytes] | None = None
        self._signals: list[int] = []
        for number in system.STOP_SIGNALS:
            if signal.getsignal(number) != signal.SIG_IGN:
                signal.signal(number, lambda number, _: self._signals.append(number))
        environment = {**os.environ, **variables}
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

    @property
    def ending_signal(self) -> int | None:
        status = self._process.returncode if self._process else None
        return -status if status and status < 0 else None

    def has_left_processes(self) -> bool:
        """Only Linux tells whose an orphan was."""
        return False

    def end(self, status: int) -> NoReturn:
        # A status of Windows' has 32 bits without a sign, and os._exit takes them with one.
        os._exit(status - (1 << 32) if status >> 31 else status)


class ClaimHolder:
    """It needs no process, since each lock names the process that it ends with."""

    def __init__(self) -> None:
        self.locks = RangeLocks()

    def start(self) -> None:
        pass

    def last_as_long_as(self, pid: int, start_ticks: int, inherited: tuple[str, str]) -> None:
        self.locks.keeper = pid, start_ticks

    def let_go(self) -> None:
        self.locks.remove()


def descriptor_named(path: str) -> int | None:
    return None


def end_as_interrupted() -> NoReturn:
    os._exit(128 + signal.SIGINT)


def cpu_seconds_left() -> float:
    return math.inf
