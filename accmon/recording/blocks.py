"""A chunk's or the tail's snapshots, decoded as they are needed."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from accmon.accounts.findings.evidence import Evidence
from accmon.accounts.ledger import Ledger
from accmon.model.snapshot import Snapshot
from accmon.model.times import epoch
from accmon.model.wire import JsonObject, to_snapshot
from accmon.recording import blobs
from accmon.recording.database import TAIL


def _decoded(row: Snapshot | JsonObject) -> Snapshot:
    return row if isinstance(row, Snapshot) else to_snapshot(row)


class Block(NamedTuple):
    id: int
    lead: Snapshot | JsonObject | None
    rows: Sequence[Snapshot | JsonObject]
    times: list[float]

    def snapshot(self, position: int) -> Snapshot:
        return _decoded(self.rows[position])

    def before(self, position: int) -> Snapshot | None:
        row = self.rows[position - 1] if position else self.lead
        return _decoded(row) if row else None

    def fold(
        self, evidence: dict[str, Evidence], since: float = -math.inf, until: float = math.inf
    ) -> Ledger:
        """The accounts between those times. `evidence` is from before the block, and is used up."""
        wanted = [position for position, time in enumerate(self.times) if since <= time <= until]
        if not wanted:
            return Ledger(None, evidence)
        earlier = Ledger(self.before(0), evidence)
        for position in range(wanted[0]):
            earlier.add(self.snapshot(position))
        ledger = Ledger(earlier.previous, earlier.evidence)
        for position in wanted:
            ledger.add(self.snapshot(position))
        return ledger


def chunk_block(id: int, blob: bytes) -> Block:
    lead, rows = blobs.load_raw_snapshots(blob)
    return Block(id, lead, rows, [epoch(row["time"]) for row in rows])


def tail_block(parts: list[bytes]) -> Block:
    lead, rows = blobs.load_tail(parts)
    return Block(TAIL, lead, rows, [row.timestamp for row in rows])
