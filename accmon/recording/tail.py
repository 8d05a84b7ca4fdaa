"""A host's rows in `tail`: lines of whole snapshots, of which the very first is the lead."""

import math
import sqlite3
import zlib
from collections.abc import Sequence

from msgspec.structs import replace

from accmon.model.snapshot import Snapshot, status_snapshot
from accmon.model.times import instant
from accmon.model.wire import decode, encode
from accmon.recording import blobs
from accmon.recording.damage import Damage


def dump(previous: Snapshot | None, snapshots: Sequence[Snapshot], is_first: bool) -> bytes:
    """A line each. The tail's first row starts with its lead, or with a blank line for none."""
    lead = [encode(previous) if previous else ""] if is_first else []
    return zlib.compress("\n".join([*lead, *map(encode, snapshots)]).encode(), 1)


class TailReader:
    """Takes the rows in order."""

    def __init__(self, damage: Damage) -> None:
        self.lead: Snapshot | None = None
        self._damage = damage
        self._last: Snapshot | None = None
        self._is_first = True

    def read(self, blob: bytes) -> list[Snapshot]:
        is_first, self._is_first = self._is_first, False
        with self._damage.skipped("tail"):
            lines = blobs.inflate(blob).split(b"\n")
            snapshots = list(map(decode, filter(None, lines)))
            self._last = snapshots[-1]
            if is_first and lines[0]:
                self.lead = snapshots.pop(0)
            return snapshots
        last, self._last = self._last, None
        return [_break_after(last)] if last else []


def take_start(
    db: sqlite3.Connection, host: str, enough: int, damage: Damage
) -> tuple[Snapshot | None, list[Snapshot], float]:
    """The lead, the first snapshots, and the id of the row that is to be first, or infinity."""
    reader, id = TailReader(damage), -math.inf
    snapshots: list[Snapshot] = []
    following = "SELECT id, snapshots FROM tail WHERE host = ? AND id > ? ORDER BY id LIMIT 1"
    while rows := db.execute(following, (host, id)).fetchall():
        id, more = rows[0][0], reader.read(rows[0][1])
        if len(snapshots) >= enough and more:
            with_lead = dump(snapshots[-1], more, is_first=True)
            db.execute("UPDATE tail SET snapshots = ? WHERE id = ?", (with_lead, id))
            return reader.lead, snapshots, id
        snapshots += more
    return reader.lead, snapshots, math.inf


def _break_after(last: Snapshot) -> Snapshot:
    """A row is so short that its time would otherwise count as watched."""
    detail = "The recording is damaged here."
    status = status_snapshot(last.host.name, "failed", detail, last.interval_seconds)
    return replace(status, time=instant(last.timestamp + 0.002), simulated=last.simulated)
