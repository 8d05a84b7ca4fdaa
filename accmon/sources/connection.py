"""One run of ssh, and its pipes."""

import os
import subprocess
from contextlib import suppress

from accmon import log, system
from accmon.model import secrets
from accmon.sources import ssh_command
from accmon.system.programs import Program

_KEPT_ERROR_BYTES = 4096
# More than ssh needs to start and dial.
_STARTING_CPU_SECONDS = 0.025


class Connection:
    def __init__(self, command: list[str]) -> None:
        """Raises OSError where ssh cannot be started."""
        self.command = command
        self._process = Program(command, ssh_command.variables())
        # Those of stdout and stderr, for as long as each is open.
        self.descriptors = [
            pipe.fileno() for pipe in (self._process.stdout, self._process.stderr) if pipe
        ]
        # The end of stderr, which holds ssh's reason if the connection fails.
        self.errors = ""
        self._cpu_seconds = _STARTING_CPU_SECONDS

    def has_used_cpu(self) -> bool:
        """Whether ssh has used the CPU since this was last asked."""
        try:
            stat = system.stat(self._process.pid)
        except OSError as error:
            log.exception("reading ssh's CPU time", error)
            return False
        if stat is None or stat.cpu_seconds <= self._cpu_seconds:
            return False
        self._cpu_seconds = stat.cpu_seconds
        return True

    def read(self, descriptor: int) -> bytes:
        """What has come on stdout, once `descriptor` has input. Raises EOFError at its end."""
        if descriptor != self.descriptors[0]:
            self._read_errors()
            return b""
        if not (data := os.read(descriptor, 1 << 16)):
            raise EOFError
        return data

    def _read_errors(self) -> None:
        if not system.wait_for_input(self.descriptors[1:], 0):
            return
        if not (data := os.read(self.descriptors[1], 1 << 16)):
            del self.descriptors[1]
        self.errors = (self.errors + data.decode(errors="replace"))[-_KEPT_ERROR_BYTES:]

    def outcome(self) -> tuple[int | None, str]:
        """After the end of stdout: the exit status, if any yet, and the last line of stderr."""
        # ssh may close its output a moment before it exits.
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(0.1)
        self._read_errors()
        # A remote shell's complaint quotes --remote-command, and goes into events and recordings.
        last_line = secrets.hide(self.errors.strip().rpartition("\n")[2].strip())
        return self._process.returncode, last_line[:300]

    def hang_up(self) -> None:
        """Ask ssh to end. The far end exits by itself once nothing reads it."""
        self.descriptors = []
        if self._process.poll() is None:
            # The group holds any ProxyCommand too.
            self._process.end_group()

    def reap(self) -> None:
        """Wait for ssh to end after `hang_up`, kill it if it does not, and close its pipes."""
        with self._process:
            try:
                self._process.wait(0.2)
            except subprocess.TimeoutExpired:
                self._process.kill()
