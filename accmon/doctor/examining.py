"""Examines one host: waits for a snapshot of it, and runs every check within the time allowed."""

import os
import shutil
import time
from collections.abc import Callable, Mapping
from contextlib import closing
from functools import cache, partial
from importlib import import_module
from typing import TypeVar

from accmon import log, system
from accmon.accounts.hosts import Fleet
from accmon.doctor import common_checks, frameworks, report
from accmon.doctor.environments import FRAMEWORKS, python_in
from accmon.doctor.report import DoctorReport
from accmon.doctor.results import CheckRequest, Checks, Observation, Outcome, Result, about
from accmon.errors import UsageError
from accmon.model.filters import Filters
from accmon.model.snapshot import Snapshot, status_snapshot
from accmon.output import topology
from accmon.output.wording import why_none_listed
from accmon.sources.base import Source
from accmon.system import tasks
from accmon.vendors import VENDORS
from accmon.vendors.base import Vendor

# With the checks' own patience, these keep the whole command within 10 s on a hung driver.
_STARTUP_SECONDS = 5.0
_SNAPSHOT_SECONDS = 7.0
_TRIALS_END_SECONDS = 8.0
_LEAST_TRIAL_SECONDS = 1.5
# For a trial to end its program and report, once its deadline has passed.
_TRIAL_GRACE_SECONDS = 0.5

_Check = TypeVar("_Check")
_Task = tasks.Task[list[Result]]


def examine(
    open_source: Callable[..., Source],
    filters: Filters,
    python: str | None,
    warn: Callable[[str], None],
) -> DoctorReport:
    """`open_source` takes Settings' keys. The pids of `filters` are examined, and hide nothing."""
    python = python and _interpreter(python)
    deadline = time.monotonic() + _TRIALS_END_SECONDS + seconds_for_frameworks(python)
    with closing(open_source(interval=0.1, startup_limit=_STARTUP_SECONDS)) as source:
        whole = _first_full_snapshot(source)
    snapshot = filters._replace(pids=()).apply(whole)
    if whole.devices and not snapshot.devices:
        raise UsageError(why_none_listed(whole, filters))
    if whole.devices and filters.unmatched(whole):
        warn(why_none_listed(whole, filters))
    observations = observe_snapshot(snapshot)
    if not source.is_local:
        return report.build(snapshot, observations, report.Surroundings())
    request = CheckRequest(
        deadline=max(deadline, time.monotonic() + _LEAST_TRIAL_SECONDS),
        devices=tuple(device.id for device in snapshot.devices),
        pids=filters.pids,
        python=python,
        may_try=True,
        may_wake=bool(python),
    )
    observations += observe_machine(whole, request)
    return report.build(snapshot, observations, report.here())


def seconds_for_frameworks(python: str | None) -> float:
    return len(FRAMEWORKS) * frameworks.SECONDS_EACH if python else 0


def observe_snapshot(snapshot: Snapshot) -> list[Observation]:
    return [
        Observation(id, result)
        for checks in _all_checks()
        for id, check in checks.of_snapshot.items()
        for result in _attempt(id, partial(check, snapshot), snapshot)
    ]


def observe_machine(snapshot: Snapshot, request: CheckRequest) -> list[Observation]:
    """Each check is a task: a dead network mount, or a stuck process, can block a read for good."""

    def task(id: str, check: Callable[[], Outcome]) -> _Task:
        return tasks.Task(id, partial(_attempt, id, check, snapshot))

    trials = [
        task(id, partial(check, snapshot, request))
        for checks in _all_checks()
        for id, check in checks.trials.items()
    ]
    of_machine = [
        task(id, partial(check, snapshot, request))
        for checks in _all_checks()
        for id, check in checks.of_this_machine.items()
    ]
    of_processes = {
        task(id, check): pid for pid in request.pids for id, check in _of_process(snapshot, pid)
    }
    for trial in trials:
        trial.start()
    tasks.run_all([*of_machine, *of_processes])
    for trial in trials:
        trial.wait(request.deadline + _TRIAL_GRACE_SECONDS - time.monotonic())
    return [
        Observation(each.name, result, of_processes.get(each))
        for each in (*trials, *of_machine, *of_processes)
        for result in _results(each, snapshot)
    ]


def is_trial(id: str) -> bool:
    return any(id in checks.trials for checks in _all_checks())


