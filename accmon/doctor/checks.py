"""The list of checks, and how they are run. The ids are public."""

import os
import re
from collections.abc import Callable, Iterable
from functools import cache, partial

from accmon import log, system
from accmon.doctor import devices, host
from accmon.doctor.findings import Finding
from accmon.model.checks import GRAVEST_FIRST, Checks, Result, gravest
from accmon.model.snapshot import Snapshot
from accmon.model.text import clean
from accmon.system import tasks
from accmon.vendors import VENDORS

_GENERIC = Checks(
    of_snapshot={
        "driver": devices.driver,
        "devices": devices.devices,
        "ecc": devices.ecc,
        "memory-repair": devices.memory_repair,
        "slowdown": devices.slowdown,
        "pcie": devices.pcie,
        "shm": host.shm,
        "boinc": host.boinc,
    },
    of_process={"process-shm": host.process_shm},
)

# An id, and a check that has its arguments.
_Call = tuple[str, Callable[[], Result | None]]


@cache
def _all_checks() -> list[Checks]:
    return [_GENERIC, *(vendor.load_checks() for vendor in VENDORS)]


def of_snapshot(snapshot: Snapshot) -> list[Finding]:
    return _joined(
        (id, _attempt(id, partial(check, snapshot)))
        for checks in _all_checks()
        for id, check in checks.of_snapshot.items()
    )


def of_this_machine(snapshot: Snapshot, pids: Iterable[int] = ()) -> list[Finding]:
    findings = _run_with_deadline(
        [
            (id, partial(check, snapshot))
            for checks in _all_checks()
            for id, check in checks.of_this_machine.items()
        ]
    )
    for pid in pids:
        findings += _of_process(snapshot, pid)
    return findings


def _of_process(snapshot: Snapshot, pid: int) -> list[Finding]:
    absence = _run_with_deadline([("process-libraries", partial(_absence, pid))])
    return absence or _run_with_deadline(
        [
            (id, partial(check, snapshot, pid))
            for checks in _all_checks()
            for id, check in checks.of_process.items()
        ]
    )


def _absence(pid: int) -> Result | None:
    if system.stat(pid):
        return None
    if system.is_hidden(pid):
        return Result("skip", f"Process {pid} is hidden from this user.", "Run accmon as its user.")
    return Result("fail", f"There is no process {pid} here.", "Take the pid from `accmon --once`.")


def _run_with_deadline(calls: list[_Call]) -> list[Finding]:
    """A dead network mount, or a process that is stuck, can block a read for good."""
    running = [tasks.Task(id, partial(_attempt, id, check)) for id, check in calls]
    tasks.run_all(running)
    late = Result("skip", "This could not be checked: a file that it reads did not answer in time.")
    outcomes = ((task.name, task.outcome) for task in running)
    return _joined((id, late if isinstance(each, tasks.Failed) else each) for id, each in outcomes)


def _attempt(id: str, check: Callable[[], Result | None]) -> Result | None:
    try:
        return check()
    except OSError as error:
        log.exception(f"the check {id}", error)
        reason = error.strerror or str(error)
        where = f"{error.filename}: " if error.filename else ""
        return Result("skip", f"This could not be checked: {where}{reason}.")
    except Exception as error:
        log.exception(f"the check {id}", error)
        return Result(
            "warn",
            f"This check crashed ({type(error).__name__}), so a fault may have gone unseen.",
            "Run it again with ACCMON_LOG=FILE, and report the bug with that file.",
        )


def _joined(results: Iterable[tuple[str, Result | None]]) -> list[Finding]:
    by_id: dict[str, list[Result]] = {}
    for id, result in results:
        if result:
            by_id.setdefault(id, []).append(result)
    return [_finding(id, gravest(each)) for id, each in by_id.items()]


def _finding(id: str, result: Result) -> Finding:
    fix = result.fix and _safe_to_paste(result.fix)
    return Finding(id, result.status, _safe_to_paste(result.summary), fix)


def _safe_to_paste(text: str) -> str:
    """Home directories carry user names."""
    home = os.path.expanduser("~")
    text = text.replace(f"{home}/", "~/") if len(home) > 1 else text
    return "\n".join(map(clean, re.sub(r"(?<![\w/])/home/[^/\s]+", "/home/USER", text).split("\n")))


def gravest_first(findings: list[Finding]) -> list[Finding]:
    return sorted(findings, key=lambda finding: GRAVEST_FIRST.index(finding.status))
