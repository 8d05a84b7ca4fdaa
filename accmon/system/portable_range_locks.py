"""linux/range_locks.py, where locks cannot be listed: an empty file each, seen by one user.

A file's name gives its range and its keeper. It counts for as long as that process lives.
"""

import os
import re
from contextlib import suppress
from functools import cache

from accmon import log, system

_NAME = re.compile("-".join(["([0-9]+)"] * 4))


class RangeLocks:
    REFUSAL = "accmon's own folder cannot be written"

    def __init__(self) -> None:
        self._folder = os.path.join(system.state_folder(), "claims")
        own = system.stat(os.getpid())
        # The pid and the start of the process that further locks are to end with.
        self.keeper = os.getpid(), own.start_ticks if own else 0
        self._names: dict[range, str] = {}

    def add(self, span: range) -> bool:
        name = "-".join(map(str, (span.start, span.stop, *self.keeper)))
        try:
            os.makedirs(self._folder, exist_ok=True)
            open(os.path.join(self._folder, name), "wb").close()
        except OSError as error:
            log.exception("making a lock's file", error)
            return False
        self._names[span] = name
        return True

    def remove(self, span: range = range(0)) -> None:
        for each in [span] if span else list(self._names):
            if name := self._names.pop(each, None):
                self._delete(name)

    def of_others(self, area: range, most: int = 1000) -> set[range]:
        """It deletes those in `area` whose keepers have ended."""
        found: set[range] = set()
        # Asking about a process is slow here, and one keeps many locks.
        stat_of, own = cache(system.stat), set(self._names.values())
        for name in os.listdir(self._folder) if os.path.isdir(self._folder) else ():
            if not (match := _NAME.fullmatch(name)) or int(match[1]) not in area or name in own:
                continue
            start, stop, pid, start_ticks = map(int, match.groups())
            if (stat := stat_of(pid)) is None or stat.start_ticks != start_ticks:
                self._delete(name)
            elif len(found) < most:
                found.add(range(start, stop))
        return found

    def _delete(self, name: str) -> None:
        # Another accmon may be deleting it too, which Windows calls a lack of permission.
        with suppress(FileNotFoundError, PermissionError):
            os.unlink(os.path.join(self._folder, name))

    def close(self) -> None:
        self.remove()
