"""What the default recording adds to a live source: a past, and findings."""

import math
import os
import time
from collections.abc import Callable
from contextlib import closing

from accmon import log, system
from accmon.accounts.watch import Watch
from accmon.errors import Failure
from accmon.model.snapshot import LONGEST_INTERVAL, overdue_after
from accmon.recording.location import default_path

# A recorder writes what it has every 4 s.
_UNWRITTEN_SECONDS = 5.0
# Our own first snapshot may have been taken already, and has to come after the recorded ones.
_HEAD_START_SECONDS = 2.0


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


def running_recorders_past(warn: Callable[[str], None]) -> list[Watch]:
    """This host's verdicts and findings so far, if a recorder is running."""
    if not os.path.isfile(path := default_path()):
        return []
    from accmon.recording.opening import open_recording

    host, now = system.host_name(), time.time()
    try:
        with closing(open_recording(path, log.note, log.note)) as recording:
            if host not in recording.hosts() or not (span := recording.span(host)):
                return []
            if now - span[1] > overdue_after(LONGEST_INTERVAL):
                return []
            watch, *_ = recording.watch_at(host, now - _HEAD_START_SECONDS, with_history=False)
    except Failure as failure:
        warn(f"no findings: {failure}")
        return []
    last = watch.latest
    if (
        last
        and not last.simulated
        and now - last.timestamp <= last.overdue_after + _UNWRITTEN_SECONDS
    ):
        watch.as_background()
        return [watch]
    return []
