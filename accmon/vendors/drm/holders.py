"""Which processes have a GPU's node open.

Looking at 10,000 descriptors takes 84 ms, so the hits are remembered, and each process is looked
at again only now and then: a young one sooner, since most open their GPU early in life.
"""

import os
import time

from msgspec import Struct

from accmon import system
from accmon.system import tasks
from accmon.system.files import system_path
from accmon.vendors.drm.access import node_name

_LONGEST_WAIT_SECONDS = 5.0
# The shares of a core for looking again in turn, and for looking at all when there is a sign.
_ROUTINE_BUDGET, _SWEEP_BUDGET = 0.002, 0.02
_MOST_CREDIT_SECONDS = 0.02


class Holder(Struct, frozen=True):
    stat: system.Stat
    # By descriptor, the node's name in /dev/dri.
    nodes: dict[str, str]
    has_kfd: bool
    # By time.monotonic(), when it was last known to lack what it has opened since. None for one
    # that was there before we were.
    opened_after: float | None


class Holders:
    def __init__(self) -> None:
        self.by_pid: dict[int, Holder] = {}
        self.unreadable: set[int] = set()
        self._dri, self._kfd = system_path("/dev/dri/"), system_path("/dev/kfd")
        # By pid. A kernel thread, which has no descriptors, is never due.
        self._due_at: dict[int, float] = {}
        self._inspected_at: dict[int, float] = {}
        self._listed_at: float | None = None
        self._credit = 0.0
        self._next_sweep_at = 0.0

    @property
    def sees_everyone(self) -> bool:
        # Without pid 1, /proc hides other users' processes altogether.
        return not self.unreadable and 1 in self._due_at and system.sees_host_pids()

    def update(self, sweep: bool) -> None:
        """With `sweep`, something suggests that a process has opened a GPU unnoticed."""
        now, pids = time.monotonic(), set(system.all_pids())
        for pid in self._due_at.keys() - pids:
            self._forget(pid)
        for pid in pids - self._due_at.keys():
            self.inspect(pid)
        self._credit += _ROUTINE_BUDGET * (now - (self._listed_at or now))
        self._credit, self._listed_at = min(self._credit, _MOST_CREDIT_SECONDS), now
        began = time.thread_time()
        if sweep and now >= self._next_sweep_at:
            for pid in [pid for pid, at in self._inspected_at.items() if at < now]:
                self.inspect(pid)
            self._next_sweep_at = now + (time.thread_time() - began) / _SWEEP_BUDGET
            return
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

    def inspect(self, pid: int) -> None:
        tasks.note_progress("looking for the GPUs' holders")
        now, opened_after = time.monotonic(), self._inspected_at.get(pid, self._listed_at)
        if pid in self.unreadable:
            opened_after = None
        self._forget(pid)
        if (process := system.stat(pid)) is None:
            self._due_at[pid] = float("inf")
            if system.is_hidden(pid):
                self.unreadable.add(pid)
            return
        age = system.uptime() - process.started_after_boot
        self._inspected_at[pid] = now
        self._due_at[pid] = now + min(age / 4, _LONGEST_WAIT_SECONDS)
        if (files := system.open_files(pid)) is None:
            self.unreadable.add(pid)
            return
        nodes = {
            os.path.basename(link): node_name(link, os.path.basename(target))
            for link, target in files.items()
            if target.startswith(self._dri)
        }
        if (has_kfd := self._kfd in files.values()) or nodes:
            self.by_pid[pid] = Holder(process, nodes, has_kfd, opened_after)
