"""What a check returns."""

from typing import NamedTuple

from accmon.model.checks import Status


class Finding(NamedTuple):
    """The field names are the keys of `doctor --json`."""

    id: str
    status: Status
    summary: str
    fix: str | None


def alarms(findings: list[Finding]) -> int:
    return sum(finding.status in ("warn", "fail") for finding in findings)
