"""The SQLite file itself: creating, recognising and locking it, and telling how it has failed."""

import os
import re
import sqlite3
import struct
import sys
import zlib
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress

from accmon import log, system
from accmon.errors import Failure
from accmon.system.whole_file import may_replace, replacement

_APPLICATION_ID = int.from_bytes(b"ACMN", "big")
_FORMAT_VERSION = 2
SQLITE_MAGIC = b"SQLite format 3\0"
# The id of the tail, which comes after every chunk.
TAIL = 2**62
DECODING_ERRORS = (zlib.error, ValueError, LookupError, TypeError, AttributeError, RecursionError)
# For SQL. NULL fails it, and so do texts and BLOBs, which sort above every number.
SOUND_TIMES = "(first BETWEEN 0 AND 1e11 AND last BETWEEN first AND 1e11)"
# How each file beside a recording begins. A kill may cut that short, and a power cut leave zeros.
_SIDE_FILES = {
    ".lock": rb"pid \d+ on [^\n]*\Z|\0+\Z",
    ".pending": rb'[\0\n\[]*\Z|[\0\n\[]*\n\[\[\["',
    "-journal": rb"\xd9\xd5\x05\xf9|\0{8}",
}

# Without it, each host's tail is found by reading all of them. Earlier releases made none.
TAIL_INDEX = "CREATE INDEX IF NOT EXISTS tail_by_host ON tail (host)"

# No WAL: it needs shared memory, which a network file system cannot give. The SQL stays within
# what SQLite 3.7.17, of CentOS 7, knows.
_SCHEMA = f"""
PRAGMA auto_vacuum = INCREMENTAL;
PRAGMA application_id = {_APPLICATION_ID};
PRAGMA user_version = {_FORMAT_VERSION};
BEGIN;
CREATE TABLE hosts (name TEXT PRIMARY KEY);
CREATE TABLE tail (
    id INTEGER PRIMARY KEY, host TEXT, first REAL, last REAL, count INTEGER, snapshots BLOB);
{TAIL_INDEX};
CREATE TABLE chunks (
    id INTEGER PRIMARY KEY, host TEXT, first REAL, last REAL, count INTEGER, rollup INTEGER,
    ledger BLOB, traces BLOB, jobs_before BLOB, snapshots BLOB);
CREATE INDEX chunks_by_time ON chunks (host, first, last);
CREATE INDEX chunks_by_rollup ON chunks (host, rollup);
CREATE INDEX chunks_in_order ON chunks (host);
CREATE TABLE rollups (
    id INTEGER PRIMARY KEY, host TEXT, first REAL, last REAL, ledger BLOB, traces BLOB);
CREATE INDEX rollups_by_time ON rollups (host, last, first);
CREATE TABLE jobs (host TEXT, id TEXT, last REAL, account BLOB, PRIMARY KEY (host, id));
CREATE INDEX jobs_by_time ON jobs (host, last);
CREATE TABLE events (time REAL, host TEXT, device TEXT, kind TEXT, text TEXT);
CREATE INDEX events_by_time ON events (host, time);
CREATE TABLE evidence (host TEXT, chunk INTEGER, jobs BLOB, PRIMARY KEY (host, chunk));
COMMIT;
"""

# Takes a sentence for the user: a warning, or how far some work has come.
Tell = Callable[[str], None]


def connect(path: str) -> sqlite3.Connection:
    """Open the file. An empty path gives a scratch database, which vanishes when it is closed."""
    # An absolute path, so that no file's name is taken for ":memory:" or a URI.
    target = path and os.path.abspath(path)
    connection = sqlite3.connect(target, timeout=5, isolation_level=None, check_same_thread=False)
    connection.text_factory = lambda text: text.decode(errors="replace")
    connection.execute("PRAGMA cache_size = 256")
    if not path:
        connection.executescript(_SCHEMA)
    return connection


def require_recording(path: str, header: bytes) -> None:
    """Refuse any other file. Only the header is read, as opening a database can change it."""
    if not header.startswith(SQLITE_MAGIC) or len(header) < 100:
        raise Failure(f"{path} is not an accmon recording")
    version, _, application = struct.unpack_from(">iii", header, 60)
    if application != _APPLICATION_ID:
        raise Failure(f"{path} is an SQLite database, but not an accmon recording")
    if not 1 <= version <= _FORMAT_VERSION:
        raise Failure(
            f"{path} is a recording in format {version}, and this accmon reads formats "
            f"1 to {_FORMAT_VERSION}. Use a newer accmon."
        )


