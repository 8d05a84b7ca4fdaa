"""What a check returns."""

from typing import Literal, NamedTuple

Status = Literal["fail", "warn", "note", "skip", "pass"]
GRAVEST_FIRST: tuple[Status, ...] = ("fail", "warn", "note", "skip", "pass")


class Result(NamedTuple):
    status: Status
    # What was seen, and why it matters.
    summary: str
    fix: str | None = None


class Finding(NamedTuple):
    """The field names are the keys of `doctor --json`."""

    id: str
    status: Status
    summary: str
    fix: str | None


def gravest(results: list[Result]) -> Result:
    """One result for a check that looked at several things: all that share the worst status."""
    status = min((each.status for each in results), key=GRAVEST_FIRST.index)
    worst = [each for each in results if each.status == status]
    fixes = dict.fromkeys(each.fix for each in worst if each.fix)
    summaries = dict.fromkeys(each.summary for each in worst)
    return Result(status, " ".join(summaries), " ".join(fixes) or None)


def alarms(findings: list[Finding]) -> int:
    return sum(finding.status in ("warn", "fail") for finding in findings)
