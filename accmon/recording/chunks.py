"""Snapshots in their lasting form: chunks of about a minute, rolled up by the hour, and events.

Each chunk carries its own accounts and graphs, so that a report or a seek never has to read
more snapshots than those at its edges.
"""

import math
import sqlite3
import zlib
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from msgspec import Struct
from msgspec.structs import astuple, replace

from accmon.accounts.findings.job_window import JobWindow
from accmon.accounts.history import TIERS, History, Trace
from accmon.accounts.host_accounts import HostAccounts
from accmon.accounts.hosts import percentages
from accmon.model.device import POWER_CAPS
from accmon.model.events import Event
from accmon.model.snapshot import Snapshot
from accmon.model.text import clean
from accmon.model.times import epoch
from accmon.model.wire import JsonObject, decode, to_snapshot
from accmon.recording import blobs
from accmon.recording.database import SOUND_TIMES, TAIL, Damage

CHUNK_SNAPSHOTS = 60
CHUNK_SECONDS = 600.0
# Bounds the memory that reading one chunk takes, on a host with thousands of processes.
CHUNK_ROWS = 12_000
ROLLUP_CHUNKS = 60

# A snapshot: decoded, as parsed JSON, or as a compressed line.
BlockRow = Snapshot | JsonObject | bytes


class Block(NamedTuple):
    """A chunk's or the tail's snapshots, decoded as they are needed."""

    id: int
    lead: Snapshot | JsonObject | None
    rows: Sequence[BlockRow]
    times: list[float]

    def snapshot(self, position: int) -> Snapshot:
        return _decoded(self.rows[position])

    def before(self, position: int) -> Snapshot | None:
        row = self.rows[position - 1] if position else self.lead
        return _decoded(row) if row else None

    def fold(
        self, windows: dict[str, JobWindow], since: float = -math.inf, until: float = math.inf
    ) -> HostAccounts:
        """The accounts between those times. `windows`, from before the block, are used up."""
        wanted = [position for position, time in enumerate(self.times) if since <= time <= until]
        if not wanted:
            return HostAccounts(None, windows)
        earlier = HostAccounts(self.before(0), windows)
        for position in range(wanted[0]):
            earlier.account_for(self.snapshot(position))
        accounts = HostAccounts(earlier.previous, earlier.windows)
        for position in wanted:
            accounts.account_for(self.snapshot(position))
        return accounts


class EventRow(Struct, array_like=True):
    """An event as it is stored."""

    time: float
    host: str
    device: str | None
    kind: str
    text: str

    @classmethod
    def of(cls, event: Event) -> "EventRow":
        device = event.device and clean(event.device)
        return cls(event.time, clean(event.host), device, event.kind, clean(event.text))

    @property
    def event(self) -> Event:
        is_routine = is_routine_row(self.kind, self.text)
        return Event(self.time, self.host, self.device, self.kind, self.text, None, is_routine)


def is_routine_row(kind: object, text: object) -> bool:
    """The format has no column for that, but a throttle's text ends in its reason."""
    return kind == "throttle" and isinstance(text, str) and text.endswith(POWER_CAPS)


def chunk_block(id: int, blob: bytes) -> Block:
    lead, rows = blobs.load_raw_snapshots(blob)
    if not rows:
        raise ValueError("a chunk is empty")
    return Block(id, lead, rows, [epoch(row["time"]) for row in rows])


def rows_in(snapshot: Snapshot) -> int:
    return len(snapshot.devices) + len(snapshot.processes) + len(snapshot.jobs)


def host_key(snapshot: Snapshot) -> str:
    """The host's name as it is stored. SQLite takes only valid Unicode."""
    return clean(snapshot.host.name)


def add_host(db: sqlite3.Connection, host: str) -> None:
    db.execute("INSERT OR IGNORE INTO hosts VALUES (?)", (host,))
    row = host, TAIL, blobs.dump_windows({})
    db.execute("INSERT OR IGNORE INTO evidence VALUES (?, ?, ?)", row)


