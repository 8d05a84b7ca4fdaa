"""An event, and its kinds. The kinds' names are public."""

from typing import NamedTuple

from accmon.model.snapshot import Job

FINDING_KINDS = (
    "idle",
    "unused_device",
    "imbalance",
    "starved",
    "stalled",
    "memory_growth",
    "throttled",
    "orphaned",
)
# A recording has each job's times and findings in its accounts, and need not list them again.
RECORDED_KINDS = frozenset({"hot", "throttle", "xid", "state", "gap"})
KINDS = ("job_started", "job_ended", "device_free", *sorted(RECORDED_KINDS), *FINDING_KINDS)

# A healthy job runs at these limits. Reports list them, and nothing else does.
ROUTINE_ENDINGS = tuple(
    f"slowed by its {limit} limit" for limit in ("power", "current", "board", "reliability")
)


class Event(NamedTuple):
    time: float
    host: str
    device: str | None
    kind: str
    text: str
    job: Job | None = None

    @property
    def is_routine(self) -> bool:
        return self.kind == "throttle" and self.text.endswith(ROUTINE_ENDINGS)
