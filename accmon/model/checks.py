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


# A check returns None where it does not apply to the machine at all.
Check = Callable[[Snapshot], Result | None]


class Checks(Struct, frozen=True):
    """A vendor's checks, by their public ids."""

    # These need only a snapshot, and so also work on another host or a recording.
    of_snapshot: Mapping[str, Check] = {}
    of_this_machine: Mapping[str, Check] = {}


def gravest(results: list[Result]) -> Result:
    """One result for a check that looked at several things: all that share the worst status."""
    status = min((each.status for each in results), key=GRAVEST_FIRST.index)
    worst = [each for each in results if each.status == status]
    fixes = dict.fromkeys(each.fix for each in worst if each.fix)
    summaries = dict.fromkeys(each.summary for each in worst)
    return Result(status, " ".join(summaries), " ".join(fixes) or None)
