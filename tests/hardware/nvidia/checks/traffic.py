"""PCIe rates against copies of known size, and NVLink rates against nvidia-smi's counters."""

import re
import time
from collections.abc import Iterator
from statistics import median

from tests.hardware import accmon_cli
from tests.hardware.commands import Record
from tests.hardware.findings import Finding, Skip, in_range, skipped
from tests.hardware.nvidia import probe, smi
from tests.hardware.nvidia.cuda import BUFFER_BYTES
from tests.hardware.nvidia.rig import Rig

_GIGABYTE = 1e9
_MEGABYTE = 1e6
# The link also carries each packet's header, and acknowledges in the other direction.
_LEAST_SHARE, _MOST_SHARE, _MOST_BACKWARD_SHARE = 0.75, 1.5, 0.4


def pcie(rig: Rig) -> Iterator[Finding]:
    rig.require_gpu_alone()
    if smi.gpus(["c2c.mode"])[rig.gpu].get("c2c.mode") == "Enabled":
        raise Skip("this GPU's copies go over NVLink-C2C, not PCIe")
    yield from _copies(rig, "copy-in", "rx", "tx")
    yield from _copies(rig, "copy-out", "tx", "rx")


def _copies(rig: Rig, mode: str, forward: str, backward: str) -> Iterator[Finding]:
    with rig.load(mode) as load:
        if load.wait_for("ready")["integrated"]:
            raise Skip("this GPU shares the host's memory, so its copies do not cross PCIe")
        rig.sleep(1)
        began = time.monotonic()
        # GPM is one source of these rates, and the driver's counters or samples are another.
        usual = accmon_cli.watch(4, max(rig.seconds(1), 0.25))
        without_gpm = accmon_cli.watch(5, max(rig.seconds(1), 0.25), "--no-gpm")
        copied = load.steps_per_second(began, time.monotonic()) * BUFFER_BYTES / _GIGABYTE
        rig.report.record(f"{mode}, GB/s", round(copied, 2))
        rig.report.record("NVML's counters", probe.ask("counters", rig.gpu))
        rig.report.record("nvidia-smi dmon, MB/s", smi.monitor("dmon", rig.gpu, 1, "-s", "t"))
    bounds = {
        forward: (_LEAST_SHARE * copied, _MOST_SHARE * copied),
        backward: (0, _MOST_BACKWARD_SHARE * copied),
    }
    yield from _rates(rig, mode, usual, bounds)
    yield from _rates(rig, f"{mode}.no-gpm", without_gpm, bounds)


def _rates(
    rig: Rig, title: str, snapshots: list[Record], bounds: dict[str, tuple[float, float]]
) -> Iterator[Finding]:
    for direction, (low, high) in bounds.items():
        key, name = f"pcie_{direction}_bytes_per_second", f"{title}.{direction}_gb"
        values = accmon_cli.series(snapshots, rig.gpu, key)
        rig.report.record(f"accmon's {key}", values)
        if known := [value / _GIGABYTE for value in values if value is not None]:
            # A counter that wraps is wrong at some ticks only, so the worst one is judged.
            worst = max(known, key=lambda value: max(low - value, value - high))
            yield in_range(name, worst, low, high)
        else:
            device = accmon_cli.device_in(snapshots[-1], rig.gpu)
            yield skipped(name, accmon_cli.why_unknown(device, key))


def nvlink(rig: Rig) -> Iterator[Finding]:
    """The kit makes no NVLink traffic, so this shows only that accmon invents none."""
    began, before = time.monotonic(), _nvlink_bytes(rig)
    if not before:
        raise Skip("nvidia-smi has no NVLink counters for this GPU")
    snapshots = accmon_cli.watch(4, rig.seconds(1))
    after = _nvlink_bytes(rig)
    rig.report.record(f"nvidia-smi, {time.monotonic() - began:.1f} s apart", [before, after])
    watched = accmon_cli.seconds_of(snapshots[-1]) - accmon_cli.seconds_of(snapshots[0])
    for direction in before:
        values = accmon_cli.series(snapshots, rig.gpu, f"nvlink_{direction}_bytes_per_second")
        rig.report.record(f"accmon's {direction}", values)
        known = [value / _MEGABYTE for value in values if value is not None]
        most = 2 * (after[direction] - before[direction]) / watched / _MEGABYTE + 1
        yield in_range(f"{direction}_mb", median(known) if known else None, 0, most)


def _nvlink_bytes(rig: Rig) -> dict[str, int]:
    totals: dict[str, int] = {}
    text = smi.ask("nvlink", "-gt", "d", "-i", rig.gpu).output
    for direction, kib in re.findall(r"Data (Tx|Rx): (\d+) KiB", text):
        totals[direction.lower()] = totals.get(direction.lower(), 0) + int(kib) * 1024
    return totals
