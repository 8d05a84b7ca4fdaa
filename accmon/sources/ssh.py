"""Other hosts, each through one long-lived run of the user's own ssh client."""

import os
import subprocess
import time
from contextlib import suppress

from accmon import system
from accmon.backoff import Backoff
from accmon.model import secrets
from accmon.model.settings import Settings
from accmon.model.snapshot import Snapshot
from accmon.sources import ssh_command
from accmon.sources.base import Source, Update
from accmon.sources.host_stream import HostStream
from accmon.system.programs import Program

_ROUND_SECONDS = 0.25
# A poll of 256 hosts costs 0.11 ms. Letting input gather makes it 20 polls a second, not 256.
_GATHER_SECONDS = 0.05
_KEPT_ERROR_BYTES = 4096
# In accmon 0.2, GPM is off unless it is asked for.
_REFUSAL_OF_0_2 = "unrecognized arguments: --no-gpm"


class SshSource(Source):
    def __init__(self, hosts: list[str], settings: Settings, remote_command: str | None) -> None:
        super().__init__(hosts)
        self._remotes = [_Remote(host, settings, remote_command) for host in hosts]
        self._round_at = 0.0
        self._poll_at = 0.0
        system.allow_descriptors(2 * len(hosts) + 64)

    def receive(self, timeout: float) -> Update:
        if (early := min(timeout, self._poll_at - time.monotonic())) > 0:
            time.sleep(early)
        snapshots: list[Snapshot] = []
        owners = {each: remote for remote in self._remotes for each in remote.descriptors}
        wait = min(timeout, self._round_at - time.monotonic())
        for descriptor in self._wakeup.wait(wait, *owners):
            snapshots += owners[descriptor].receive(descriptor)
        # After the reading, so that a host is not called silent because we were stopped ourselves.
        if time.monotonic() >= self._round_at:
            snapshots += self._tend()
        if snapshots:
            self._poll_at = time.monotonic() + _GATHER_SECONDS
        return Update(snapshots)

    def _tend(self) -> list[Snapshot]:
        """Connect a few hosts, and return a status for each that has no readings."""
        self._round_at = time.monotonic() + _ROUND_SECONDS
        # Only a few begin in each round, but one that waits holds up no other.
        due = [remote for remote in self._remotes if remote.is_due]
        for remote in due[: ssh_command.MOST_LOGINS_AT_ONCE]:
            remote.connect()
        return [status for remote in self._remotes if (status := remote.tend())]

    def pause(self) -> None:
        for remote in self._remotes:
            remote.hang_up()
        for remote in self._remotes:
            remote.reap()


class _Remote:
    """One host. Its connection is made again whenever it fails."""

    def __init__(self, name: str, settings: Settings, remote_command: str | None) -> None:
        self._settings, self._remote_command = settings, remote_command
        self._stream = HostStream(name, settings)
        self._ssh: _SshProcess | None = None
        self._backoff = Backoff()
        self._connected_at = 0.0
        self._has_refused_no_gpm = False

    @property
    def descriptors(self) -> list[int]:
        return self._ssh.descriptors if self._ssh else []

    @property
    def is_due(self) -> bool:
        """Whether it is time to connect."""
        return self._ssh is None and time.monotonic() >= self._backoff.retry_at

    def connect(self) -> None:
        settings, stream = self._settings, self._stream
        self._connected_at = time.monotonic()
        stream.start()
        words = ["--json", "--heartbeat", "--interval", f"{stream.interval:g}"]
        if settings.gpm:
            words.append("--gpm")
        elif settings.gpm is False and not self._has_refused_no_gpm:
            words.append("--no-gpm")
        # The host may have been upgraded by the time of a later connection.
        self._has_refused_no_gpm = False
        if settings.vendors:
            words.append(f"--vendor={','.join(settings.vendors)}")
        words += [f"--tpu-address={address}" for address in settings.tpu_addresses]
        try:
            self._ssh = _SshProcess(ssh_command.build(stream.name, words, self._remote_command))
        except OSError as error:
            stream.fail(f"cannot run ssh: {error.strerror}")
            self._backoff.failed(self._connected_at)

    def tend(self) -> Snapshot | None:
        """Its status, where that is due."""
        if self._ssh:
            self._stream.check()
            self._drop_if_failed()
        return self._stream.status()

    def receive(self, descriptor: int) -> list[Snapshot]:
        """Call it when one of its descriptors has input."""
        if not self._ssh or descriptor not in self.descriptors:
            return []
        snapshots = []
        try:
            if data := self._ssh.read(descriptor):
                snapshots = self._stream.feed(data)
        except EOFError:
            self._handle_exit(self._ssh)
        self._drop_if_failed()
        return snapshots

    def hang_up(self) -> None:
        if self._ssh:
            self._ssh.hang_up()

    def reap(self) -> None:
        if self._ssh:
            self._ssh.reap()
        self._ssh, self._stream.has_answered = None, False

    def _handle_exit(self, ssh: "_SshProcess") -> None:
        status, reason = ssh.outcome()
        self._has_refused_no_gpm = _REFUSAL_OF_0_2 in reason and "--no-gpm" in ssh.command[-1]
        if self._has_refused_no_gpm or ssh_command.drop_refused_option(ssh.command, ssh.errors):
            # The next round connects again, and this is no failure.
            self.hang_up()
            self.reap()
            return
        ended = "the connection ended"
        if status is not None:
            ended += f" (exit status {status})"
        if self._stream.has_answered and status != ssh_command.SSH_FAILED:
            # What is in stderr by now is most likely the login banner.
            reason = ""
        self._stream.fail(ssh_command.known_failure(status, reason) or reason or ended)

    def _drop_if_failed(self) -> None:
        if self._stream.has_failed:
            self.hang_up()
            self.reap()
            self._backoff.failed(self._connected_at)


class _SshProcess:
    """One run of ssh, and its pipes."""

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
