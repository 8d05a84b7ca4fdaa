"""A child process that holds no terminal, and talks to its parent over two pipes.

The child is told to end by the closing of its control pipe, which happens however the parent ends.
"""

import fcntl
import os
import signal
import sys
import time
from collections.abc import Callable
from contextlib import suppress

from accmon import log
from accmon.system.linux import close_descriptors_except, wait_for_input

# The child's work, given its control pipe and its output pipe. It returns the exit status.
Entry = Callable[[int, int], int]

# So that neither side has to wait when the other is held up for some seconds.
PIPE_BYTES = 1 << 20
_POLITE_SECONDS = 0.4
# The parent's import path is passed on whole, so the working directory cannot shadow a module.
_BOOTSTRAP = (
    "import sys; sys.path[:] = sys.argv[1:]; from accmon.system.child import run_as_child; "
    "from {module} import {function}; run_as_child({function})"
)


class Child:
    def __init__(self, entry: Entry, may_fork: bool) -> None:
        """`entry` is a module's function. Only a program with no other thread may fork."""
        control, self._control = os.pipe()
        self.output, output = os.pipe()
        try:
            for pipe in (output, control):
                fcntl.fcntl(pipe, fcntl.F_SETPIPE_SZ, PIPE_BYTES)
        except OSError as error:
            log.exception("enlarging the child's pipes", error)
        self.started_at = time.monotonic()
        self.status: int | None = None
        self._is_stopped = False
        try:
            self._pid = (
                _fork(entry, control, output) if may_fork else _spawn(entry, control, output)
            )
        except OSError:
            os.close(self._control)
            os.close(self.output)
            raise
        finally:
            os.close(control)
            os.close(output)

    def send(self, data: bytes) -> None:
        # A child that has already died is found out when its output ends.
        with suppress(BrokenPipeError), open(self._control, "wb", closefd=False) as control:
            control.write(data)

    def has_ended(self) -> bool:
        if self.status is None:
            try:
                pid, status = os.waitpid(self._pid, os.WNOHANG)
            except ChildProcessError:
                # `accmon run` reaps every child, as it adopts its command's orphans.
                pid, status = self._pid, 0
            self.status = os.waitstatus_to_exitcode(status) if pid else None
        return self.status is not None

    def stop(self) -> None:
        """Ask first: killing a process inside the driver has been seen to freeze a GPU."""
        if self._is_stopped:
            return
        self._is_stopped = True
        os.close(self._control)
        deadline = time.monotonic() + _POLITE_SECONDS
        while time.monotonic() < deadline and wait_for_input(
            [self.output], deadline - time.monotonic()
        ):
            if not os.read(self.output, PIPE_BYTES):
                break
        os.close(self.output)
        if not self._ends_within(min(deadline - time.monotonic(), 0.1)):
            with suppress(ProcessLookupError):
                os.kill(self._pid, signal.SIGKILL)
            self._ends_within(0.2)

    def _ends_within(self, seconds: float) -> bool:
        deadline = time.monotonic() + seconds
        while not self.has_ended() and time.monotonic() < deadline:
            time.sleep(0.0005)
        return self.has_ended()


def _fork(entry: Entry, control: int, output: int) -> int:
    # It spares a second interpreter its start and its imports, about half of a one-shot run.
    if pid := os.fork():
        return pid
    try:
        os.dup2(control, 0)
        os.dup2(output, 1)
        run_as_child(entry)
    finally:
        os._exit(1)


def _spawn(entry: Entry, control: int, output: int) -> int:
    code = _BOOTSTRAP.format(module=entry.__module__, function=entry.__name__)
    actions = [
        (os.POSIX_SPAWN_DUP2, control, 0),
        (os.POSIX_SPAWN_DUP2, output, 1),
        (os.POSIX_SPAWN_OPEN, 2, os.devnull, os.O_RDWR, 0),
    ]
    command = [sys.executable, "-c", code, *sys.path]
    return os.posix_spawn(sys.executable, command, os.environ, file_actions=actions)


def run_as_child(entry: Entry) -> None:
    """The pipes arrive as stdin and stdout. They are moved, because a driver may print."""
    os.setsid()
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    control, output = (fcntl.fcntl(each, fcntl.F_DUPFD_CLOEXEC, 3) for each in (0, 1))
    nowhere = os.open(os.devnull, os.O_RDWR)
    for standard in range(3):
        os.dup2(nowhere, standard)
    close_descriptors_except((0, 1, 2, control, output))
    log.reopen()
    # Threads may be stuck in the kernel, and a fork must not run its parent's clean-up.
    os._exit(entry(control, output))