def _first_full_snapshot(source: Source) -> Snapshot:
    """The first snapshot with the topology in it, or else the last one that came in time."""
    fleet = Fleet()
    deadline = time.monotonic() + _SNAPSHOT_SECONDS
    best = status_snapshot(system.host_name(), "failed", "The collector did not answer.", 1)
    while (left := deadline - time.monotonic()) > 0:
        for snapshot in fleet.take(source.receive(left)):
            best = snapshot
            waiting = any(each.state == "ok" and not each.is_read for each in best.devices)
            if best.host.state != "starting" and topology.is_mapped(best) and not waiting:
                return best
    return best


def _interpreter(name: str) -> str:
    """`name` is a path, a command on PATH, or the folder of an environment."""
    name = os.path.expanduser(name)
    if not (path := shutil.which(python_in(name) if os.path.isdir(name) else name)):
        raise UsageError(f"--python: {name} is no program that can be run")
    return os.path.abspath(path)


@cache
def _all_checks() -> list[Checks]:
    everything = [common_checks.CHECKS, *map(_checks_of, VENDORS)]
    return everything if system.IS_LINUX else list(map(_beyond_linux, everything))


def _checks_of(vendor: Vendor) -> Checks:
    try:
        return import_module(vendor.checks).CHECKS if vendor.checks else Checks()
    except Exception as error:
        log.exception(f"loading the checks of {vendor.name}", error)
        # Reported each time, as any check that crashes is.
        return Checks(of_snapshot={"driver": partial(_raise, error)})


def _raise(error: Exception, snapshot: Snapshot) -> None:
    raise error.with_traceback(None)


def _beyond_linux(checks: Checks) -> Checks:
    """A check that reads Linux's files says that it was not made, unless a snapshot serves too."""
    judged = {*common_checks.CHECKS.of_snapshot, *checks.of_snapshot}

    def kept(by_id: Mapping[str, _Check]) -> dict[str, _Check | Callable[..., Outcome]]:
        return {
            id: check if id in checks.portable else _only_on_linux
            for id, check in by_id.items()
            if checks.portable and (id in checks.portable or id not in judged)
        }

    return Checks(
        checks.of_snapshot,
        kept(checks.of_this_machine),
        kept(checks.of_process),
        kept(checks.trials),
    )


def _only_on_linux(snapshot: Snapshot, _: object) -> Result | None:
    return (
        Result("skip", "Not checked: that can be done only on Linux.") if snapshot.devices else None
    )


def _of_process(snapshot: Snapshot, pid: int) -> list[tuple[str, Callable[[], Outcome]]]:
    if absence := _absence(pid):
        return [("process-libraries", lambda: absence)]
    common, *by_vendor = _all_checks()
    # On a host with AMD's GPUs alone, what the process has of CUDA is beside the point.
    listed = {device.vendor for device in snapshot.devices}
    relevant = (
        c for v, c in zip(VENDORS, by_vendor, strict=True) if not listed or v.name in listed
    )
    return [
        (id, partial(check, snapshot, pid))
        for checks in (common, *relevant)
        for id, check in checks.of_process.items()
    ]


def _absence(pid: int) -> Result | None:
    if system.stat(pid):
        return None
    if system.is_hidden(pid):
        return Result("skip", f"Process {pid} is hidden from this user.", "Run accmon as its user.")
    return Result("fail", f"There is no process {pid} here.", "Take the pid from `accmon --once`.")


def _results(task: _Task, snapshot: Snapshot) -> list[Result]:
    if not isinstance(outcome := task.outcome, tasks.Failed):
        return outcome
    summary = f"The check {task.name} was not made, since a file did not answer in time."
    return [about(snapshot.devices, Result("skip", summary, effect="unknown"))]


def _attempt(id: str, check: Callable[[], Outcome], snapshot: Snapshot) -> list[Result]:
    results = []
    try:
        outcome = check()
        # One by one, so that those before an error are kept.
        for result in [outcome] if isinstance(outcome, Result) else outcome or ():
            results.append(result)
    except OSError as error:
        log.exception(f"the check {id}", error)
        where = f"{error.filename}: " if error.filename else ""
        summary = f"Not checked: {where}{error.strerror or error}."
        # The user's frameworks and CUDA's start are what the answer is about.
        skip = Result("skip", summary, effect="unknown" if is_trial(id) else None)
        results.append(about(snapshot.devices, skip))
    except Exception as error:
        log.exception(f"the check {id}", error)
        crash = Result(
            "warn",
            f"The check {id} crashed ({type(error).__name__}), so a fault may have gone unseen.",
            "Run it again with ACCMON_LOG=FILE, and report the bug with that file.",
            "unknown",
        )
        results.append(about(snapshot.devices, crash))
    return results
