"""What one of the doctor's checks returns."""

from collections.abc import Callable, Mapping
from typing import Literal

from msgspec import Struct

from accmon.model.snapshot import Snapshot

Status = Literal["fail", "warn", "note", "skip", "pass"]
GRAVEST_FIRST: tuple[Status, ...] = ("fail", "warn", "note", "skip", "pass")


class Result(Struct, frozen=True):
    status: Status
    # What was seen, and why it matters.
    summary: str
    fix: str | None = None


# A check returns None where it does not apply to the machine at all. One that raises OSError is
# reported as not made, with the reason.
Check = Callable[[Snapshot], Result | None]
ProcessCheck = Callable[[Snapshot, int], Result | None]


class Checks(Struct, frozen=True):
    """Checks by their public ids. The results of several vendors for one id are joined."""

    # These need only a snapshot, and so also work on another host or a recording.
    of_snapshot: Mapping[str, Check] = {}
    of_this_machine: Mapping[str, Check] = {}
    of_process: Mapping[str, ProcessCheck] = {}


def gravest(results: list[Result]) -> Result:
    """One result for a check that looked at several things. Beside trouble, passes are left out."""
    ordered = sorted(results, key=lambda each: GRAVEST_FIRST.index(each.status))
    status = ordered[0].status
    told = [each for each in ordered if each.status != "pass" or status in ("skip", "pass")]
    fixes = dict.fromkeys(each.fix for each in told if each.fix)
    summaries = dict.fromkeys(each.summary for each in told)
    return Result(status, " ".join(summaries), " ".join(fixes) or None)
