"""Linux's faster ways to start the child of system/child.py."""

import fcntl
import os
import signal
import sys
from collections.abc import Callable, Iterable
from contextlib import suppress

from accmon import log, system

assert sys.platform == "linux"


class Started:
    def __init__(self, pid: int) -> None:
        self._pid = pid

    def poll(self) -> int | None:
        try:
            pid, status = os.waitpid(self._pid, os.WNOHANG)
        except ChildProcessError:
            # `accmon run` reaps every child, as it adopts its command's orphans.
            return 0
        return os.waitstatus_to_exitcode(status) if pid else None

    def kill(self) -> None:
        with suppress(ProcessLookupError):
            os.kill(self._pid, signal.SIGKILL)


def enlarge(pipes: Iterable[int], size: int) -> None:
    try:
        for pipe in pipes:
            fcntl.fcntl(pipe, fcntl.F_SETPIPE_SZ, size)
    except OSError as error:
        log.exception("enlarging the child's pipes", error)


def fork(work: Callable[[], None], stdin: int, stdout: int) -> Started:
    # It spares a second interpreter its start and its imports, about half of a one-shot run.
    if pid := os.fork():
        return Started(pid)
    try:
        os.dup2(stdin, 0)
        os.dup2(stdout, 1)
        work()
    finally:
        os._exit(1)


def spawn(command: list[str], stdin: int, stdout: int) -> Started:
    actions = [
        (os.POSIX_SPAWN_DUP2, stdin, 0),
        (os.POSIX_SPAWN_DUP2, stdout, 1),
        (os.POSIX_SPAWN_OPEN, 2, os.devnull, os.O_RDWR, 0),
    ]
    return Started(os.posix_spawn(command[0], command, os.environ, file_actions=actions))


def detach() -> None:
    """In the child: drop the parent's terminal, signal mask and files."""
    os.setsid()
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    system.close_descriptors_except((0, 1))
