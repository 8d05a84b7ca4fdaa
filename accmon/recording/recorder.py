"""Appends to a recording. Snapshots go to its tail within seconds, and are sealed into chunks."""

import errno
import fcntl
import os
import sqlite3
import stat
import time
from contextlib import suppress
from dataclasses import dataclass, field

from accmon import system
from accmon.accounts.events import Event, EventFinder
from accmon.errors import Failure
from accmon.model.snapshot import Snapshot
from accmon.recording import blobs, chunks, database

FLUSH_SECONDS = 4.0
_MOST_UNWRITTEN = 600


@dataclass
class _Host:
    finder: EventFinder
    written: Snapshot | None = None
    unwritten: list[Snapshot] = field(default_factory=list)
    tail_count: int = 0
    tail_rows: int = 0
    tail_began: float = 0.0
    # The tail's lead and snapshots, which spare reading it back. Too costly for many hosts.
    held: tuple[Snapshot | None, list[Snapshot]] | None = None


class Recorder:
    def __init__(self, path: str, keep: float) -> None:
        self._path, self._keep = path, keep
        self._hosts: dict[str, _Host] = {}
        self._events: list[Event] = []
        self._flushed_at = self._pruned_at = -FLUSH_SECONDS
        self._began = time.time(), time.clock_gettime(time.CLOCK_BOOTTIME)
        with database.explained(path):
            real = os.path.realpath(path)
            _holds_recording(path)
            self._lock = _Lock(real)
            try:
                if not _holds_recording(path):
                    database.create(real)
                self._db = database.connect(real)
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

    @property
    def seconds_to_flush(self) -> float:
        return self._flushed_at + FLUSH_SECONDS - time.monotonic()

    def tend(self) -> None:
        with database.explained(self._path):
            try:
                if self.seconds_to_flush <= 0:
                    self.flush()
                # One host at a time, so that many of them cannot hold up the next flush.
                if full := next(
                    (name for name, h in self._hosts.items() if self._is_full(h)), None
                ):
                    self._seal(full)
                    self._prune()
            except sqlite3.OperationalError as error:
                # Somebody is reading for long. The snapshots wait in memory, up to a point.
                waiting = max((len(host.unwritten) for host in self._hosts.values()), default=0)
                if "locked" not in str(error) or waiting > _MOST_UNWRITTEN:
                    raise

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
        self._events, self._flushed_at = [], time.monotonic()
        for host in waiting.values():
            if not host.tail_count:
                host.tail_began = host.unwritten[0].timestamp
                host.held = host.written, []
            if host.held and len(self._hosts) == 1:
                host.held[1].extend(host.unwritten)
            else:
                host.held = None
            host.tail_count += len(host.unwritten)
            host.tail_rows += sum(map(chunks.rows_in, host.unwritten))
            host.written, host.unwritten = host.unwritten[-1], []

    def _seal(self, name: str) -> None:
        host = self._hosts.get(name)
        query = "SELECT snapshots FROM tail WHERE host = ? ORDER BY id"
        with database.transaction(self._db, "IMMEDIATE"):
            held = host.held if host else None
            tail = held or blobs.load_tail(blob for (blob,) in self._db.execute(query, (name,)))
            chunks.add_snapshots(self._db, name, *tail)
            self._db.execute("DELETE FROM tail WHERE host = ?", (name,))
        if host:
            host.tail_count, host.tail_rows, host.held = 0, 0, None

    def _prune(self) -> None:
        if self._pruned_at > 0 and time.monotonic() - self._pruned_at < min(600, self._keep / 4):
            return
        self._pruned_at = time.monotonic()
        # A clock that jumps ahead by a year must not take the whole recording with it.
        elapsed = time.clock_gettime(time.CLOCK_BOOTTIME) - self._began[1]
        with database.transaction(self._db, "IMMEDIATE"):
            chunks.delete_before(self._db, min(time.time(), self._began[0] + elapsed) - self._keep)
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


class _Lock:
    """A POSIX lock, which NFS honours and a crash releases.

    It is on a file of its own, because SQLite drops every lock on the database with its own.
    """

    def __init__(self, path: str) -> None:
        self._path = f"{path}.lock"
        while True:
            self._descriptor = os.open(self._path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
            try:
                fcntl.lockf(self._descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except OSError as error:
                holder = os.read(self._descriptor, 200).decode(errors="replace")
                os.close(self._descriptor)
                if error.errno in (errno.EACCES, errno.EAGAIN):
                    raise Failure(
                        f"another accmon is already recording to {path} ({holder})"
                    ) from None
                raise Failure(
                    f"{path} is on a file system without locks; record elsewhere"
                ) from None
            # The last holder may have removed the file between our opening and locking it.
            if os.fstat(self._descriptor).st_nlink:
                break
            os.close(self._descriptor)
        with suppress(OSError):
            os.ftruncate(self._descriptor, 0)
            os.write(self._descriptor, f"pid {os.getpid()} on {system.host_name()}".encode())

    def release(self) -> None:
        with suppress(OSError):
            os.unlink(self._path)
        os.close(self._descriptor)