def hosts_in(db: sqlite3.Connection, table: str) -> set[Any]:
    """With a look-up for each, where DISTINCT would read every row. A damaged one is no text."""
    found = set(db.execute(f"SELECT host FROM {table} WHERE host IS NULL LIMIT 1"))
    row = db.execute(f"SELECT min(host) FROM {table}").fetchone()
    while row[0] is not None and row not in found:
        found.add(row)
        row = db.execute(f"SELECT min(host) FROM {table} WHERE host > ?", row).fetchone()
    return {host for (host,) in found}


def last_times(db: sqlite3.Connection) -> dict[str, float]:
    """Where each host's newest chunk ends."""
    query = f"SELECT host, last FROM chunks WHERE host = ? AND {SOUND_TIMES} ORDER BY id DESC"
    hosts = hosts_in(db, "chunks")
    return dict(row for host in hosts for row in db.execute(f"{query} LIMIT 1", (host,)))


def add_events(db: sqlite3.Connection, rows: Iterable[EventRow]) -> None:
    db.executemany("INSERT INTO events VALUES (?, ?, ?, ?, ?)", map(astuple, rows))


def add_snapshots(
    db: sqlite3.Connection,
    host: str,
    lead: Snapshot | None,
    snapshots: list[Snapshot],
    damage: Damage,
) -> None:
    """Store them as a chunk. A step back of the clock, a long gap or a backlog starts another."""
    start = 0
    for end in range(1, len(snapshots) + 1):
        if end < len(snapshots) and end - start < 2 * CHUNK_SNAPSHOTS:
            step = snapshots[end].timestamp - snapshots[end - 1].timestamp
            if 0 <= step <= max(CHUNK_SECONDS, snapshots[end].overdue_after):
                continue
        _add_chunk(db, host, snapshots[start - 1] if start else lead, snapshots[start:end], damage)
        start = end


def windows_before(
    db: sqlite3.Connection, host: str, id: int, damage: Damage
) -> dict[str, JobWindow]:
    query = "SELECT jobs FROM evidence WHERE host = ? AND chunk = ?"
    for (blob,) in db.execute(query, (host, id)).fetchall():
        with damage.skipped("evidence"):
            return blobs.load_windows(blob)
    return {}


def folded_again(db: sqlite3.Connection, id: int, damage: Damage) -> HostAccounts:
    """The accounts of a chunk whose own are damaged."""
    for host, blob in db.execute(
        "SELECT host, snapshots FROM chunks WHERE id = ?", (id,)
    ).fetchall():
        windows = windows_before(db, host, id, damage)
        with damage.skipped("chunks"):
            return chunk_block(id, blob).fold(windows)
    return HostAccounts()


def delete_before(db: sqlite3.Connection, cutoff: float) -> None:
    db.execute("DELETE FROM tail WHERE typeof(host) != 'text'")
    for host in hosts_in(db, "chunks") | hosts_in(db, "jobs") | hosts_in(db, "events"):
        old = host, cutoff
        expired = "FROM chunks WHERE host = ?1 AND first < ?2 AND last < ?2"
        db.execute(f"DELETE FROM evidence WHERE host = ?1 AND chunk IN (SELECT id {expired})", old)
        db.execute(f"DELETE {expired}", old)
        # A rollup that has lost a chunk would still count it. Its other chunks now stand alone.
        for (id,) in db.execute(
            "SELECT id FROM rollups WHERE host = ? AND first < ?", old
        ).fetchall():
            db.execute("UPDATE chunks SET rollup = 0 WHERE host = ? AND rollup = ?", (host, id))
            db.execute("DELETE FROM rollups WHERE id = ?", (id,))
        db.execute("DELETE FROM jobs WHERE host = ? AND last < ?", old)
        db.execute("DELETE FROM events WHERE host = ? AND time < ?", old)


