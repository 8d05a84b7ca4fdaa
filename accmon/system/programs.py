"""Starts programs that end when we do, and runs one that may hang, crash or flood its output."""

import json
import os
import signal
import subprocess
import sys
import threading
import time
import weakref
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import TypeVar

import msgspec
from msgspec import Struct

from accmon import log, system
from accmon.model import secrets

if sys.platform == "win32":
    from accmon.system.windows import JobObject

_KEPT_BYTES = 1 << 20
# The end of the output is no sign that the program has ended: its children may hold the pipes.
_POLL_SECONDS = 0.02
_KILL_PATIENCE_SECONDS = 0.2
_REPORT_START = "accmon "

# Each line lists the process groups that live. The input ends when we do, however that happens.
_GUARD_SCRIPT = """
groups=
while read -r line; do groups=$line; done
kill -s TERM -- $groups
sleep 1
kill -s KILL -- $groups
"""

Record = TypeVar("Record", bound=Struct)


class _Guard:
    """One shell that ends our programs' groups after we have ended. It runs only while they do.

    The kernel's own signal at a parent's death would miss what a program has started, and would
    need Python code between fork and exec, which can deadlock beside threads.
    """

    def __init__(self) -> None:
        self.forget()

    def forget(self) -> None:
        self._lock = threading.Lock()
        self._groups: set[int] = set()
        self._shell: subprocess.Popen[bytes] | None = None

    def leave_to_parent(self) -> None:
        """In a fork, such as a data loader's worker, whose copy of the pipe would keep it open."""
        if self._shell and self._shell.stdin:
            self._shell.stdin.close()
        self.forget()

    def add(self, group: int) -> None:
        with self._lock:
            self._groups.add(group)
            self._update()

    def remove(self, group: int) -> None:
        """At once, since an ended group's number may be given to another."""
        with self._lock:
            if group in self._groups:
                self._groups.remove(group)
                self._update()

    def _update(self) -> None:
        if self._shell and (not self._groups or self._shell.poll() is not None):
            with self._shell:
                self._shell.kill()
            self._shell = None
        if not self._groups:
            return
        try:
            self._shell = self._shell or subprocess.Popen(
                ["/bin/sh", "-c", _GUARD_SCRIPT],
                bufsize=0,
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                start_new_session=True,
            )
            assert self._shell.stdin
            self._shell.stdin.write(" ".join(f"-{each}" for each in self._groups).encode() + b"\n")
        except OSError as error:
            log.exception("having programs end with accmon", error)


_guard = _Guard()
if sys.platform != "win32":
    os.register_at_fork(after_in_child=_guard.leave_to_parent)


class Program(subprocess.Popen[bytes]):
    """It holds no terminal, so Ctrl-C does not reach it, and it leads a group of its own.

    That group ends when we do, even of SIGKILL.
    """

    def __init__(
        self,
        command: Sequence[str],
        variables: Mapping[str, str | None],
        stdin: int = subprocess.DEVNULL,
        stdout: int = subprocess.PIPE,
        stderr: int = subprocess.PIPE,
        ends_by_itself: bool = False,
    ) -> None:
        """`variables` are added to our own, and None removes one. Raises OSError.

        A program that `ends_by_itself` when we do is spared the shell that would end it.
        """
        start = partial(
            super().__init__,
            command,
            stdin=stdin,
            stdout=stdout,
            stderr=stderr,
            env={k: v for k, v in {**os.environ, **variables}.items() if v is not None},
        )
        if sys.platform == "win32":
            flags = subprocess.CREATE_NO_WINDOW | subprocess.CREATE_NEW_PROCESS_GROUP
            start(executable=system.find_program(command[0]), creationflags=flags)
            self._end_job: Callable[[], object] = self.kill
            try:
                self._end_job = weakref.finalize(self, JobObject(self.pid).close)
            except OSError as error:
                log.exception("putting a program into a job", error)
        else:
            start(start_new_session=True)
            if not ends_by_itself:
                _guard.add(self.pid)

    def poll(self) -> int | None:
        if (status := super().poll()) is not None:
            _guard.remove(self.pid)
        return status

    def wait(self, timeout: float | None = None) -> int:
        status = super().wait(timeout)
        _guard.remove(self.pid)
        return status

    def end_group(self, by_force: bool = False) -> None:
        """Have it end, and whatever it has started. Windows can do that only by force."""
        if sys.platform == "win32":
            self._end_job()
        else:
            # It may have ended a moment ago, which macOS reports as a lack of permission.
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self.pid, signal.SIGKILL if by_force else signal.SIGTERM)
            if by_force:
                _guard.remove(self.pid)


class Finished(Struct, frozen=True):
    # Negative for a signal, and None where the time ran out.
    status: int | None
    # The last MiB of each.
    stdout: str
    stderr: str

    @property
    def last_error_line(self) -> str:
        return secrets.hide(self.stderr.strip().rpartition("\n")[2].strip())[:300]

    @property
    def crash(self) -> str | None:
        """The signal's name or Windows' code, where the program brought it on itself."""
        if (self.status or 0) >> 28 == 0xC:
            return f"exception 0x{self.status:X}"
        name = next((each.name for each in signal.Signals if self.status == -each), None)
        return name if name in ("SIGSEGV", "SIGABRT", "SIGBUS", "SIGILL", "SIGFPE") else None

    def reported(self, record: type[Record]) -> Record:
        """What a program of ours has said, in lines of "accmon " and a JSON object each.

        Raises OSError where they do not fit `record`.
        """
        facts: dict[str, object] = {}
        try:
            # What follows the last line break may have been cut short.
            for line in self.stdout.split("\n")[:-1]:
                if line.startswith(_REPORT_START + "{"):
                    facts.update(json.loads(line.removeprefix(_REPORT_START)))
            return msgspec.convert(facts, record)
        except ValueError as error:
            raise OSError(f"a child process gave an unreadable report ({error})") from error


def run(command: Sequence[str], variables: Mapping[str, str | None], seconds: float) -> Finished:
    """`variables` are added to our own, and None removes one.

    Raises OSError where the program cannot be started.
    """
    deadline = time.monotonic() + seconds
    process = Program(command, variables)
    assert process.stdout and process.stderr
    with process.stdout, process.stderr:
        output = {process.stdout.fileno(): b"", process.stderr.fileno(): b""}
        unfinished = set(output)
        while time.monotonic() < deadline:
            has_ended = process.poll() is not None
            ready = system.wait_for_input(unfinished, 0 if has_ended else _POLL_SECONDS)
            if has_ended and not ready:
                break
            for descriptor in ready:
                if data := os.read(descriptor, 1 << 16):
                    output[descriptor] = (output[descriptor] + data)[-_KEPT_BYTES:]
                else:
                    unfinished.remove(descriptor)
        # Before its pipes are closed, which may make it end.
        status = process.poll()
    if status is None:
        # A wrapper such as `docker run` or `srun` can pass this on, and SIGKILL it cannot.
        process.end_group()
        time.sleep(_KILL_PATIENCE_SECONDS)
    _kill(process)
    stdout, stderr = (each.decode(errors="replace") for each in output.values())
    return Finished(status, stdout, stderr)


def _kill(process: Program) -> None:
    """Also what it has left behind, if it has ended."""
    process.end_group(by_force=True)
    try:
        process.wait(_KILL_PATIENCE_SECONDS)
    except subprocess.TimeoutExpired:
        log.note(f"process {process.pid} outlives SIGKILL, as one that is stuck in a driver does")
