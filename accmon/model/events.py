"""An event, and its kinds. The kinds' names are public."""

from typing import NamedTuple

from accmon.model.snapshot import FINDING_KINDS, Job

# A recording has each job's times and findings in its accounts, and need not list them again.
RECORDED_KINDS = frozenset({"hot", "throttle", "xid", "state", "gap"})
KINDS = ("job_started", "job_ended", "device_free", *sorted(RECORDED_KINDS), *FINDING_KINDS)


class Event(NamedTuple):
    time: float
    host: str
    device: str | None
    kind: str
    text: str
    job: Job | None = None
    # A power cap, at which a healthy job runs. Reports list these, and nothing else does.
    is_routine: bool = False
