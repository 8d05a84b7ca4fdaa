"""Starts programs that end when we do, and runs one that may hang, crash or flood its output."""

import json
import os
import signal
import subprocess
import sys
import time
import weakref
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import TypeVar

import msgspec
from msgspec import Struct

from accmon import log, system

if sys.platform == "win32":
    from accmon.system.windows_jobs import Job

_KEPT_BYTES = 1 << 20
# The end of the output is no sign that the program has ended: its children may hold the pipes.
_POLL_SECONDS = 0.02
_KILL_PATIENCE_SECONDS = 0.2
_REPORT_START = "accmon "

Record = TypeVar("Record", bound=Struct)


class Program(subprocess.Popen[bytes]):
    """It holds no terminal, so Ctrl-C does not reach it, and it leads a group of its own.

    It ends with us on Linux and Windows. On macOS it finds out when it next uses a pipe.
    """

    def __init__(
        self,
        command: Sequence[str],
        variables: Mapping[str, str | None],
        stdin: int = subprocess.DEVNULL,
        stdout: int = subprocess.PIPE,
        stderr: int = subprocess.PIPE,
    ) -> None:
        """`variables` are added to our own, and None removes one. Raises OSError."""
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
                self._end_job = weakref.finalize(self, Job(self.pid).close)
            except OSError as error:
                log.exception("putting a program into a job", error)
        elif sys.platform == "linux" and system.IS_LINUX:
            start(start_new_session=True, preexec_fn=system.end_with_parent)
        else:
            start(start_new_session=True)

    def end_group(self, by_force: bool = False) -> None:
        """Have it end, and whatever it has started. Windows can do that only by force."""
        if sys.platform == "win32":
            self._end_job()
        else:
            # It may have ended a moment ago, which macOS reports as a lack of permission.
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self.pid, signal.SIGKILL if by_force else signal.SIGTERM)


class Finished(Struct, frozen=True):
    # Negative for a signal, and None where the time ran out.
    status: int | None
    # The last MiB of each.
    stdout: str
    stderr: str

    @property
    def last_error_line(self) -> str:
        return self.stderr.strip().rpartition("\n")[2].strip()[:300]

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
    if (status := process.poll()) is None:
        _kill(process)
    stdout, stderr = (each.decode(errors="replace") for each in output.values())
    return Finished(status, stdout, stderr)


def _kill(process: Program) -> None:
    process.end_group(by_force=True)
    try:
        process.wait(_KILL_PATIENCE_SECONDS)
    except subprocess.TimeoutExpired:
        log.note(f"process {process.pid} outlives SIGKILL, as one that is stuck in a driver does")
