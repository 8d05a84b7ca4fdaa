"""A child process that holds no terminal, and talks to its parent over two pipes.

The child is told to end by the closing of its control pipe, which happens however the parent ends.
"""

# The socket module itself would hold up the fork of `--once` for 4 ms, which its limit needs.
import _socket
import errno
import os
import signal
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import TYPE_CHECKING, Literal, Protocol

from accmon import log, system

if TYPE_CHECKING:
    from accmon.system.programs import Program

# The child's work, given its control pipe and its output pipe. It returns the exit status.
Entry = Callable[[int, int], int]

# How the child is started. Only a program with no other thread may have it forked. A library's
# is disowned, so that the program around it does not meet it in os.wait().
Start = Literal["fork", "spawn", "disown"]

_POLITE_SECONDS = 0.4
# So that neither side has to wait when the other is held up. The kernel may allow less.
_BUFFER_BYTES = 1 << 20
# The parent's import path is passed on whole, so the working directory cannot shadow a module.
_BOOTSTRAP = (
    "import sys; sys.path[:] = sys.argv[1:]; from accmon.system.child import run_as_child; "
    "from {module} import {function}; run_as_child({function})"
)
# With this before it, the child goes on in a fork, and sends that one's pid back through stdin.
_DISOWNING = "import os\nif pid := os.fork(): os.write(0, b'%d' % pid); os._exit(0)\n"


class Child:
    def __init__(self, entry: Entry, start: Start) -> None:
        """`entry` is a module's function."""
        (control, self._control), (self.output, output) = _pipes()
        self.started_at = time.monotonic()
        self.status: int | None = None
        try:
            self._process = _start(entry, control, self._control, output, start)
        except OSError:
            os.close(self._control)
            os.close(self.output)
            raise
        finally:
            os.close(control)
            os.close(output)
        _running.add(self)

    def send(self, data: bytes) -> None:
        if self not in _running:
            return
        try:
            with open(self._control, "wb", closefd=False) as control:
                control.write(data)
        except OSError as error:
            # A child that has already died is found out when its output ends.
            if not system.is_broken_pipe(error):
                raise

    def has_ended(self) -> bool:
        if self.status is None:
            self.status = self._process.poll()
        return self.status is not None

    def stop(self) -> None:
        """Ask first: killing a process inside the driver has been seen to freeze a GPU."""
        if self not in _running:
            return
        _running.remove(self)
        os.close(self._control)
        deadline = time.monotonic() + _POLITE_SECONDS
        while time.monotonic() < deadline and system.wait_for_input(
            [self.output], deadline - time.monotonic()
        ):
            if not os.read(self.output, 1 << 16):
                break
        os.close(self.output)
        if not self._ends_within(min(deadline - time.monotonic(), 0.1)):
            self._process.kill()
            self._ends_within(0.2)

    def _ends_within(self, seconds: float) -> bool:
        deadline = time.monotonic() + seconds
        while not self.has_ended() and time.monotonic() < deadline:
            time.sleep(0.0005)
        return self.has_ended()


_running: set[Child] = set()


def _forget_children() -> None:
    """In a fork, such as a data loader's worker, whose copy of a pipe would keep a child alive."""
    while _running:
        child = _running.pop()
        os.close(child._control)
        os.close(child.output)


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_forget_children)


def run_as_child(entry: Entry) -> None:
    """The pipes arrive as stdin and stdout. They are moved, because a driver may print."""
    if sys.platform != "win32":
        signal.pthread_sigmask(signal.SIG_SETMASK, ())
    # It becomes stderr if there was none, and the pipes then come after that.
    nowhere = os.open(os.devnull, os.O_RDWR)
    control, output = os.dup(0), os.dup(1)
    for standard in range(3):
        os.dup2(nowhere, standard)
    if nowhere > 2:
        os.close(nowhere)
    log.reopen()
    # Threads may be stuck in the kernel, and a fork must not run its parent's clean-up.
    os._exit(entry(control, output))


def _pipes() -> list[tuple[int, int]]:
    """Two, and neither in the place of a standard stream that the caller has closed."""
    pipes: list[tuple[int, int]] = []
    with ExitStack() as spare:
        while len(pipes) < 2:
            if min(pipe := _pipe()) > 2:
                pipes.append(pipe)
            else:
                spare.callback(os.close, pipe[0])
                spare.callback(os.close, pipe[1])
    return pipes


def _pipe() -> tuple[int, int]:
    """Ends to read and to write."""
    if sys.platform == "linux" and system.IS_LINUX:
        # A real pipe of this size would use up the user's allowance for all pipes.
        reading, writing = _socket.socketpair()
        writing.setsockopt(_socket.SOL_SOCKET, _socket.SO_SNDBUF, _BUFFER_BYTES)
        # The program around the API may have set a default timeout.
        reading.setblocking(True)
        writing.setblocking(True)
        return reading.detach(), writing.detach()
    return os.pipe()


class _Process(Protocol):
    def poll(self) -> int | None: ...
    def kill(self) -> None: ...


def _start(entry: Entry, control: int, to_control: int, output: int, start: Start) -> _Process:
    if sys.platform == "linux" and system.IS_LINUX:
        if start == "fork":
            return _Fork(entry, control, output)
        if start == "disown":
            return _Disowned(_interpreter(entry, control, output, _DISOWNING), to_control)
    return _interpreter(entry, control, output)


def _interpreter(entry: Entry, control: int, output: int, preamble: str = "") -> "Program":
    # Imported late, since a command that forks would spend 8 ms on subprocess and json.
    from subprocess import DEVNULL

    from accmon.system.programs import Program

    code = preamble + _BOOTSTRAP.format(module=entry.__module__, function=entry.__name__)
    command = [sys.executable, "-c", code, *sys.path]
    return Program(command, {}, control, output, DEVNULL, ends_by_itself=True)


if sys.platform == "linux":

    class _ByPid:
        pid: int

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

    class _Fork(_ByPid):
        """It spares a second interpreter its start and its imports: half of a one-shot run."""

        def __init__(self, entry: Entry, control: int, output: int) -> None:
            self.pid = os.fork()
            if self.pid == 0:
                try:
                    os.setsid()
                    os.dup2(control, 0)
                    os.dup2(output, 1)
                    system.close_descriptors_except((0, 1))
                    run_as_child(entry)
                finally:
                    os._exit(1)

    class _Disowned(_ByPid):
        """A process that is no child of ours, unless we are a container's first."""

        def __init__(self, starter: "Program", to_stdin: int) -> None:
            """`starter` runs _DISOWNING first. Raises OSError."""
            starter.wait()
            if not system.wait_for_input([to_stdin], 0):
                raise ChildProcessError(errno.ECHILD, "Python did not start, or could not fork")
            self.pid = int(os.read(to_stdin, 32))
            self._stat, self._our_pid = system.stat(self.pid), os.getpid()

        def poll(self) -> int | None:
            # To a fork of ours it is nothing, as a child would be.
            now = system.stat(self.pid) if os.getpid() == self._our_pid else None
            if now and self._stat and now.start_ticks == self._stat.start_ticks:
                return None
            return super().poll()
