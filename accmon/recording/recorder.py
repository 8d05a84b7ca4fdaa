"""Appends to a recording, and deletes what has expired.

Snapshots go to its tail within seconds, and are sealed into chunks.
"""

import math
import os
import sqlite3
import stat
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager

from msgspec import Struct

from accmon import log
from accmon.accounts.events import EventFinder
from accmon.errors import Failure
from accmon.model.snapshot import Snapshot
from accmon.model.times import Clocks
from accmon.recording import chunks, database, tail
from accmon.recording.chunks import EventRow
from accmon.recording.database import SOUND_TIMES, Damage, RecordingLock, Tell
from accmon.recording.migration import Migration, holds_format_1
from accmon.recording.tail import Flush, PendingFile, TailRow

_DEFAULT_KEEP = 30 * 86400.0
_FLUSH_SECONDS = 3.7
# How long a write waits for a reader, while recording and at the end.
_WAIT_MILLISECONDS, _LAST_WAIT_MILLISECONDS = 50, 1000
# A longer tail, which a reader's lock leaves behind, is sealed in steps, with flushes between.
_MOST_SEALED = 2 * chunks.CHUNK_SNAPSHOTS
# Several hosts' snapshots arrive out of order by less than this.
_MOST_LATE_SECONDS = 60

_RETENTION_TABLES = (
    "CREATE TABLE IF NOT EXISTS settings (name TEXT PRIMARY KEY, value)",
    "CREATE TABLE IF NOT EXISTS runs (id INTEGER PRIMARY KEY, first REAL, last REAL)",
)


class _HostTail(Struct):
    """What is waiting to be written of one host, and how full its tail is."""

    finder: EventFinder
    written: Snapshot | None = None
    unwritten: list[Snapshot] = []
    tail_count: int = 0
    tail_rows: int = 0
    tail_began: float = 0.0


