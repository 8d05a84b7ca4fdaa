"""A child process that holds no terminal, and talks to its parent over two pipes.

The child is told to end by the closing of its control pipe, which happens however the parent ends.
"""

import os
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Literal, Protocol

from accmon import log, system

if sys.platform == "linux" and system.IS_LINUX:
    from accmon.system.linux import child as linux_child
    from accmon.system.linux.child import channel as _channel
else:
    _channel = os.pipe

# The child's work, given its control pipe and its output pipe. It returns the exit status.
Entry = Callable[[int, int], int]

# How the child is started. Only a program with no other thread may have it forked. A library's
# is disowned, so that the program around it does not meet it in os.wait().
Start = Literal["fork", "spawn", "disown"]

_POLITE_SECONDS = 0.4
# The parent's import path is passed on whole, so the working directory cannot shadow a module.
_BOOTSTRAP = (
    "import sys; sys.path[:] = sys.argv[1:]; from accmon.system.child import run_as_child; "
    "from {module} import {function}; run_as_child({function})"
)


class _Process(Protocol):
    def poll(self) -> int | None: ...
    def kill(self) -> None: ...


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


def _pipes() -> list[tuple[int, int]]:
    """Two, and neither in the place of a standard stream that the caller has closed."""
    pipes: list[tuple[int, int]] = []
    with ExitStack() as spare:
        while len(pipes) < 2:
            if min(pipe := _channel()) > 2:
                pipes.append(pipe)
            else:
                spare.callback(os.close, pipe[0])
                spare.callback(os.close, pipe[1])
    return pipes


def _start(entry: Entry, control: int, to_control: int, output: int, start: Start) -> _Process:
    code = _BOOTSTRAP.format(module=entry.__module__, function=entry.__name__)
    command = [sys.executable, "-c", code, *sys.path]
    if sys.platform == "linux" and system.IS_LINUX:
        if start == "disown":
            command[2] = linux_child.DISOWNING + code
            return linux_child.Disowned(linux_child.spawn(command, control, output), to_control)
        if start == "fork":
            return linux_child.fork(partial(run_as_child, entry), control, output)
        return linux_child.spawn(command, control, output)
    # Imported late, since Linux does without the subprocess module.
    from subprocess import DEVNULL

    from accmon.system.programs import Program

    return Program(command, {}, stdin=control, stdout=output, stderr=DEVNULL)


def run_as_child(entry: Entry) -> None:
    """The pipes arrive as stdin and stdout. They are moved, because a driver may print."""
    if sys.platform == "linux" and system.IS_LINUX:
        linux_child.detach()
    # It becomes stderr if there was none, and the pipes then come after that.
    nowhere = os.open(os.devnull, os.O_RDWR)
    control, output = os.dup(0), os.dup(1)
    for standard in range(3):
        os.dup2(nowhere, standard)
    log.reopen()
    # Threads may be stuck in the kernel, and a fork must not run its parent's clean-up.
    os._exit(entry(control, output))
