"""The driver's sample buffers: their clock, their depth, and what accmon makes of them."""

from collections.abc import Iterator
from statistics import median

from tests.hardware import accmon_cli
from tests.hardware.commands import Record
from tests.hardware.findings import Finding, in_range, judged, skipped
from tests.hardware.nvidia import probe
from tests.hardware.nvidia.rig import Rig

_PROCESS_CALLS = ("ProcessUtilization", "ProcessesUtilizationInfo")
_MICROSECONDS = 1e6
# accmon's default. A buffer that holds less leaves a part of each tick unseen.
_INTERVAL_SECONDS = 1.0
# The newest sample may be this old, on a driver that samples once a second.
_STEP_SECONDS = 1.1


def buffers(rig: Rig) -> Iterator[Finding]:
    with rig.load("spin") as load:
        rig.sleep(3)
        (first,) = probe.ask("samples", rig.gpu)
        snapshots = accmon_cli.watch(8, rig.seconds(1))[2:]
        (last,) = probe.ask("samples", rig.gpu)
    rig.report.record(f"the job is pid {load.pid}; NVML at first", _shortened(first))
    rig.report.record("NVML at last", _shortened(last))
    yield clock("device_clock", first, last, "device")
    yield depth(last)
    for call in _PROCESS_CALLS:
        yield clock(f"{call}_clock", first, last, call)
    for key in ("utilization_mean_percent", "utilization_peak_percent"):
        values = accmon_cli.series(snapshots, rig.gpu, key)
        rig.report.record(f"accmon's {key}", values)
        known = [value for value in values if value is not None]
        if last["device"]:
            yield in_range(key, median(known) if known else None, 85, 100)
    rows = [accmon_cli.processes_on(each, rig.gpu).get(load.pid, {}) for each in snapshots]
    shares = [row.get("utilization_percent") for row in rows]
    rig.report.record("accmon's share for the job", shares)
    has_samples = any(
        pid == load.pid and percent
        for call in _PROCESS_CALLS
        for _, pid, percent in last[call] or ()
    )
    yield share(shares, has_samples)


def clock(name: str, first: Record, last: Record, source: str) -> Finding:
    """Any origin will do, but the stamps must count microseconds."""
    if not first[source] or not last[source]:
        reason = last["errors"].get(source) or first["errors"].get(source) or "an empty reply"
        return skipped(name, f"the driver gives no such samples ({reason})")
    newest = last[source][-1][0] / _MICROSECONDS
    advanced = newest - first[source][-1][0] / _MICROSECONDS
    passed = last["time"] - first["time"]
    from_now, from_boot = newest - last["time_of_day"], newest - last["time"]
    origin = f"{from_now:+.2f} s from the time of day"
    if abs(from_boot) < abs(from_now):
        origin = f"{from_boot:+.2f} s from the time since boot"
    text = f"advanced {advanced:.2f} s in {passed:.2f} s; the newest is {origin}"
    return judged(name, advanced > 0 and abs(advanced - passed) <= _STEP_SECONDS, text)


def depth(reply: Record) -> Finding:
    if not reply["device"]:
        return skipped("depth", "the driver gives no samples of the GPU's utilisation")
    count = len(reply["device"])
    seconds = (reply["device"][-1][0] - reply["device"][0][0]) / _MICROSECONDS
    text = f"{count} samples over {seconds:.2f} s; a tick is {_INTERVAL_SECONDS:g} s"
    return judged("depth", seconds >= _INTERVAL_SECONDS, text)


def share(shares: list[float | None], driver_has_samples: bool) -> Finding:
    """A job that spins has most of the GPU, and must at no tick read 0."""
    known = [value for value in shares if value is not None]
    if not known and not driver_has_samples:
        return skipped("share", "unknown, and the driver gives no work for the job's pid")
    is_right = bool(known) and min(known) > 0 and median(known) >= 80
    return judged("share", is_right, f"a job that spins read {shares}", needs_gpu_alone=True)


def _shortened(reply: Record) -> Record:
    """The two oldest and the six newest of each buffer."""
    return {
        key: [*value[:2], f"{len(value) - 8} more", *value[-6:]]
        if isinstance(value, list) and len(value) > 8
        else value
        for key, value in reply.items()
    }
