"""What another host sends: its snapshots while they are fresh, and otherwise why there are none.

All of it is untrusted. Nothing here does any I/O.
"""

import math
import time

from msgspec.structs import replace

from accmon.model.settings import Settings
from accmon.model.snapshot import (
    LONGEST_INTERVAL,
    BadSnapshot,
    HostStatus,
    Job,
    Process,
    Snapshot,
    overdue_after,
    status_snapshot,
)
from accmon.model.times import Clocks, Instant, epoch, instant
from accmon.model.wire import decode, without_impossible_readings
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

_TOLERATED_SKEW = 2.0
# ssh passes on only whole packets, and at 8 kB/s one takes seconds.
_MOST_TRANSIT = 4.0
# Seconds a second. A clock that runs this much slower than ours is not taken for a backlog.
_TOLERATED_DRIFT = 0.001


class HostStream:
    """Its owner calls `feed` with what arrives, and `check` and `status` a few times a second."""

    def __init__(self, name: str, settings: Settings, clocks: Clocks = time) -> None:
        self.name = name
        # What the host is to be asked for. It grows where the link is slow.
        self.interval = settings.interval
        self._settings, self._clocks = settings, clocks
        self._host_clock = HostClock()
        self._problem: str | None = None
        self._status_due = 0.0
        self.start()

    def start(self) -> None:
        """A new connection begins."""
        # Whether the connection is of no more use, and is to be dropped.
        self.has_failed = False
        self.has_answered = self._has_heartbeat = self._is_repeating = False
        self._lines = LineSplitter()
        self._noise = 0
        # By the monotonic clock. The second is when the last readings were taken.
        self._heard_at = self._fresh_at = self._clocks.monotonic()
        # By the other, which goes on while this machine is suspended.
        self._taken_at = math.inf
        self._line_began: float | None = None
        # When each snapshot arrived, since the last that was on time.
        self._late: list[float] = []
        self._host_clock.start_connection(self._clocks.time())

    def feed(self, data: bytes) -> list[Snapshot]:
        """The fresh snapshots that it completes, also those before a bad line."""
        now, self._heard_at = self._clocks.time(), self._clocks.monotonic()
        was_down, snapshots = self._problem is not None, []
        try:
            for line in self._lines.feed(data):
                arrival, self._line_began = self._line_began or now, None
                if (sent := self._parse_line(line)) and (fresh := self._if_fresh(sent, arrival)):
                    snapshots.append(fresh)
        except BadSnapshot as error:
            self.fail(f"it sent something unreadable: {error}")
        else:
            if self._line_began is None and _SNAPSHOT_START in data[data.rfind(b"\n") + 1 :]:
                self._line_began = now
            if self._late and self._late[-1] - self._late[0] >= _CATCH_UP_SECONDS:
                self._drop_backlog()
        # Otherwise each one counts, as it holds the samples of its own interval.
        return snapshots[-1:] if was_down else snapshots

    def check(self) -> None:
        """Notices that the host has been silent, or its readings old, for too long."""
        now = self._clocks.monotonic()
        age, silence = now - self._fresh_at, now - self._heard_at
        is_silent, limit = silence > _SILENT_SECONDS, overdue_after(self.interval)
        if not self.has_answered:
            limit = _FIRST_ANSWER_SECONDS
            if self._has_heartbeat and not is_silent:
                # Its accmon runs, and waits for a driver to start.
                limit += self._settings.startup_limit
        elif self._is_repeating:
            limit = min(limit, _SILENT_SECONDS)
        is_seldom = self._settings.interval + _LATE_SECONDS > _SILENT_SECONDS
        if self._has_heartbeat and is_silent and is_seldom:
            # Its next snapshot may be far off, and a new connection brings one at once.
            self.fail(f"no answer for {silence:.0f} s")
        elif age > limit + _GIVE_UP_SECONDS:
            self.fail(f"no answer for {age:.0f} s")
        elif age > limit and self._is_repeating:
            self._report("stuck: it repeats an old snapshot")
        elif self.has_answered and is_silent and silence > self.interval + _LATE_SECONDS:
            self._report(f"slow: no answer for {silence:.0f} s")
        elif (age := max(age, self._clocks.time() - self._taken_at)) > limit:
            lacking = "new readings" if self.has_answered else "answer"
            self._report(f"slow: no {lacking} for {age:.0f} s")

    def status(self) -> Snapshot | None:
        """While there are no readings, says why once an interval."""
        now = self._clocks.monotonic()
        if now < self._status_due or (self.has_answered and not self._problem):
            return None
        self._status_due = now + self._settings.interval
        state: HostStatus = "unreachable" if self._problem else "starting"
        return status_snapshot(self.name, state, self._problem or "connecting", self.interval)

    def fail(self, problem: str) -> None:
        self.has_failed, self._problem, self._status_due = True, problem, 0.0

    def _report(self, problem: str) -> None:
        if self._problem is None:
            self._status_due = 0.0
        self._problem = problem

    def _parse_line(self, line: bytes) -> Snapshot | None:
        # A login script may print anything, and need not end its last line.
        if (start := line.find(_SNAPSHOT_START)) >= 0:
            self._noise = 0
            return decode(line[start:])
        self._has_heartbeat |= line.endswith(_HEARTBEAT)
        self._noise += len(line) + 1
        if self._noise > _MAX_NOISE_BYTES:
            raise BadSnapshot("a flood of text that is no snapshot")
        return None

    def _if_fresh(self, snapshot: Snapshot, arrival: float) -> Snapshot | None:
        """The snapshot on our clock, unless it is too old to be shown."""
        self.has_answered = True
        taken_at = self._host_clock.taken_at(snapshot, arrival)
        self._is_repeating = taken_at is None
        if taken_at is None:
            return None
        if self._host_clock.delay > _LATE_SECONDS:
            self._late.append(self._heard_at)
        else:
            self._late.clear()
        # It must last until the next is due, or the host would go up and down with each.
        age = max(self._clocks.time() - taken_at, 0)
        if age + self.interval + 1 > overdue_after(self.interval):
            return None
        self._taken_at, self._fresh_at = taken_at, self._heard_at - age
        self._problem, self._status_due = None, 0.0
        # It is known by the name that the user gave, and cannot pass itself off as another.
        snapshot = replace(snapshot, host=replace(snapshot.host, name=self.name))
        return self._host_clock.corrected(without_impossible_readings(snapshot))

    def _drop_backlog(self) -> None:
        """Start afresh with the newest readings, and ask for no more than the link has carried."""
        pace = (self._late[-1] - self._late[0]) / (len(self._late) - 1)
        if pace > 1.1 * self.interval:
            longest = min(self._settings.interval + _MOST_ADDED_SECONDS, LONGEST_INTERVAL)
            self.interval = min(round(1.5 * pace, 1), longest)
        self.fail(f"slow: its readings arrive {self._host_clock.delay:.0f} s late")


