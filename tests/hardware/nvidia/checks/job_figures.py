"""Judges what `accmon run` said of a job by what the job did."""

from collections.abc import Iterator
from statistics import fmean

from tests.hardware.findings import Finding, in_range, judged, skipped
from tests.hardware.nvidia.checks.fields import MIB
from tests.hardware.nvidia.checks.job_runs import JobRun
from tests.hardware.nvidia.cuda import BUFFER_BYTES
from tests.hardware.nvidia.neighbours import RESTING_PERCENT

_VERDICTS = {"never": "never_opened", "hold": "idle"}
# The driver's figures trail the work, and accmon's last tick comes before the job's end.
_LAG_SECONDS = 2.0
_SLACK_PERCENT = 8
# The driver finds a process's share by sampling.
_PMON_SLACK_PERCENT = 12
_PMON_ROWS = 4


def everything(run: JobRun, gpu: str, is_alone: bool) -> Iterator[Finding]:
    yield verdict(run)
    yield from general(run, gpu)
    if is_alone:
        yield from alone(run)
    if run.mode in ("spin", "half"):
        yield against_pmon(run)


def verdict(run: JobRun) -> Finding:
    ours, right = run.account["verdict"], _VERDICTS.get(run.mode, "used")
    text = ours if ours == right else f"{ours}, expected {right}"
    loads = [each["utilization"] for each in run.readings if each["utilization"] is not None]
    if ours == "unknown":
        if not loads:
            return skipped("verdict", "unknown, and the driver gives no utilisation")
        if run.mode != "never" and not run.is_listed:
            return skipped("verdict", "unknown, and the driver does not list the job's pid")
        # A neighbour's load can leave accmon rightly in doubt, but excuses no wrong answer.
        return Finding("verdict", "fail", text, needs_gpu_alone=True)
    if ours == "idle" and run.mode == "copy-in" and not any(run.pmon):
        if max(loads, default=0) <= RESTING_PERCENT:
            return skipped("verdict", "idle, and this driver does not count copies as load")
        return Finding("verdict", "fail", text, needs_gpu_alone=True)
    return judged("verdict", ours == right, text)


def general(run: JobRun, gpu: str) -> Iterator[Finding]:
    """What holds for any job, whoever else is on the GPU."""
    account = run.account
    if account["exit_status"] != 0:
        yield Finding("exit_status", "fail", f"{account['exit_status']}, expected 0")
    lived = run.done - run.ready, run.ended - run.launched
    yield _always("duration_seconds", account["duration_seconds"], lived[0] - 0.01, lived[1])
    yield _always("watched_seconds", account["watched_seconds"], lived[0] - _LAG_SECONDS, lived[1])
    if run.mode == "never" or run.is_listed:
        devices = [] if run.mode == "never" else [gpu]
        yield judged("devices", account["devices"] == devices, f"{len(account['devices'])} listed")
    if run.listed_mib is not None:
        peak = account["device_memory_peak_bytes"]
        low = max(run.listed_mib - 16, BUFFER_BYTES / MIB)
        yield _always("memory_mib", peak and peak / MIB, low, run.listed_mib + run.brief_mib + 128)


def alone(run: JobRun) -> Iterator[Finding]:
    """The figures of a job that shared the GPU with no other."""
    account = run.account
    if run.mode == "never" or account["verdict"] == "unknown" or run.done == run.ready:
        return
    yield from _energy(run)
    if run.mode == "copy-in":
        # How much of a copy counts as utilisation is up to the driver.
        return
    whole, opened = run.ended - run.launched, run.done - run.ready
    seen_busy = run.busy_seconds * (1 - _LAG_SECONDS / opened)
    low = max(100 * seen_busy / whole - _SLACK_PERCENT, 0)
    high = 100 * run.busy_seconds / opened + _SLACK_PERCENT
    yield in_range("mean_percent", account["utilization_mean_percent"], low, min(high, 100))
    if run.mode == "command":
        # When it worked is not known.
        return
    peak_bounds = {"spin": (85, 100), "half": (35, 100), "burst": (1, 100), "hold": (0, 0)}
    yield in_range("peak_percent", account["utilization_peak_percent"], *peak_bounds[run.mode])
    if run.first_work is None:
        yield in_range("active_percent", account["active_percent"], 0, 0)
        return
    span = run.busy_seconds if run.mode == "burst" else run.done - run.first_work
    active = max(100 * (span - _LAG_SECONDS) / whole, 0), 100 * (span + 2 * _LAG_SECONDS) / opened
    yield in_range("active_percent", account["active_percent"], active[0], min(active[1], 100))
    # The job's age starts a little after accmon's launch.
    first_use = run.first_work - run.ready - 0.5, run.first_work - run.launched + _LAG_SECONDS + 0.5
    yield in_range("first_use_seconds", account["first_use_seconds"], *first_use)


def against_pmon(run: JobRun) -> Finding:
    numbers = [value for value in run.pmon if value is not None]
    if run.account["verdict"] == "unknown" or not any(numbers):
        return skipped("pmon", "accmon or pmon gives no share for the job")
    if len(run.pmon) < _PMON_ROWS:
        return skipped("pmon", f"pmon gave {len(run.pmon)} rows for the job, too few to average")
    # pmon shows a dash both for no work and for no sample, and covers only the time of work.
    covered = max(run.done - run.ready - _LAG_SECONDS, 0) / (run.done - run.launched)
    low = covered * sum(numbers) / len(run.pmon) - _PMON_SLACK_PERCENT
    high = fmean(numbers) + _PMON_SLACK_PERCENT
    return in_range("pmon", run.account["utilization_mean_percent"], max(low, 0), high)


def _energy(run: JobRun) -> Iterator[Finding]:
    watts = [each["watts"] for each in run.readings if each["watts"] is not None]
    if watts and run.is_listed:
        low = 0.8 * min(fmean(watts), watts[-1]) * max(run.done - run.ready - _LAG_SECONDS, 0)
        high = 1.2 * fmean(watts) * (run.done - run.launched)
        yield in_range("energy_joules", run.account["energy_joules"], low, high)


def _always(name: str, value: float | None, low: float, high: float) -> Finding:
    return in_range(name, value, max(low, 0), high, needs_gpu_alone=False)
