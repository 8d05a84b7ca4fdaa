"""Starts a command, on Linux, below a process that can later become a program to read its stacks.

Under Yama's ptrace_scope=1, as on Ubuntu, a process may read only its own descendants.

    accmon ─► ancestor, which execs py-spy ─► parent ─► command

The ancestor ends with py-spy. The parent stays, since a command may ask to be killed when its
parent ends, and tells accmon of the command's stops. It leaves the ended command for accmon to
adopt and reap.
"""

import os
import signal
import sys
from collections.abc import Sequence
from contextlib import suppress
from typing import NoReturn

from accmon import log
from accmon.system import linux, posix

assert sys.platform == "linux"

_ENDS = os.CLD_EXITED, os.CLD_KILLED, os.CLD_DUMPED
_STOPS = os.WSTOPPED | os.WCONTINUED


class Ancestor:
    def __init__(self) -> None:
        # Each is 0 where there was no room for these two processes.
        self.pid = self.parent_pid = 0

    def fork(self) -> int:
        """As os.fork, with every signal blocked. Raises OSError."""
        linux.adopt_orphans()
        accmon = os.getpid()
        (orders, self._orders), (self._reports, report) = os.pipe(), os.pipe()
        # Nothing is written to it. It ends when the ancestor does, whoever reaps that.
        self._lifeline, lifeline = os.pipe()
        if (ancestor := os.fork()) == 0:
            try:
                if os.fork():
                    _become_when_told(orders, lifeline, accmon)
                linux.adopt_orphans()
                if (command := os.fork()) == 0:
                    return 0
                _report_stops(command, report, accmon)
            except OSError:
                # accmon sees its pipes end, and carries on without these two.
                os._exit(1)
        for descriptor in orders, report, lifeline:
            os.close(descriptor)
        if not (pids := os.read(self._reports, 8)):
            return os.fork()
        self.pid, self.parent_pid = ancestor, int.from_bytes(pids[:4], "big")
        return int.from_bytes(pids[4:], "big")

    # For the supervisor

    def stops(self) -> bytes:
        """Since the last call: each signal that stopped the command, and 0 where it went on."""
        if self.parent_pid and posix.wait_for_input([self._reports], 0):
            return os.read(self._reports, 4096)
        return b""

    def continue_parent(self) -> None:
        """It is stopped with our group, and whoever continues us by pid does not know of it."""
        if self.parent_pid:
            with suppress(ProcessLookupError, PermissionError):
                os.kill(self.parent_pid, signal.SIGCONT)

    # For the program that it becomes

    def become(self, words: Sequence[str]) -> None:
        """Only once. The program has no terminal, and ends when we do. Raises OSError."""
        with open(self._orders, "wb") as orders:
            orders.write(b"\0".join(map(os.fsencode, words)))

    def send_signal(self, number: int) -> None:
        if not self.ends_within(0):
            with suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def ends_within(self, seconds: float) -> bool:
        return bool(posix.wait_for_input([self._lifeline], seconds))


def _become_when_told(orders: int, lifeline: int, accmon: int) -> NoReturn:
    try:
        linux.end_with_parent(signal.SIGKILL)
        os.setsid()
        linux.rename_process(b"stack-reader")
        linux.close_descriptors_except((orders, lifeline))
        for _ in range(3):
            os.set_inheritable(os.open(os.devnull, os.O_RDWR), True)
        os.set_inheritable(lifeline, True)
        with open(orders, "rb") as file:
            words = file.read().split(b"\0")
        # Ignoring it drops one that is pending. The other signals stay blocked.
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGINT])
        if words[0] and os.getppid() == accmon:
            os.execv(words[0], words)
    except OSError as error:
        log.reopen()
        log.exception("starting to read stacks", error)
    finally:
        os._exit(1)


def _report_stops(command: int, report: int, accmon: int) -> NoReturn:
    """It stays in accmon's group: from another, it would change what Ctrl-Z does to the command."""
    try:
        linux.rename_process(b"command-parent")
        linux.close_descriptors_except((report,))
        os.write(report, os.getpid().to_bytes(4, "big") + command.to_bytes(4, "big"))
        while change := os.waitid(os.P_ALL, 0, os.WEXITED | _STOPS | os.WNOWAIT):
            if change.si_pid != command:
                os.waitid(os.P_PID, change.si_pid, os.WEXITED | _STOPS | os.WNOHANG)
            elif change.si_code in _ENDS:
                break
            elif stop := os.waitid(os.P_PID, command, _STOPS | os.WNOHANG):
                number = stop.si_status if stop.si_code == os.CLD_STOPPED else 0
                os.write(report, bytes([number]))
                os.kill(accmon, signal.SIGCHLD)
    finally:
        # accmon then adopts the command, whether that has ended or not.
        os._exit(0)
