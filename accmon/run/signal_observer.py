"""An idle process that tells `accmon run` which signals were also sent to others."""

import os
import signal
import struct
import sys
import time
from contextlib import suppress
from typing import NoReturn

from accmon.system import linux, posix
from accmon.system.files import read_text

assert sys.platform == "linux"

PROCESS_NAME = "signal-witness"
ALL_SIGNALS = signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP}
# The parent's orders. The kernel delivers the highest numbers last, after whatever was pending.
_CATCH_UP = signal.SIGRTMAX
_TOGGLE_WAKING = signal.SIGRTMAX - 1
# A signal's number, its sender and its time. The number 0 answers _CATCH_UP.
_SIGHTING = struct.Struct("iid")
_ANSWER_SECONDS = 1.0
_WAKING_SECONDS = 0.1


class SignalObserver:
    """Create it with every signal blocked. Raises OSError."""

    def __init__(self, title: bytes, command: int, leaves_group: bool) -> None:
        self._sightings: list[tuple[int, int, float]] = []
        self._pipe, writing = os.pipe()
        parent = os.getpid()
        self.pid: int | None = os.fork()
        if self.pid == 0:
            try:
                linux.end_with_parent(signal.SIGKILL)
                if leaves_group:
                    os.setsid()
                linux.rename_process(PROCESS_NAME.encode(), title)
                linux.close_descriptors_except((writing,))
                if os.getppid() == parent:
                    _report_signals(writing, parent, command)
            finally:
                os._exit(0)
        os.close(writing)
        self._catch_up()

    def also_got(self, number: int, sender: int, since: float) -> bool:
        """Each sighting answers one question."""
        self._catch_up()
        self._sightings = [each for each in self._sightings if each[2] >= since]
        for each in self._sightings:
            if each[:2] == (number, sender):
                self._sightings.remove(each)
                return True
        return False

    def _catch_up(self) -> None:
        if not self._order(_CATCH_UP):
            return
        while posix.wait_for_input([self._pipe], _ANSWER_SECONDS):
            data = os.read(self._pipe, 4096 * _SIGHTING.size)
            sightings = list(_SIGHTING.iter_unpack(data))
            self._sightings += sightings
            if not data or any(number == 0 for number, _, _ in sightings):
                return

    def toggle_waking(self) -> bool:
        """Between two calls it continues us whenever the command runs. False if it has gone."""
        return self._order(_TOGGLE_WAKING)

    def dismiss(self) -> None:
        if self.pid and self._order(signal.SIGKILL):
            with suppress(ChildProcessError):
                os.waitpid(self.pid, 0)

    def _order(self, number: int) -> bool:
        if self.pid:
            os.kill(self.pid, number)
        return bool(self.pid)


def _report_signals(pipe: int, parent: int, command: int) -> NoReturn:
    is_waking = False
    while True:
        if is_waking:
            got = signal.sigtimedwait(ALL_SIGNALS, _WAKING_SECONDS)
        else:
            got = signal.sigwaitinfo(ALL_SIGNALS)
        if got is None:
            if not _is_stopped(command):
                os.kill(parent, signal.SIGCONT)
        elif (got.si_signo, got.si_pid) == (_TOGGLE_WAKING, parent):
            is_waking = not is_waking
        else:
            number = 0 if got.si_pid == parent else got.si_signo
            os.write(pipe, _SIGHTING.pack(number, got.si_pid, time.monotonic()))


def _is_stopped(pid: int) -> bool:
    return (read_text(f"/proc/{pid}/stat") or "").rpartition(") ")[2].startswith("T")
