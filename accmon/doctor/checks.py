"""The list of checks, and how they are run. The ids are public."""

import time
from collections.abc import Callable, Iterator, Mapping
from functools import cache, partial
from typing import TypeVar

from msgspec import Struct

from accmon import log, system
from accmon.doctor import devices, holders, host
from accmon.model.checks import Checks, Outcome, Request, Result
from accmon.model.snapshot import Snapshot
from accmon.system import tasks
from accmon.vendors import VENDORS
from accmon.vendors.base import Vendor
from accmon.vendors.judging import about

_GENERIC = Checks(
    of_snapshot={
        "driver": devices.driver,
        "devices": lambda snapshot: devices.devices(snapshot) + holders.full_memory(snapshot),
        "ecc": devices.ecc,
        "memory-repair": devices.memory_repair,
        "slowdown": devices.slowdown,
        "pcie": devices.pcie,
        "shm": host.shm,
        "boinc": host.boinc,
    },
    of_this_machine={"devices": holders.orphans, "unowned-memory": holders.dead_holders},
    of_process={"process-shm": host.process_shm},
    trials={"framework": host.frameworks_without_devices},
    portable=("framework", "unowned-memory"),
)
# For a trial to end its program and report, once its deadline has passed.
_TRIAL_GRACE_SECONDS = 0.5

_Check = TypeVar("_Check")
_Task = tasks.Task[list[Result]]


class Observation(Struct, frozen=True):
    """One result of one check."""

    id: str
    result: Result
    # The process that the check was of, if any.
    pid: int | None = None


@cache
def _all_checks() -> list[Checks]:
    everything = [_GENERIC, *map(_checks_of, VENDORS)]
    return everything if system.IS_LINUX else list(map(_beyond_linux, everything))


def _beyond_linux(checks: Checks) -> Checks:
    """A check that reads Linux's files says that it was not made, unless a snapshot serves too."""
    judged = {*_GENERIC.of_snapshot, *checks.of_snapshot}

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


def _checks_of(vendor: Vendor) -> Checks:
    try:
        return vendor.load_checks()
    except Exception as error:
        log.exception(f"loading the checks of {vendor.name}", error)
        # Reported each time, as any check that crashes is.
        return Checks(of_snapshot={"driver": partial(_raise, error)})


def _raise(error: Exception, snapshot: Snapshot) -> None:
    raise error.with_traceback(None)


def observe_snapshot(snapshot: Snapshot) -> list[Observation]:
    return [
        Observation(id, result)
        for checks in _all_checks()
        for id, check in checks.of_snapshot.items()
        for result in _attempt(id, partial(check, snapshot), snapshot)
    ]


def is_trial(id: str) -> bool:
    return any(id in checks.trials for checks in _all_checks())


def observe_machine(snapshot: Snapshot, request: Request) -> list[Observation]:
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


def _of_process(snapshot: Snapshot, pid: int) -> list[tuple[str, Callable[[], Outcome]]]:
    if absence := _absence(pid):
        return [("process-libraries", lambda: absence)]
    generic, *by_vendor = _all_checks()
    # On a host with AMD's GPUs alone, what the process has of CUDA is beside the point.
    listed = {device.vendor for device in snapshot.devices}
    relevant = (
        c for v, c in zip(VENDORS, by_vendor, strict=True) if not listed or v.name in listed
    )
    return [
        (id, partial(check, snapshot, pid))
        for checks in (generic, *relevant)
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
        for result in _each_of(check()):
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


def _each_of(outcome: Outcome) -> Iterator[Result]:
    if isinstance(outcome, Result):
        yield outcome
    elif outcome is not None:
        yield from outcome
