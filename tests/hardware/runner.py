"""Runs one check, and goes on whatever becomes of it."""

import traceback
from collections.abc import Callable, Iterator
from typing import Protocol

from tests.hardware.commands import CommandError
from tests.hardware.findings import Finding, Skip, skipped
from tests.hardware.report import Report


class NeighbourWatch(Protocol):
    def begin_check(self) -> None: ...

    def end_check(self) -> str | None:
        """Why the device cannot be taken to have been the check's alone. None if it was."""


class Stopped(BaseException):
    """The whole run must end: it was interrupted, or is out of time."""


def run_check(
    name: str, check: Callable[[], Iterator[Finding]], report: Report, neighbours: NeighbourWatch
) -> None:
    report.begin_section(name)
    neighbours.begin_check()
    findings: list[Finding] = []
    try:
        # What the check yields before it raises is kept.
        findings.extend(check())
    except Skip as reason:
        findings.append(skipped("", str(reason)))
    except CommandError as error:
        findings.append(Finding("", "fail", str(error)))
    except Exception as error:
        findings.append(Finding("", "fail", f"the check broke: {error!r}"))
        report.record("traceback", traceback.format_exc())
    neighbour = neighbours.end_check()
    for finding in findings:
        full_name = f"{name}.{finding.name}" if finding.name else name
        if neighbour and finding.needs_gpu_alone:
            report.add(skipped(full_name, f"{neighbour} (not judged: {finding.text})"))
        else:
            report.add(Finding(full_name, finding.status, finding.text))