def require_own_side_files(path: str) -> None:
    """A recorder empties or deletes these, so none may be somebody's own file."""
    for ending, own_start in _SIDE_FILES.items():
        if not may_replace(path + ending, re.compile(own_start).match):
            raise Failure(
                f"recording to {path} needs the name {path}{ending}, and that file is not "
                "accmon's; move it, or record to another FILE"
            )


def create(path: str) -> None:
    """Make an empty recording. It appears whole or not at all, and only its owner may read it."""
    # SQLite would play a deleted file's journal back into the new one.
    with suppress(FileNotFoundError):
        os.unlink(f"{path}-journal")
    with replacement(path) as partial:
        os.close(os.open(partial, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600))
        with closing(connect(partial)) as connection:
            connection.executescript(_SCHEMA)


def version_of(connection: sqlite3.Connection) -> int:
    """From SQLite, since after a crash the header may hold a change that it will roll back."""
    return int(connection.execute("PRAGMA user_version").fetchone()[0])


@contextmanager
def transaction(connection: sqlite3.Connection, kind: str = "") -> Iterator[None]:
    connection.execute(f"BEGIN {kind}")
    try:
        yield
        connection.execute("COMMIT")
    finally:
        if connection.in_transaction:
            try:
                connection.execute("ROLLBACK")
            except sqlite3.Error as error:
                # The failure that led here is on its way up, and says more.
                log.exception("rolling back a recording", error)


@contextmanager
def explained(path: str) -> Iterator[None]:
    """Turns every way in which the file can fail into a sentence that names it."""
    try:
        yield
    except OSError as error:
        raise Failure(f"{path}: {error.strerror or error}") from None
    except sqlite3.OperationalError as error:
        if "full" in str(error) or "I/O" in str(error):
            raise Failure(
                f"{path}: the disk is full, over its quota or failing ({error}). "
                "What was recorded so far is intact."
            ) from None
        raise Failure(f"{path}: {error}") from None
    except (sqlite3.Error, *DECODING_ERRORS) as error:
        log.exception("decoding a recording", error)
        raise Failure(f"{path} is damaged ({error})") from None


class Damage:
    """A damaged row costs what only it held. It is passed over, with a warning."""

    def __init__(self, path: str, warn: Tell) -> None:
        self.warn, self._path = warn, path
        self._told: set[str] = set()

    def note(self, table: str) -> None:
        if table not in self._told:
            self._told.add(table)
            self.warn(f"{self._path} has a damaged row in `{table}`; what only it held is left out")

    @contextmanager
    def skipped(self, table: str) -> Iterator[None]:
        """Leaves the block if a row of that table cannot be decoded in it."""
        try:
            yield
        except DECODING_ERRORS as error:
            log.exception(f"decoding a row of {table}", error)
            self.note(table)


class AlreadyRecording(Failure):
    pass


class RecordingLock:
    """Keeps a second recorder away.

    It is on a file of its own, because SQLite drops every lock on the database with its own.
    """

    def __init__(self, path: str) -> None:
        self._path = f"{path}.lock"
        flags = os.O_RDWR | os.O_CREAT | system.NO_FOLLOW_FLAG
        while True:
            self._descriptor = os.open(self._path, flags, 0o600)
            if refusal := self._try_lock(path):
                os.close(self._descriptor)
                raise refusal
            # The last holder may have removed the file between our opening and locking it.
            if os.fstat(self._descriptor).st_nlink:
                break
            os.close(self._descriptor)
        try:
            os.ftruncate(self._descriptor, 0)
            os.write(self._descriptor, f"pid {os.getpid()} on {system.host_name()}".encode())
        except OSError as error:
            # The lock holds without the name. A full disk is reported at the first flush.
            log.exception("naming the holder of a recording's lock", error)

    def _try_lock(self, path: str) -> Failure | None:
        """None once the lock is ours, and otherwise why it is not."""
        try:
            if system.try_lock(self._descriptor):
                return None
        except OSError as error:
            log.exception("locking a recording", error)
            return Failure(f"{path} is on a file system without locks; record elsewhere")
        holder = os.read(self._descriptor, 200).decode(errors="replace")
        return AlreadyRecording(f"another accmon is already recording to {path} ({holder})")

    def release(self) -> None:
        # Windows removes no file that is open, which also protects the next holder's.
        steps = (self._remove, self._close)
        for step in reversed(steps) if sys.platform == "win32" else steps:
            step()

    def _close(self) -> None:
        os.close(self._descriptor)

    def _remove(self) -> None:
        try:
            os.unlink(self._path)
        except OSError as error:
            # A file that is left behind holds no lock, and stops nobody.
            log.exception("removing a recording's lock file", error)
