"""A GPU's MIG instances. Their handles are fetched anew each tick, since they get reused."""

from typing import Any

import pynvml as nvml
from msgspec.structs import replace

from accmon.model.snapshot import Instance
from accmon.vendors.nvidia import library
from accmon.vendors.nvidia.library import Handle, optional
from accmon.vendors.nvidia.probes import memory_info
from accmon.vendors.nvidia.rates import Absent, Gpm


class Mig:
    def __init__(self, gpm: bool) -> None:
        self._use_gpm = gpm
        self._gpm: dict[int, Gpm] = {}
        self._identities: dict[str, Instance] = {}

    def read(self, parent: Handle) -> list[tuple[Handle, Instance]]:
        found = []
        activity: dict[int | None, Any] = {}
        known, self._identities = self._identities, {}
        for slot in range(optional(nvml.nvmlDeviceGetMaxMigDeviceCount, parent) or 0):
            # Slots in the middle may be empty.
            handle = optional(nvml.nvmlDeviceGetMigDeviceHandleByIndex, parent, slot)
            if handle is None:
                continue
            uuid = optional(library.text, "nvmlDeviceGetUUID", handle)
            identity = known.get(uuid) or _identity(handle, uuid or f"MIG-slot-{slot}")
            self._identities[identity.id] = identity
            if (gpu_instance := identity.gpu_instance_id) not in activity:
                activity[gpu_instance] = self._activity(parent, gpu_instance)
            found.append((handle, _with_readings(identity, handle, activity[gpu_instance])))
        for gone in [each for each in self._gpm if each not in activity]:
            self._gpm.pop(gone).close()
        return found

    def _activity(self, parent: Handle, gpu_instance: int | None) -> Any:
        if not self._use_gpm or gpu_instance is None:
            return Absent("unsupported")
        try:
            result = self._gpm.setdefault(gpu_instance, Gpm(gpu_instance)).read(parent)
        except nvml.NVMLError as error:
            return Absent(library.reason_for(error.value))
        return result if isinstance(result, Absent) else result[0]

    def close(self) -> None:
        for gpm in self._gpm.values():
            gpm.close()


def _identity(handle: Handle, id: str) -> Instance:
    name = optional(library.text, "nvmlDeviceGetName", handle) or ""
    return Instance(
        id,
        name[name.index("MIG") :] if "MIG" in name else "MIG",
        optional(nvml.nvmlDeviceGetGpuInstanceId, handle),
        optional(nvml.nvmlDeviceGetComputeInstanceId, handle),
    )


def _with_readings(identity: Instance, handle: Handle, activity: Any) -> Instance:
    values: dict[str, Any] = {"utilization_percent": activity}
    try:
        memory = memory_info(handle)
        values.update(memory_used_bytes=memory.used, memory_total_bytes=memory.total)
    except nvml.NVMLError as error:
        reason = Absent(library.reason_for(error.value))
        values.update(memory_used_bytes=reason, memory_total_bytes=reason)
    missing = {key: str(values.pop(key)) for key in list(values) if isinstance(values[key], Absent)}
    return replace(identity, missing=missing, **values)


def memory_of(instances: list[Instance]) -> int | None:
    """Memory in use across instances. Compute instances share their GPU instance's."""
    used = {each.gpu_instance_id: each.memory_used_bytes for each in instances}
    return None if None in used.values() else sum(filter(None, used.values()))
