"""Examines one host: waits for a snapshot of it, and runs the checks within the time allowed."""

import os
import shutil
import time
from collections.abc import Callable
from contextlib import closing

from accmon import system
from accmon.accounts.hosts import Fleet
from accmon.doctor import checks, places, report
from accmon.doctor.report import Report
from accmon.errors import UsageError
from accmon.frameworks import trial
from accmon.frameworks.environments import FRAMEWORKS, python_in
from accmon.model.checks import Request
from accmon.model.filters import Filters
from accmon.model.snapshot import Snapshot, status_snapshot
from accmon.output import topology
from accmon.output.wording import why_none_listed
from accmon.sources.base import Source

# With the checks' own patience, these keep the whole command within 10 s on a hung driver.
_STARTUP_SECONDS = 5.0
_SNAPSHOT_SECONDS = 7.0
_TRIALS_END_SECONDS = 8.0
_LEAST_TRIAL_SECONDS = 1.5


def examine(
    open_source: Callable[..., Source],
    filters: Filters,
    python: str | None,
    warn: Callable[[str], None],
) -> Report:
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
    observations = checks.observe_snapshot(snapshot)
    if not source.is_local:
        return report.build(snapshot, observations, places.Place())
    request = Request(
        deadline=max(deadline, time.monotonic() + _LEAST_TRIAL_SECONDS),
        devices=tuple(device.id for device in snapshot.devices),
        pids=filters.pids,
        python=python,
        may_try=True,
        may_wake=bool(python),
    )
    observations += checks.observe_machine(whole, request)
    return report.build(snapshot, observations, places.here())


def seconds_for_frameworks(python: str | None) -> float:
    return len(FRAMEWORKS) * trial.SECONDS_EACH if python else 0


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
