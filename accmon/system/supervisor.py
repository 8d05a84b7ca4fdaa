"""Runs a command as if nothing stood between it and the caller."""

import errno
import os
import signal
from contextlib import suppress
from typing import NoReturn

from accmon.system.files import read_bytes
from accmon.system.linux import adopt_orphans, close_descriptors_except, rename_process

_FORWARDED = {
    signal.SIGHUP,
    signal.SIGINT,
    signal.SIGQUIT,
    signal.SIGTERM,
    signal.SIGUSR1,
    signal.SIGUSR2,
    signal.SIGALRM,
    signal.SIGXCPU,
    signal.SIGWINCH,
}
_AWAITED = _FORWARDED | {signal.SIGCHLD}
_NOT_EXECUTABLE, _NOT_FOUND = 126, 127


class Supervisor:
    """Create it before any thread, so that every thread inherits its signal mask."""

    def __init__(self, words: list[str]) -> None:
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, _AWAITED)
        child_action = signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        # Orphans of the command become ours, and so are still known as part of it.
        adopt_orphans()
        self._witness = _Witness()
        failed, fail = os.pipe()
        self.pid = os.fork()
        if self.pid == 0:
            signal.signal(signal.SIGCHLD, child_action)
            _execute(words, mask, fail)
        os.close(fail)
        code = os.read(failed, 1)
        os.close(failed)
        self.start_error = os.strerror(code[0]) if code else None

    def wait(self) -> int:
        """The command's exit status, as a shell gives it."""
        try:
            while True:
                number = signal.sigwait(_AWAITED)
                if number != signal.SIGCHLD:
                    self._forward(number)
                elif (status := self._reap()) is not None:
                    return 128 - status if status < 0 else status
        finally:
            self._witness.dismiss()

    def _reap(self) -> int | None:
        while (ended := os.waitpid(-1, os.WNOHANG))[0]:
            if ended[0] == self.pid:
                return os.waitstatus_to_exitcode(ended[1])
        return None

    def _forward(self, number: int) -> None:
        with suppress(OSError):
            # A second Ctrl-C makes many programs give up on saving their work.
            if not (self._witness.also_got(number) and os.getpgid(self.pid) == os.getpgrp()):
                os.kill(self.pid, number)


class _Witness:
    """An idle process in our group. A signal that it got too has already reached the command."""

    PATIENCE = 0.05

    def __init__(self) -> None:
        questions, self._ask = os.pipe()
        self._answers, answer = os.pipe()
        self._pid = os.fork()
        if self._pid == 0:
            try:
                rename_process(b"signal-witness")
                close_descriptors_except((questions, answer))
                while number := os.read(questions, 1):
                    os.write(answer, b"y" if signal.sigtimedwait(number, self.PATIENCE) else b"n")
            finally:
                os._exit(0)
        os.close(questions)
        os.close(answer)

    def also_got(self, number: int) -> bool:
        try:
            os.write(self._ask, bytes([number]))
            return os.read(self._answers, 1) == b"y"
        except OSError:
            return False

    def dismiss(self) -> None:
        os.close(self._ask)
        with suppress(ChildProcessError):
            os.waitpid(self._pid, 0)


def _execute(words: list[str], mask: set[int | signal.Signals], fail: int) -> NoReturn:
    code = errno.EINVAL
    try:
        # Python ignores these, and has set LC_CTYPE if it found no UTF-8 locale.
        for number in (signal.SIGPIPE, signal.SIGXFSZ):
            signal.signal(number, signal.SIG_DFL)
        if signal.getsignal(signal.SIGINT) != signal.SIG_IGN:
            signal.signal(signal.SIGINT, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        environment = _original_environment()
        try:
            os.execvpe(words[0], words, environment)
        except OSError as error:
            if error.errno != errno.ENOEXEC:
                raise
            # A script with no #! line, which a shell would run itself.
            os.execve("/bin/sh", ["sh", "-c", 'exec "$@"', "sh", *words], environment)
    except OSError as error:
        code = error.errno or code
    except ValueError:
        code = errno.ENOENT
    finally:
        os.write(fail, bytes([code]))
        os._exit(_NOT_FOUND if code == errno.ENOENT else _NOT_EXECUTABLE)


def _original_environment() -> dict[bytes, bytes]:
    try:
        entries = read_bytes("/proc/self/environ", 1 << 26).split(b"\0")
    except OSError:
        return dict(os.environb)
    return {name: value for name, _, value in (e.partition(b"=") for e in entries) if name}