class Recorder:
    def __init__(
        self,
        path: str,
        keep: float | None,
        warn: Tell = log.note,
        progress: Tell = lambda _: None,
        clocks: Clocks = time,
    ) -> None:
        """With no `keep`, the file's own holds. `progress` is that of converting an old file."""
        self._path, self._clocks = path, clocks
        self._damage, self._pending = Damage(path, warn), PendingFile(path)
        self._hosts: dict[str, _HostTail] = {}
        self._events: list[EventRow] = []
        self._flush_due = self._prune_due = -math.inf
        self._migration: Migration | None = None
        with database.explained(path):
            real = os.path.realpath(path)
            _holds_recording(path)
            database.require_own_side_files(real)
            self._lock = RecordingLock(real)
            try:
                if not _holds_recording(path):
                    self._pending.remove()
                    database.create(real)
                    keep = keep or _DEFAULT_KEEP
                self._db = database.connect(real)
                if holds_format_1(self._db):
                    self._migration = Migration(path, self._db, self._damage, progress)
                    self._migration.converted()
                self._has_pending = self._pending.exists()
                self._take_over(keep)
            except BaseException:
                self._lock.release()
                raise

    @property
    def keep(self) -> float:
        """Infinite for a file from an earlier release, until it is given one."""
        return self._retention.keep

    def _take_over(self, keep: float | None) -> None:
        """From the last recorder, which left its tails unsealed."""
        with database.transaction(self._db):
            query = f"SELECT host, last FROM tail WHERE {SOUND_TIMES} ORDER BY id"
            left = dict(self._db.execute(query).fetchall())
            for flush in self._pending.flushes(self._db, self._damage):
                left.update((row.host, row.last) for row in flush.rows)
            self._last_times = chunks.last_times(self._db) | left
            newest = min(max(self._last_times.values(), default=0), self._clocks.time())
            self._retention = _Retention(self._db, keep, newest, self._damage)
        # The hosts whose tails are to be sealed, however short they are.
        self._unsealed = {name for name in left if isinstance(name, str)}
        self._db.execute(f"PRAGMA busy_timeout = {_WAIT_MILLISECONDS}")
        self.flush()
        with _unless_locked():
            if not self._has_pending:
                for name in sorted(self._unsealed):
                    self._seal(name)
                self._prune()

    def add(self, snapshot: Snapshot) -> None:
        name = chunks.host_key(snapshot)
        if name not in self._hosts:
            self._hosts[name] = _HostTail(EventFinder(self._last_times.get(name)))
        self._hosts[name].unwritten.append(snapshot)
        self._retention.add(snapshot)
        self._events += map(EventRow.of, self._hosts[name].finder.add(snapshot))

    def tend(self) -> None:
        """Write what is due. Call it about once a second."""
        if self._clocks.monotonic() >= self._flush_due:
            with database.explained(self._path):
                self.flush()
        full = [name for name, host in self._hosts.items() if self._is_full(host)]
        if (full or self._unsealed) and not self._has_pending:
            with database.explained(self._path), _unless_locked():
                # One host at a time, so that many of them cannot hold up the next flush.
                self._seal(full[0] if full else min(self._unsealed))
                self._prune()

    def close(self) -> None:
        try:
            with database.explained(self._path), closing(self._db):
                self._db.execute(f"PRAGMA busy_timeout = {_LAST_WAIT_MILLISECONDS}")
                self.flush()
        finally:
            self._lock.release()
        if self._has_pending:
            self._damage.warn(
                f"{self._path} is locked by a reader, so its end is in {self._pending.path}. "
                "Keep the two together until the next `accmon record`."
            )

    def _is_full(self, host: _HostTail) -> bool:
        if not host.tail_count or host.written is None:
            return False
        return (
            host.tail_count >= chunks.CHUNK_SNAPSHOTS
            or host.tail_rows >= chunks.CHUNK_ROWS
            or abs(host.written.timestamp - host.tail_began)
            >= min(chunks.CHUNK_SECONDS, self.keep / 4)
        )

    def flush(self) -> None:
        waiting = {name: host for name, host in self._hosts.items() if host.unwritten}
        if not waiting and not self._has_pending:
            return
        began, flush = self._clocks.monotonic(), Flush([], self._events)
        for name, host in waiting.items():
            times = [each.timestamp for each in host.unwritten]
            blob = tail.dump(host.written, host.unwritten, not host.tail_count)
            flush.rows.append(TailRow(name, min(times), max(times), len(times), blob))
        if not self._store(flush) and waiting:
            self._pending.append(flush, like=self._path)
            self._has_pending = True
        if waiting:
            self._events, self._flush_due = [], began + _FLUSH_SECONDS
        for host in waiting.values():
            if not host.tail_count:
                host.tail_began = host.unwritten[0].timestamp
            host.tail_count += len(host.unwritten)
            host.tail_rows += sum(map(chunks.rows_in, host.unwritten))
            host.written, host.unwritten = host.unwritten[-1], []

    @contextmanager
    def _writing(self) -> Iterator[None]:
        if self._migration:
            self._migration.replace_original()
            self._migration = None
        with database.transaction(self._db, "EXCLUSIVE"):
            self._retention.save()
            yield

    def _store(self, flush: Flush) -> bool:
        """After whatever is pending. False while somebody has the database locked."""
        new_hosts = [row.host for row in flush.rows if self._hosts[row.host].written is None]
        with _unless_locked():
            with self._writing():
                if self._has_pending:
                    for earlier in self._pending.flushes(self._db, self._damage):
                        earlier.store(self._db)
                        new_hosts += (row.host for row in earlier.rows)
                for name in dict.fromkeys(new_hosts):
                    chunks.add_host(self._db, name)
                flush.store(self._db)
            if self._has_pending:
                self._pending.remove()
                self._has_pending = False
            return True
        return False

    def _seal(self, name: str) -> None:
        """Turn the host's tail into chunks, or the start of it if it is long."""
        with self._writing():
            lead, snapshots, end = tail.take_start(self._db, name, _MOST_SEALED, self._damage)
            chunks.add_snapshots(self._db, name, lead, snapshots, self._damage)
            self._db.execute("DELETE FROM tail WHERE host = ? AND id < ?", (name, end))
        if end < math.inf:
            self._unsealed.add(name)
            return
        self._unsealed.discard(name)
        if host := self._hosts.get(name):
            host.tail_count = host.tail_rows = 0

    def _prune(self) -> None:
        """Now and then, delete what `keep` no longer covers."""
        if self._clocks.monotonic() < self._prune_due:
            return
        with self._writing():
            self._db.execute(database.TAIL_INDEX)
            self._retention.delete_expired()
        self._prune_due = self._clocks.monotonic() + min(600, self.keep / 4)
        self._db.executescript("PRAGMA incremental_vacuum")


class _Retention:
    """A recording's `--keep`, which it remembers, and which counts only time that was recorded.

    A date says little: a month with no recorder looks the same as a clock that is a month ahead.
    """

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
            self._runs[self._run_id] = 0, newest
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
            for statement in _RETENTION_TABLES:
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


@contextmanager
def _unless_locked() -> Iterator[None]:
    """Leaves the block if somebody else holds the database, as a long reading does."""
    try:
        yield
    except sqlite3.OperationalError as error:
        if "locked" not in str(error):
            raise
        log.exception("writing a recording that is being read", error)


def _holds_recording(path: str) -> bool:
    """False where there is nothing yet. Refuses a file that is something else."""
    try:
        status = os.stat(path)
    except FileNotFoundError:
        return False
    if not stat.S_ISREG(status.st_mode):
        raise Failure(f"{path} is not a regular file, so it cannot hold a recording")
    if status.st_size:
        with open(path, "rb") as file:
            database.require_recording(path, file.read(100))
    return status.st_size > 0
