"""Runs a command on Linux as if nothing stood between it and the caller.

The command gets the caller's signal state, environment, descriptors and terminal. Signals are
passed on to it, and its stops and its end are passed back.
"""

import ctypes
import errno
import fcntl
import math
import os
import resource
import signal
import stat
import sys
import time
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from typing import TYPE_CHECKING, NoReturn

from accmon import log
from accmon.errors import NOT_EXECUTABLE, NOT_FOUND
from accmon.run import signal_observer, survivors
from accmon.system import linux
from accmon.system.files import list_directory, read_bytes, read_text

assert sys.platform == "linux"

if TYPE_CHECKING:
    from accmon.run.ancestor import Ancestor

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
# Whoever signals processes one by one may reach an observer this much later, or earlier, than us.
_LATER_SECONDS = 0.05
_EARLIER_SECONDS = 1.0
# Nothing announces a new group. Programs make theirs as they start.
_LOOKING_SECONDS = 5.0


class Supervisor:
    """Create it before any thread, so that every thread inherits its signal mask."""

    def __init__(
        self,
        words: list[str],
        variables: Mapping[str, str | None],
        on_start: Callable[[int], None] | None,
        kept: Collection[int],
        ancestor: "Ancestor | None" = None,
    ) -> None:
        """Start the command. Of the caller's descriptors we keep only stderr and `kept` open.

        `variables` change its environment, and None removes one. `on_start` gets its pid.
        With an `ancestor`, it is started below that. Where there is no room for a second
        process, this one becomes the command.
        """
        self.pid, self._ancestor = 0, ancestor
        self._start_ticks = int(linux.uptime() * linux.TICKS_PER_SECOND)
        self._status: int | None = None
        self._stopped_by: int | None = None
        # A signal that reached the first was for our group. One that reached the second was for
        # every process, or for those with the command's words, which are among ours too.
        self._in_group: signal_observer.SignalObserver | None = None
        self._outside: signal_observer.SignalObserver | None = None
        self._foreground = _Foreground()
        given = set(_inherited_descriptors()) - {2, *kept}
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal_observer.ALL_SIGNALS)
        child_action = signal.signal(signal.SIGCHLD, signal.SIG_DFL)

        def become_command() -> int:
            signal.signal(signal.SIGCHLD, child_action)
            if on_start:
                on_start(os.getpid())
            return _execute(words, variables, mask)

        try:
            _fill_standard_descriptors()
            (gate, opener), (failed, fail) = os.pipe(), os.pipe()
            self.pid = ancestor.fork() if ancestor else os.fork()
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
        linux.adopt_orphans()
        try:
            _let_go(given)
            self._in_group = signal_observer.SignalObserver(
                signal_observer.PROCESS_NAME.encode(), self.pid, leaves_group=False
            )
            title = os.fsencode(" ".join(["witness", *words]))
            self._outside = signal_observer.SignalObserver(title, self.pid, leaves_group=True)
        except OSError as error:
            log.exception("preparing to pass signals on", error)

    def wait(self, on_warning: Callable[[], None]) -> int:
        """The command's exit status, as a shell gives it.

        `on_warning` is called for each signal after which we may be killed. It must not block.
        """
        since = 0.0
        while self._status is None:
            got = signal.sigtimedwait(signal_observer.ALL_SIGNALS, 0)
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
                if self._ancestor:
                    self._ancestor.continue_parent()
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

    @property
    def ending_signal(self) -> int | None:
        """That which the command died of. A status of 128+n does not tell."""
        return -self._status if self._status and self._status < 0 else None

    def _next_signal(self) -> signal.struct_siginfo:
        while self._foreground.is_looking:
            if got := signal.sigtimedwait(signal_observer.ALL_SIGNALS, _LATER_SECONDS):
                return got
            self._lend_terminal()
        return signal.sigwaitinfo(signal_observer.ALL_SIGNALS)

    def _lend_terminal(self) -> bool:
        if is_lent := self._foreground.lend(self.pid):
            # Whichever of its processes has touched the terminal meanwhile was stopped for that.
            with suppress(OSError):
                os.killpg(self.pid, signal.SIGCONT)
        return is_lent

    def has_left_processes(self) -> bool:
        """Whether the command, which has ended, left some running."""
        sessions = os.getsid(0), self.pid
        return survivors.Survivors(sessions, self._start_ticks, os.getpid()).any_stay()

    def end(self, status: int) -> NoReturn:
        """Exit now, whatever other threads are stuck in."""
        for observer in filter(None, (self._in_group, self._outside)):
            observer.dismiss()
        if self._status == -signal.SIGINT:
            end_as_interrupted()
        os._exit(status)

    def _reap(self) -> None:
        if self._ancestor and (stops := self._ancestor.stops()):
            self._stopped_by = stops[-1] or None
        options = os.WNOHANG | os.WUNTRACED | os.WCONTINUED
        while self._status is None and (change := os.waitpid(-1, options))[0]:
            pid, status = change
            has_ended = os.WIFEXITED(status) or os.WIFSIGNALED(status)
            if pid == self.pid:
                self._status = os.waitstatus_to_exitcode(status) if has_ended else None
                self._stopped_by = os.WSTOPSIG(status) if os.WIFSTOPPED(status) else None
            for observer in filter(None, (self._in_group, self._outside)):
                if has_ended and pid == observer.pid:
                    observer.pid = None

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
        if self._ancestor and got.si_pid and got.si_pid == self._ancestor.parent_pid:
            return False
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


