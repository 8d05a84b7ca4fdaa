"""One other host: its snapshots while they are fresh, and otherwise why there are none.

All that it sends is untrusted.
"""

import math
import time

from msgspec.structs import replace

from accmon.backoff import Backoff
from accmon.model.ranges import without_impossible_readings
from accmon.model.settings import Settings
from accmon.model.snapshot import (
    LONGEST_INTERVAL,
    BadSnapshot,
    HostStatus,
    Snapshot,
    overdue_after,
    status_snapshot,
)
from accmon.model.wire import decode
from accmon.sources import ssh_command
from accmon.sources.connection import Connection
from accmon.sources.host_clock import HostClock
from accmon.sources.pipes import LineSplitter

_FIRST_ANSWER_SECONDS = 12.0
_SILENT_SECONDS = 10.0
_GIVE_UP_SECONDS = 60.0
# A snapshot that is held up for longer than this has a backlog behind it.
_LATE_SECONDS = 4.0
# A backlog that is not cleared in this time is dropped, with its connection.
_CATCH_UP_SECONDS = 2.0
# The most that is added to the interval to suit a slow link. Staleness grows with the interval.
_MOST_ADDED_SECONDS = 4.0
_MAX_NOISE_BYTES = 1 << 20
_SNAPSHOT_START = b'{"schema"'
_HEARTBEAT = b"#alive"
# How the far end's stderr begins while any vendor's driver is slow to start.
_DRIVER_IS_STARTING = "Waiting for the "
# Options that an older accmon is run without.
_DISPENSABLE = {"--heartbeat", "--vendor"}


