"""Answers questions about a recording, also while a recorder is appending to it."""

import math
import sqlite3
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, contextmanager
from itertools import chain, islice
from operator import attrgetter
from typing import Any, Literal, NamedTuple

import msgspec
from msgspec.structs import astuple

from accmon.accounts.findings.job_window import JobWindow
from accmon.accounts.history import TIERS, History
from accmon.accounts.host_accounts import FINISHED_JOBS_KEPT, HostAccounts
from accmon.accounts.hosts import EVENTS_KEPT, HostState
from accmon.accounts.job import JobAccount
from accmon.model.events import Event
from accmon.model.snapshot import Snapshot
from accmon.recording import blobs, chunks, database
from accmon.recording.chunks import Block, EventRow, chunk_block, is_routine_row
from accmon.recording.database import SOUND_TIMES, TAIL, Damage
from accmon.recording.tail import Flush, PendingFile, TailRow, tail_block

_DAY = TIERS[-1][0] * TIERS[-1][1]
_FINE_SECONDS = TIERS[0][0] * TIERS[0][1]
# For SQL, of a row and the stretch from ?2 to ?3.
_OVERLAP = "last >= ?2 AND first <= ?3"
_INSIDE = "first >= ?2 AND last <= ?3"

# From a rollup's first and last times, to whether its chunks are wanted in its place.
NeedsDetail = Callable[[float, float], bool]


