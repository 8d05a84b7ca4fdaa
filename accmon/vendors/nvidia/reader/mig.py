"""A GPU's MIG instances. Their handles are fetched anew each tick, since they get reused."""

from functools import partial

import pynvml as nvml
from msgspec import Struct

from accmon.model.device import Instance
from accmon.model.metrics import UNSUPPORTED, Missing, with_readings
from accmon.vendors.nvidia import codes
from accmon.vendors.nvidia.reader.library import DriverError, Handle, attempt
from accmon.vendors.nvidia.reader.probes import memory_of


class Partitions(Struct):
    instances: list[Instance] = []
    # By the instance's id.
    handles: dict[str | None, Handle] = {}
    # Why some instance may be absent from these.
    problem: Missing | None = None

    @property
    def memory_used(self) -> int | None:
        """Compute instances share their GPU instance's memory, so each of those counts once."""
        used = {each.gpu_instance_id: each.memory_used_bytes for each in self.instances}
        if self.problem or not used or None in used.values():
            return None
        return sum(filter(None, used.values()))


class MigReader:
    def __init__(self, parent: Handle) -> None:
        self._parent = parent.for_reading("its MIG instances")
        self._identities: dict[str, Instance] = {}

    def read(self, mig_enabled: object) -> Partitions:
        """`mig_enabled` is the GPU's reading of that name."""
        if isinstance(mig_enabled, Missing) and mig_enabled != UNSUPPORTED:
            return Partitions(problem=mig_enabled)
        if mig_enabled is not True:
            return Partitions()
        slots = attempt(lambda: int(self._parent.ask(nvml.nvmlDeviceGetMaxMigDeviceCount)))
        if isinstance(slots, Missing):
            return Partitions(problem=slots)
        found, identities = Partitions(), {}
        for slot in range(slots):
            opened = attempt(partial(self._open, slot))
            if isinstance(opened, Missing):
                found.problem = opened
            elif opened:
                handle, identity = opened
                identities[identity.id], found.handles[identity.id] = identity, handle
                found.instances.append(_read(identity, handle))
        self._identities = identities
        return found

    def _open(self, slot: int) -> tuple[Handle, Instance] | None:
        """None for an empty slot, which may lie between two full ones."""
        try:
            pointer = self._parent.ask(nvml.nvmlDeviceGetMigDeviceHandleByIndex, slot)
        except DriverError as error:
            if error.code == codes.NOT_FOUND:
                return None
            raise
        handle = Handle(pointer, f"{self._parent.label} MIG slot {slot}").for_reading(
            "its identity"
        )
        id = handle.text("nvmlDeviceGetUUID") or f"MIG-slot-{slot}"
        return handle, self._identities.get(id) or _identify(handle, id)


def _identify(handle: Handle, id: str) -> Instance:
    name = handle.text("nvmlDeviceGetName") or ""
    return Instance(
        id,
        name[name.index("MIG") :] if "MIG" in name else "MIG",
        handle.ask(nvml.nvmlDeviceGetGpuInstanceId),
        handle.ask(nvml.nvmlDeviceGetComputeInstanceId),
    )


def _read(identity: Instance, handle: Handle) -> Instance:
    memory = attempt(lambda: memory_of(handle.for_reading("memory_used_bytes")))
    used, _, total = (memory,) * 3 if isinstance(memory, Missing) else memory
    return with_readings(identity, {"memory_used_bytes": used, "memory_total_bytes": total})
