"""Runs a program that may hang, crash or flood its output."""

import json
import os
import signal
import subprocess
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import TypeVar

import msgspec
from msgspec import Struct

from accmon import log, system

_KEPT_BYTES = 1 << 20
# The end of the output is no sign that the program has ended: its children may hold the pipes.
_POLL_SECONDS = 0.02
_KILL_PATIENCE_SECONDS = 0.2
_REPORT_START = "accmon "

Record = TypeVar("Record", bound=Struct)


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
        """The signal's name, where the program brought it on itself."""
        for each in (signal.SIGSEGV, signal.SIGABRT, signal.SIGBUS, signal.SIGILL, signal.SIGFPE):
            if self.status == -each:
                return each.name
        return None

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
    process = subprocess.Popen(
        command,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        env={k: v for k, v in {**os.environ, **variables}.items() if v is not None},
        start_new_session=True,
        preexec_fn=system.end_with_parent,
    )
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


def _kill(process: subprocess.Popen[bytes]) -> None:
    # It may have ended a moment ago.
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    try:
        process.wait(_KILL_PATIENCE_SECONDS)
    except subprocess.TimeoutExpired:
        log.note(f"process {process.pid} outlives SIGKILL, as one that is stuck in a driver does")
