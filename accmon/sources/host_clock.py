"""Tells when another host's snapshots were taken, by our clock.

From a snapshot's time to its arrival is the difference of the two clocks, plus its delay. A new
connection has no backlog, so the least of those spans since then is taken for the difference.
"""

import math
import time
from functools import lru_cache

from msgspec.structs import replace

from accmon.model.snapshot import Snapshot
from accmon.model.times import Instant, epoch, instant

_TOLERATED_SKEW = 2.0
# ssh passes on only whole packets, and at 8 kB/s one takes seconds.
_MOST_TRANSIT = 4.0
# Seconds a second. A clock that runs this much slower than ours is not taken for a backlog.
_TOLERATED_DRIFT = 0.001


class HostClock:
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
        return _moved(snapshot, self._correction) if self._correction else snapshot


def _moved(snapshot: Snapshot, seconds: float) -> Snapshot:
    def start(when: Instant | None) -> Instant | None:
        return when and _add_to_lasting(when, seconds)

    # Findings hold times too, but the accounts at this end make their own.
    return replace(
        snapshot,
        time=_add(snapshot.time, seconds),
        processes=tuple(replace(row, started=start(row.started)) for row in snapshot.processes),
        jobs=tuple(replace(job, started=start(job.started)) for job in snapshot.jobs),
        devices=tuple(
            replace(each, xids=tuple(replace(x, time=_add(x.time, seconds)) for x in each.xids))
            for each in snapshot.devices
        ),
    )


def _add(when: Instant, seconds: float) -> Instant:
    return instant(min(max(epoch(when) + seconds, 0), time.time() + 86400))


# The same starts come with every snapshot.
_add_to_lasting = lru_cache(maxsize=1 << 14)(_add)
