"""How a job ended, from its fields."""

from typing import Literal, NamedTuple

from accmon.model.snapshot import Job
from accmon.model.text import clean

# BOINC's statuses for a task that its volunteer or its project has aborted.
_BOINC_ABORTED = {202: "by its project", 203: "by its user"}


class Outcome(NamedTuple):
    kind: Literal["succeeded", "failed", "killed", "cancelled", "unknown"]
    # Safe for a terminal, such as "failed (exit 1)" or "killed (SIGKILL)".
    words: str

    @property
    def is_failure(self) -> bool:
        return self.kind in ("failed", "killed")


def outcome_of(job: Job) -> Outcome:
    """Of a job that is not `finished`, or whose status nobody saw, it is unknown.

    A failure's likely cause, where there is evidence of one, is the job's `detail`.
    """
    status, signal = job.exit_status, job.exit_signal and clean(job.exit_signal)
    if job.state != "finished" or (status is None and not signal):
        return Outcome("unknown", "ended")
    if status is None:
        return Outcome("cancelled", "cancelled")
    if signal == "SIGINT":
        return Outcome("cancelled", "cancelled (Ctrl-C)")
    if signal:
        return Outcome("killed", f"killed ({signal})")
    if job.kind == "boinc" and status in _BOINC_ABORTED:
        return Outcome("cancelled", f"cancelled ({_BOINC_ABORTED[status]})")
    if status:
        return Outcome("failed", f"failed (exit {status})")
    return Outcome("succeeded", "exit 0")