class HostClock:
    """Tells when another host's snapshots were taken, by our clock.

    From a snapshot's time to its arrival is the difference of the two clocks, plus its delay. A new
    connection has no backlog, so the least of those spans since then is taken for the difference.
    """

    def __init__(self) -> None:
        # How much later the last snapshot began to arrive than the promptest one did.
        self.delay = 0.0
        self._difference: float | None = None
        self._last_stream, self._last_time = "", -1.0
        self._last_arrival = 0.0
        self._connected_at = math.inf
        # A span up to this may be all delay, so it leaves the host's times as they are.
        self._tolerated = _TOLERATED_SKEW
        # What is added to the host's times. It is kept steady, as a process is known by its start.
        self._correction = 0.0
        self._corrections = 0

    def start_connection(self, now: float) -> None:
        self._difference, self._connected_at = None, now

    def taken_at(self, snapshot: Snapshot, arrival: float) -> float | None:
        """None for a snapshot with the same time as the last. `arrival` is its first byte's."""
        its_time, is_same_stream = snapshot.timestamp, snapshot.stream == self._last_stream
        span, known = arrival - its_time, self._difference
        if its_time == self._last_time:
            return None
        if known is None:
            known = span
            # A snapshot may have been on its way for as long as the connection is old.
            self._tolerated = min(max(arrival - self._connected_at, _TOLERATED_SKEW), _MOST_TRANSIT)
        elif not is_same_stream:
            # The host begins a new stream when its clock steps, so a sudden delay is that step.
            known = max(known, span - self.delay)
        drift = _TOLERATED_DRIFT * max(arrival - self._last_arrival, 0)
        self._difference = min(known + drift, span)
        self.delay = span - self._difference
        self._last_stream, self._last_time, self._last_arrival = snapshot.stream, its_time, arrival
        self._adjust_correction(self._difference)
        return its_time + self._difference

    def _adjust_correction(self, difference: float) -> None:
        wanted = 0.0 if -_TOLERATED_SKEW <= difference <= self._tolerated else difference
        if wanted != self._correction and abs(difference - self._correction) > _TOLERATED_SKEW / 2:
            self._correction = wanted
            self._corrections += 1

    def corrected(self, snapshot: Snapshot) -> Snapshot:
        """The snapshot with every time in it on our clock."""
        if self._corrections:
            # A change of the correction is a step of the clock, which no account may span.
            snapshot = replace(snapshot, stream=f"{snapshot.stream}+{self._corrections}")
        return self._moved(snapshot) if self._correction else snapshot

    def _moved(self, snapshot: Snapshot) -> Snapshot:
        def ours(when: Instant) -> Instant:
            return instant(min(max(epoch(when) + self._correction, 0), self._last_arrival + 86400))

        def start(row: Process | Job) -> Instant | None:
            return row.started and ours(row.started)

        # Findings hold times too, but the accounts at this end make their own.
        return replace(
            snapshot,
            time=ours(snapshot.time),
            processes=tuple(replace(row, started=start(row)) for row in snapshot.processes),
            jobs=tuple(replace(job, started=start(job)) for job in snapshot.jobs),
            devices=tuple(
                replace(each, xids=tuple(replace(xid, time=ours(xid.time)) for xid in each.xids))
                for each in snapshot.devices
            ),
        )
