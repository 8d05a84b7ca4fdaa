"""Weeks that mislead a careless report. `python -m tests.report.weeks FOLDER` records them all."""

import sys
from collections.abc import Mapping
from pathlib import Path
from types import MappingProxyType
from typing import NamedTuple

from msgspec.structs import replace

from accmon.model.device import Xid
from accmon.model.snapshot import Host, Job
from accmon.model.times import instant
from tests.snapshots import GIB, START, gpu, process, snapshot, task, write_recording

HOUR = 3600


class Run(NamedTuple):
    """It holds its GPUs from hour `start` to hour `end`. `load` may be a function of the hour."""

    name: str
    user: str
    gpus: tuple
    load: object
    start: float = 0
    end: float = 168
    status: int | None = None
    project: str | None = None
    # Further keys of its processes, and of the job.
    process: Mapping = MappingProxyType({})
    job: Mapping = MappingProxyType({})


def week(runs, gpus=4, host="node", step=1, hours=168, device=lambda hour, each: each):
    """`device` may change each device's readings."""
    for tick in range(round(hours / step) + 1):
        hour, rows, jobs = tick * step, [], []
        for number, run in enumerate(runs):
            is_running = run.start < hour <= run.end or hour == run.start == 0
            if not (is_running or (run.status is not None and hour == run.end + step)):
                continue
            id, started = f"{host}-{number}", instant(START + run.start * HOUR)
            ids = tuple(f"GPU-{each}" for each in run.gpus)
            job = Job(id, "process", run.name, user=run.user, started=started)
            if run.project:
                job = task(id, project=run.project, user=run.user, assigned_devices=ids)
                job = replace(job, name=run.name, application="Search")
            if not is_running:
                jobs.append(replace(job, state="finished", exit_status=run.status, **run.job))
                continue
            jobs.append(replace(job, devices=ids, **run.job))
            more = {"user": run.user, "started": started, "device_memory_bytes": 10 * GIB}
            more |= {"command": f"python {run.name} --seed {number}"} | run.process
            for index in run.gpus:
                load = run.load(hour, index) if callable(run.load) else run.load
                rows.append(process(id, load, index, 1000 + number, **more))
        loads = [
            sum(row.utilization_percent or 0 for row in rows if row.device == f"GPU-{index}")
            for index in range(gpus)
        ]
        devices = [device(hour, gpu(index, load)) for index, load in enumerate(loads)]
        yield snapshot(hour * HOUR, devices, rows, jobs, host, interval_seconds=step * HOUR)


def unreachable(host, hours):
    down = Host(host, "unreachable", "ssh: connection timed out")
    return [replace(snapshot(hour * HOUR, [], interval_seconds=HOUR), host=down) for hour in hours]


def desktop(user, gpus, **more):
    readings = {"type": "G", "device_memory_bytes": 4 << 20, "command": "/usr/lib/xorg/Xorg"}
    return Run("Xorg", user, gpus, 0, process=readings | more)


def sweeps():
    runs = [Run("sweep.py", "ml02", (n % 2,), 10, n, n + 1.5) for n in range(160)]
    others = Run("big.py", "ml03", (2,), 42, 0, 100), Run("good.py", "ml01", (3,), 95)
    return week([*runs, *others], step=0.5)


def xorg():
    return week([desktop("root", range(4)), Run("train.py", "ml01", (0,), 50, 0, 100)])


def four_gpus():
    return week([Run("ddp.py", "ml01", range(4), lambda _, index: 20 if index == 0 else 100)])


def lab():
    """Of 44 GPUs, 8 are held: all of gpu2's, and all of gpu10's."""
    for number in (10, 1, 2, 11, *range(3, 10)):
        runs = [Run("train.py", f"ml{number:02}", range(4), 33)] if number in (2, 10) else []
        yield from week(runs, host=f"gpu{number}", step=7)


