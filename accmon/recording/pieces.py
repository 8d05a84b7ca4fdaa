"""A stretch of a recording as a row of short accounts, to draw graphs of means from."""

from collections.abc import Callable, Iterator

from accmon.accounts.host_accounts import HostAccounts
from accmon.recording import database
from accmon.recording.reader import Recording

# Times are whole milliseconds, so a bound moved by this much passes one snapshot at most.
MARGIN = 0.0004

# From a rollup's first and last times, to whether its chunks are wanted in its place.
NeedsDetail = Callable[[float, float], bool]


def pieces(
    recording: Recording, host: str, since: float, until: float, needs_detail: NeedsDetail
) -> Iterator[HostAccounts]:
    """In order of time. The first and the last may be empty."""
    with database.explained(recording.path):
        rows, start = [], since
        for first, last, blob in recording.stored_ledgers("rollups", host, since, until):
            if first >= start and not needs_detail(first, last):
                rows += recording.stored_ledgers("chunks", host, start, first - MARGIN)
                rows.append((first, last, blob))
                start = last + MARGIN
        rows += recording.stored_ledgers("chunks", host, start, until)
        if rows:
            yield recording.accounts(host, since, rows[0][0] - MARGIN)
            yield from (recording.decoded_ledger(host, *row) for row in rows)
            since = max(last for _, last, _ in rows) + MARGIN
        yield recording.accounts(host, since, until)
