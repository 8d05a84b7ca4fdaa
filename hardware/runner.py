"""Runs one check, and goes on whatever becomes of it."""

import traceback
from collections.abc import Callable, Iterator

from hardware.commands import CommandError
from hardware.findings import Finding, Skip, skipped
from hardware.nvidia.rig import Rig

Check = Callable[[Rig], Iterator[Finding]]


class Stopped(BaseException):
    """The whole run must end: it was interrupted, or is out of time."""


def run_check(rig: Rig, name: str, check: Check) -> None:
    rig.report.begin_section(name)
    rig.neighbours.begin_check()
    findings: list[Finding] = []
    try:
        # What the check yields before it raises is kept.
        findings.extend(check(rig))
    except Skip as reason:
        findings.append(skipped("", str(reason)))
    except CommandError as error:
        findings.append(Finding("", "fail", str(error)))
    except Exception as error:
        findings.append(Finding("", "fail", f"the check broke: {error!r}"))
        rig.report.record("traceback", traceback.format_exc())
    neighbour = rig.neighbours.end_check()
    for finding in findings:
        full_name = f"{name}.{finding.name}" if finding.name else name
        if neighbour and finding.needs_gpu_alone:
            rig.report.add(skipped(full_name, f"{neighbour} (not judged: {finding.text})"))
        else:
            rig.report.add(Finding(full_name, finding.status, finding.text))
