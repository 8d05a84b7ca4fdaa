"""A chunk's or the tail's snapshots, decoded as they are needed."""

import math
import zlib
from collections.abc import Sequence
from itertools import chain
from typing import NamedTuple

from accmon.accounts.findings.evidence import Evidence
from accmon.accounts.host_accounts import HostAccounts
from accmon.model.snapshot import Snapshot
from accmon.model.times import epoch
from accmon.model.wire import JsonObject, decode, encode, to_snapshot
from accmon.recording import blobs
from accmon.recording.damage import Damage
from accmon.recording.database import TAIL
from accmon.recording.tail import TailReader

# A reader's lock can let the tail grow for hours. The rest of it is held compressed.
_MOST_DECODED = 300

Row = Snapshot | JsonObject | bytes


def _decoded(row: Row) -> Snapshot:
    if isinstance(row, bytes):
        return decode(zlib.decompress(row))
    return row if isinstance(row, Snapshot) else to_snapshot(row)


class Block(NamedTuple):
    id: int
    lead: Snapshot | JsonObject | None
    rows: Sequence[Row]
    times: list[float]

    def snapshot(self, position: int) -> Snapshot:
        return _decoded(self.rows[position])

    def before(self, position: int) -> Snapshot | None:
        row = self.rows[position - 1] if position else self.lead
        return _decoded(row) if row else None

    def fold(
        self, evidence: dict[str, Evidence], since: float = -math.inf, until: float = math.inf
    ) -> HostAccounts:
        """The accounts between those times. `evidence` is from before the block, and is used up."""
        wanted = [position for position, time in enumerate(self.times) if since <= time <= until]
        if not wanted:
            return HostAccounts(None, evidence)
        earlier = HostAccounts(self.before(0), evidence)
        for position in range(wanted[0]):
            earlier.account_for(self.snapshot(position))
        accounts = HostAccounts(earlier.previous, earlier.evidence)
        for position in wanted:
            accounts.account_for(self.snapshot(position))
        return accounts


def chunk_block(id: int, blob: bytes) -> Block:
    lead, rows = blobs.load_raw_snapshots(blob)
    if not rows:
        raise ValueError("a chunk is empty")
    return Block(id, lead, rows, [epoch(row["time"]) for row in rows])


def tail_block(parts: list[bytes], damage: Damage) -> Block:
    reader, times = TailReader(damage), []
    rows: list[Row] = []
    for snapshot in chain.from_iterable(map(reader.read, parts)):
        is_kept = len(rows) < _MOST_DECODED
        rows.append(snapshot if is_kept else zlib.compress(encode(snapshot).encode(), 1))
        times.append(snapshot.timestamp)
    return Block(TAIL, reader.lead, rows, times)
