"""Answers questions about a recording, also while a recorder is appending to it."""

import math
import sqlite3
from bisect import bisect_right
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from operator import attrgetter
from typing import Any, Literal

import msgspec

from accmon.accounts.host_accounts import HostAccounts
from accmon.accounts.hosts import EVENTS_KEPT, HostState
from accmon.model.events import ROUTINE_ENDINGS, Event
from accmon.model.snapshot import Snapshot
from accmon.recording import blobs, chunks, database
from accmon.recording.blocks import Block, chunk_block, tail_block
from accmon.recording.damage import DECODING_ERRORS, SOUND_TIMES, Damage
from accmon.recording.database import TAIL
from accmon.recording.pending import Flush, PendingFile, TailRow
from accmon.recording.restore import restore_graphs, restore_jobs
from accmon.recording.stretch import StretchReader


class Recording:
    def __init__(self, path: str, db: sqlite3.Connection, damage: Damage) -> None:
        self.path, self.damage = path, damage
        self._db, self._pending = db, PendingFile(path)

    def _all(self, query: str, *values: object) -> list[Any]:
        return self._db.execute(query, values).fetchall()

    def _one(self, query: str, *values: object) -> Any:
        rows = self._all(query, *values)
        return rows[0][0] if rows else None

    @contextmanager
    def _reading(self) -> Iterator[None]:
        with database.explained(self.path), database.transaction(self._db):
            yield

    def close(self) -> None:
        self._db.close()

    def _flushes(self) -> Iterable[Flush]:
        return self._pending.flushes(self._db, self.damage)

    def _pending_rows(self, host: str) -> list[TailRow]:
        return [row for flush in self._flushes() for row in flush.rows if row.host == host]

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

    def _tail_times(self, host: str) -> list[tuple[float, float]]:
        times = self._all(f"SELECT first, last FROM tail WHERE host = ? AND {SOUND_TIMES}", host)
        return times + [(row.first, row.last) for row in self._pending_rows(host)]

    def events(self, host: str, since: float, until: float, limit: int = -1) -> list[Event]:
        """All, oldest first. With a `limit`, as a view has, the last that are not routine."""
        hidden = ROUTINE_ENDINGS if limit >= 0 else ()
        query = "SELECT * FROM events WHERE host = ? AND time BETWEEN ? AND ?"
        query += " AND (kind = 'throttle' AND text LIKE '%' || ?) IS NOT 1" * len(hidden)
        query += " ORDER BY time DESC, rowid DESC LIMIT ?"
        with self._reading():
            rows = self._all(query, host, since, until, *hidden, limit)
            # Texts and BLOBs sort above every number, and so lie in no span of time.
            if self._all("SELECT 1 FROM events WHERE host = ? AND time > 1e11 LIMIT 1", host):
                self.damage.note("events")
            pending = [each for flush in self._flushes() for each in flush.events]
        if hidden:
            pending = [each for each in pending if not each.is_routine]
        events = []
        for row in reversed(rows):
            with self.damage.skipped("events"):
                event = msgspec.convert(row, Event)
                if not 0 <= event.time < 1e11:
                    raise ValueError("not a time")
                events.append(event)
        events += (each for each in pending if each.host == host and since <= each.time <= until)
        return sorted(events, key=attrgetter("time"))[-limit if limit > 0 else 0 :]

    def accounts(self, host: str, since: float, until: float) -> HostAccounts:
        """That stretch's accounts: from rollups where they fit, then chunks, then snapshots."""
        stretch = StretchReader(self._db, self.damage, host, since, until)
        # Fetched in one go and decoded afterwards, so that the recorder is not kept waiting.
        with self._reading():
            pieces, tail = stretch.pieces(), self._tail_blobs(host)
            evidence = stretch.evidence_before(TAIL)
        with database.explained(self.path):
            total = HostAccounts()
            for piece in pieces:
                total.merge(stretch.ledger_of(piece))
            total.merge(tail_block(tail, self.damage).fold(evidence, since, until))
        return total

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

    def stored_ledgers(
        self, table: Literal["rollups", "chunks"], host: str, since: float, until: float
    ) -> list[tuple[float, float, bytes]]:
        """Those that lie wholly in that stretch, each with its first and last times."""
        inside = f"host = ? AND first >= ? AND last <= ? AND {SOUND_TIMES}"
        query = f"SELECT first, last, ledger FROM {table} WHERE {inside} ORDER BY first"
        return self._all(query, host, since, until)

    def decoded_ledger(self, host: str, first: float, last: float, blob: bytes) -> HostAccounts:
        """Of one of `stored_ledgers`."""
        try:
            return blobs.load_accounts(blob)
        except DECODING_ERRORS:
            # That meets the same row, names it, and works its accounts out again.
            return self.accounts(host, first, last)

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
            restore_jobs(self._db, host_state, block if position else None, began, self.damage)
            if with_history:
                restore_graphs(self._db, host_state, began, self.damage)
            host_state.accounts.evidence = chunks.evidence_before(
                self._db, host, block.id, self.damage
            )
        with database.explained(self.path):
            if position and (lead := block.before(0)):
                host_state.follow(lead)
            for earlier in range(position):
                host_state.add(block.snapshot(earlier), with_history)
        if with_history:
            host_state.events.clear()
            host_state.events.extend(self.events(host, -math.inf, moment, EVENTS_KEPT))
        return host_state, block, position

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
