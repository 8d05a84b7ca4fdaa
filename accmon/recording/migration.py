"""Converts a recording that holds format 1, whose accounts lack device-seconds and findings.

Its snapshots are stored again, in a copy in the user's cache, which takes minutes for a week.
So the copy is kept, and is continued after an interruption or when the original has grown.
Readers use the copy. Only a recorder puts it in the original's place.
"""

import os
import re
import sqlite3
import time
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from functools import cache
from typing import Any

from accmon.errors import Failure
from accmon.model.wire import JsonObject, encode, parse
from accmon.recording import blobs, chunks, database
from accmon.recording.chunks import chunk_block
from accmon.recording.database import (
    DECODING_ERRORS,
    SOUND_TIMES,
    AlreadyRecording,
    Damage,
    RecordingLock,
    Tell,
)
from accmon.recording.location import copies_folder

# An interruption loses no more than these, and a caller that cannot wait converts no more.
_CHUNKS_A_STEP = 10
_UNUSED_COPY_SECONDS = 30 * 86400
_PAGES_A_STEP = 1000
_SQLITE_BUSY = 5

# The last chunk that the copy has, the checksum in that chunk's BLOB, and the original's `_STATE`.
_ORIGIN_TABLE = "CREATE TABLE IF NOT EXISTS origin (chunk INTEGER, checksum TEXT, state TEXT)"
_CHECKSUM = "quote(substr(snapshots, -8))"
# It changes whenever a recorder writes.
_STATE = (
    "SELECT (SELECT min(id) FROM chunks), (SELECT max(id) FROM chunks), "
    "(SELECT count(*) FROM events), count(*), total(last), total(length(snapshots)) FROM tail"
)


def holds_format_1(db: sqlite3.Connection) -> bool:
    """Earlier releases raised a file's version, and left what was in it as it was."""
    if database.version_of(db) == 1:
        return True
    starts = (
        "SELECT (SELECT min(id) FROM chunks WHERE host = name), "
        "(SELECT min(chunk) FROM evidence WHERE host = name AND chunk > 0), name FROM hosts"
    )
    for first_chunk, first_evidence, host in db.execute(starts).fetchall():
        if first_chunk is None:
            # They were stopped before they had sealed the tail.
            query = "SELECT snapshots FROM tail WHERE host = ? ORDER BY id LIMIT 2"
            if any(_has_changes(blob) for (blob,) in db.execute(query, (host,)).fetchall()):
                return True
        elif isinstance(first_evidence, int) and first_chunk < first_evidence:
            return True
    return False


