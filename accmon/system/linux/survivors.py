"""Finds what a command has left running, such as the `python train.py &` that ends a script."""

import os
import sys
import time

from accmon.system import linux
from accmon.system.linux.witness import WITNESS_NAME

assert sys.platform == "linux"

# A helper such as multiprocessing's resource tracker ends just after the command.
_LINGERING_SECONDS, _LINGERING_POLL_SECONDS = 1.0, 0.02


class Survivors:
    """A command's descendants that are still in its session. A daemon has left that."""

    def __init__(
        self,
        sessions: tuple[int, ...],
        start_ticks: int,
        adopter: int,
        inherited: tuple[str, str] | None = None,
    ) -> None:
        """`adopter` gets the command's orphans while it lives.

        After that, they are known by `inherited`: a variable, and a word that its value holds.
        """
        self._sessions, self._start_ticks = sessions, start_ticks
        self._adopter, self._inherited = adopter, inherited
        self._found: set[int] = set()
        self._others: set[int] = set()

    def any_stay(self) -> bool:
        """Just after the command's end: whether some are there, and do not end in a moment."""
        deadline = time.monotonic() + _LINGERING_SECONDS
        while (are_left := self.any_left()) and time.monotonic() < deadline:
            time.sleep(_LINGERING_POLL_SECONDS)
        return are_left

    def any_left(self) -> bool:
        # Between the listing and the look at one, it may have started another and ended.
        return self._look() or self._look()

    def _look(self) -> bool:
        pids = set(linux.all_pids())
        self._others &= pids
        stats = filter(None, map(linux.stat, filter(self._is_in_session, pids - self._others)))
        earlier, self._found = self._found, set()
        for stat in sorted(stats, key=lambda each: (each.start_ticks, each.pid)):
            if stat.pid in earlier or self._descends(stat):
                self._found.add(stat.pid)
            elif stat.start_ticks < self._start_ticks:
                self._others.add(stat.pid)
        return bool(self._found)

    def _is_in_session(self, pid: int) -> bool:
        try:
            return os.getsid(pid) in self._sessions
        except (ProcessLookupError, PermissionError):
            return False

    def _descends(self, stat: linux.Stat) -> bool:
        if stat.start_ticks < self._start_ticks or stat.name == WITNESS_NAME:
            return False
        if stat.parent == self._adopter or stat.parent in self._found:
            return True
        if self._inherited is None:
            return False
        name, word = self._inherited
        return word in (linux.environment(stat.pid, [name]) or {}).get(name, "").split()
