"""Answers questions about a recording, also while a recorder is appending to it."""

import math
import sqlite3
from bisect import bisect_right
from collections.abc import Callable
from typing import Any, Literal

from accmon.accounts.events import Event
from accmon.accounts.history import TIERS
from accmon.accounts.ledger import FINISHED_JOBS_KEPT, Ledger
from accmon.accounts.watch import EVENTS_KEPT, Watch
from accmon.recording import blobs, database
from accmon.recording.blocks import Block, chunk_block, tail_block
from accmon.recording.chunks import evidence_before
from accmon.recording.database import TAIL
from accmon.recording.format_1 import MOST_SNAPSHOTS, OldChunks

_DAY = TIERS[-1][0] * TIERS[-1][1]
_FINE_SECONDS = TIERS[0][0] * TIERS[0][1]


class Recording:
    def __init__(self, path: str, db: sqlite3.Connection, progress: Callable[[str], None]) -> None:
        """`progress` is told how far a slow reading has come, and "" when that has ended."""
        self.path = path
        self._db, self._progress = db, progress
        self._old = OldChunks(db)
        self._folds_old_chunks = True

    def _all(self, query: str, *values: object) -> list[Any]:
        return self._db.execute(query, values).fetchall()

    def _one(self, query: str, *values: object) -> Any:
        rows = self._all(query, *values)
        return rows[0][0] if rows else None

    def close(self) -> None:
        self._db.close()

    def hosts(self) -> list[str]:
        with database.explained(self.path):
            return [name for (name,) in self._all("SELECT name FROM hosts ORDER BY rowid")]

    def span(self, host: str) -> tuple[float, float] | None:
        """The times of the host's first and last snapshots."""
        newest = "SELECT last FROM chunks WHERE host = ? ORDER BY first DESC LIMIT 1"
        with database.explained(self.path), database.transaction(self._db):
            times = [self._one("SELECT min(first) FROM chunks WHERE host = ?", host)]
            times.append(self._one(newest, host))
            times += self._all("SELECT min(first), max(last) FROM tail WHERE host = ?", host)[0]
        known = [each for each in times if each is not None]
        return (min(known), max(known)) if known else None

    def events(self, host: str, since: float, until: float, limit: int = -1) -> list[Event]:
        """The last `limit` of them, oldest first."""
        query = "SELECT * FROM events WHERE host = ? AND time BETWEEN ? AND ? ORDER BY time DESC"
        with database.explained(self.path):
            rows = self._all(f"{query}, rowid DESC LIMIT ?", host, since, until, limit)
        return [Event(*row) for row in reversed(rows)]

    def skip_long_folding(self, hosts: list[str], since: float, until: float) -> bool:
        """Whether format 1 is too long there to fold again. Its stored accounts then stand."""
        with database.explained(self.path):
            count = sum(self._old.snapshot_count(host, since, until) for host in hosts)
        self._folds_old_chunks = count <= MOST_SNAPSHOTS
        return not self._folds_old_chunks

    def ledger(self, host: str, since: float, until: float) -> Ledger:
        """That stretch's accounts: from rollups where they fit, then chunks, then snapshots."""
        with database.explained(self.path):
            # Fetched in one go and decoded afterwards, so that the recorder is not kept waiting.
            with database.transaction(self._db):
                old_end = self._old.end(host)
                fold_end = old_end if self._folds_old_chunks else 0
                pieces = [each for each in self._pieces(host, since, until) if each[0] >= fold_end]
                tail = self._tail_blobs(host)
                edges = [id for id, is_ledger, _ in pieces if not is_ledger] + [TAIL]
                evidence = {
                    id: evidence_before(self._db, host, id) for id in edges if id >= old_end
                }
            total = self._old_ledger(host, fold_end, since, until)
            for id, is_ledger, blob in sorted(pieces):
                if is_ledger:
                    total.merge(blobs.load_ledger(blob))
                else:
                    total.merge(chunk_block(id, blob).fold(evidence.get(id, {}), since, until))
            block = tail_block(tail)
            if any(since <= time <= until for time in block.times):
                if TAIL not in evidence and self._folds_old_chunks:
                    evidence[TAIL] = self._old.evidence_before(host, TAIL, block.times[0])
                total.merge(block.fold(evidence.get(TAIL, {}), since, until))
        return total

    def _old_ledger(self, host: str, end: int, since: float, until: float) -> Ledger:
        def report(done: float) -> None:
            self._progress(f"{self.path} is from an older accmon; reading {host}: {done:.0%}")

        try:
            return self._old.ledger(host, end, since, until, report)
        finally:
            self._progress("")

    def stored_ledgers(
        self, table: Literal["rollups", "chunks"], host: str, since: float, until: float
    ) -> list[tuple[float, float, bytes]]:
        """Those that lie wholly in that stretch, each with its first and last times."""
        inside = "host = ? AND first >= ? AND last <= ?"
        query = f"SELECT first, last, ledger FROM {table} WHERE {inside} ORDER BY first"
        return self._all(query, host, since, until)

    def _pieces(self, host: str, since: float, until: float) -> list[tuple[int, bool, bytes]]:
        """(first chunk id, whether the blob is a ledger or else snapshots, blob)."""
        overlap, inside = "last >= ?2 AND first <= ?3", "first >= ?2 AND last <= ?3"
        pieces = self._all(
            "SELECT (SELECT min(id) FROM chunks WHERE host = ?1 AND rollup = rollups.id), "
            f"1, ledger FROM rollups WHERE host = ?1 AND {inside}",
            *(host, since, until),
        )
        cut = self._all(
            f"SELECT id FROM rollups WHERE host = ?1 AND {overlap} AND NOT ({inside})",
            *(host, since, until),
        )
        # The chunks of rollups that the stretch cuts, of deleted ones (0), and of none yet (NULL).
        for (rollup,) in [*cut, (0,), (None,)]:
            pieces += self._all(
                f"SELECT id, {inside}, CASE WHEN {inside} THEN ledger ELSE snapshots END "
                "FROM chunks INDEXED BY chunks_by_rollup "
                f"WHERE host = ?1 AND rollup IS ?4 AND {overlap}",
                *(host, since, until, rollup),
            )
        return pieces

    def _tail_blobs(self, host: str) -> list[bytes]:
        rows = self._all("SELECT snapshots FROM tail WHERE host = ? ORDER BY id", host)
        return [blob for (blob,) in rows]

    def _read_block(self, host: str, id: int | None) -> Block:
        if id is None or id == TAIL:
            return tail_block(self._tail_blobs(host))
        return chunk_block(id, self._one("SELECT snapshots FROM chunks WHERE id = ?", id))

    def block_after(self, host: str, block: Block) -> Block | None:
        """What follows. The tail that was read may have grown, or have been sealed, since."""
        with database.explained(self.path), database.transaction(self._db):
            if block.id != TAIL:
                following = "SELECT min(id) FROM chunks WHERE host = ? AND id > ?"
                later = self._read_block(host, self._one(following, host, block.id))
                return later if later.rows else None
            last = block.times[-1]
            query = "SELECT id FROM chunks WHERE host = ?1 AND first > ?2 - 86400 AND last > ?2"
            later = self._read_block(host, self._one(f"{query} ORDER BY first LIMIT 1", host, last))
        start = bisect_right(later.times, last)
        rest = later._replace(rows=later.rows[start:], times=later.times[start:])
        return rest if rest.rows else None

    def watch_at(self, host: str, moment: float, quickly: bool = False) -> tuple[Watch, Block, int]:
        """What a view that had watched up to `moment` would hold, and where the rest begins.

        `quickly` does without the findings that format 1 would have to be read again for.
        """
        watch = Watch(host)
        with database.explained(self.path):
            with database.transaction(self._db):
                block = self._read_block(host, self._block_at(host, moment))
                position = bisect_right(block.times, moment)
                began = block.times[0] if position else moment
                self._restore_jobs(watch, block if position else None, began)
                self._restore_graphs(watch, began)
                if not (is_old := block.id < self._old.end(host)):
                    watch.ledger.evidence = evidence_before(self._db, host, block.id)
            if is_old and position and not quickly:
                watch.ledger.evidence = self._old.evidence_before(host, block.id, began)
            if position and (lead := block.before(0)):
                watch.follow(lead)
            for earlier in range(position):
                watch.add(block.snapshot(earlier))
        watch.events.clear()
        watch.events.extend(self.events(host, -math.inf, moment, EVENTS_KEPT))
        return watch, block, position

    def _block_at(self, host: str, moment: float) -> int | None:
        tail = self._one("SELECT min(first) FROM tail WHERE host = ?", host)
        query = "SELECT id, first FROM chunks WHERE host = ? AND first <= ? ORDER BY first DESC"
        found = self._all(f"{query} LIMIT 1", host, moment)
        if tail is not None and tail <= moment and (not found or found[0][1] <= tail):
            return TAIL
        id: int | None = self._one("SELECT min(id) FROM chunks WHERE host = ?", host)
        return found[0][0] if found else id

    def _restore_jobs(self, watch: Watch, block: Block | None, began: float) -> None:
        """Put in the accounts of jobs as they stood when the block began."""
        # Where the tail begins, each job's whole account is still the one from before.
        until = math.inf if block and block.id == TAIL else began
        query = "SELECT account FROM jobs WHERE host = ? AND last < ? ORDER BY last DESC LIMIT ?"
        running = len(block.snapshot(0).jobs) if block else 0
        found = self._all(query, watch.host, until, FINISHED_JOBS_KEPT + running)
        if block and block.id != TAIL:
            found += self._all("SELECT jobs_before FROM chunks WHERE id = ?", block.id)
        for (blob,) in found:
            watch.ledger.jobs.update({each.job.id: each for each in blobs.load_jobs(blob)})

    def _restore_graphs(self, watch: Watch, began: float) -> None:
        """Put in a day of graphs: coarse ones from rollups, and the latest from chunks."""
        values = watch.host, began - _DAY, began
        hours = self._all(
            "SELECT last, traces FROM rollups WHERE host = ? AND last > ? AND last < ? "
            "ORDER BY last",
            *values,
        )
        fine_from = min(hours[-1][0] if hours else began - _DAY, began - _FINE_SECONDS)
        minutes = self._all(
            "SELECT last, traces FROM chunks WHERE host = ?1 AND first > ?2 AND first < ?3 "
            "ORDER BY first DESC LIMIT 200",
            *(watch.host, fine_from, began),
        )
        for _, blob in hours + minutes[::-1]:
            watch.history.absorb(blobs.load_traces(blob))
