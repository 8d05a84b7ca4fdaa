"""Runs a command on Linux, and passes on its signals, its stops and its end."""

import ctypes
import errno
import math
import os
import resource
import signal
import sys
import time
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from typing import NoReturn

from accmon import log
from accmon.errors import NOT_EXECUTABLE, NOT_FOUND
from accmon.system.linux import TICKS_PER_SECOND, adopt_orphans, uptime
from accmon.system.linux.foreground import Foreground
from accmon.system.linux.inheritance import (
    descriptor_named,
    execute,
    fill_standard_descriptors,
    inherited_descriptors,
    let_go,
)
from accmon.system.linux.survivors import Survivors
from accmon.system.linux.witness import ALL_SIGNALS, WITNESS_NAME, Witness

assert sys.platform == "linux"

__all__ = [
    "Supervisor",
    "cpu_seconds_left",
    "descriptor_named",
    "end_as_interrupted",
    "has_left_processes",
]

_SI_QUEUE = -1
# Every other signal may be a warning that KILL follows.
_ROUTINE = {
    signal.SIGCHLD,
    signal.SIGCONT,
    signal.SIGTSTP,
    signal.SIGTTIN,
    signal.SIGTTOU,
    signal.SIGWINCH,
}
# Whoever signals processes one by one may reach a witness this much later, or earlier, than us.
_LATER_SECONDS = 0.05
_EARLIER_SECONDS = 1.0


class Supervisor:
    """Create it before any thread, so that every thread inherits its signal mask."""

    def __init__(
        self,
        words: list[str],
        variables: Mapping[str, str | None] | None = None,
        on_start: Callable[[int], None] | None = None,
        kept: Collection[int] = (),
    ) -> None:
        """Start the command. Of the caller's descriptors we keep only stderr and `kept` open.

        `variables` change its environment, and None removes one. `on_start` gets its pid.
        Where there is no room for a second process, this one becomes the command.
        """
        self.pid = 0
        self._status: int | None = None
        self._stopped_by: int | None = None
        # A signal that reached the first was for our group. One that reached the second was for
        # every process, or for those with the command's words, which are among ours too.
        self._in_group: Witness | None = None
        self._outside: Witness | None = None
        self._foreground = Foreground()
        given = set(inherited_descriptors()) - {2, *kept}
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, ALL_SIGNALS)
        child_action = signal.signal(signal.SIGCHLD, signal.SIG_DFL)

        def become_command() -> int:
            signal.signal(signal.SIGCHLD, child_action)
            if on_start:
                on_start(os.getpid())
            return execute(words, variables or {}, mask)

        try:
            fill_standard_descriptors()
            (gate, opener), (failed, fail) = os.pipe(), os.pipe()
            self.pid = os.fork()
        except OSError as error:
            log.exception("forking for the command", error)
            code = become_command()
        else:
            if self.pid == 0:
                _start_when_let(become_command, gate, opener, fail)
            os.close(gate)
            os.close(fail)
            self._prepare(words, given)
            os.close(opener)
            code = int.from_bytes(os.read(failed, 1), "big")
            os.close(failed)
        self.start_error = os.strerror(code) if code else None
        if code:
            self._status = NOT_FOUND if code == errno.ENOENT else NOT_EXECUTABLE

    def _prepare(self, words: list[str], given: Collection[int]) -> None:
        # Orphans of the command become ours, and so are still known as part of it.
        adopt_orphans()
        try:
            let_go(given)
            self._in_group = Witness(WITNESS_NAME.encode(), self.pid, leaves_group=False)
            title = os.fsencode(" ".join(["witness", *words]))
            self._outside = Witness(title, self.pid, leaves_group=True)
        except OSError as error:
            log.exception("preparing to pass signals on", error)

    def wait(self, on_warning: Callable[[], None]) -> int:
        """The command's exit status, as a shell gives it.

        `on_warning` is called for each signal after which we may be killed. It must not block.
        """
        since = 0.0
        while self._status is None:
            got = signal.sigtimedwait(ALL_SIGNALS, 0)
            is_backlog = got is not None
            if got is None:
                if self._stopped_by:
                    self._stop_too(self._stopped_by)
                    continue
                got = self._next_signal()
                since = time.monotonic() - _EARLIER_SECONDS
            if got.si_signo == signal.SIGCONT:
                # A shell's `fg` gives the terminal to our group.
                self._foreground.lend(self.pid)
            if self._is_for_command(got):
                if got.si_signo not in _ROUTINE:
                    on_warning()
                try:
                    self._forward(got, since, is_backlog)
                except OSError as error:
                    log.exception("passing a signal on", error)
            self._reap()
        self._foreground.take_back(self.pid)
        return 128 - self._status if self._status < 0 else self._status

    def _next_signal(self) -> signal.struct_siginfo:
        while self._foreground.is_looking:
            if got := signal.sigtimedwait(ALL_SIGNALS, _LATER_SECONDS):
                return got
            self._lend_terminal()
        return signal.sigwaitinfo(ALL_SIGNALS)

    def _lend_terminal(self) -> bool:
        if is_lent := self._foreground.lend(self.pid):
            # Whichever of its processes has touched the terminal meanwhile was stopped for that.
            with suppress(OSError):
                os.killpg(self.pid, signal.SIGCONT)
        return is_lent

    def end(self, status: int) -> NoReturn:
        """Exit now, whatever other threads are stuck in."""
        for witness in filter(None, (self._in_group, self._outside)):
            witness.dismiss()
        if self._status == -signal.SIGINT:
            end_as_interrupted()
        os._exit(status)

    def _reap(self) -> None:
        options = os.WNOHANG | os.WUNTRACED | os.WCONTINUED
        while self._status is None and (change := os.waitpid(-1, options))[0]:
            pid, status = change
            has_ended = os.WIFEXITED(status) or os.WIFSIGNALED(status)
            if pid == self.pid:
                self._status = os.waitstatus_to_exitcode(status) if has_ended else None
                self._stopped_by = os.WSTOPSIG(status) if os.WIFSTOPPED(status) else None
            for witness in filter(None, (self._in_group, self._outside)):
                if has_ended and pid == witness.pid:
                    witness.pid = None

    def _stop_too(self, number: int) -> None:
        """The caller sees only us stop. The command may be continued without us, by its pid."""
        self._stopped_by = None
        if number in (signal.SIGTTIN, signal.SIGTTOU) and self._lend_terminal():
            return
        waker = self._outside
        if waker and waker.toggle_waking():
            _raise(number)
            waker.toggle_waking()
        elif number != signal.SIGSTOP:
            _raise(number)

    def _is_for_command(self, got: signal.struct_siginfo) -> bool:
        """Not one about our own children, CPU limit or writes."""
        if got.si_code > 0:
            return got.si_signo not in (signal.SIGCHLD, signal.SIGXCPU)
        return got.si_pid != os.getpid() and not (self._outside and got.si_pid == self._outside.pid)

    def _forward(self, got: signal.struct_siginfo, since: float, is_backlog: bool) -> None:
        """Only if it has not arrived: a second Ctrl-C makes programs give up saving their work."""
        number = got.si_signo
        is_queued = number >= signal.SIGRTMIN
        group = os.getpgid(self.pid)
        for_group = has_arrived = False
        for pause in (0, 0 if is_queued and is_backlog else _LATER_SECONDS):
            time.sleep(pause)
            for_group = for_group or _also_got(self._in_group, got, since)
            for_all = _also_got(self._outside, got, since)
            if has_arrived := for_all or (for_group and group == os.getpgrp()):
                break
        if has_arrived:
            if not is_queued:
                # `timeout` signals us and at once our group, which the command would see as one.
                signal.sigtimedwait([number], 0)
        elif for_group and group == self.pid:
            os.killpg(group, number)
        elif got.si_code == _SI_QUEUE:
            # The value that came with it lies where SIGCHLD has its status.
            ctypes.CDLL(None).sigqueue(self.pid, number, ctypes.c_void_p(got.si_status))
        else:
            os.kill(self.pid, number)


