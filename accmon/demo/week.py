"""A simulated week in a small lab, for `report --demo` and `replay --demo`."""

from collections.abc import Iterator
from typing import NamedTuple

from msgspec.structs import replace

from accmon.demo.machines import A100, HOUR
from accmon.demo.simulation import DemoJob, Machine, Utilization, snapshot_at
from accmon.model.device import Xid
from accmon.model.snapshot import Job, Snapshot
from accmon.model.times import instant

WEEK = 168 * HOUR
# Each snapshot takes about a millisecond to make and to store. So they are far apart, except
# in the last minutes, which `replay` plays.
_INTERVAL = 1800
FINE_INTERVAL, FINE_SECONDS = 5, 600
# Few enough for a job's graphs to have a point every few hours.
CHUNK_SNAPSHOTS = 6
_XID_HOUR, _REPAIR_HOURS = 98, 5


class _Run(NamedTuple):
    name: str
    user: str
    devices: tuple[int, ...]
    memory_gib: float
    utilization: Utilization
    # In hours from the week's start.
    start: float
    end: float = 999
    arguments: str = ""
    exit_status: int | None = None
    cause: str | None = None


def _steady(percent: float) -> Utilization:
    return lambda _, noise: percent * (0.85 + 0.2 * noise)


def _by_day(moment: float, noise: float) -> float:
    return 20 + 4 * (12 - abs(moment / HOUR % 24 - 13)) + 25 * noise


def _working_in(*hours: tuple[float, float]) -> Utilization:
    """A notebook, which is left open in between."""
    return lambda t, noise: 30 + 50 * noise if any(a <= t / HOUR < b for a, b in hours) else 0


def _trial(number: int) -> _Run:
    """Of a sweep, in which the largest batches do not fit."""
    start, batch = 40 + 9 * (number // 2), 16 << number % 4
    arguments, utilization = f"--batch {batch} --seed {number // 4}", _steady(15 + batch / 4)
    run = _Run("sweep.py", "ml02", (2 + number % 2,), batch / 3, utilization, start, start + 8)
    if batch < 128:
        return run._replace(arguments=arguments, exit_status=0)
    cause = "its memory reached the card's 40.0 GiB"
    return run._replace(
        memory_gib=39.8, end=start + 3, arguments=arguments, exit_status=1, cause=cause
    )


_RUNS = {
    "node7": (
        _Run("pretrain.py", "ml01", (0, 1, 2, 3), 36.4, _steady(96), 0, _XID_HOUR),
        _Run("pretrain.py", "ml01", (0, 1, 2, 3), 36.4, _steady(96), 110, arguments="--resume"),
    ),
    "node8": (
        _Run("chat-api", "svc", (0,), 33.1, _by_day, 0),
        _Run("analysis.ipynb", "ml03", (1,), 12.9, _working_in((10, 17), (82, 88)), 10),
        _Run("finetune.py", "ml04", (2,), 21.5, _steady(88), 4, 33, exit_status=0),
        *map(_trial, range(20)),
        _Run("distil.py", "ml04", (3,), 21.5, _steady(88), 136),
    ),
}


def snapshots_by_host(until: float) -> dict[str, Iterator[Snapshot]]:
    return {host: _snapshots(host, until - WEEK) for host in _RUNS}


def _snapshots(host: str, began: float) -> Iterator[Snapshot]:
    fine = range(WEEK - FINE_SECONDS, WEEK + 1, FINE_INTERVAL)
    for second in (*range(0, fine.start, _INTERVAL), *fine):
        hour = second / HOUR
        if host == "node7" and _XID_HOUR < hour <= _XID_HOUR + _REPAIR_HOURS:
            continue
        # A snapshot tells of the time before it, and lists a job once more after its end.
        runs = (run for run in _RUNS[host] if run.start < max(hour, 0.1) <= run.end + 0.5)
        jobs = [(run, _job(host, run, began)) for run in runs]
        work = tuple(
            DemoJob(
                job, _command(run), run.devices, run.memory_gib, run.utilization, -run.start * HOUR
            )
            for run, job in jobs
            if hour <= run.end
        )
        interval = FINE_INTERVAL if second > fine.start else _INTERVAL
        each = snapshot_at(Machine(host, A100, 4, 512, work), began, began + second, interval)
        ended = (
            _finished(job, run)
            for run, job in jobs
            if hour > run.end and run.exit_status is not None
        )
        each = replace(each, jobs=(*each.jobs, *ended))
        if host == "node7" and hour == _XID_HOUR:
            faulty = replace(each.devices[0], xids=(Xid(each.time, 48, "double-bit ECC error"),))
            each = replace(each, devices=(faulty, *each.devices[1:]))
        yield each


def _job(host: str, run: _Run, began: float) -> Job:
    id, started = f"process:{host}-{run.devices[0]}-{run.start}", instant(began + run.start * HOUR)
    return Job(id, "process", run.name, user=run.user, started=started)


def _finished(job: Job, run: _Run) -> Job:
    elapsed = round((run.end - run.start) * HOUR)
    ended = replace(job, state="finished", elapsed_seconds=elapsed)
    return replace(ended, exit_status=run.exit_status, detail=run.cause)


def _command(run: _Run) -> str:
    return f"python {run.name} {run.arguments}".rstrip()
