"""Format 1's chunks have no findings or device-seconds, so their snapshots are folded again."""

import sqlite3
from collections.abc import Callable, Iterator

from accmon.accounts.findings.evidence import Evidence
from accmon.accounts.ledger import Ledger
from accmon.recording import blobs, chunks, database
from accmon.recording.blocks import Block, chunk_block
from accmon.recording.damage import Damage
from accmon.recording.database import TAIL

# Any pattern is found within this time.
_LEAD_IN_SECONDS = 15 * 60
_MOST_REMEMBERED = 256
# These take up to a minute to fold again, and a week's would take half an hour.
MOST_SNAPSHOTS = 20_000


class OldChunks:
    def __init__(self, db: sqlite3.Connection, damage: Damage) -> None:
        self._db, self._damage = db, damage
        # The evidence after chunks that were folded lately, so that a nearby seek is quick.
        self._evidence_after: dict[int, bytes] = {}

    def end(self, host: str) -> int:
        """The host's blocks with a lower id than this are in format 1."""
        if database.version_of(self._db) == 1:
            return TAIL + 1
        query = "SELECT min(chunk) FROM evidence WHERE host = ? AND chunk BETWEEN 1 AND ?"
        return int(self._db.execute(query, (host, TAIL)).fetchone()[0] or 0)

    def snapshot_count(self, host: str, since: float, until: float) -> int:
        query = (
            "SELECT total(count) FROM chunks INDEXED BY chunks_by_time "
            "WHERE host = ? AND last >= ? AND first <= ? AND id < ?"
        )
        return int(self._db.execute(query, (host, since, until, self.end(host))).fetchone()[0])

    def _ids(self, host: str, end: int, since: float, until: float) -> list[int]:
        query = (
            "SELECT id FROM chunks INDEXED BY chunks_by_time "
            "WHERE host = ? AND last >= ? AND first <= ? AND id < ? ORDER BY id"
        )
        return [id for (id,) in self._db.execute(query, (host, since, until, end)).fetchall()]

    def _blocks(self, ids: list[int]) -> Iterator[tuple[Block | None, bytes]]:
        """With their ledgers. A query each, so that a recorder can write, or delete, in between."""
        for id in ids:
            query = "SELECT snapshots, ledger FROM chunks WHERE id = ?"
            for blob, ledger in self._db.execute(query, (id,)).fetchall():
                block = None
                with self._damage.skipped("chunks"):
                    block = chunk_block(id, blob)
                yield block, ledger

    def evidence_before(self, host: str, id: int, began: float) -> dict[str, Evidence]:
        """For the block with that id, which began then."""
        ids = self._ids(host, id, began - _LEAD_IN_SECONDS, began)
        evidence: dict[str, Evidence] = {}
        if known := [each for each in ids if each in self._evidence_after]:
            evidence = blobs.load_evidence(self._evidence_after[known[-1]])
            ids = [each for each in ids if each > known[-1]]
        for block, _ in self._blocks(ids):
            evidence = block.fold(evidence).evidence if block else {}
        if ids:
            self._remember(ids[-1], evidence)
        return evidence

    def _remember(self, id: int, evidence: dict[str, Evidence]) -> None:
        self._evidence_after[id] = blobs.dump_evidence(evidence)
        if len(self._evidence_after) > _MOST_REMEMBERED:
            del self._evidence_after[next(iter(self._evidence_after))]

    def ledger(
        self, host: str, end: int, since: float, until: float, progress: Callable[[float], None]
    ) -> Ledger:
        """The accounts of the chunks before `end`. `progress` is given the share that is done."""
        total, ids = Ledger(), self._ids(host, end, since, until)
        evidence = None
        for done, (block, stored) in enumerate(self._blocks(ids)):
            progress(done / len(ids))
            if block is None:
                continue
            if evidence is None:
                evidence = self.evidence_before(host, block.id, block.times[0])
            part = block.fold(evidence, since, until)
            evidence = part.evidence
            if since <= block.times[0] and block.times[-1] <= until:
                with self._damage.skipped("chunks"):
                    part = _completed(blobs.load_ledger(stored), part)
            total.merge(part)
            if block.id == ids[-1] and block.times[-1] <= until:
                self._remember(block.id, evidence)
        return total


def _completed(stored: Ledger, folded: Ledger) -> Ledger:
    """The figures that the recording has always given stay exactly as they are."""
    for id in stored.jobs.keys() & folded.jobs.keys():
        old, new = stored.jobs[id], folded.jobs[id]
        old.device_time, old.peak_celsius = new.device_time, new.peak_celsius
        old.findings = new.findings
    for id in stored.devices.keys() & folded.devices.keys():
        stored.devices[id].peak_celsius = folded.devices[id].peak_celsius
    return stored


def upgrade(db: sqlite3.Connection, damage: Damage) -> None:
    """To format 2, in one transaction. The old chunks stay as they are, and join no new rollup."""
    old, carried, ends = OldChunks(db, damage), [], chunks.last_times(db)
    for host in ends.keys() | chunks.hosts_in(db, "tail"):
        evidence = old.evidence_before(host, TAIL, ends[host]) if host in ends else {}
        carried.append((host, TAIL, blobs.dump_evidence(evidence)))
    with database.transaction(db, "IMMEDIATE"):
        db.execute(database.EVIDENCE_TABLE)
        db.executemany("INSERT INTO evidence VALUES (?, ?, ?)", carried)
        db.execute("UPDATE chunks SET rollup = 0 WHERE rollup IS NULL")
        db.execute("PRAGMA user_version = 2")