class Recording:
    def __init__(self, path: str, db: sqlite3.Connection, damage: Damage) -> None:
        self.path, self.damage = path, damage
        self._db, self._pending = db, PendingFile(path)

    def close(self) -> None:
        self._db.close()

    def hosts(self) -> list[str]:
        with self._reading():
            names = [name for (name,) in self._all("SELECT name FROM hosts ORDER BY rowid")]
            for table in ("chunks", "tail"):
                if unlisted := chunks.hosts_in(self._db, table) - set(names):
                    is_named = all(isinstance(each, str) for each in unlisted)
                    self.damage.note("hosts" if is_named else table)
                    names += sorted(unlisted, key=str)
            names += (row.host for flush in self._flushes() for row in flush.rows)
        return [name for name in dict.fromkeys(names) if isinstance(name, str)]

    def span(self, host: str) -> tuple[float, float] | None:
        """The times of the host's first and last snapshots."""
        query = f"SELECT first, last FROM chunks WHERE host = ? AND {SOUND_TIMES} ORDER BY first"
        with self._reading():
            times = self._all(f"{query} LIMIT 1", host) + self._all(f"{query} DESC LIMIT 1", host)
            times += self._tail_times(host)
        return (min(first for first, _ in times), max(last for _, last in times)) if times else None

    def events(
        self, host: str, since: float, until: float, limit: int | None = None
    ) -> list[Event]:
        """All, oldest first. With a `limit`, as a view has, the last that are not routine."""
        query = (
            "SELECT time, host, device, kind, text FROM events "
            "WHERE host = ? AND time BETWEEN ? AND ? ORDER BY time DESC, rowid DESC"
        )
        with self._reading(), closing(self._db.execute(query, (host, since, until))) as stored:
            # Texts and BLOBs sort above every number, and so lie in no span of time.
            if self._all("SELECT 1 FROM events WHERE host = ? AND time > 1e11 LIMIT 1", host):
                self.damage.note("events")
            flushed = (row for flush in self._flushes() for row in flush.events if row.host == host)
            pending = [astuple(row) for row in flushed if since <= row.time <= until]
            newest_first: Iterable[Any] = chain(reversed(pending), stored)
            if limit is not None:
                newest_first = (row for row in newest_first if not is_routine_row(*row[3:]))
            rows = list(islice(newest_first, limit))
        events = []
        for row in reversed(rows):
            with self.damage.skipped("events"):
                event = msgspec.convert(row, EventRow).event
                if not 0 <= event.time < 1e11:
                    raise ValueError("not a time")
                events.append(event)
        return sorted(events, key=attrgetter("time"))

    def accounts(self, host: str, since: float, until: float) -> HostAccounts:
        total = HostAccounts()
        with database.explained(self.path):
            for piece in self.pieces(host, since, until, needs_detail=lambda *_: False):
                total.merge(piece)
        if braked := [each for each in total.devices.values() if each.braked_seconds]:
            # Earlier releases did not count a power cap apart, but their events name the reason.
            events = [e for e in self.events(host, -math.inf, until) if e.kind == "throttle"]
            only_capped = {e.device for e in events} - {
                e.device for e in events if not e.is_routine
            }
            for device in (each for each in braked if each.id in only_capped):
                device.capped_seconds = device.throttled_seconds or 0.0
        return total

    def pieces(
        self, host: str, since: float, until: float, needs_detail: NeedsDetail
    ) -> Iterator[HostAccounts]:
        """The accounts of that stretch, in order and not yet added up. Some may be empty."""
        stretch = _StretchReader(self._db, self.damage, host, since, until)
        # Fetched in one go and decoded afterwards, so that the recorder is not kept waiting.
        with self._reading():
            stored, tail = stretch.choose(needs_detail), self._tail_blobs(host)
            windows = chunks.windows_before(self._db, host, TAIL, self.damage)
        with database.explained(self.path):
            yield from map(_with_dormancy, chain.from_iterable(map(stretch.decode, stored)))
            yield _with_dormancy(tail_block(tail, self.damage).fold(windows, since, until))

    def ticks(
        self, host: str, since: float, until: float
    ) -> Iterator[tuple[Snapshot | None, Snapshot]]:
        """Each snapshot of that time, after the one before it."""
        with self._reading():
            block: Block | None = self._block_at(host, since)
        while block and block.rows and block.times[0] <= until:
            for at, time in enumerate(block.times):
                if since <= time <= until:
                    with database.explained(self.path):
                        tick = block.before(at), block.snapshot(at)
                    yield tick
            block = self.block_after(host, block)

    def block_after(self, host: str, block: Block) -> Block | None:
        """What follows. The tail that was read may have grown, or have been sealed, since."""
        with self._reading():
            if block.id != TAIL:
                later = self._block_from(host, block.id + 1)
                return later if later.rows else None
            last = block.times[-1]
            query = "SELECT id FROM chunks WHERE host = ?1 AND first > ?2 - 86400 AND last > ?2"
            id = self._one(f"{query} AND {SOUND_TIMES} ORDER BY first LIMIT 1", host, last)
            if id is None and all(end <= last for _, end in self._tail_times(host)):
                return None
            later = self._block_from(host, id or TAIL)
        start = bisect_right(later.times, last)
        rest = later._replace(rows=later.rows[start:], times=later.times[start:])
        return rest if rest.rows else None

    def state_at(
        self, host: str, moment: float, with_history: bool = True
    ) -> tuple[HostState, Block, int]:
        """What a view that had watched up to `moment` would hold, and where the rest begins.

        The history is its graphs and events.
        """
        host_state = HostState(host)
        with self._reading():
            block = self._block_at(host, moment)
            position = bisect_right(block.times, moment)
            began = block.times[0] if position else moment
            accounts = host_state.accounts
            accounts.jobs = self._jobs_before(host, block if position else None, began)
            accounts.windows = chunks.windows_before(self._db, host, block.id, self.damage)
            if with_history:
                self._restore_graphs(host, host_state.history, began)
        with database.explained(self.path):
            if position and (lead := block.before(0)):
                host_state.follow(lead)
            for earlier in range(position):
                host_state.add(block.snapshot(earlier), with_history)
        if with_history:
            host_state.events.clear()
            host_state.events.extend(self.events(host, -math.inf, moment, EVENTS_KEPT))
        return host_state, block, position

    @contextmanager
    def _reading(self) -> Iterator[None]:
        with database.explained(self.path), database.transaction(self._db):
            yield

    def _all(self, query: str, *values: object) -> list[Any]:
        return self._db.execute(query, values).fetchall()

    def _one(self, query: str, *values: object) -> Any:
        rows = self._all(query, *values)
        return rows[0][0] if rows else None

    def _flushes(self) -> Iterable[Flush]:
        return self._pending.flushes(self._db, self.damage)

    def _pending_rows(self, host: str) -> list[TailRow]:
        return [row for flush in self._flushes() for row in flush.rows if row.host == host]

    def _tail_times(self, host: str) -> list[tuple[float, float]]:
        times = self._all(f"SELECT first, last FROM tail WHERE host = ? AND {SOUND_TIMES}", host)
        return times + [(row.first, row.last) for row in self._pending_rows(host)]

    def _tail_blobs(self, host: str) -> list[bytes]:
        rows = self._all("SELECT snapshots FROM tail WHERE host = ? ORDER BY id", host)
        return [blob for (blob,) in rows] + [row.snapshots for row in self._pending_rows(host)]

    def _block_from(self, host: str, id: int) -> Block:
        """The first chunk from that id on that can be read, or else the tail."""
        query = "SELECT id, snapshots FROM chunks WHERE host = ? AND id >= ? ORDER BY id LIMIT 1"
        while rows := self._all(query, host, id):
            with self.damage.skipped("chunks"):
                return chunk_block(*rows[0])
            id = rows[0][0] + 1
        return tail_block(self._tail_blobs(host), self.damage)

    def _block_at(self, host: str, moment: float) -> Block:
        """The last that began by then and can be read, or else the first."""
        tail = min((first for first, _ in self._tail_times(host)), default=math.nan)
        query = (
            f"SELECT id, first FROM chunks WHERE host = ? AND first <= ? AND {SOUND_TIMES} "
            "ORDER BY first DESC LIMIT 1"
        )
        found = self._all(query, host, moment)
        is_in_tail = tail <= moment and (not found or found[0][1] <= tail)
        if is_in_tail and (block := self._block_from(host, TAIL)).rows:
            return block
        while found:
            id, first = found[0]
            with self.damage.skipped("chunks"):
                return chunk_block(id, self._one("SELECT snapshots FROM chunks WHERE id = ?", id))
            found = self._all(query, host, math.nextafter(first, -math.inf))
        return self._block_from(host, 0)

    def _jobs_before(self, host: str, block: Block | None, began: float) -> dict[str, JobAccount]:
        """Their accounts as they stood when the block began."""
        # Where the tail begins, each job's whole account is still the one from before.
        until = math.inf if block and block.id == TAIL else began
        query = "SELECT 'jobs', account FROM jobs WHERE host = ? AND last < ? ORDER BY last DESC"
        running = len(block.snapshot(0).jobs) if block else 0
        rows = self._all(f"{query} LIMIT ?", host, until, FINISHED_JOBS_KEPT + running)
        if block and block.id != TAIL:
            rows += self._all("SELECT 'chunks', jobs_before FROM chunks WHERE id = ?", block.id)
        accounts = {}
        for table, blob in rows:
            with self.damage.skipped(table):
                accounts.update({each.job.id: each for each in blobs.load_jobs(blob)})
        return accounts

    def _restore_graphs(self, host: str, history: History, began: float) -> None:
        """A day of them: coarse ones from rollups, and the latest from chunks."""
        query = "SELECT 'rollups', last, traces FROM rollups WHERE host = ? AND last > ?"
        hours = self._all(f"{query} AND last < ? ORDER BY last", host, began - _DAY, began)
        fine_from = min(hours[-1][1] if hours else began - _DAY, began - _FINE_SECONDS)
        query = (
            "SELECT 'chunks', last, traces FROM chunks WHERE host = ? AND first > ? AND first < ? "
            "ORDER BY first DESC LIMIT 200"
        )
        minutes = self._all(query, host, fine_from, began)
        for table, _, blob in hours + minutes[::-1]:
            with self.damage.skipped(table):
                history.absorb(blobs.load_traces(blob))


