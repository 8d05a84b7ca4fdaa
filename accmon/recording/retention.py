"""A recording's `--keep`, which it remembers, and which counts only time that was recorded.

A date says little: a month with no recorder looks the same as a clock that is a month ahead.
"""

import math
import sqlite3
import time

from accmon.model.snapshot import Snapshot
from accmon.recording import chunks
from accmon.recording.damage import SOUND_TIMES, Damage

DEFAULT_KEEP = 30 * 86400.0
# Several hosts' snapshots arrive out of order by less than this.
_MOST_LATE_SECONDS = 60

_TABLES = (
    "CREATE TABLE IF NOT EXISTS settings (name TEXT PRIMARY KEY, value)",
    "CREATE TABLE IF NOT EXISTS runs (id INTEGER PRIMARY KEY, first REAL, last REAL)",
)


class Retention:
    def __init__(
        self, db: sqlite3.Connection, asked: float | None, newest: float, damage: Damage
    ) -> None:
        """`asked` is the --keep that was given, and `newest` the time of the last snapshot."""
        self._db = db
        stored, last_id = self._stored(damage)
        # Infinite for a file from a release that stored none.
        self.keep = asked or stored
        self._has_keep_to_save = self.keep < math.inf
        # By id, the first and last times of the unbroken runs of snapshots that are to be saved.
        self._runs: dict[int, tuple[float, float]] = {}
        self._run_id = last_id + 1
        if self.keep < stored and newest:
            # The owner asks for less than the file has kept, so its dates are taken as they are.
            self._runs[self._run_id] = 0, min(newest, time.time())
            self._run_id += 1

    def _stored(self, damage: Damage) -> tuple[float, int]:
        """The file's keep, and the id of its last run."""
        if not self._db.execute("SELECT 1 FROM sqlite_master WHERE name = 'runs'").fetchall():
            return math.inf, 0
        keep = "SELECT value FROM settings WHERE name = 'keep'"
        ((value, id),) = self._db.execute(f"SELECT ({keep}), max(id) FROM runs").fetchall()
        if not isinstance(value, int | float) or value <= 0:
            damage.note("settings")
            value = math.inf
        return value, id or 0

    def add(self, snapshot: Snapshot) -> None:
        now = snapshot.timestamp
        first, last = self._runs.get(self._run_id, (now, now))
        if not -_MOST_LATE_SECONDS <= now - last <= snapshot.overdue_after:
            self._run_id += 1
            first = last = now
        self._runs[self._run_id] = first, max(last, now)

    def save(self) -> None:
        """Call it within each transaction that writes."""
        if self._has_keep_to_save:
            for statement in _TABLES:
                self._db.execute(statement)
            self._db.execute("INSERT OR REPLACE INTO settings VALUES ('keep', ?)", (self.keep,))
            self._has_keep_to_save = False
        if self.keep < math.inf:
            rows = [(id, *times) for id, times in self._runs.items()]
            self._db.executemany("INSERT OR REPLACE INTO runs VALUES (?, ?, ?)", rows)
        self._runs = {id: times for id, times in self._runs.items() if id == self._run_id}

    def delete_expired(self) -> None:
        """What has had `keep` of recording after it. Call it after `save`."""
        if self.keep == math.inf:
            return
        # The earliest date of all that stays, since the clock may have gone back.
        cutoff, left = math.inf, self.keep
        query = f"SELECT id, first, last FROM runs WHERE {SOUND_TIMES} ORDER BY id DESC"
        for id, first, last in self._db.execute(query).fetchall():
            cutoff = min(cutoff, max(first, last - left))
            if (left := left - (last - first)) <= 0:
                self._db.execute("DELETE FROM runs WHERE id < ?", (id,))
                chunks.delete_before(self._db, cutoff)
                return
