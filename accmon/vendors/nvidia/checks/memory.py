"""Memory that a new job cannot have."""

from accmon.formatting import units
from accmon.model.checks import Result
from accmon.model.snapshot import Device, Snapshot
from accmon.vendors.judging import judge_reading
from accmon.vendors.nvidia.checks.gpus import gpus_of

_NOTEWORTHY_BYTES = 1 << 30


def unowned(snapshot: Snapshot) -> Result | None:
    return judge_reading(gpus_of(snapshot), "memory_unaccounted_bytes", _unowned)


def _unowned(gpu: Device) -> Result:
    if (gpu.memory_unaccounted_bytes or 0) < _NOTEWORTHY_BYTES:
        return Result("pass", "visible processes account for the memory in use.")
    return Result(
        "warn",
        f"{units.size(gpu.memory_unaccounted_bytes)} of memory is held by no visible process, and "
        "a new job cannot have it.",
        "Its owner is in another container, or is a dead job's child. On the host, "
        "`sudo fuser -v /dev/nvidia*` names it.",
    )
