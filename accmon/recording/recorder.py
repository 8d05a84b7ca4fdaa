"""Appends to a recording. Snapshots go to its tail within seconds, and are sealed into chunks."""

import math
import os
import sqlite3
import stat
import time

from msgspec import Struct

from accmon import log, system
from accmon.accounts.events import Event, EventFinder
from accmon.errors import Failure
from accmon.model.snapshot import Snapshot
from accmon.recording import blobs, chunks, database, format_1
from accmon.recording.lock import RecordingLock

FLUSH_SECONDS = 4.0
_MOST_UNWRITTEN = 600


class _Host(Struct):
    """What is waiting to be written of one host, and how full its tail is."""

    finder: EventFinder
    written: Snapshot | None = None
    unwritten: list[Snapshot] = []
    tail_count: int = 0
    tail_rows: int = 0
    tail_began: float = 0.0


class Recorder:
    def __init__(self, path: str, keep: float) -> None:
        self._path, self._keep = path, keep
        self._hosts: dict[str, _Host] = {}
        self._events: list[Event] = []
        self._flush_due = self._prune_due = -math.inf
        self._began_at, self._began_uptime = time.time(), system.uptime()
        with database.explained(path):
            real = os.path.realpath(path)
            _holds_recording(path)
            self._lock = RecordingLock(real)
            try:
                if not _holds_recording(path):
                    database.create(real)
                self._db = database.connect(real)
                if database.version_of(self._db) == 1:
                    format_1.upgrade(self._db)
                self._seal_leftovers()
            except BaseException:
                self._lock.release()
                raise

    def _seal_leftovers(self) -> None:
        for (host,) in self._db.execute("SELECT DISTINCT host FROM tail").fetchall():
            self._seal(host)
        self._prune()

    def add(self, snapshot: Snapshot) -> None:
        name = chunks.host_key(snapshot)
        if name not in self._hosts:
            newest = "SELECT last FROM chunks WHERE host = ? ORDER BY id DESC LIMIT 1"
            with database.explained(self._path):
                row = self._db.execute(newest, (name,)).fetchone()
            self._hosts[name] = _Host(EventFinder(row and row[0]))
        self._hosts[name].unwritten.append(snapshot)
        self._events += self._hosts[name].finder.add(snapshot)

    def tend(self) -> None:
        """Write what is due. Call it at least once a second."""
        with database.explained(self._path):
            try:
                if time.monotonic() >= self._flush_due:
                    self.flush()
                # One host at a time, so that many of them cannot hold up the next flush.
                if full := [name for name, host in self._hosts.items() if self._is_full(host)]:
                    self._seal(full[0])
                    self._prune()
            except sqlite3.OperationalError as error:
                # Somebody is reading for long. The snapshots wait in memory, up to a point.
                waiting = max((len(host.unwritten) for host in self._hosts.values()), default=0)
                if "locked" not in str(error) or waiting > _MOST_UNWRITTEN:
                    raise
                log.exception("writing a recording that is being read", error)

    def close(self) -> None:
        try:
            with database.explained(self._path):
                self.flush()
                self._db.close()
        finally:
            self._lock.release()

    def _is_full(self, host: _Host) -> bool:
        if not host.tail_count or host.written is None:
            return False
        return (
            host.tail_count >= chunks.CHUNK_SNAPSHOTS
            or host.tail_rows >= chunks.CHUNK_ROWS
            or abs(host.written.timestamp - host.tail_began)
            >= min(chunks.CHUNK_SECONDS, self._keep / 4)
        )

    def flush(self) -> None:
        waiting = {name: host for name, host in self._hosts.items() if host.unwritten}
        if not waiting:
            return
        with database.transaction(self._db, "IMMEDIATE"):
            for name, host in waiting.items():
                if host.written is None:
                    chunks.add_host(self._db, name)
                times = [each.timestamp for each in host.unwritten]
                blob = blobs.dump_tail(host.written, host.unwritten, not host.tail_count)
                row = name, min(times), max(times), len(times), blob
                self._db.execute("INSERT INTO tail VALUES (NULL, ?, ?, ?, ?, ?)", row)
            chunks.add_events(self._db, self._events)
        self._events, self._flush_due = [], time.monotonic() + FLUSH_SECONDS
        for host in waiting.values():
            if not host.tail_count:
                host.tail_began = host.unwritten[0].timestamp
            host.tail_count += len(host.unwritten)
            host.tail_rows += sum(map(chunks.rows_in, host.unwritten))
            host.written, host.unwritten = host.unwritten[-1], []

    def _seal(self, name: str) -> None:
        """Turn the host's tail into chunks."""
        query = "SELECT snapshots FROM tail WHERE host = ? ORDER BY id"
        with database.transaction(self._db, "IMMEDIATE"):
            lead, snapshots = blobs.load_tail(blob for (blob,) in self._db.execute(query, (name,)))
            chunks.add_snapshots(self._db, name, lead, snapshots)
            self._db.execute("DELETE FROM tail WHERE host = ?", (name,))
        if host := self._hosts.get(name):
            host.tail_count = host.tail_rows = 0

    def _prune(self) -> None:
        """Now and then, delete what is older than `keep`."""
        if time.monotonic() < self._prune_due:
            return
        self._prune_due = time.monotonic() + min(600, self._keep / 4)
        # A clock that jumps ahead by a year must not take the whole recording with it.
        now = min(time.time(), self._began_at + system.uptime() - self._began_uptime)
        with database.transaction(self._db, "IMMEDIATE"):
            chunks.delete_before(self._db, now - self._keep)
        self._db.executescript("PRAGMA incremental_vacuum")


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
