"""Keeps a waiter off a device in the gap between two trials of a sweep that does not queue."""

import math
import time
from collections.abc import Collection

from accmon import log
from accmon.accounts.utilization import CLEAR_WORK_PERCENT
from accmon.run.pool import Pool
from accmon.system import remembered

# A device that an unqueued job has left must stay free for this long.
_LONGEST_GAP_SECONDS = 5.0
# A driver may list a claim's processes for a moment after the claim's end.
_LISTED_LATE_SECONDS = 2.0


class Gaps:
    def __init__(self) -> None:
        # By device id: the unqueued jobs last seen there, when they left, and its last claim.
        self._jobs: dict[str, set[str | None]] = {}
        self._left_at: dict[str, float] = {}
        self._claimed_at: dict[str, float] = {}
        self._stream: str | None = None

    def devices_in_gap(self, pool: Pool, claimed: Collection[str]) -> set[str]:
        """The ids of the devices that may be between two trials. Call it at every poll."""
        now = pool.snapshot.timestamp
        if self._stream is None:
            # A first snapshot looks back, and so shows a gap that began before we came.
            peaks = {each.id: each.utilization_peak_percent or 0 for each in pool.eligible}
            worked = {id for id in peaks if peaks[id] > CLEAR_WORK_PERCENT} - pool.not_now.keys()
            self._jobs = {id: {None} for id in worked - _just_released()} if worked else {}
        if pool.snapshot.stream != self._stream:
            # Another trial may have come and gone while we did not look.
            self._stream, self._left_at = pool.snapshot.stream, {}
        for id in claimed:
            self._claimed_at[id] = time.time()
            # Whoever has claimed it has waited for those jobs, on their other devices too.
            if ended := self._jobs.pop(id, None):
                self._jobs = {id: jobs for id, jobs in self._jobs.items() if not jobs <= ended}
        for device in pool.eligible:
            id = device.id
            if id not in pool.not_now:
                self._left_at.setdefault(id, now)
            elif now > self._claimed_at.get(id, -math.inf) + _LISTED_LATE_SECONDS:
                jobs = {row.job for row in pool.work_on(device)}
                if jobs or device.hidden_processes:
                    self._jobs[id] = jobs or {None}
                    self._left_at.pop(id, None)
        self._jobs = {
            id: jobs
            for id, jobs in self._jobs.items()
            if now - self._left_at.get(id, now) < _LONGEST_GAP_SECONDS
        }
        return set(self._jobs)


def _just_released() -> set[str]:
    """The devices that our own user's runs have just left, as in a loop of one after another."""
    try:
        runs = remembered.runs()
    except OSError as error:
        log.exception("reading the remembered runs", error)
        return set()
    since = time.time() - _LONGEST_GAP_SECONDS
    return {id for run in runs if run.ended > since for id in run.job.assigned_devices or ()}
