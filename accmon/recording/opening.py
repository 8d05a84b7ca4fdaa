"""Opens whichever kind of file the user named, for reading.

What `accmon --json` wrote, however it was saved, is read into scratch recordings.
"""

import gzip
import io
import math
import os
import sqlite3
import stat
import zlib
from collections.abc import Iterator, Mapping
from contextlib import closing
from typing import IO, NamedTuple

from accmon import log
from accmon.accounts.events import EventFinder
from accmon.errors import Failure
from accmon.formatting.words import plural
from accmon.model.snapshot import MAX_LINE_BYTES, BadSnapshot, Snapshot
from accmon.model.text import clean
from accmon.model.wire import NewerSchema, decode, encode
from accmon.recording import chunks, database
from accmon.recording.chunks import EventRow
from accmon.recording.database import Damage, Tell
from accmon.recording.location import default_path
from accmon.recording.migration import Migration, holds_format_1
from accmon.recording.query import Recording
from accmon.system.files import encoding_of

_MAX_HOSTS = 1024
_RUN_BYTES = 4096
# A file is given up on if none of its first lines is a snapshot.
_MOST_LEADING_NOISE = 100


class _SnapshotRun(NamedTuple):
    """Snapshots of one host that one watcher took without a break."""

    first: float
    last: float
    stream: str


def open_recording(path: str, warn: Tell, progress: Tell, may_take_long: bool = False) -> Recording:
    """`progress` is told how far it has come. Converting an old file is what may take long."""
    opened = _open(path, warn, progress, may_take_long, keep_overlaps=False)
    if isinstance(opened, str):
        raise Failure(f"{path} is from `accmon run --report`, and only `accmon report` reads that")
    return opened[0]


def open_for_report(path: str, warn: Tell, progress: Tell) -> list[Recording] | str:
    """Several, for JSON lines in which several watchers saw a host at the same time.

    Of a file from `run --report`, its text.
    """
    return _open(path, warn, progress, may_take_long=True, keep_overlaps=True)


def scratch_recording(name: str, hosts: Mapping[str, Iterator[Snapshot]], chunk: int) -> Recording:
    """Of each host's snapshots, in chunks of that many. It is gone once it is closed."""
    db, damage = database.connect(""), Damage(name, log.note)
    with database.transaction(db):
        for host, snapshots in hosts.items():
            list(_store(db, host, snapshots, damage, chunk))
    return Recording(name, db, damage)


def _open(
    path: str, warn: Tell, progress: Tell, may_take_long: bool, keep_overlaps: bool
) -> list[Recording] | str:
    if not os.path.exists(path) and path == default_path():
        raise Failure(f"there is no recording at {path} yet; `accmon record` makes one")
    damage = Damage(path, warn)
    with database.explained(path), open(0 if path == "-" else path, "rb") as file:
        is_regular = stat.S_ISREG(os.fstat(file.fileno()).st_mode)
        if is_regular and file.peek(100).startswith(database.SQLITE_MAGIC):
            database.require_recording(path, file.read(100))
            # Closing any descriptor of the file would drop SQLite's locks, so ours goes first.
            file.close()
            db = database.connect(path)
            if holds_format_1(db):
                db = Migration(path, db, damage, progress).converted(may_take_long)
            return [Recording(path, db, damage)]
        if _holds_runs(file.peek(_RUN_BYTES)):
            return "".join(_lines(path, file, warn))
        layers = _load_lines(path, file, warn, progress, keep_overlaps)
        return [Recording(path, each, damage) for each in layers]


def _holds_runs(start: bytes) -> bool:
    """A snapshot and `report --json` list jobs too, but both begin by saying if simulated."""
    text = start.decode(encoding_of(start), "replace").lstrip("\ufeff \t\r\n")
    return text.startswith("{") and '"first_seen":' in text and '"simulated":' not in text


def _load_lines(
    path: str, file: io.BufferedReader, warn: Tell, progress: Tell, keep_overlaps: bool
) -> list[sqlite3.Connection]:
    """Several watchers' lines may be joined or mixed in one file, and may overlap in time.

    With `keep_overlaps` there are as many recordings as there were watchers of a host at once.
    Otherwise there is one, in which the watcher that began first is followed to its end.
    """
    layers: list[sqlite3.Connection] = []
    damage, done = Damage(path, warn), 0
    # They are put in order on disk, so that memory does not grow with the hosts.
    with closing(sqlite3.connect("")) as spool:
        hosts, total = _spool(spool, path, file, warn, progress)
        for host in hosts:
            runs = _runs(spool, host)
            for at, layer in enumerate(_without_overlaps(runs) if keep_overlaps else [runs]):
                if at == len(layers):
                    layers.append(database.connect(""))
                with database.transaction(layers[at]):
                    lines = _spooled(spool, host, layer)
                    for count in _store(layers[at], host, lines, damage, chunks.CHUNK_SNAPSHOTS):
                        done += count
                        progress(f"adding up {path}: {done / total:.0%}")
    return layers