def outages():
    yield from week([Run("fine.py", "ml01", (0,), 90)], host="up")
    yield from unreachable("down", range(169))
    yield from week([Run("lost.py", "ml02", (0,), 90)], host="silent", hours=60)


def rested():
    rests = Run("rested.py", "ml01", (0, 1), lambda hour, _: 0 if 2 < hour <= 20 else 90)
    return week([rests, Run("idle.py", "ml02", (2,), lambda hour, _: 90 if hour <= 160 else 0)])


def capped():
    def device(hour, each):
        is_hot = each.index == 3 and 10 < hour <= 12
        return replace(each, throttle_reasons=("thermal limit" if is_hot else "power limit",))

    return week([Run("train.py", "ml01", range(4), 99)], step=2, device=device)


def dormant():
    """A TPU and a laptop's GPU, which each work for the third day only."""

    def tpu(hour, each):
        each = replace(each, kind="tpu", name="TPU v6e", power_watts=None, throttle_reasons=None)
        no_job = replace(each, utilization_percent=None, runtime_state="no_job")
        return each if 48 < hour <= 72 else no_job

    def sleeper(hour, each):
        each = replace(each, bus_id="00000000:01:00.0")
        id = f"PCI-{each.bus_id}" if hour <= 48 else each.id
        asleep = replace(each, id=id, state="asleep", utilization_percent=None)
        return each if 48 < hour <= 72 else asleep

    runs = [Run("train.py", "ml01", (0,), 70, 48, 72)]
    yield from week(runs, 1, "laptop", device=sleeper)
    yield from week(runs, 1, "tpu-vm", device=tpu)


def hot():
    """An Xid and an outage, and then 249 times that a GPU was hot."""

    def device(hour, each):
        xids = (Xid(instant(START + HOUR), 79, "GPU has fallen off the bus"),)
        is_hot = hour % 2 == 1 and 7 < hour < 133 + (each.index == 0)
        each = replace(each, temperature_celsius=88 if is_hot else 60)
        return replace(each, xids=xids if hour == 1 and each.index == 1 else ())

    ticks = week([], 4, step=0.5, device=device)
    return [each for each in ticks if not 2 * HOUR < each.timestamp - START < 7 * HOUR]


def idlers():
    short = [Run(f"try{n}.py", "ml02", (n % 3,), 0, n // 3 * 2, n // 3 * 2 + 2) for n in range(220)]
    return week([*short, Run("large.py", "ml03", (3,), 30)])


def crowd():
    """300 jobs of 20 users, with names that differ only at their ends."""
    name = "train_resnet50_imagenet_cosine_schedule_warmup_label_smoothing_mixup_ablation_{}.py"
    runs = []
    for n in range(300):
        start, status = n // 8 * 4, None if n % 7 == 0 else int(n % 50 == 1)
        words = name.format(n % 3), f"ml{n % 20 + 1:02}", (n % 8,)
        runs.append(Run(*words, 30 + n % 70, start, start + 3, status))
    return week(runs, 8)


def night():
    """A volunteer's, with a desktop, and a task that is suspended throughout."""
    runs = [
        Run(f"h1_0412.80_O3_{n}", "boinc", (0,), 95, n, n + 1, 0, "Einstein@Home") for n in range(8)
    ]
    runs += [
        Run("e1a7-python-0-1", "boinc", (1,), 60, 0, 3, 195, "GPUGRID"),
        Run("e1a9-python-0-1", "boinc", (1,), 60, 3, 10, None, "GPUGRID"),
        Run("genefer18", "boinc", (), 0, project="PrimeGrid", job={"state": "suspended"}),
        desktop("volunteer", (0,)),
    ]
    return week(runs, 2, "den", step=0.25, hours=9)


WEEKS = sweeps, xorg, four_gpus, lab, outages, rested, capped, dormant, hot, idlers, crowd, night

if __name__ == "__main__":
    for each in WEEKS:
        print(write_recording(Path(sys.argv[1], f"{each.__name__}.db"), each()))
