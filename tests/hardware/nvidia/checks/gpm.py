"""GPM's readings against kernels that fill a known share of the multiprocessors."""

from collections.abc import Iterator
from statistics import median

from tests.hardware import accmon_cli
from tests.hardware.findings import Finding, Skip, in_range
from tests.hardware.nvidia import smi
from tests.hardware.nvidia.rig import Rig

# A kernel has a block for each multiprocessor, or for a quarter of them. A block is 4 warps, where
# 48 or 64 fit. They do a little FP32 arithmetic and nothing else. `why.torch` loads the rest.
_UNUSED = {"tensor_activity": (0, 2), "fp64_activity": (0, 2), "dram_activity": (0, 5)}
_BOUNDS = {
    "spin": {"sm_activity": (80, 100), "sm_occupancy": (4, 10), "fp32_activity": (0.1, 60)},
    "quarter": {"sm_activity": (15, 35), "sm_occupancy": (0.8, 3), "fp32_activity": (0, 15)},
}


def activity(rig: Rig) -> Iterator[Finding]:
    rig.require_gpu_alone()
    if smi.gpus(["mig.mode.current"])[rig.gpu].get("mig.mode.current") == "Enabled":
        raise Skip("under MIG, the load fills only one instance")
    for mode, bounds in _BOUNDS.items():
        with rig.load(mode):
            rig.sleep(0.5)
            snapshots = accmon_cli.watch(4, max(rig.seconds(1), 0.25))
            single = accmon_cli.device_in(accmon_cli.ask("--once", "--gpm"), rig.gpu)
            rows = smi.monitor("dmon", rig.gpu, 2, "-s", "u", "--gpm-metrics", "2,3,5,10,11,12")
        rig.report.record(f"{mode}, nvidia-smi dmon", rows)
        device = accmon_cli.device_in(snapshots[-1], rig.gpu)
        if device["sm_activity_percent"] is None and not any(smi.column(rows, "smutil")):
            reason = accmon_cli.why_unknown(device, "sm_activity_percent")
            raise Skip(f"{reason}, nor does nvidia-smi")
        for name, (low, high) in (bounds | _UNUSED).items():
            values = accmon_cli.series(snapshots, rig.gpu, f"{name}_percent")
            rig.report.record(f"accmon's {name}", values)
            known = [value for value in values if value is not None]
            yield in_range(f"{mode}.{name}", median(known) if known else None, low, high)
        yield in_range(f"{mode}.once", single["sm_activity_percent"], *bounds["sm_activity"])