def descriptor_named(path: str) -> int | None:
    """The inherited descriptor that a link such as /dev/stdout or /dev/fd/63 writes to."""
    if os.path.islink(path) and os.path.exists(path):
        for descriptor in _inherited_descriptors():
            writes = fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE != os.O_RDONLY
            if writes and os.path.samestat(os.stat(path), os.fstat(descriptor)):
                return descriptor
    return None


def end_as_interrupted() -> NoReturn:
    """A shell ends its loop or script on Ctrl-C only if its child died of the signal."""
    _raise(signal.SIGINT)
    # The first process of a container cannot.
    os._exit(128 + signal.SIGINT)


def cpu_seconds_left() -> float:
    """Until the limit that was meant for the command would kill this process."""
    hard = resource.getrlimit(resource.RLIMIT_CPU)[1]
    return math.inf if hard == resource.RLIM_INFINITY else hard - time.process_time()


# Starting the command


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


def _execute(words: list[str], variables: Mapping[str, str | None], mask: Collection[int]) -> int:
    """Become the command. It returns only where that fails, with the error's number."""
    # Python ignores these, and has set LC_CTYPE if it found no UTF-8 locale.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    if signal.getsignal(signal.SIGINT) != signal.SIG_IGN:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    environment = _original_environment()
    for name, value in variables.items():
        if value is None:
            environment.pop(os.fsencode(name), None)
        else:
            environment[os.fsencode(name)] = os.fsencode(value)
    try:
        try:
            os.execvpe(words[0], words, environment)
        except OSError as error:
            if error.errno != errno.ENOEXEC:
                raise
            # A script with no #! line, which a shell would run itself.
            os.execve("/bin/sh", ["sh", "-c", 'exec "$@"', "sh", *words], environment)
    except OSError as error:
        return error.errno or errno.EINVAL
    except ValueError:
        return errno.ENOENT


def _original_environment() -> dict[bytes, bytes]:
    try:
        entries = read_bytes("/proc/self/environ", 1 << 26).split(b"\0")
    except OSError:
        return dict(os.environb)
    return {name: value for name, _, value in (e.partition(b"=") for e in entries) if name}


def _inherited_descriptors() -> list[int]:
    """Those that a command will get. What Python opens is closed on exec."""
    found = []
    for descriptor in map(int, list_directory("/proc/self/fd")):
        # The listing's own descriptor is in the list, and is already closed.
        with suppress(OSError):
            if os.get_inheritable(descriptor):
                found.append(descriptor)
    return found


def _let_go(descriptors: Collection[int]) -> None:
    """Close our copies, so that the other end sees it when the command closes its own."""
    for descriptor in descriptors:
        # A POSIX lock taken before our exec stays with us, and closing would release it.
        if " POSIX " in (read_text(f"/proc/self/fdinfo/{descriptor}") or ""):
            continue
        # Closing a file on a full network disk reports the error, and still closes it.
        with suppress(OSError):
            os.close(descriptor)
    _fill_standard_descriptors()


def _fill_standard_descriptors() -> None:
    """So that no pipe of ours is taken for a closed stdin, stdout or stderr. An exec undoes it."""
    while (nowhere := os.open(os.devnull, os.O_RDWR)) <= 2:
        pass
    os.close(nowhere)


# Signals and the terminal


def _also_got(
    observer: signal_observer.SignalObserver | None, got: signal.struct_siginfo, since: float
) -> bool:
    return observer is not None and observer.also_got(got.si_signo, got.si_pid, since)


def _raise(number: int) -> None:
    """Take the signal's default action."""
    if number != signal.SIGSTOP:
        signal.signal(number, signal.SIG_DFL)
    signal.raise_signal(number)
    signal.pthread_sigmask(signal.SIG_SETMASK, signal.pthread_sigmask(signal.SIG_UNBLOCK, [number]))


class _Foreground:
    """Gives the terminal to a command that makes a process group of its own, as `timeout` does.

    Started by a shell, such a command leads the foreground group already, and that call changes
    nothing. Under accmon it would move to the background, where it cannot read the terminal.
    Create it while accmon still has the caller's descriptors, and use it with TTOU blocked.
    """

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
