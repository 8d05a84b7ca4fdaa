"""`accmon doctor`."""

import os
import shutil
import time
from argparse import Namespace
from contextlib import closing

from accmon import system
from accmon.cli.console import emit, terminal_width
from accmon.cli.sources import filters_of, hosts_of, open_source
from accmon.doctor import checks, lab, layout, places, report
from accmon.doctor.report import Report
from accmon.errors import UsageError
from accmon.frameworks import trial
from accmon.frameworks.environments import FRAMEWORKS, python_in
from accmon.model.checks import Request
from accmon.model.encoding import encode
from accmon.model.snapshot import Snapshot, status_snapshot
from accmon.outputs import topology
from accmon.outputs.phrases import why_none_listed
from accmon.sources.base import Source

# With the checks' own patience, these keep the whole command within 10 s on a hung driver.
_STARTUP_SECONDS = 5.0
_SNAPSHOT_SECONDS = 7.0
_TRIALS_END_SECONDS = 8.0
_LEAST_TRIAL_SECONDS = 1.5
# For ssh to connect, and the doctor there to start and run.
_HOST_SECONDS = 30.0


def _first_full_snapshot(source: Source) -> Snapshot:
    """The first snapshot with the topology in it, or else the last one that came in time."""
    deadline = time.monotonic() + _SNAPSHOT_SECONDS
    best = status_snapshot(system.host_name(), "failed", "The collector did not answer.", 1)
    while (left := deadline - time.monotonic()) > 0:
        for snapshot in source.read(left):
            best = snapshot
            waiting = any(each.state == "ok" and not each.is_read for each in best.devices)
            if best.host.state != "starting" and topology.is_mapped(best) and not waiting:
                return best
    return best


def _of_one_host(options: Namespace) -> Report:
    python = options.python and _interpreter(options.python)
    deadline = time.monotonic() + _TRIALS_END_SECONDS + _extra_seconds(options)
    with closing(open_source(options, interval=0.1, startup_limit=_STARTUP_SECONDS)) as source:
        whole = _first_full_snapshot(source)
    filters = filters_of(options)._replace(pids=())
    snapshot = filters.apply(whole)
    if whole.devices and not snapshot.devices:
        raise UsageError(why_none_listed(whole, filters))
    observations = checks.observe_snapshot(snapshot)
    if not source.is_local:
        return report.build(snapshot, observations, places.Place())
    request = Request(
        deadline=max(deadline, time.monotonic() + _LEAST_TRIAL_SECONDS),
        devices=tuple(device.id for device in snapshot.devices),
        pids=tuple(options.pid),
        python=python,
        may_try=True,
        may_wake=bool(python),
    )
    observations += checks.observe_machine(whole, request)
    return report.build(snapshot, observations, places.here())


def _interpreter(name: str) -> str:
    """`name` is a path, a command on PATH, or the folder of an environment."""
    name = os.path.expanduser(name)
    if not (path := shutil.which(python_in(name) if os.path.isdir(name) else name)):
        raise UsageError(f"--python: {name} is no program that can be run")
    return os.path.abspath(path)


def _extra_seconds(options: Namespace) -> float:
    return len(FRAMEWORKS) * trial.SECONDS_EACH if options.python else 0


def _of_several_hosts(options: Namespace, hosts: list[str]) -> Report:
    if options.pid:
        raise UsageError("--pid names a process of this machine, so it cannot go with --host")
    words = [f"--device={each}" for each in options.device]
    words += [f"--vendor={each}" for each in options.vendor]
    words += [f"--tpu-address={each}" for each in options.tpu_address]
    if options.python:
        words.append(f"--python={options.python}")
    return lab.examine(
        hosts, words, options.remote_command, _HOST_SECONDS + _extra_seconds(options)
    )


def main(options: Namespace) -> int:
    hosts = hosts_of(options)
    found = _of_several_hosts(options, hosts) if hosts else _of_one_host(options)
    if options.json:
        emit(encode(found) + "\n")
    else:
        emit(layout.as_text(found, terminal_width(), bool(options.python)), options.ascii)
    return 1 if any(entry.status == "fail" for entry in found.checks) else 0
