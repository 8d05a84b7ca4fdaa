"""What the default recording adds to a live source: a past, and findings."""

import math
import os
import time
from collections.abc import Callable
from contextlib import closing

from accmon import log, system
from accmon.accounts.hosts import HostState
from accmon.errors import Failure
from accmon.model.snapshot import LONGEST_INTERVAL, overdue_after
from accmon.recording.location import default_path

# A recorder writes what it has every 4 s.
_UNWRITTEN_SECONDS = 5.0
# Our own first snapshot may have been taken already, and has to come after the recorded ones.
_HEAD_START_SECONDS = 2.0


def recorded_past(hosts: tuple[str, ...], warn: Callable[[str], None]) -> list[HostState]:
    """Graphs and finished jobs from the default recording. A bad one is no reason to fail."""
    if not os.path.isfile(path := default_path()):
        return []
    # Most machines have no recording, and are spared the import of SQLite.
    from accmon.recording.opening import open_recording

    host_states = []
    try:
        with closing(open_recording(path, warn, log.note)) as recording:
            for host in set(hosts) & set(recording.hosts()):
                host_state, *_ = recording.state_at(host, math.inf)
                if not host_state.accounts.simulated:
                    host_state.as_background()
                    host_states.append(host_state)
    except Exception as error:
        log.exception("reading the default recording", error)
        warn(f"No history: {error if isinstance(error, Failure) else f'{path} cannot be read'}")
    return host_states


def running_recorders_past(warn: Callable[[str], None]) -> list[HostState]:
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
            host_state, *_ = recording.state_at(host, now - _HEAD_START_SECONDS, with_history=False)
    except Failure as failure:
        warn(f"no findings: {failure}")
        return []
    last = host_state.latest
    if (
        last
        and not last.simulated
        and now - last.timestamp <= last.overdue_after + _UNWRITTEN_SECONDS
    ):
        host_state.as_background()
        return [host_state]
    return []