class Migration:
    def __init__(
        self,
        path: str,
        original: sqlite3.Connection,
        damage: Damage,
        progress: Tell,
    ) -> None:
        self._path, self._original = path, original
        self._damage, self._progress = damage, progress
        # It loads OpenSSL, which takes 4 MiB.
        import hashlib

        name = hashlib.sha256(os.fsencode(os.path.realpath(path))).hexdigest()[:32]
        self._copy_path = os.path.join(copies_folder(), f"{name}.db")

    def converted(self, may_take_long: bool = True) -> sqlite3.Connection:
        """All that the original holds now, in today's format."""
        with ExitStack() as stack:
            try:
                os.makedirs(copies_folder(), 0o700, exist_ok=True)
                stack.callback(self._lock(may_take_long).release)
            except AlreadyRecording:
                raise self._too_long() from None
            except (OSError, Failure) as error:
                self._damage.warn(
                    f"{self._path} is from an older accmon, and is converted anew each time, "
                    f"since no copy can be kept ({error})"
                )
                self._copy_path = ""
            # A recorder, for which we waited, may have converted the file itself.
            if not holds_format_1(self._original):
                return self._original
            with database.explained(self._copy_path or "the folder for temporary files"):
                self._copy = self._open_copy()
                self._bring_up_to_date(self._copy, may_take_long)
            return self._copy

    def _lock(self, may_take_long: bool) -> RecordingLock:
        while True:
            try:
                return RecordingLock(self._copy_path)
            except AlreadyRecording:
                if not may_take_long:
                    raise
                self._progress(f"waiting for another accmon, which is converting {self._path}")
                time.sleep(0.1)

    def _too_long(self) -> Failure:
        return Failure(f"{self._path} is from an older accmon; `accmon record` converts it")

    def _read(self, query: str, *values: object) -> list[Any]:
        with database.explained(self._path):
            return self._original.execute(query, values).fetchall()

    def _open_copy(self) -> sqlite3.Connection:
        """The one from before, if it is of this file, and otherwise an empty one."""
        if os.path.exists(self._copy_path):
            os.utime(self._copy_path)
            copy = database.connect(self._copy_path)
            copy.execute(_ORIGIN_TABLE)
            for id, checksum in copy.execute("SELECT chunk, checksum FROM origin").fetchall():
                found = self._read(f"SELECT {_CHECKSUM} FROM chunks WHERE id = ?", id)
                if not id or found == [(checksum,)]:
                    return copy
            copy.close()
        if self._copy_path:
            _delete_unused_copies(copies_folder())
            database.create(self._copy_path)
        copy = database.connect(self._copy_path)
        copy.execute(_ORIGIN_TABLE)
        copy.execute("INSERT INTO origin VALUES (0, NULL, NULL)")
        return copy

    def _bring_up_to_date(self, copy: sqlite3.Connection, may_take_long: bool) -> None:
        ((done, state),) = copy.execute("SELECT chunk, state FROM origin").fetchall()
        ((first, last),) = self._read("SELECT (SELECT min(id) FROM chunks), max(id) FROM chunks")
        if not may_take_long and last and last - max(done, first - 1) > _CHUNKS_A_STEP:
            raise self._too_long()
        query = (
            f"SELECT id, host, snapshots, {_CHECKSUM} FROM chunks WHERE id > ? ORDER BY id LIMIT ?"
        )
        while True:
            # Fetched in one go and converted afterwards, so that a recorder is not kept waiting.
            with database.transaction(self._original):
                hosts = self._read("SELECT name FROM hosts ORDER BY rowid")
                if not (rows := self._read(query, done, _CHUNKS_A_STEP)):
                    if (now := repr(self._read(_STATE))) == state:
                        return
                    tail = self._read("SELECT * FROM tail ORDER BY id")
                    events = self._read("SELECT * FROM events ORDER BY rowid")
                    ((oldest,),) = self._read(f"SELECT min(last) FROM chunks WHERE {SOUND_TIMES}")
            with database.transaction(copy, "IMMEDIATE"):
                for (host,) in hosts:
                    chunks.add_host(copy, host)
                if not rows:
                    # What the original's recorder has deleted since.
                    chunks.delete_before(copy, oldest or 0)
                    _replace_rows(copy, "tail", list(self._with_whole_lines(tail)))
                    _replace_rows(copy, "events", events)
                    copy.execute("UPDATE origin SET state = ?", (now,))
                    return
                for done, host, blob, checksum in rows:
                    self._add_chunk(copy, host, blob)
                    copy.execute("UPDATE origin SET chunk = ?, checksum = ?", (done, checksum))
                    share = min((done - first + 1) / (last - first + 1), 1) if last else 1
                    self._progress(f"converting {self._path}, from an older accmon: {share:.0%}")

    def _add_chunk(self, copy: sqlite3.Connection, host: object, blob: bytes) -> None:
        snapshots = None
        with self._damage.skipped("chunks"):
            block = chunk_block(0, blob)
            lead, snapshots = block.before(0), list(map(block.snapshot, range(len(block.rows))))
        if snapshots:
            name = host if isinstance(host, str) else chunks.host_key(snapshots[0])
            chunks.add_snapshots(copy, name, lead, snapshots, self._damage)

    def _with_whole_lines(self, tail: list[Any]) -> Iterator[tuple[object, ...]]:
        """A damaged row stays as it is, for each reader to warn of."""
        latest: dict[object, JsonObject] = {}
        for id, host, *figures, blob in tail:
            before = latest.pop(host, {})
            with self._damage.skipped("tail"):
                lines = blobs.inflate(blob).split(b"\n")
                for at, line in enumerate(lines):
                    if line.startswith(b"+"):
                        before = _changed(before, parse(line[1:]))
                        lines[at] = encode(before).encode()
                    elif line:
                        before = parse(line)
                latest[host], blob = before, zlib.compress(b"\n".join(lines), 1)
            yield id, host, *figures, blob

    def replace_original(self) -> None:
        """After `converted`. It is one transaction, so the file keeps its owner and its readers.

        Raises SQLite's "database is locked" while somebody is reading it.
        """

        def give_up_if_locked(status: int, *_: int) -> None:
            if status == _SQLITE_BUSY:
                raise sqlite3.OperationalError("database is locked")

        # The backup itself would meet a reader's lock only after it had copied every page.
        with database.transaction(self._original, "EXCLUSIVE"):
            pass
        self._copy.backup(self._original, pages=_PAGES_A_STEP, progress=give_up_if_locked)
        self._copy.close()
        # Windows removes no file that a reader has open. It goes later, as an unused one.
        with suppress(FileNotFoundError, PermissionError):
            os.unlink(self._copy_path)


def _has_changes(blob: bytes) -> bool:
    try:
        return b"\n+" in b"\n" + blobs.inflate(blob)
    except DECODING_ERRORS:
        # Whoever reads that row warns of it.
        return False


def _changed(before: JsonObject, changes: JsonObject) -> JsonObject:
    """The snapshot that a line of the tail gives as its changes from the one before."""
    if not before:
        raise ValueError("the line before is damaged")
    after = dict(before)
    for key, value in changes.items():
        if key == "host":
            after[key] = before[key] | value
        elif isinstance(value, dict) and isinstance(before.get(key), list):
            after[key] = list(before[key])
            for position, inner in value.items():
                after[key][int(position)] = before[key][int(position)] | inner
        else:
            after[key] = value
    return after


def _replace_rows(db: sqlite3.Connection, table: str, rows: list[Any]) -> None:
    db.execute(f"DELETE FROM {table}")
    if rows:
        db.executemany(f"INSERT INTO {table} VALUES ({', '.join('?' * len(rows[0]))})", rows)


@cache
def _delete_unused_copies(folder: str) -> None:
    """Their originals may be gone. Once is enough for a report of many files."""
    for each in os.scandir(folder):
        # Another accmon may be deleting it too.
        with suppress(FileNotFoundError):
            is_unused = time.time() - each.stat().st_mtime > _UNUSED_COPY_SECONDS
            if is_unused and re.fullmatch(r"[0-9a-f]{32}\.db", each.name):
                os.unlink(each.path)