def _spool(
    spool: sqlite3.Connection, path: str, file: io.BufferedReader, warn: Tell, progress: Tell
) -> tuple[list[str], int]:
    """Returns the hosts, and the number of snapshots. One that is there twice counts once."""
    spool.execute(
        "CREATE TABLE lines (host, stream, time, overdue, line, PRIMARY KEY (host, stream, time))"
    )
    status = os.fstat(file.fileno())
    size = status.st_size if stat.S_ISREG(status.st_mode) else 0
    hosts: dict[str, None] = {}
    for snapshot in _snapshots(path, file, warn):
        hosts[host := chunks.host_key(snapshot)] = None
        if len(hosts) > _MAX_HOSTS:
            raise Failure(f"{path} names more than {_MAX_HOSTS} hosts")
        line = zlib.compress(encode(snapshot).encode(), 1)
        row = host, clean(snapshot.stream), snapshot.timestamp, snapshot.overdue_after, line
        spool.execute("INSERT OR IGNORE INTO lines VALUES (?, ?, ?, ?, ?)", row)
        progress(f"reading {path}: {min(file.tell() / size, 1):.0%}" if size else f"reading {path}")
    return list(hosts), spool.total_changes


def _runs(spool: sqlite3.Connection, host: str) -> list[_SnapshotRun]:
    """In order of time."""
    runs: list[_SnapshotRun] = []
    query = "SELECT stream, time, overdue FROM lines WHERE host = ? ORDER BY stream, time"
    for stream, time, overdue in spool.execute(query, (host,)):
        is_unbroken = runs and runs[-1].stream == stream and time - runs[-1].last <= overdue
        runs.append(_SnapshotRun(runs.pop().first if is_unbroken else time, time, stream))
    return sorted(runs)


def _without_overlaps(runs: list[_SnapshotRun]) -> list[list[_SnapshotRun]]:
    layers: list[list[_SnapshotRun]] = []
    for run in runs:
        if layer := next((each for each in layers if each[-1].last < run.first), None):
            layer.append(run)
        else:
            layers.append([run])
    return layers


def _spooled(spool: sqlite3.Connection, host: str, runs: list[_SnapshotRun]) -> Iterator[Snapshot]:
    """Of each run, the snapshots that come after those of the earlier ones."""
    query = (
        "SELECT line FROM lines WHERE host = ? AND stream = ? AND time BETWEEN ? AND ? "
        "ORDER BY time"
    )
    end = -math.inf
    for run in runs:
        first = max(run.first, math.nextafter(end, math.inf))
        for (line,) in spool.execute(query, (host, run.stream, first, run.last)):
            yield decode(zlib.decompress(line))
        end = max(end, run.last)


def _store(
    db: sqlite3.Connection, host: str, snapshots: Iterator[Snapshot], damage: Damage, size: int
) -> Iterator[int]:
    """Yields the size of each chunk, once it is stored."""
    chunks.add_host(db, host)
    finder, lead = EventFinder(), None
    for first in snapshots:
        chunk, rows = [first], chunks.rows_in(first)
        while len(chunk) < size and rows < chunks.CHUNK_ROWS:
            if (snapshot := next(snapshots, None)) is None:
                break
            chunk.append(snapshot)
            rows += chunks.rows_in(snapshot)
        chunks.add_events(db, [EventRow.of(event) for each in chunk for event in finder.add(each)])
        chunks.add_snapshots(db, host, lead, chunk, damage)
        lead = chunk[-1]
        yield len(chunk)


def _snapshots(path: str, file: io.BufferedReader, warn: Tell) -> Iterator[Snapshot]:
    found = skipped = 0
    first_problem = ""
    for number, line in enumerate(_lines(path, file, warn), 1):
        # Files that were joined with cat have a BOM in the middle.
        if not (line := line.strip(" \t\r\n\0\x1a\ufeff")):
            continue
        try:
            snapshot = decode(line)
        except NewerSchema as error:
            raise Failure(f"{path}, line {number}: {error}") from None
        except BadSnapshot as error:
            skipped += 1
            first_problem = first_problem or f"line {number}: {error}"
            if not found and skipped >= _MOST_LEADING_NOISE:
                break
        else:
            found += 1
            yield snapshot
    if not found:
        raise Failure(
            f"{path} is neither an accmon recording nor the output of `accmon --json`, "
            f"which has one snapshot a line ({first_problem or 'it is empty'})"
        )
    if skipped:
        warn(f"{path}: skipped {plural(skipped, 'line')}, the first at {first_problem}")


def _lines(path: str, file: io.BufferedReader, warn: Tell) -> Iterator[str]:
    stream: IO[bytes] | gzip.GzipFile = file
    try:
        start = file.peek(16)
        if start.startswith(b"\x1f\x8b"):
            stream = gzip.GzipFile(fileobj=file)
            start = stream.peek(16)
        if start.startswith(database.SQLITE_MAGIC):
            raise Failure(f"{path} is a database; give accmon the file itself, uncompressed")
        text = io.TextIOWrapper(stream, encoding_of(start), errors="replace")
        while line := text.readline(MAX_LINE_BYTES + 1):
            if len(line) > MAX_LINE_BYTES:
                raise Failure(f"{path} has a line longer than {MAX_LINE_BYTES >> 20} MiB")
            yield line
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        warn(f"{path}: the gzip data is cut short or damaged, so the rest was skipped ({error})")