class Remote:
    """Its owner calls `tend` a few times a second, and `receive` when a descriptor has input."""

    def __init__(self, name: str, settings: Settings, remote_command: str | None) -> None:
        self.name = name
        self._settings, self._remote_command = settings, remote_command
        self._interval = settings.interval
        # At a long interval, the snapshots alone would not show soon enough that it has gone.
        self._needs_heartbeat = settings.interval + _LATE_SECONDS > _SILENT_SECONDS
        # The options that its accmon is too old for.
        self._refused: set[str] = set()
        self._connection: Connection | None = None
        self._clock = HostClock()
        self._backoff = Backoff()
        self._problem: str | None = None
        self._status_due = 0.0
        self._reset()

    def _reset(self) -> None:
        self._lines = LineSplitter()
        self._decoded: Snapshot | None = None
        self._noise = 0
        self._has_answered = self._has_heartbeat = self._is_repeating = False
        # By time.monotonic(). The last is when the last readings were taken.
        self._started_at = self._heard_at = self._fresh_at = time.monotonic()
        # By time.time(), which unlike the other goes on while this machine is suspended.
        self._taken_at = math.inf
        self._line_began: float | None = None
        # When each snapshot arrived, since the last that was on time.
        self._late: list[float] = []
        self._clock.start_connection(time.time())

    @property
    def descriptors(self) -> list[int]:
        return self._connection.descriptors if self._connection else []

    @property
    def is_connecting(self) -> bool:
        return self._connection is not None and not self._has_answered

    def login_has_used_cpu(self) -> bool:
        """Whether it is connecting, and has used the CPU since this was last asked."""
        connection = self._connection
        return connection is not None and not self._has_answered and connection.has_used_cpu()

    def tend(self, may_connect: bool) -> Snapshot | None:
        """Connects when that is due. While there are no readings, says why once an interval."""
        now = time.monotonic()
        if self._connection:
            self._check_lateness(self._connection, now)
        elif may_connect and now >= self._backoff.retry_at:
            self._connect()
        if now < self._status_due or (self._has_answered and not self._problem):
            return None
        self._status_due = now + self._settings.interval
        state: HostStatus = "unreachable" if self._problem else "starting"
        return status_snapshot(self.name, state, self._problem or "connecting", self._interval)

    def _check_lateness(self, connection: Connection, now: float) -> None:
        age, silence = now - self._fresh_at, now - self._heard_at
        limit = overdue_after(self._interval)
        if not self._has_answered:
            limit = _FIRST_ANSWER_SECONDS
            if _DRIVER_IS_STARTING in connection.errors:
                limit += self._settings.startup_limit
        elif self._is_repeating:
            limit = min(limit, _SILENT_SECONDS)
        if self._has_heartbeat and silence > _SILENT_SECONDS:
            # Its next snapshot may be far off, and a new connection brings one at once.
            self._fail(f"no answer for {silence:.0f} s")
        elif age > limit + _GIVE_UP_SECONDS:
            self._fail(f"no answer for {age:.0f} s")
        elif age > limit and self._is_repeating:
            self._report("stuck: it repeats an old snapshot")
        elif self._has_answered and silence > max(_SILENT_SECONDS, self._interval + _LATE_SECONDS):
            self._report(f"slow: no answer for {silence:.0f} s")
        elif (age := max(age, time.time() - self._taken_at)) > limit:
            lacking = "new readings" if self._has_answered else "answer"
            self._report(f"slow: no {lacking} for {age:.0f} s")

    def _connect(self) -> None:
        self._reset()
        words = ["--json", "--interval", f"{self._interval:g}"]
        if self._settings.gpm:
            words.append("--gpm")
        if self._settings.vendors:
            words.append(f"--vendor={','.join(self._settings.vendors)}")
        if self._needs_heartbeat:
            words.append("--heartbeat")
        words += [f"--tpu-address={address}" for address in self._settings.tpu_addresses]
        words = [word for word in words if word.partition("=")[0] not in self._refused]
        lacks_heartbeat = "--heartbeat" in self._refused
        command = ssh_command.build(self.name, words, self._remote_command, lacks_heartbeat)
        try:
            self._connection = Connection(command)
        except OSError as error:
            self._fail(f"cannot run ssh: {error.strerror}")

    def receive(self, descriptor: int) -> list[Snapshot]:
        if not self._connection or descriptor not in self.descriptors:
            return []
        snapshots: list[Snapshot] = []
        was_down = self._problem is not None
        try:
            if data := self._connection.read(descriptor):
                self._take(data, snapshots)
        except EOFError:
            self._handle_exit(self._connection)
        except BadSnapshot as error:
            self._fail(f"it sent something unreadable: {error}")
        # Otherwise each one counts, as it holds the samples of its own interval.
        return snapshots[-1:] if was_down else snapshots

    def _take(self, data: bytes, snapshots: list[Snapshot]) -> None:
        """Adds to `snapshots`, so that they outlast a bad line."""
        now, self._heard_at = time.time(), time.monotonic()
        for line in self._lines.feed(data):
            arrival, self._line_began = self._line_began or now, None
            if (sent := self._parse_line(line)) and (fresh := self._if_fresh(sent, arrival)):
                snapshots.append(fresh)
        if self._line_began is None and _SNAPSHOT_START in data[data.rfind(b"\n") + 1 :]:
            self._line_began = now
        if self._late and self._late[-1] - self._late[0] >= _CATCH_UP_SECONDS:
            self._drop_backlog()

    def _parse_line(self, line: bytes) -> Snapshot | None:
        # A login script may print anything, and need not end its last line.
        if (start := line.find(_SNAPSHOT_START)) >= 0:
            self._noise = 0
            self._decoded = decode(line[start:], self._decoded)
            return self._decoded
        self._has_heartbeat |= self._needs_heartbeat and line.endswith(_HEARTBEAT)
        self._noise += len(line) + 1
        if self._noise > _MAX_NOISE_BYTES:
            raise BadSnapshot("a flood of text that is no snapshot")
        return None

    def _if_fresh(self, snapshot: Snapshot, arrival: float) -> Snapshot | None:
        """The snapshot on our clock, unless it is too old to be shown."""
        self._has_answered = True
        taken_at = self._clock.taken_at(snapshot, arrival)
        self._is_repeating = taken_at is None
        if taken_at is None:
            return None
        if self._clock.delay > _LATE_SECONDS:
            self._late.append(self._heard_at)
        else:
            self._late.clear()
        # It must last until the next is due, or the host would go up and down with each.
        age = max(time.time() - taken_at, 0)
        if age + self._interval + 1 > overdue_after(self._interval):
            return None
        self._taken_at, self._fresh_at = taken_at, self._heard_at - age
        self._problem, self._status_due = None, 0.0
        # It is known by the name that the user gave, and cannot pass itself off as another.
        snapshot = replace(snapshot, host=replace(snapshot.host, name=self.name))
        return self._clock.corrected(without_impossible_readings(snapshot))

    def _drop_backlog(self) -> None:
        """Start afresh with the newest readings, and ask for no more than the link has carried."""
        pace = (self._late[-1] - self._late[0]) / (len(self._late) - 1)
        if pace > 1.1 * self._interval:
            longest = min(self._settings.interval + _MOST_ADDED_SECONDS, LONGEST_INTERVAL)
            self._interval = min(round(1.5 * pace, 1), longest)
        self._fail(f"slow: its readings arrive {self._clock.delay:.0f} s late")

    def _handle_exit(self, connection: Connection) -> None:
        status, reason = connection.outcome()
        refused = set()
        if ssh_command.refused_arguments(status, reason):
            refused = {option for option in _DISPENSABLE - self._refused if option in reason}
        if refused or ssh_command.drop_refused_option(connection.command, connection.errors):
            # The next round connects again, and this is no failure.
            self._refused |= refused
            self.hang_up()
            self.reap()
            return
        ended = "the connection ended"
        if status is not None:
            ended += f" (exit status {status})"
        if self._has_answered and status != ssh_command.SSH_FAILED:
            # What is in stderr by now is most likely the login banner.
            reason = ""
        self._fail(ssh_command.known_failure(status, reason) or reason or ended)

    def _report(self, problem: str) -> None:
        if self._problem is None:
            self._status_due = 0.0
        self._problem = problem

    def _fail(self, problem: str) -> None:
        self.hang_up()
        self.reap()
        self._problem, self._status_due = problem, 0.0
        self._backoff.failed(self._started_at)

    def hang_up(self) -> None:
        if self._connection:
            self._connection.hang_up()

    def reap(self) -> None:
        if self._connection:
            self._connection.reap()
        self._connection, self._has_answered = None, False
