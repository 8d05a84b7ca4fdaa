"""A recording, played back as if it were happening."""

import math
import time
from collections import deque

from accmon.accounts.hosts import HostState
from accmon.errors import Failure
from accmon.model.snapshot import Snapshot
from accmon.recording import database
from accmon.recording.chunks import Block
from accmon.recording.query import Recording
from accmon.sources.base import Source, Update

_SPEEDS = (1, 2, 5, 10, 30, 60, 300, 1800)
_FRAME_SECONDS = 0.1
# Further behind than this, a seek is cheaper than reading every snapshot on the way.
_MOST_PER_FRAME = 60
_MOST_MARKS = 20_000


class _Cursor:
    """One host's place in the recording."""

    def __init__(self, recording: Recording, host: str, block: Block, position: int) -> None:
        self._recording, self.host = recording, host
        self._block, self._position = block, position
        self.last_time = block.times[position - 1] if position else -math.inf
        self._look_again_at = 0.0

    def next_time(self) -> float:
        if self._position == len(self._block.rows):
            # At the end, a recorder may still be appending.
            if not self._block.rows or time.monotonic() < self._look_again_at:
                return math.inf
            later = self._recording.block_after(self.host, self._block)
            if later is None:
                self._look_again_at = time.monotonic() + 1
                return math.inf
            self._block, self._position = later, 0
        return self._block.times[self._position]

    def advance(self) -> Snapshot:
        self.last_time = self._block.times[self._position]
        self._position += 1
        with database.explained(self._recording.path):
            return self._block.snapshot(self._position - 1)


class ReplaySource(Source):
    def __init__(self, recording: Recording, hosts: list[str], since: float) -> None:
        self._recording = recording
        spans = {host: span for host in hosts if (span := recording.span(host))}
        if not spans:
            raise Failure(f"{recording.path} holds no snapshot yet")
        self._hosts = list(spans)
        super().__init__(self._hosts if len(spans) > 1 else ())
        self.playback = self
        self.start = min(first for first, _ in spans.values())
        self.end = max(last for _, last in spans.values())
        self.position = self.start
        self.speed, self.playing = 1, True
        limit = _MOST_MARKS // len(spans)
        events = (e for host in spans for e in recording.events(host, -math.inf, math.inf, limit))
        self.marks = sorted({event.time for event in events})
        self._cursors: list[_Cursor] = []
        self._restored: list[HostState] = []
        # Requests from the view's thread: every step, and only the latest seek.
        self._steps: deque[int] = deque()
        self._targets: deque[float] = deque(maxlen=1)
        self._moved_at = time.monotonic()
        # Those of the last snapshot that was played.
        self._interval, self._overdue_after = 1.0, 0.0
        self.seek(since)

    def toggle(self) -> None:
        self.playing, self._moved_at = not self.playing, time.monotonic()
        self._wakeup.wake()

    def change_speed(self, direction: int) -> None:
        self.speed = _SPEEDS[min(max(_SPEEDS.index(self.speed) + direction, 0), len(_SPEEDS) - 1)]
        self._wakeup.wake()

    def seek(self, moment: float) -> None:
        self.position = min(max(moment, self.start), self.end)
        self._targets.append(self.position)
        self._wakeup.wake()

    def step(self, direction: int) -> None:
        self.playing = False
        self._steps.append(direction)
        self._wakeup.wake()

    def close(self) -> None:
        self._recording.close()

    def receive(self, timeout: float) -> Update:
        snapshots = self._advance(timeout)
        restored, self._restored = self._restored, []
        return Update(snapshots, restored)

    def _advance(self, timeout: float) -> list[Snapshot]:
        if not self._targets and not self._steps:
            ahead = (self._next_time() - self.position) / self.speed if self.playing else timeout
            self._wakeup.wait(min(max(ahead, _FRAME_SECONDS), timeout, 1.0))
        if self._targets:
            self._jump(self._targets.pop())
            return []
        if self._steps:
            return self._take_step(self._steps.popleft())
        return self._play() if self.playing else []

    def _next_time(self) -> float:
        return min(cursor.next_time() for cursor in self._cursors)

    def _jump(self, moment: float) -> None:
        self._restored, self._cursors = [], []
        for host in self._hosts:
            host_state, block, position = self._recording.state_at(host, moment)
            self._restored.append(host_state)
            self._cursors.append(_Cursor(self._recording, host, block, position))
            if host_state.latest:
                self._note_pace(host_state.latest)
        self._moved_at = time.monotonic()
        self._arrive(moment)

    def _note_pace(self, snapshot: Snapshot) -> None:
        self._interval, self._overdue_after = snapshot.interval_seconds, snapshot.overdue_after

    def _arrive(self, moment: float) -> None:
        # A seek that came in meanwhile has already said where we are going.
        if not self._targets:
            self.position, self.end = moment, max(self.end, moment)

    def _take_step(self, direction: int) -> list[Snapshot]:
        if direction > 0:
            return self._take_until(self._next_time(), once=True)
        # Times are whole milliseconds, so this is just before the snapshot on show.
        self._jump(max(max(each.last_time for each in self._cursors) - 0.0005, self.start))
        self._arrive(max(each.last_time for each in self._cursors))
        return []

    def _play(self) -> list[Snapshot]:
        now = time.monotonic()
        goal, self._moved_at = self.position + (now - self._moved_at) * self.speed, now
        upcoming = self._next_time()
        if upcoming == math.inf:
            return []
        if (goal - upcoming) / self._interval > _MOST_PER_FRAME:
            self._jump(min(goal, max(self.end, upcoming)))
            return []
        # A gap is skipped, and after a step back of the clock, time runs on from there.
        stepped_back = any(each.next_time() < each.last_time for each in self._cursors)
        if stepped_back or upcoming - goal > self._overdue_after:
            goal = upcoming
        return self._take_until(goal)

    def _take_until(self, goal: float, once: bool = False) -> list[Snapshot]:
        """Each host's snapshots up to `goal`, or up to a step back of its clock."""
        if goal == math.inf:
            return []
        snapshots = []
        for cursor in self._cursors:
            while cursor.next_time() <= goal:
                snapshots.append(cursor.advance())
                if once or cursor.next_time() < cursor.last_time:
                    break
        if snapshots:
            self._note_pace(snapshots[-1])
        at_end = self._next_time() == math.inf
        self._arrive(max(each.last_time for each in self._cursors) if at_end else goal)
        return snapshots
