"""A stretch of a recording as a row of short accounts, to draw graphs of means from."""

from collections.abc import Iterator

from accmon.accounts.ledger import Ledger
from accmon.recording import blobs, database
from accmon.recording.reader import Recording

# Times are whole milliseconds, so a bound moved by this much passes one snapshot at most.
MARGIN = 0.0004

_INSIDE = "host = ?1 AND first >= ?2 AND last <= ?3"
_SHORT_ROLLUPS = f"FROM rollups WHERE {_INSIDE} AND last - first <= ?4"
_STORED = f"""
SELECT first, last, ledger {_SHORT_ROLLUPS} UNION ALL
SELECT first, last, ledger FROM chunks
WHERE {_INSIDE} AND (rollup IS NULL OR rollup NOT IN (SELECT id {_SHORT_ROLLUPS}))
ORDER BY first
"""


def pieces(
    recording: Recording, host: str, since: float, until: float, longest: float
) -> Iterator[Ledger]:
    """In order of time. A rollup that spans more than `longest` seconds gives way to its chunks."""
    with database.explained(recording.path):
        rows = recording._all(_STORED, host, since, until, longest)
        if rows:
            yield recording.ledger(host, since, rows[0][0] - MARGIN)
            yield from (blobs.load_ledger(blob) for _, _, blob in rows)
            since = max(last for _, last, _ in rows) + MARGIN
        yield recording.ledger(host, since, until)
