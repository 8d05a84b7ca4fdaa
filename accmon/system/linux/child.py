"""Linux's faster ways to start the child of system/child.py."""

# The socket module itself would add 3 ms to every start.
import _socket
import errno
import os
import signal
import sys
from collections.abc import Callable
from contextlib import suppress

from accmon import system

assert sys.platform == "linux"

# So that neither side has to wait when the other is held up. The kernel may allow less.
_BUFFER_BYTES = 1 << 20
# Python code with which a child goes on in a fork, and sends that one's pid back through stdin.
DISOWNING = "import os\nif pid := os.fork(): os.write(0, b'%d' % pid); os._exit(0)\n"


class Started:
    def __init__(self, pid: int) -> None:
        self.pid = pid

    def poll(self) -> int | None:
        try:
            pid, status = os.waitpid(self.pid, os.WNOHANG)
        except ChildProcessError:
            # `accmon run` reaps every child, as it adopts its command's orphans.
            return 0
        return os.waitstatus_to_exitcode(status) if pid else None

    def kill(self) -> None:
        with suppress(ProcessLookupError):
            os.kill(self.pid, signal.SIGKILL)


class Disowned(Started):
    """A process that is no child of ours, unless we are a container's first."""

    def __init__(self, child: Started, to_stdin: int) -> None:
        """`child` runs DISOWNING first. Raises OSError."""
        with suppress(ChildProcessError):
            os.waitpid(child.pid, 0)
        if not system.wait_for_input([to_stdin], 0):
            raise ChildProcessError(errno.ECHILD, "Python did not start, or could not fork")
        super().__init__(int(os.read(to_stdin, 32)))
        self._stat, self._starter = system.stat(self.pid), os.getpid()

    def poll(self) -> int | None:
        # To a fork of ours it is nothing, as a child would be.
        now = system.stat(self.pid) if os.getpid() == self._starter else None
        if now and self._stat and now.start_ticks == self._stat.start_ticks:
            return None
        return super().poll()


def channel() -> tuple[int, int]:
    """Ends to read and to write. A large pipe would use up the user's allowance for all pipes."""
    reading, writing = _socket.socketpair()
    writing.setsockopt(_socket.SOL_SOCKET, _socket.SO_SNDBUF, _BUFFER_BYTES)
    # The program around the API may have set a default timeout.
    reading.setblocking(True)
    writing.setblocking(True)
    return reading.detach(), writing.detach()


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
