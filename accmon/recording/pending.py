"""FILE.pending holds the flushes that the database could not take, since somebody had it locked.

It is read only within a transaction on the database, so that no flush moves meanwhile.
"""

import os
import sqlite3
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

import msgspec

from accmon import system
from accmon.model.events import Event
from accmon.recording import chunks
from accmon.recording.damage import Damage


class TailRow(NamedTuple):
    host: str
    first: float
    last: float
    size: int
    snapshots: bytes


class Flush(NamedTuple):
    rows: list[TailRow]
    events: list[Event]

    def store(self, db: sqlite3.Connection) -> None:
        db.executemany("INSERT INTO tail VALUES (NULL, ?, ?, ?, ?, ?)", self.rows)
        chunks.add_events(db, self.events)


class PendingFile:
    def __init__(self, recording: str) -> None:
        self.path = f"{os.path.realpath(recording)}.pending"

    def exists(self) -> bool:
        return os.path.isfile(self.path)

    def append(self, flush: Flush, like: str) -> None:
        """Whoever may read the file `like` may read this one."""
        flags = os.O_WRONLY | os.O_CREAT | os.O_APPEND | system.NO_FOLLOW_FLAG
        with open(os.open(self.path, flags, os.stat(like).st_mode & 0o666), "ab") as file:
            # The line break comes first, since a kill may have cut the last line short.
            file.write(b"\n" + msgspec.json.encode(flush))
            file.flush()
            os.fsync(file.fileno())

    def flushes(self, db: sqlite3.Connection, damage: Damage) -> Iterator[Flush]:
        """Those that the database lacks: a kill may have come between storing and removing."""
        if not self.exists():
            return
        stored = set(db.execute("SELECT host, first, last FROM tail"))
        # The recorder removes it just after its transaction, and so perhaps during ours.
        with suppress(FileNotFoundError), open(self.path, "rb") as file:
            for line in file:
                flush = None
                # A line that is cut short was still being written.
                if line.rstrip().endswith(b"]]"):
                    with damage.skipped(os.path.basename(self.path)):
                        flush = msgspec.json.decode(line, type=Flush)
                if flush and flush.rows and flush.rows[0][:3] not in stored:
                    yield flush

    def remove(self) -> None:
        with suppress(FileNotFoundError):
            try:
                os.unlink(self.path)
            except PermissionError:
                # Windows removes no file that a reader has open.
                os.truncate(self.path, 0)
