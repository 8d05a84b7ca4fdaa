"""Child processes. No wait is endless, since a process inside a hung driver cannot be killed."""

import errno
import fcntl
import json
import os
import signal
import struct
import subprocess
import sys
import termios
import threading
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

Record = dict[str, Any]
Found = TypeVar("Found")

# Without persistence mode, a large machine's driver has been reported to take 30 s to start.
PATIENCE_SECONDS = 60.0
_GRACE_SECONDS = 5.0


class CommandError(Exception):
    """A command did not give what was asked of it."""


class Reply(NamedTuple):
    status: int
    output: str
    errors: str


class Output:
    """Collects what is written to a pipe or a terminal, on a thread of its own."""

    def __init__(self, descriptor: int) -> None:
        self._chunks: list[bytes] = []
        self.thread = threading.Thread(target=self._read, args=[descriptor], daemon=True)
        self.thread.start()

    @property
    def text(self) -> str:
        return b"".join(list(self._chunks)).decode(errors="replace")

    def _read(self, descriptor: int) -> None:
        try:
            while chunk := os.read(descriptor, 1 << 16):
                self._chunks.append(chunk)
        except OSError as error:
            # A terminal gives EIO in place of the end of the file.
            if error.errno != errno.EIO:
                raise
        finally:
            os.close(descriptor)


class Command:
    """A running command, whose output is collected. Leaving a `with` block ends it."""

    def __init__(
        self, name: str, words: Sequence[str], *, terminal: bool = False, uid: int | None = None
    ) -> None:
        self.name = name
        self._records: list[Record] = []
        output, child_output = _open_terminal() if terminal else os.pipe()
        errors, child_errors = os.pipe()
        try:
            self._process = subprocess.Popen(
                words,
                stdin=child_output if terminal else subprocess.DEVNULL,
                stdout=child_output,
                stderr=child_errors,
                # Its own process group, so that `stop` reaches its descendants and nothing else.
                start_new_session=True,
                # `python -m` imports from the working directory, which could shadow a module.
                cwd="/",
                env=(os.environ | {"TERM": "xterm"}) if terminal else None,
                user=uid,
                group=uid,
                extra_groups=None if uid is None else [],
            )
        except OSError as error:
            os.close(output)
            os.close(errors)
            raise CommandError(f"cannot start {name}: {error.strerror}") from error
        finally:
            os.close(child_output)
            os.close(child_errors)
        self._output, self._errors = Output(output), Output(errors)

    def __enter__(self) -> "Command":
        return self

    def __exit__(self, *exception: object) -> None:
        self.stop()

    @property
    def pid(self) -> int:
        return self._process.pid

    @property
    def is_running(self) -> bool:
        return self._process.poll() is None

    @property
    def has_output(self) -> bool:
        return bool(self._output.text)

    def records(self) -> list[Record]:
        """The output so far, of a command that prints one JSON object a line."""
        whole_lines = self._output.text.split("\n")[:-1]
        self._records += map(json.loads, whole_lines[len(self._records) :])
        return list(self._records)

    def wait_for(self, find: Callable[[], Found | None], what: str) -> Found:
        """Return the first thing that `find` gives while the command runs."""
        deadline = time.monotonic() + PATIENCE_SECONDS
        while time.monotonic() < deadline:
            ending = None if self.is_running else self.wait()
            if (found := find()) is not None:
                return found
            if ending:
                raise CommandError(f"{self.name} gave no {what}: {describe(ending)}")
            time.sleep(0.02)
        raise CommandError(f"{self.name} gave no {what} in {PATIENCE_SECONDS:.0f} s")

    def wait(self, seconds: float | None = PATIENCE_SECONDS) -> Reply:
        try:
            status = self._process.wait(seconds)
        except subprocess.TimeoutExpired:
            raise CommandError(f"{self.name} did not end in {seconds:.0f} s") from None
        self._output.thread.join(_GRACE_SECONDS)
        self._errors.thread.join(_GRACE_SECONDS)
        return Reply(status, self._output.text, self._errors.text)

    def stop(self) -> None:
        """Ask first: killing a process inside the driver has been seen to freeze a GPU."""
        for number in (signal.SIGTERM, signal.SIGKILL):
            if not self.is_running:
                return
            os.killpg(self.pid, number)
            deadline = time.monotonic() + _GRACE_SECONDS
            # The output closes only when the descendants have ended too.
            self._output.thread.join(_GRACE_SECONDS)
            while self.is_running and time.monotonic() < deadline:
                time.sleep(0.005)
        if self.is_running:
            print(f"{self.name} (pid {self.pid}) cannot be ended", file=sys.stderr)


def run(name: str, words: Sequence[str], *, uid: int | None = None) -> Reply:
    with Command(name, words, uid=uid) as command:
        return command.wait()


def python_module(module: str, *arguments: str) -> list[str]:
    return [sys.executable, "-m", module, *arguments]


def describe(reply: Reply) -> str:
    """The exit status and the last complaint. Not the output, which may name others' commands."""
    last_line = reply.errors.strip().rpartition("\n")[2]
    return f"exit {reply.status}, {last_line[:200] or 'nothing on stderr'}"


def status_number(pid: int, name: str) -> int | None:
    """From /proc/PID/status. None if the process has gone, or is hidden."""
    try:
        lines = Path(f"/proc/{pid}/status").read_text(errors="replace").splitlines()
    except (FileNotFoundError, ProcessLookupError, PermissionError):
        return None
    return next((int(line.split()[1]) for line in lines if line.startswith(f"{name}:")), None)


def _open_terminal() -> tuple[int, int]:
    ours, theirs = os.openpty()
    fcntl.ioctl(theirs, termios.TIOCSWINSZ, struct.pack("4H", 50, 160, 0, 0))
    return ours, theirs
