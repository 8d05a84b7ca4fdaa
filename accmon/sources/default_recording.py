"""What the default recording adds to a live source: a past, and findings."""

import math
import os
import time
from collections.abc import Callable
from contextlib import closing

from msgspec.structs import replace

from accmon import log
from accmon.accounts.watch import Watch
from accmon.errors import Failure
from accmon.model.snapshot import LONGEST_INTERVAL, Snapshot, overdue_after
from accmon.recording.location import default_path

# A recorder writes what it has every 4 s.
_UNWRITTEN_SECONDS = 5.0


def recorded_past(hosts: tuple[str, ...], warn: Callable[[str], None]) -> list[Watch]:
    """Graphs and finished jobs from the default recording. A bad one is no reason to fail."""
    if not os.path.isfile(path := default_path()):
        return []
    # Most machines have no recording, and are spared the import of SQLite.
    from accmon.recording.opening import open_recording

    watches = []
    try:
        with closing(open_recording(path, warn, log.note)) as recording:
            for host in set(hosts) & set(recording.hosts()):
                watch, *_ = recording.watch_at(host, math.inf)
                if not watch.ledger.simulated:
                    watch.as_background()
                    watches.append(watch)
    except Exception as error:
        log.exception("reading the default recording", error)
        warn(f"No history: {error if isinstance(error, Failure) else f'{path} cannot be read'}")
    return watches


def with_recorded_findings(snapshot: Snapshot, warn: Callable[[str], None]) -> Snapshot:
    """Findings take minutes of watching, which only a recorder that is running has done."""
    if not snapshot.jobs or not os.path.isfile(path := default_path()):
        return snapshot
    from accmon.recording.opening import open_recording

    host = snapshot.host.name
    try:
        with closing(open_recording(path, log.note, log.note)) as recording:
            if host not in recording.hosts() or not (span := recording.span(host)):
                return snapshot
            if snapshot.timestamp - span[1] > overdue_after(LONGEST_INTERVAL):
                return snapshot
            last = recording.watch_at(host, time.time())[0].latest
    except Failure as failure:
        warn(f"no findings: {failure}")
        return snapshot
    if not last or snapshot.timestamp - last.timestamp > last.overdue_after + _UNWRITTEN_SECONDS:
        return snapshot
    found = {job.id: job.findings for job in last.jobs}
    jobs = (replace(job, findings=found.get(job.id, ())) for job in snapshot.jobs)
    return replace(snapshot, jobs=tuple(jobs))