def _with_dormancy(piece: HostAccounts) -> HostAccounts:
    piece.join_sleepers()
    for device in piece.devices.values():
        device.count_dormancy(piece.until)
    return piece


class _Stored(NamedTuple):
    """A part of a stretch, as it was fetched."""

    first_chunk: int
    holds: Literal["rollup", "accounts", "snapshots"]
    id: int
    blob: bytes


class _StretchReader:
    """Reads a stretch of time from rollups where they fit, then chunks, then snapshots."""

    def __init__(
        self, db: sqlite3.Connection, damage: Damage, host: str, since: float, until: float
    ) -> None:
        self._db, self._damage = db, damage
        self._host, self._since, self._until = self._bounds = host, since, until
        # By id, for the chunks whose snapshots have to be folded.
        self._windows: dict[int, dict[str, JobWindow]] = {}

    def choose(self, needs_detail: NeedsDetail) -> list[_Stored]:
        """In order. Call it within a transaction."""
        query = (
            f"SELECT id, first, last, {_OVERLAP}, "
            f"CASE WHEN {_INSIDE} THEN coalesce(ledger, '') END "
            f"FROM rollups WHERE host = ?1 AND {SOUND_TIMES}"
        )
        rollups = {id: rest for id, *rest in self._db.execute(query, self._bounds)}
        query = "SELECT rollup, min(id) FROM chunks WHERE host = ? GROUP BY rollup"
        chosen = []
        for id, first_chunk in self._db.execute(query, (self._host,)).fetchall():
            first, last, overlaps, blob = rollups.get(id, (0, 0, True, None))
            # Chunks that have no rollup yet say NULL, and those of a deleted one 0.
            if id and id not in rollups:
                self._damage.note("rollups" if isinstance(id, int) else "chunks")
            if blob is not None and not needs_detail(first, last):
                chosen.append(_Stored(first_chunk, "rollup", id, blob))
            elif overlaps and (id is None or isinstance(id, int)):
                chosen += self._chunks_of(id)
        self._windows = {
            each.id: chunks.windows_before(self._db, self._host, each.id, self._damage)
            for each in chosen
            if each.holds == "snapshots"
        }
        return sorted(chosen)

    def decode(self, stored: _Stored) -> list[HostAccounts]:
        """Its accounts. Where they are damaged, those of what they were made of."""
        with self._damage.skipped("rollups" if stored.holds == "rollup" else "chunks"):
            if stored.holds != "snapshots":
                return [blobs.load_accounts(stored.blob)]
            windows = self._windows.get(stored.id, {})
            return [chunk_block(stored.id, stored.blob).fold(windows, self._since, self._until)]
        if stored.holds == "accounts":
            return [chunks.folded_again(self._db, stored.id, self._damage)]
        if stored.holds == "rollup":
            return [each for chunk in self._chunks_of(stored.id) for each in self.decode(chunk)]
        return []

    def _chunks_of(self, rollup: int | None) -> list[_Stored]:
        # Where a chunk's times are damaged, its snapshots still have theirs.
        is_whole = f"{_INSIDE} AND {SOUND_TIMES}"
        query = (
            f"SELECT id, {is_whole}, CASE WHEN {is_whole} THEN ledger ELSE snapshots END "
            "FROM chunks INDEXED BY chunks_by_rollup WHERE host = ?1 AND rollup IS ?4 "
            f"AND ({_OVERLAP} OR {SOUND_TIMES} IS NOT 1) ORDER BY id"
        )
        rows = self._db.execute(query, (*self._bounds, rollup)).fetchall()
        return [
            _Stored(id, "accounts" if whole else "snapshots", id, blob) for id, whole, blob in rows
        ]