def end_as_interrupted() -> NoReturn:
    """A shell ends its loop or script on Ctrl-C only if its child died of the signal."""
    _raise(signal.SIGINT)
    # The first process of a container cannot.
    os._exit(128 + signal.SIGINT)


def has_left_processes(pid: int, age: float) -> bool:
    """Whether the command, which began `age` seconds ago and has ended, left some running."""
    start_ticks = int((uptime() - age) * TICKS_PER_SECOND)
    return Survivors((os.getsid(0), pid), start_ticks, os.getpid()).any_stay()


def cpu_seconds_left() -> float:
    """Until the limit that was meant for the command would kill this process."""
    hard = resource.getrlimit(resource.RLIMIT_CPU)[1]
    return math.inf if hard == resource.RLIM_INFINITY else hard - time.process_time()


def _also_got(witness: Witness | None, got: signal.struct_siginfo, since: float) -> bool:
    return witness is not None and witness.also_got(got.si_signo, got.si_pid, since)


def _raise(number: int) -> None:
    """Take the signal's default action."""
    if number != signal.SIGSTOP:
        signal.signal(number, signal.SIG_DFL)
    signal.raise_signal(number)
    signal.pthread_sigmask(signal.SIG_SETMASK, signal.pthread_sigmask(signal.SIG_UNBLOCK, [number]))


def _start_when_let(become: Callable[[], int], gate: int, opener: int, fail: int) -> NoReturn:
    code = errno.EINVAL
    try:
        os.close(opener)
        os.read(gate, 1)
        code = become()
    finally:
        with suppress(OSError):
            os.write(fail, bytes([code]))
        os._exit(NOT_EXECUTABLE)
