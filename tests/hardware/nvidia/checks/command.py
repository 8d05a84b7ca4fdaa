"""`--record`: `accmon run` on the user's own command, against the driver's figures for it."""

import os
import sys
import tempfile
import time
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path

from tests.hardware import accmon_cli
from tests.hardware.commands import Command, CommandError, Record
from tests.hardware.findings import Finding
from tests.hardware.nvidia.checks import job_figures
from tests.hardware.nvidia.checks.fields import MIB
from tests.hardware.nvidia.checks.job_runs import JobRun, account_in, known_deeds
from tests.hardware.nvidia.neighbours import RESTING_PERCENT
from tests.hardware.nvidia.replies import Replies, recorded
from tests.hardware.nvidia.rig import Rig

# The kit runs accmon from the root folder, and with variables that suit only its own Python.
_SCRIPT = (
    'unset PYTHONPATH PYTHONNOUSERSITE CUDA_CACHE_DISABLE; cd "$1" && '
    'CUDA_VISIBLE_DEVICES="$2" exec sh -c "$3"'
)
# Memory that is held for this many polls, two seconds, cannot fall between accmon's ticks.
_LASTING_POLLS = 10
_NO_VALUE = 2**64 - 1


def record(rig: Rig, shell_command: str, name: str) -> Iterator[Finding]:
    rig.require_gpu_alone()
    with tempfile.TemporaryDirectory() as folder, recorded(rig, name) as replies:
        path, launched = Path(folder, "job.json"), time.monotonic()
        job = "sh", "-c", _SCRIPT, "sh", os.getcwd(), rig.gpu, shell_command
        with Command(
            "accmon run", accmon_cli.words("run", "--report", str(path), "--", *job)
        ) as run:
            # Until it ends, or --limit does.
            reply, ended = run.wait(None), time.monotonic()
        # For the terminal alone: either may quote the command.
        print(reply.output, end="", flush=True)
        print(reply.errors, end="", file=sys.stderr)
        if reply.status != 0:
            raise CommandError(f"the command failed with exit {reply.status}, and is not recorded")
        if problem := replies.catch_up():
            raise CommandError(problem)
        pids = replies.pids_under(run.pid)
        for _ in range(max(len(pids), 1)):
            rig.neighbours.count_own_process()
        found = _as_the_driver_saw(rig, replies, pids, account_in(path), launched, ended)
        replies.jobs.append(known_deeds(found, pids))
    rig.report.record("accmon run", found.account)
    yield from job_figures.everything(found, rig.gpu, is_alone=True)


def _as_the_driver_saw(
    rig: Rig, replies: Replies, pids: list[int], account: Record, launched: float, ended: float
) -> JobRun:
    readings = [each for each in rig.neighbours.readings(launched) if each["time"] <= ended]
    listed = [each["time"] for each in readings if set(pids) & set(each["compute"] or ())]
    loads = [each["utilization"] or 0 for each in readings]
    if listed:
        is_known_idle = all(each["utilization"] == 0 for each in readings)
        mode = "hold" if is_known_idle else "command"
    else:
        is_empty = not any(each["compute"] for each in readings)
        mode = "never" if is_empty and max(loads, default=0) <= RESTING_PERCENT else "command"
    # It lived for at least as long as it was listed.
    ready, done = (listed[0], listed[-1]) if listed else (ended, ended)
    held = list(_held_mib(replies, pids))
    lasting = max(min(held[n : n + _LASTING_POLLS]) for n in range(len(held)))
    return JobRun(
        mode=mode,
        account=account,
        launched=launched,
        ready=ready,
        first_work=None,
        done=done,
        ended=ended,
        busy_seconds=sum(
            (b["time"] - a["time"]) * (b["utilization"] or 0) / 100 for a, b in pairwise(readings)
        ),
        is_listed=bool(listed),
        listed_mib=lasting or None,
        pmon=[],
        readings=[each for each in readings if each["time"] <= done],
        brief_mib=max(held) - lasting,
    )


def _held_mib(replies: Replies, pids: list[int]) -> Iterator[float]:
    """At each poll."""
    rows = []
    for poll in replies.polls:
        for call, reply in poll["replies"].items():
            if call.startswith("nvmlDeviceGetComputeRunningProcesses") and not reply[0]:
                rows = reply[1]
        yield sum(size for pid, size, *_ in rows if pid in pids and size != _NO_VALUE) / MIB