def _add_chunk(
    db: sqlite3.Connection,
    host: str,
    lead: Snapshot | None,
    snapshots: list[Snapshot],
    damage: Damage,
) -> None:
    lead = lead if snapshots[0].seconds_since(lead) else None
    accounts, history = HostAccounts(lead, windows_before(db, host, TAIL, damage)), History()
    for snapshot in snapshots:
        accounts.account_for(snapshot)
        if snapshot.host.state == "ok":
            history.add(
                accounts.until, accounts.last_seconds, percentages(snapshot, accounts.usages)
            )
    first, last = snapshots[0].timestamp, snapshots[-1].timestamp
    added = db.execute(
        "INSERT INTO chunks VALUES (NULL, ?, ?, ?, ?, NULL, ?, ?, ?, ?)",
        (
            host,
            first,
            last,
            len(snapshots),
            blobs.dump_accounts(accounts),
            blobs.dump_traces(_traces(history, last - (lead.timestamp if lead else first), 0)),
            _carry_jobs_forward(db, host, accounts, damage),
            blobs.dump_snapshots(lead, snapshots),
        ),
    )
    # What came before the tail now comes before this chunk.
    query = "UPDATE OR REPLACE evidence SET chunk = ? WHERE host = ? AND chunk = ?"
    db.execute(query, (added.lastrowid, host, TAIL))
    row = host, TAIL, blobs.dump_windows(accounts.windows)
    db.execute("INSERT INTO evidence VALUES (?, ?, ?)", row)
    _roll_up(db, host, damage)


def _traces(history: History, seconds: float, finest: int) -> list[Trace]:
    """The graphs, in the finest tier from `finest` on that holds that many seconds."""
    fitting = (n for n, (step, kept) in enumerate(TIERS) if n >= finest and step * kept > seconds)
    return history.traces(next(fitting, len(TIERS) - 1))


def _carry_jobs_forward(
    db: sqlite3.Connection, host: str, accounts: HostAccounts, damage: Damage
) -> bytes:
    """Adds the chunk to each job's whole account. Returns those accounts as they were before."""
    before = []
    for id, later in accounts.jobs.items():
        key = host, clean(id)
        whole = later
        for (blob,) in db.execute("SELECT account FROM jobs WHERE host = ? AND id = ?", key):
            with damage.skipped("jobs"):
                (whole,) = blobs.load_jobs(blob)
                before.append(replace(whole))
                whole.merge(later)
        row = *key, whole.last_seen, blobs.dump_jobs([whole])
        db.execute("INSERT OR REPLACE INTO jobs VALUES (?, ?, ?, ?)", row)
    return blobs.dump_jobs(before)


def _roll_up(db: sqlite3.Connection, host: str, damage: Damage) -> None:
    """Once enough chunks belong to no rollup, store their sum as one."""
    loose = "FROM chunks WHERE host = ? AND rollup IS NULL"
    if db.execute(f"SELECT count(*) {loose}", (host,)).fetchone()[0] < ROLLUP_CHUNKS:
        return
    query = f"SELECT min(first), max(last) {loose} AND {SOUND_TIMES}"
    first, last = db.execute(query, (host,)).fetchone()
    accounts, history = HostAccounts(), History()
    query = f"SELECT id, ledger, traces {loose} ORDER BY id"
    for id, summary, traces in db.execute(query, (host,)).fetchall():
        part = None
        with damage.skipped("chunks"):
            part = blobs.load_accounts(summary)
            history.absorb(blobs.load_traces(traces))
        accounts.merge(part or folded_again(db, id, damage))
    graphs = blobs.dump_traces(_traces(history, last - first + CHUNK_SECONDS, 1))
    # Never the id of a row that has gone, which its chunks still name.
    named = "SELECT max(rollup) FROM chunks WHERE host = ? AND rollup < ?"
    ids = db.execute(f"SELECT max(id), ({named}) FROM rollups", (host, TAIL)).fetchone()
    id = int(max(each or 0 for each in ids)) + 1
    row = id, host, first, last, blobs.dump_accounts(accounts), graphs
    db.execute("INSERT INTO rollups VALUES (?, ?, ?, ?, ?, ?)", row)
    db.execute("UPDATE chunks SET rollup = ? WHERE host = ? AND rollup IS NULL", (id, host))


def _decoded(row: BlockRow) -> Snapshot:
    if isinstance(row, bytes):
        return decode(zlib.decompress(row))
    return row if isinstance(row, Snapshot) else to_snapshot(row)
