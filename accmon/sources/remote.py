"""One other host: its ssh connection, and what comes through it. All of that is untrusted."""

import os
import subprocess
import time
from contextlib import suppress

from msgspec.structs import replace

from accmon import log, system
from accmon.model.settings import Settings
from accmon.model.snapshot import HostState, Snapshot, status_snapshot
from accmon.model.times import Instant, epoch, instant
from accmon.model.wire import BadSnapshot, decode
from accmon.sources import ssh_command
from accmon.sources.backoff import Backoff
from accmon.sources.lines import LineSplitter

_FIRST_ANSWER_SECONDS = 12.0
_GIVE_UP_SECONDS = 60.0
_MAX_NOISE_BYTES = 1 << 20
_TOLERATED_SKEW = 2.0
# How the far end's stderr begins while any vendor's driver is slow to start.
_DRIVER_IS_STARTING = b"Waiting for the "


def _arguments(settings: Settings) -> list[str]:
    words = ["--json", "--interval", f"{settings.interval:g}"]
    if settings.gpm:
        words.append("--gpm")
    return words + [f"--tpu-address={address}" for address in settings.tpu_addresses]


class Remote:
    """Its owner calls `tend` a few times a second, and `receive` when a descriptor has input."""

    def __init__(self, name: str, settings: Settings, remote_command: str | None) -> None:
        self.name = name
        self._interval = settings.interval
        self._command = ssh_command.build(name, _arguments(settings), remote_command)
        self._process: subprocess.Popen[bytes] | None = None
        # Those of stdout and stderr, for as long as each is open.
        self.descriptors: list[int] = []
        self._backoff = Backoff()
        self._problem: str | None = None
        self._status_due = 0.0
        self._reset()

    def _reset(self) -> None:
        self._lines = LineSplitter()
        self._errors = b""
        self._noise = 0
        self._started_at = self._heard_at = time.monotonic()
        # A longer silence is reported.
        self._patience = _FIRST_ANSWER_SECONDS
        self._stream: str | None = None
        self._skew = 0.0

    @property
    def is_connecting(self) -> bool:
        return self._process is not None and self._stream is None

    def tend(self, may_connect: bool) -> Snapshot | None:
        """Connects when that is due. While there are no readings, says why once an interval."""
        now = time.monotonic()
        silence = now - self._heard_at
        if self._process is None:
            if may_connect and now >= self._backoff.retry_at:
                self._connect()
        elif silence > self._patience + _GIVE_UP_SECONDS:
            self._fail(f"no answer for {silence:.0f} s")
        elif silence > self._patience:
            self._problem = f"slow: no answer for {silence:.0f} s"
        if now < self._status_due or (self._stream is not None and not self._problem):
            return None
        self._status_due = now + self._interval
        state: HostState = "unreachable" if self._problem else "starting"
        return status_snapshot(self.name, state, self._problem or "connecting", self._interval)

    def _connect(self) -> None:
        self._reset()
        try:
            self._process = subprocess.Popen(
                self._command,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                env=os.environ | ssh_command.VARIABLES,
                start_new_session=True,
                # Otherwise ssh would notice that we are gone only at its next write.
                preexec_fn=system.end_with_parent,
            )
        except OSError as error:
            self._fail(f"cannot run ssh: {error.strerror}")
            return
        pipes = self._process.stdout, self._process.stderr
        self.descriptors = [pipe.fileno() for pipe in pipes if pipe]
        for descriptor in self.descriptors:
            os.set_blocking(descriptor, False)

    def receive(self, descriptor: int) -> list[Snapshot]:
        if descriptor not in self.descriptors:
            return []
        if descriptor != self.descriptors[0]:
            self._read_errors()
            return []
        snapshots = []
        try:
            if not (data := os.read(descriptor, 1 << 16)):
                self._fail(self._why_it_ended())
            for line in self._lines.feed(data):
                if snapshot := self._parse_line(line):
                    snapshots.append(snapshot)
        except BadSnapshot as error:
            self._fail(f"it sent something unreadable: {error}")
        return snapshots

    def _read_errors(self) -> None:
        """Keep the end of stderr, which holds ssh's reason if the connection fails."""
        if len(self.descriptors) < 2:
            return
        try:
            data = os.read(self.descriptors[1], 1 << 16)
        except BlockingIOError:
            return  # It has said nothing more.
        if not data:
            del self.descriptors[1]
        self._errors = (self._errors + data)[-4096:]
        if self._stream is None and _DRIVER_IS_STARTING in self._errors:
            self._patience = _FIRST_ANSWER_SECONDS + Settings().startup_limit

    def _parse_line(self, line: bytes) -> Snapshot | None:
        # A login script may print anything, and need not end its last line.
        start = line.find(b'{"schema"')
        if start < 0:
            self._noise += len(line) + 1
            if self._noise > _MAX_NOISE_BYTES:
                raise BadSnapshot("a flood of text that is no snapshot")
            return None
        snapshot = decode(line[start:])
        if snapshot.stream != self._stream:
            skew = time.time() - snapshot.timestamp
            self._stream, self._skew = snapshot.stream, skew if abs(skew) > _TOLERATED_SKEW else 0
        self._heard_at, self._problem, self._noise = time.monotonic(), None, 0
        self._patience = snapshot.overdue_after
        self._status_due = 0.0
        # It is known by the name that the user gave, and cannot pass itself off as another.
        snapshot = replace(snapshot, host=replace(snapshot.host, name=self.name))
        return _on_our_clock(snapshot, self._skew) if self._skew else snapshot

    def _why_it_ended(self) -> str:
        assert self._process is not None
        # ssh may close its output a moment before it exits.
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(0.1)
        self._read_errors()
        status = self._process.returncode
        lines = self._errors.decode(errors="replace").strip().splitlines()
        reason = lines[-1].strip()[:300] if lines else ""
        if known := ssh_command.known_failure(status, reason):
            return known
        ended = "the connection ended"
        if status is not None:
            ended += f" (exit status {status})"
        if self._stream is not None and status != ssh_command.SSH_FAILED:
            # What is in stderr by now is most likely the login banner.
            return ended
        return reason or ended

    def _fail(self, problem: str) -> None:
        self.hang_up()
        self.reap()
        self._problem, self._status_due = problem, 0.0
        self._backoff.failed(self._started_at)

    def hang_up(self) -> None:
        """Ask ssh to end. The far end exits by itself once nothing reads it."""
        self.descriptors = []
        if self._process and self._process.poll() is None:
            # The group holds any ProxyCommand too.
            try:
                system.terminate_group(self._process.pid)
            except OSError as error:
                log.exception("ending ssh", error)

    def reap(self) -> None:
        """Wait for ssh to end after `hang_up`, kill it if it does not, and close its pipes."""
        if process := self._process:
            self._process = self._stream = None
            with process:
                try:
                    process.wait(0.2)
                except subprocess.TimeoutExpired:
                    process.kill()


def _on_our_clock(snapshot: Snapshot, skew: float) -> Snapshot:
    """The snapshot with `skew` seconds added to every time in it."""
    latest = time.time() + 86400

    def moved(when: Instant) -> Instant:
        return instant(min(max(epoch(when) + skew, 0), latest))

    # Processes and their jobs share their starts, so each is converted once.
    starts = {each.started for each in snapshot.processes} | {j.started for j in snapshot.jobs}
    started = {when: moved(when) if when else None for when in starts}
    return replace(
        snapshot,
        time=moved(snapshot.time),
        processes=tuple(replace(p, started=started[p.started]) for p in snapshot.processes),
        jobs=tuple(replace(job, started=started[job.started]) for job in snapshot.jobs),
        devices=tuple(
            replace(device, xids=tuple(replace(xid, time=moved(xid.time)) for xid in device.xids))
            for device in snapshot.devices
        ),
    )
