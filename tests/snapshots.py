"""Snapshots made by hand, for the code that comes after the collector."""

from contextlib import closing
from pathlib import Path

from accmon.accounts.host_accounts import HostAccounts
from accmon.model.device import Device
from accmon.model.metrics import with_reason
from accmon.model.snapshot import SCHEMA, Backend, Host, Job, Process, Snapshot
from accmon.model.times import instant
from accmon.model.wire import encode
from accmon.recording.recorder import Recorder

FIXTURES = Path(__file__).parent / "fixtures"
GIB = 1 << 30
START = 1_778_688_000.0


class StillClocks:
    """Clocks that stand at `seconds` after START, until a test moves them."""

    def __init__(self, seconds=0):
        self.seconds = seconds

    def time(self):
        return START + self.seconds

    def monotonic(self):
        return 1000 + self.seconds


def gpu(index=0, load=0, **more):
    readings = {"utilization_percent": load, "power_watts": 100, "throttle_reasons": ()}
    readings |= {"memory_used_bytes": GIB, "memory_total_bytes": 40 * GIB}
    device = Device(f"GPU-{index}", "gpu", index, "Test GPU", **(readings | more))
    return with_reason(device, "unsupported")


def process(job, share=None, device=0, pid=None, **more):
    readings = {"device_memory_bytes": GIB, "utilization_percent": share, "user": f"{job}-user"}
    readings |= {"started": instant(START - 100), "command": f"python {job}.py", "type": "C"}
    row = Process(pid or sum(job.encode()), f"GPU-{device}", job=job, **(readings | more))
    return with_reason(row, "unsupported")


def task(name, **more):
    return Job(name, "boinc", name, **({"project": "Demo", "pid": 7} | more))


def snapshot(second, devices, processes=(), tasks=(), host="node", **more):
    jobs = {each.id: each for each in tasks}
    for each in processes:
        places = tuple(dict.fromkeys(p.device for p in processes if p.job == each.job))
        job = Job(
            each.job, "process", each.job, user=each.user, started=each.started, devices=places
        )
        jobs.setdefault(each.job, job)
    return Snapshot(
        schema=SCHEMA,
        time=instant(START + second),
        host=with_reason(Host(host), "unsupported"),
        backends=(Backend("nvidia", "ok"),),
        devices=tuple(devices),
        processes=tuple(processes),
        jobs=tuple(jobs.values()),
        **more,
    )


def fold(snapshots):
    accounts = HostAccounts()
    for each in snapshots:
        accounts.add(each)
    return accounts


def eventful(seconds, host="node", step=1):
    """One job that works every other ten seconds, another every hundred, and a gap at 500."""
    for second in range(0, seconds, step):
        if 500 <= second < 560:
            continue
        load = 80 if second // 10 % 2 else 0
        rows = [process("steady", load), process(f"short{second // 100}", 30, device=1)]
        devices = gpu(0, load, throttle_reasons=("power limit",) * (load > 0)), gpu(1, 30)
        yield snapshot(second, devices, rows, host=host, interval_seconds=step)


def churn(ticks, gpus, processes, lifetime):
    """Each process is a job of its own, which gives way to a new one after `lifetime` ticks."""
    for second in range(ticks):
        devices = [gpu(index, (second * 7 + index * 13) % 101) for index in range(gpus)]
        rows = []
        for slot in range(processes):
            generation, age = divmod(second + slot * lifetime // processes, lifetime)
            pid, started = generation * processes + slot + 1, instant(START + second - age)
            rows.append(process(f"job{pid}", second % 25, slot % gpus, pid, started=started))
        yield snapshot(second, devices, rows)


def write_recording(path, snapshots, keep=1e10):
    """Through the recorder itself, at speed."""
    with closing(Recorder(str(path), keep)) as recorder:
        for count, each in enumerate(snapshots, 1):
            recorder.add(each)
            if count % 20 == 0:
                recorder.flush()
                recorder.tend()
    return path


def write_lines(path, snapshots):
    path.write_text("".join(encode(each) + "\n" for each in snapshots))
    return path
