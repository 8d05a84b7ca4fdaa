"""Which processes have a device's node open.

Looking at 10,000 descriptors takes 84 ms, so the hits are remembered, and each process is looked
at again only now and then: a young one sooner, since most open their device early in life.
"""

import time
from collections.abc import Callable
from typing import Generic, TypeVar

from msgspec import Struct

from accmon import system
from accmon.system import tasks
from accmon.system.files import system_path

# The share of a core for looking at every process, when there is a sign of a new holder.
_SWEEP_BUDGET = 0.02
# For how long the routine looks may save up their share.
_MOST_SAVED_SECONDS = 10.0

_Holder = TypeVar("_Holder")


class Opening(Struct, frozen=True):
    """A process that has some of the nodes open."""

    stat: system.Stat
    # By the link of its descriptor in /proc, each node's path.
    nodes: dict[str, str]
    # By time.monotonic(), when it was last known to lack what it has opened since. None for one
    # that was there before we were.
    opened_after: float | None


class SearchPace(Struct, frozen=True, kw_only=True):
    # A process is due again after a quarter of its age, or after this if that is sooner.
    longest_wait_seconds: float
    # The share of a core for those that are due.
    budget: float
    # One that is younger than this is looked at on every update, whatever that costs.
    young_seconds: float = 0.0


class OpenDevices(Generic[_Holder]):
    """Keeps what `describe` makes of each holder, at the latest look. An update may block."""

    def __init__(
        self,
        prefixes: tuple[str, ...],
        describe: Callable[[Opening], _Holder | None],
        pace: SearchPace,
    ) -> None:
        """`prefixes` are how the nodes' paths begin, such as /dev/dri/."""
        self.by_pid: dict[int, _Holder] = {}
        self.unreadable: set[int] = set()
        self._prefixes, self._describe, self._pace = prefixes, describe, pace
        # By pid. A kernel thread, which has no descriptors, is never due.
        self._due_at: dict[int, float] = {}
        self._inspected_at: dict[int, float] = {}
        self._young: set[int] = set()
        self._listed_at: float | None = None
        self._credit = 0.0
        self._next_sweep_at = 0.0

    @property
    def sees_everyone(self) -> bool:
        # Without pid 1, /proc hides other users' processes altogether.
        return not self.unreadable and 1 in self._due_at and system.sees_host_pids()

    def update(self, sweep: bool) -> bool:
        """With `sweep`, something suggests that a process has opened a device unnoticed.

        Returns whether it did sweep, which it refuses soon after the last time.
        """
        now, pids = time.monotonic(), set(system.all_pids())
        for pid in self._due_at.keys() - pids:
            self._forget(pid)
        for pid in (pids - self._due_at.keys()) | self._young:
            self.inspect(pid)
        self._credit += self._pace.budget * (now - (self._listed_at or now))
        self._credit = min(self._credit, self._pace.budget * _MOST_SAVED_SECONDS)
        self._listed_at = now
        if sweep and now >= self._next_sweep_at:
            self._sweep(now)
            return True
        self._inspect_due(now)
        return False

    def inspect(self, pid: int) -> None:
        tasks.note_progress("looking for the devices' holders")
        now, opened_after = time.monotonic(), self._inspected_at.get(pid, self._listed_at)
        if pid in self.unreadable:
            opened_after = None
        self._forget(pid)
        if (stat := system.stat(pid)) is None:
            self._due_at[pid] = float("inf")
            if system.is_hidden(pid):
                self.unreadable.add(pid)
            return
        age = system.uptime() - stat.started_after_boot
        self._inspected_at[pid] = now
        self._due_at[pid] = now + min(age / 4, self._pace.longest_wait_seconds)
        if age < self._pace.young_seconds:
            self._young.add(pid)
        if (nodes := nodes_open_in(pid, self._prefixes)) is None:
            self.unreadable.add(pid)
        elif nodes and (holder := self._describe(Opening(stat, nodes, opened_after))):
            self.by_pid[pid] = holder

    def _sweep(self, now: float) -> None:
        began = time.thread_time()
        for pid in [pid for pid, at in self._inspected_at.items() if at < now]:
            self.inspect(pid)
        self._next_sweep_at = now + (time.thread_time() - began) / _SWEEP_BUDGET

    def _inspect_due(self, now: float) -> None:
        began = time.thread_time()
        due = [pid for pid, at in self._due_at.items() if at <= now]
        for pid in sorted(due, key=lambda pid: self._urgency(pid, now), reverse=True):
            if time.thread_time() - began >= self._credit:
                break
            self.inspect(pid)
        self._credit -= time.thread_time() - began

    def _urgency(self, pid: int, now: float) -> float:
        """How many of its own periods it has waited."""
        at = self._inspected_at[pid]
        return (now - at) / max(self._due_at[pid] - at, 0.01)

    def _forget(self, pid: int) -> None:
        for each in (self._due_at, self._inspected_at, self.by_pid):
            each.pop(pid, None)
        self.unreadable.discard(pid)
        self._young.discard(pid)


def nodes_open_in(pid: int, prefixes: tuple[str, ...]) -> dict[str, str] | None:
    """Of one process, as in an Opening. None where this user may not look."""
    if (files := system.open_files(pid)) is None:
        return None
    starts = tuple(map(system_path, prefixes))
    return {link: target for link, target in files.items() if target.startswith(starts)}
