"""Reads what `accmon --json` wrote, however it was saved, into a scratch recording."""

import gzip
import io
import sqlite3
import zlib
from collections.abc import Callable, Iterator
from typing import IO

from accmon.accounts.events import EventFinder
from accmon.errors import Failure
from accmon.formatting.words import plural
from accmon.model.snapshot import MAX_LINE_BYTES, BadSnapshot, Snapshot
from accmon.model.wire import NewerSchema, decode
from accmon.recording import chunks, database
from accmon.recording.damage import Damage
from accmon.system.encodings import encoding_of

MAX_HOSTS = 1024
# A file is given up on if none of its first lines is a snapshot.
_MOST_LEADING_NOISE = 100

Tell = Callable[[str], None]


def load(
    path: str, file: io.BufferedReader, warn: Tell, progress: Callable[[], None]
) -> sqlite3.Connection:
    db = database.connect("")
    leads: dict[str, Snapshot] = {}
    waiting: dict[str, list[Snapshot]] = {}
    finders: dict[str, EventFinder] = {}

    def seal(host: str) -> None:
        snapshots = waiting.pop(host)
        chunks.add_snapshots(db, host, leads.get(host), snapshots, Damage(path, warn))
        leads[host] = snapshots[-1]
        progress()

    with database.transaction(db):
        for snapshot in _snapshots(path, file, warn):
            host = chunks.host_key(snapshot)
            if host not in finders:
                if len(finders) == MAX_HOSTS:
                    raise Failure(f"{path} names more than {MAX_HOSTS} hosts")
                chunks.add_host(db, host)
                finders[host] = EventFinder()
            if events := finders[host].add(snapshot):
                chunks.add_events(db, events)
            held = waiting.setdefault(host, [])
            held.append(snapshot)
            rows = len(held) * chunks.rows_in(snapshot)
            if len(held) >= chunks.CHUNK_SNAPSHOTS or rows >= chunks.CHUNK_ROWS:
                seal(host)
        for host in list(waiting):
            seal(host)
    return db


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
