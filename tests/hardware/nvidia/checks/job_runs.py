"""Runs loads under `accmon run`, and gathers what each really did and what the driver saw."""

import json
import tempfile
import time
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import asdict, dataclass
from pathlib import Path

from tests.hardware import accmon_cli
from tests.hardware.commands import PATIENCE_SECONDS, CommandError, Record, describe
from tests.hardware.nvidia import smi
from tests.hardware.nvidia.load import Load
from tests.hardware.nvidia.replies import recorded
from tests.hardware.nvidia.rig import Rig

# Not the job's name or user: they would put a command line and a login into the report.
_REPORTED_KEYS = (
    *("verdict", "exit_status", "devices", "duration_seconds", "watched_seconds"),
    *("first_use_seconds", "utilization_mean_percent", "utilization_peak_percent"),
    *("active_percent", "device_memory_peak_bytes", "energy_joules", "energy_estimated"),
    "throttled_seconds",
)


@dataclass
class JobRun:
    # A load's, or "command" for a job of the user's that works.
    mode: str
    # From `accmon run --report`.
    account: Record
    # By the monotonic clock. `launched` is when accmon was, and `ended` when it had exited.
    launched: float
    ready: float
    first_work: float | None
    done: float
    ended: float
    busy_seconds: float
    # False where the driver gives other pids than the job's own, as in some containers.
    is_listed: bool
    listed_mib: float | None
    # pmon's `sm` for the job, a second each. None is a dash.
    pmon: list[float | None]
    # NVML's answers during the job's life.
    readings: list[Record]
    # How much more than `listed_mib` it held for a moment, which accmon may or may not see.
    brief_mib: float = 0


def account_in(path: Path) -> Record:
    whole = json.loads(path.read_text())
    return {key: whole[key] for key in _REPORTED_KEYS}


def known_deeds(run: JobRun, pids: list[int]) -> Record:
    """All but accmon's word, for the file of replies."""
    deeds = asdict(run) | {"pids": pids}
    del deeds["account"]
    return deeds


def run_jobs(
    rig: Rig, modes: Sequence[str], seconds: float, prefix: Sequence[str] = ()
) -> list[JobRun]:
    """Run these at once, each under an `accmon run` of its own."""
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        # Playback cannot put a job into a namespace that the recorder was not in.
        replies = None if prefix else stack.enter_context(recorded(rig, rig.report.check))
        started = []
        for mode in modes:
            path, launched = Path(folder, f"{mode}.json"), time.monotonic()
            words = [*prefix, *accmon_cli.words("run", "--report", str(path), "--")]
            load = stack.enter_context(rig.load(mode, seconds, prefix=words))
            started.append((load, path, launched))
        listed = smi.compute_processes(rig.gpu)
        # pmon must end before the first job does, or its last rows would hold only the others.
        left = started[0][0].wait_for("ready")["time"] + seconds - time.monotonic()
        rows = smi.monitor("pmon", rig.gpu, int(left) - 1, "-s", "u") if left >= 3 else []
        runs = [_finish(rig, *each, seconds, listed, rows) for each in started]
        if replies:
            for run, (load, *_) in zip(runs, started, strict=True):
                replies.jobs.append(known_deeds(run, replies.pids_under(load.command.pid)))
        return runs


def _finish(
    rig: Rig,
    load: Load,
    path: Path,
    launched: float,
    seconds: float,
    listed: dict[int, float | None],
    pmon_rows: list[smi.Row],
) -> JobRun:
    reply = load.command.wait(seconds + PATIENCE_SECONDS)
    ended, done, working = time.monotonic(), load.wait_for("done"), load.find("working")
    if not path.exists():
        raise CommandError(f"accmon run wrote no report: {describe(reply)}")
    readings = [each for each in rig.neighbours.readings(launched) if each["time"] <= done["time"]]
    pid = load.pid
    run = JobRun(
        mode=load.mode,
        account=account_in(path),
        launched=launched,
        ready=load.wait_for("ready")["time"],
        first_work=working["time"] if working else None,
        done=done["time"],
        ended=ended,
        busy_seconds=done["busy_seconds"],
        is_listed=pid in listed or any(pid in (each["compute"] or ()) for each in readings),
        listed_mib=listed.get(pid),
        # Its first row covers the time before it started.
        pmon=[smi.number(row.get("sm")) for row in pmon_rows if row.get("pid") == str(pid)][1:],
        readings=readings,
    )
    truth = (
        f"ready after {run.ready - launched:.2f} s, busy for {run.busy_seconds:.2f} s, "
        f"done after {run.done - launched:.2f} s; pmon's sm {run.pmon}; "
        f"the GPU's utilisation {[each['utilization'] for each in readings[::3]]}"
    )
    rig.report.record(f"{run.mode} job", truth)
    rig.report.record("accmon run", run.account)
    return run
