"""Credits a chip's readings to the processes that hold it.

One process at a time can use a device node. Its forks merely inherit the descriptor.
"""

from accmon.model.device import Device, Instance
from accmon.model.metrics import Missing, with_readings
from accmon.model.snapshot import Process
from accmon.vendors.tpu.reader.chips import Chip
from accmon.vendors.tpu.reader.owners import Owner

_SOURCES = {
    "device_memory_bytes": "memory_used_bytes",
    "utilization_percent": "utilization_percent",
    "utilization_peak_percent": "utilization_percent",
}


def rows_of(chip: Chip, device: Device, owners: list[Owner]) -> list[Process]:
    """`owners` come oldest first."""
    # On 7x each core has a node of its own, and so may have an owner of its own.
    has_core_nodes = len(device.instances) == len(chip.nodes)
    cores = dict(zip(chip.nodes, device.instances, strict=True)) if has_core_nodes else {}
    rows, unclaimed = [], set(chip.nodes)
    for owner in owners:
        # An owner that only sysfs names has the whole chip.
        nodes = unclaimed & owner.nodes if owner.nodes else set(unclaimed)
        unclaimed -= nodes
        core = cores.get(next(iter(nodes))) if len(nodes) == 1 else None
        row = Process(owner.pid, device.id, "C", core.id if core else None)
        rows.append(with_readings(row, _readings((core or device) if nodes else None)))
    return rows


def _readings(held: Device | Instance | None) -> dict[str, object]:
    if held is None:
        return dict.fromkeys(_SOURCES, Missing("unsupported"))
    return {
        key: Missing(held.missing[source]) if source in held.missing else getattr(held, source)
        for key, source in _SOURCES.items()
    }
