"""ROCm's variables, read as its runtime reads them. Its indices count partitions, and APUs too."""

import re
from collections.abc import Mapping, Sequence
from functools import cached_property

from accmon.model.device import Device
from accmon.system.files import system_path
from accmon.vendors.amd import DRIVERS, VARIABLE, kfd
from accmon.vendors.amd.kfd import Node
from accmon.vendors.drm import access
from accmon.vendors.drm.selector import DrmSelector
from accmon.vendors.selector import Variables

# These are indices into what VARIABLE has left. HIP takes the first that is set, even if empty.
_OF_HIP, _OF_OPENCL = ("HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES"), "GPU_DEVICE_ORDINAL"
VARIABLES = (VARIABLE, *_OF_HIP, _OF_OPENCL)


def limits_in(environment: Mapping[str, str]) -> dict[str, str]:
    """The variables that take effect, in the order in which they do."""
    later = next((name for name in (*_OF_HIP, _OF_OPENCL) if name in environment), None)
    return {name: environment[name] for name in (VARIABLE, later) if name and name in environment}


def left_by(limits: Mapping[str, str], nodes: list[Node]) -> tuple[list[Node], str | None]:
    """What a program gets, in its order, and the first entry that named nothing."""
    bad_entry = None
    for value in limits.values():
        chosen: list[Node] = []
        for entry in (each.strip() for each in value.rstrip(", ").split(",")):
            if (node := _named(entry, nodes)) is None or node in chosen:
                bad_entry = bad_entry or entry
                break
            chosen.append(node)
        nodes = chosen
    return nodes, bad_entry


def _named(entry: str, nodes: list[Node]) -> Node | None:
    if re.fullmatch("[0-9]{1,9}", entry):
        return nodes[int(entry)] if int(entry) < len(nodes) else None
    if not re.fullmatch("gpu-[0-9a-f]+", start := entry.lower()):
        return None
    found = [n for n in nodes if n.unique_id and f"gpu-{n.unique_id:016x}".startswith(start)]
    return found[0] if len(found) == 1 else None


class RocmSelector(DrmSelector):
    drivers, runtime, variable = DRIVERS, "ROCm", VARIABLE

    @cached_property
    def counted(self) -> list[Node]:
        return kfd.read_topology(self._cards).rocm_devices()

    def _indices_of(self, device: Device) -> list[int]:
        return [n for n, node in enumerate(self.counted) if node.card.bus_id == device.bus_id]

    def why_closed(self, device: Device) -> str | None:
        is_open = self._indices_of(device) and access.may_open(system_path(kfd.NODE))
        if is_open or not self._is_here(device):
            return None
        return "not open to ROCm for this user; `accmon doctor` says why"

    def hiding_variables(self) -> str | None:
        return " and ".join(limits_in(self.environment)) or None

    def _left(self) -> list[Node]:
        return left_by(limits_in(self.environment), self.counted)[0]

    def visible(self) -> list[Device] | None:
        if not limits_in(self.environment) or not any(map(self._is_here, self.devices)):
            return None
        left = {node.card.bus_id for node in self._left()}
        return [device for device in self.devices if device.bus_id in left]

    def _value_for(self, chosen: Sequence[Device]) -> str:
        """Of a partitioned GPU, the partitions that the caller has."""
        left = self._left()
        indices = (index for device in chosen for index in self._indices_of(device))
        return ",".join(str(index) for index in indices if self.counted[index] in left)

    def variables_for(self, chosen: Sequence[Device]) -> Variables:
        if closed := next((each for each in chosen if not self._indices_of(each)), None):
            raise self._unlisted(closed)
        value = self._value_for(chosen)
        # Ray refuses to start where only the first is set.
        all_left = ",".join(map(str, range(len(value.split(",")))))
        return dict.fromkeys(VARIABLES) | {VARIABLE: value, _OF_HIP[0]: all_left}
