"""`--gpm` against kernels that fill a known share of the multiprocessors."""

from collections.abc import Iterator
from statistics import median

from tests.hardware import accmon_cli
from tests.hardware.findings import Finding, Skip, in_range
from tests.hardware.nvidia import smi
from tests.hardware.nvidia.rig import Rig

# A kernel has a block for each multiprocessor, or for a quarter of them. None uses tensor cores.
_SM_PERCENT = {"spin": (80, 100), "quarter": (15, 35)}
_TENSOR_PERCENT = 0, 2


def activity(rig: Rig) -> Iterator[Finding]:
    rig.require_gpu_alone()
    if smi.gpus(["mig.mode.current"])[rig.gpu].get("mig.mode.current") == "Enabled":
        raise Skip("under MIG, the load fills only one instance")
    for mode, sm_bounds in _SM_PERCENT.items():
        with rig.load(mode):
            rig.sleep(0.5)
            snapshots = accmon_cli.watch(4, max(rig.seconds(1), 0.25), "--gpm")
            rows = smi.monitor("dmon", rig.gpu, 2, "-s", "u", "--gpm-metrics", "2,5")
        rig.report.record(f"{mode}, nvidia-smi dmon", rows)
        device = accmon_cli.device_in(snapshots[-1], rig.gpu)
        if device["sm_activity_percent"] is None and not any(smi.column(rows, "smutil")):
            reason = accmon_cli.why_unknown(device, "sm_activity_percent")
            raise Skip(f"{reason}, nor does nvidia-smi")
        for name, bounds in (("sm", sm_bounds), ("tensor", _TENSOR_PERCENT)):
            values = accmon_cli.series(snapshots, rig.gpu, f"{name}_activity_percent")
            rig.report.record(f"accmon's {name}", values)
            known = [value for value in values if value is not None]
            yield in_range(f"{mode}.{name}_percent", median(known) if known else None, *bounds)
