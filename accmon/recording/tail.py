"""What is flushed and not yet sealed into chunks: the table `tail`, and FILE.pending.

A host's rows in `tail` are lines of whole snapshots, of which the very first is the lead.
"""

import math
import os
import sqlite3
import zlib
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import chain
from typing import NamedTuple

import msgspec
from msgspec.structs import replace

from accmon import system
from accmon.model.snapshot import Snapshot, status_snapshot
from accmon.model.times import instant
from accmon.model.wire import decode, encode
from accmon.recording import blobs, chunks
from accmon.recording.chunks import Block, BlockRow, EventRow
from accmon.recording.database import TAIL, Damage

# A reader's lock can let the tail grow for hours. The rest of it is held compressed.
_MOST_DECODED = 300


class TailRow(NamedTuple):
    host: str
    first: float
    last: float
    size: int
    snapshots: bytes


class Flush(NamedTuple):
    rows: list[TailRow]
    events: list[EventRow]

    def store(self, db: sqlite3.Connection) -> None:
        db.executemany("INSERT INTO tail VALUES (NULL, ?, ?, ?, ?, ?)", self.rows)
        chunks.add_events(db, self.events)


def dump(previous: Snapshot | None, snapshots: Sequence[Snapshot], is_first: bool) -> bytes:
    """A line each. The tail's first row starts with its lead, or with a blank line for none."""
    lead = [encode(previous) if previous else ""] if is_first else []
    return zlib.compress("\n".join([*lead, *map(encode, snapshots)]).encode(), 1)


def tail_block(parts: list[bytes], damage: Damage) -> Block:
    reader, times = _TailReader(damage), []
    rows: list[BlockRow] = []
    for snapshot in chain.from_iterable(map(reader.read, parts)):
        is_kept = len(rows) < _MOST_DECODED
        rows.append(snapshot if is_kept else zlib.compress(encode(snapshot).encode(), 1))
        times.append(snapshot.timestamp)
    return Block(TAIL, reader.lead, rows, times)


def take_start(
    db: sqlite3.Connection, host: str, enough: int, damage: Damage
) -> tuple[Snapshot | None, list[Snapshot], float]:
    """The lead, the first snapshots, and the id of the row that is to be first, or infinity."""
    reader, id = _TailReader(damage), -math.inf
    snapshots: list[Snapshot] = []
    following = "SELECT id, snapshots FROM tail WHERE host = ? AND id > ? ORDER BY id LIMIT 1"
    while rows := db.execute(following, (host, id)).fetchall():
        id, more = rows[0][0], reader.read(rows[0][1])
        if len(snapshots) >= enough and more:
            with_lead = dump(snapshots[-1], more, is_first=True)
            db.execute("UPDATE tail SET snapshots = ? WHERE id = ?", (with_lead, id))
            return reader.lead, snapshots, id
        snapshots += more
    return reader.lead, snapshots, math.inf


class PendingFile:
    """Holds the flushes that the database could not take, since somebody had it locked.

    It is read only within a transaction on the database, so that no flush moves meanwhile.
    """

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


class _TailReader:
    """Takes the rows in order."""

    def __init__(self, damage: Damage) -> None:
        self.lead: Snapshot | None = None
        self._damage = damage
        self._last: Snapshot | None = None
        self._is_first = True

    def read(self, blob: bytes) -> list[Snapshot]:
        is_first, self._is_first = self._is_first, False
        with self._damage.skipped("tail"):
            lines = blobs.inflate(blob).split(b"\n")
            snapshots = list(map(decode, filter(None, lines)))
            self._last = snapshots[-1]
            if is_first and lines[0]:
                self.lead = snapshots.pop(0)
            return snapshots
        last, self._last = self._last, None
        return [_break_after(last)] if last else []


def _break_after(last: Snapshot) -> Snapshot:
    """A row is so short that its time would otherwise count as watched."""
    detail = "The recording is damaged here."
    status = status_snapshot(last.host.name, "failed", detail, last.interval_seconds)
    return replace(status, time=instant(last.timestamp + 0.002), simulated=last.simulated)
