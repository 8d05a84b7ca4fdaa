"""Chooses the fewest rollups and chunks that make up a stretch of time, and reads them."""

import sqlite3
from typing import Literal, NamedTuple

from accmon.accounts.findings.evidence import Evidence
from accmon.accounts.host_accounts import HostAccounts
from accmon.recording import blobs, chunks
from accmon.recording.blocks import chunk_block
from accmon.recording.damage import SOUND_TIMES, Damage

_OVERLAP = "last >= ?2 AND first <= ?3"
_INSIDE = "first >= ?2 AND last <= ?3"


class Piece(NamedTuple):
    first_chunk: int
    holds: Literal["rollup", "ledger", "snapshots"]
    id: int
    blob: bytes


class StretchReader:
    def __init__(
        self, db: sqlite3.Connection, damage: Damage, host: str, since: float, until: float
    ) -> None:
        self._db, self._damage = db, damage
        self._host, self._since, self._until = self._bounds = host, since, until
        self._evidence: dict[int, dict[str, Evidence]] = {}

    def evidence_before(self, id: int) -> dict[str, Evidence]:
        return chunks.evidence_before(self._db, self._host, id, self._damage)

    def pieces(self) -> list[Piece]:
        """In order. Call it within a transaction."""
        query = (
            f"SELECT id, {_OVERLAP}, CASE WHEN {_INSIDE} THEN coalesce(ledger, '') END "
            f"FROM rollups WHERE host = ?1 AND {SOUND_TIMES}"
        )
        rollups = {id: rest for id, *rest in self._db.execute(query, self._bounds)}
        query = "SELECT rollup, min(id) FROM chunks WHERE host = ? GROUP BY rollup"
        pieces = []
        for id, first in self._db.execute(query, (self._host,)).fetchall():
            overlaps, blob = rollups.get(id, (True, None))
            # Chunks that have no rollup yet say NULL, and those of a deleted one 0.
            if id and id not in rollups:
                self._damage.note("rollups" if isinstance(id, int) else "chunks")
            if blob is not None:
                pieces.append(Piece(first, "rollup", id, blob))
            elif overlaps and (id is None or isinstance(id, int)):
                pieces += self._chunks_of(id)
        for piece in pieces:
            if piece.holds == "snapshots":
                self._evidence[piece.id] = self.evidence_before(piece.id)
        return sorted(pieces)

    def _chunks_of(self, rollup: int | None) -> list[Piece]:
        # Where a chunk's times are damaged, its snapshots still have theirs.
        is_whole = f"{_INSIDE} AND {SOUND_TIMES}"
        query = (
            f"SELECT id, {is_whole}, CASE WHEN {is_whole} THEN ledger ELSE snapshots END "
            "FROM chunks INDEXED BY chunks_by_rollup WHERE host = ?1 AND rollup IS ?4 "
            f"AND ({_OVERLAP} OR {SOUND_TIMES} IS NOT 1) ORDER BY id"
        )
        rows = self._db.execute(query, (*self._bounds, rollup)).fetchall()
        return [Piece(id, "ledger" if whole else "snapshots", id, blob) for id, whole, blob in rows]

    def ledger_of(self, piece: Piece) -> HostAccounts:
        """Where it is damaged, from what it was made of."""
        with self._damage.skipped("rollups" if piece.holds == "rollup" else "chunks"):
            if piece.holds != "snapshots":
                return blobs.load_accounts(piece.blob)
            evidence = self._evidence.get(piece.id, {})
            return chunk_block(piece.id, piece.blob).fold(evidence, self._since, self._until)
        if piece.holds == "ledger":
            return chunks.folded_again(self._db, piece.id, self._damage)
        total = HostAccounts()
        if piece.holds == "rollup":
            for each in self._chunks_of(piece.id):
                total.merge(self.ledger_of(each))
        return total
