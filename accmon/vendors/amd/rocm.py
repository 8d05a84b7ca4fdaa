"""The GPUs as ROCm sees them: KFD's topology, and the variables that choose among its nodes.

ROCm's indices count partitions, and APUs too. Nothing here wakes a GPU.
"""

import re
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property

from msgspec import Struct

from accmon.model.device import Device
from accmon.system.files import list_directory, read_text, system_path
from accmon.vendors.amd import DRIVERS, VARIABLE
from accmon.vendors.drm import DrmCard, access
from accmon.vendors.drm.access import DrmSelector
from accmon.vendors.selector import Variables

KFD_FOLDER = "/sys/class/kfd/kfd"
KFD_NODE = "/dev/kfd"
# These are indices into what VARIABLE has left. HIP takes the first that is set, even if empty.
_OF_HIP, _OF_OPENCL = ("HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES"), "GPU_DEVICE_ORDINAL"
VARIABLES = (VARIABLE, *_OF_HIP, _OF_OPENCL)
_MOST_DIGITS = 20


class KfdNode(Struct, frozen=True):
    """A GPU, or one partition of it. Each is a device to ROCm."""

    number: int
    card: DrmCard
    partition: int
    # What the files under proc/ call it.
    gpu_id: str
    # Such as renderD129.
    render_node: str
    # Such as gfx942.
    target: str | None
    unique_id: int
    hive: int
    dies: int
    memory_bytes: int | None


class KfdTopology(Struct, frozen=True):
    # In ROCm's order.
    nodes: tuple[KfdNode, ...] = ()
    # Whether some node could not be read, as where the device cgroup hides its GPU.
    hides_some: bool = False

    def nodes_of(self, card: DrmCard) -> list[KfdNode]:
        return [node for node in self.nodes if node.card == card]

    def rocm_devices(self) -> list[KfdNode]:
        """What ROCR_VISIBLE_DEVICES counts: those whose render node this process may open."""
        here = access.local_nodes()
        return [node for node in self.nodes if access.may_open(here.get(node.render_node))]


class RocmSelector(DrmSelector):
    drivers, runtime, variable = DRIVERS, "ROCm", VARIABLE

    @cached_property
    def counted(self) -> list[KfdNode]:
        return read_topology(self._cards).rocm_devices()

    def _indices_of(self, device: Device) -> list[int]:
        return [n for n, node in enumerate(self.counted) if node.card.bus_id == device.bus_id]

    def why_closed(self, device: Device) -> str | None:
        is_open = self._indices_of(device) and access.may_open(system_path(KFD_NODE))
        if is_open or not self._is_here(device):
            return None
        return "not open to ROCm for this user; `accmon doctor` says why"

    def hiding_variables(self) -> str | None:
        return " and ".join(limits_in(self.environment)) or None

    def left(self) -> list[KfdNode]:
        """What a program gets, in its order."""
        return left_by(limits_in(self.environment), self.counted)[0]

    def visible(self) -> list[Device] | None:
        if not limits_in(self.environment) or not any(map(self._is_here, self.devices)):
            return None
        left = {node.card.bus_id for node in self.left()}
        return [device for device in self.devices if device.bus_id in left]

    def _value_for(self, chosen: Sequence[Device]) -> str:
        """Of a partitioned GPU, the partitions that the caller has."""
        left = self.left()
        indices = (index for device in chosen for index in self._indices_of(device))
        return ",".join(str(index) for index in indices if self.counted[index] in left)

    def variables_for(self, chosen: Sequence[Device]) -> Variables:
        if closed := next((each for each in chosen if not self._indices_of(each)), None):
            raise self._unlisted(closed)
        value = self._value_for(chosen)
        # Ray refuses to start where only the first is set.
        all_left = ",".join(map(str, range(len(value.split(",")))))
        return dict.fromkeys(VARIABLES) | {VARIABLE: value, _OF_HIP[0]: all_left}


def read_topology(
    cards: Sequence[DrmCard], read: Callable[[str], object] = read_text
) -> KfdTopology:
    """`read` gives a file's text, or anything else where it cannot."""
    folder = system_path(f"{KFD_FOLDER}/topology/nodes")
    by_address = {card.address: card for card in cards}
    nodes, hides_some = [], False
    for number in sorted(int(name) for name in list_directory(folder) if name.isdecimal()):
        if not isinstance(text := read(f"{folder}/{number}/properties"), str):
            hides_some = True
            continue
        facts = _properties(text)
        location = facts.get("location_id", 0)
        slot = f"{facts.get('domain', 0):04x}:{location >> 8:02x}:{location >> 3 & 31:02x}"
        # A partition's number stands where the function's would.
        exact = by_address.get(f"{slot}.{location & 7}")
        if not facts.get("simd_count") or not (card := exact or by_address.get(f"{slot}.0")):
            continue
        gpu_id, bank = (
            read(f"{folder}/{number}/{n}") for n in ("gpu_id", "mem_banks/0/properties")
        )
        size = _properties(bank).get("size_in_bytes") if isinstance(bank, str) else None
        nodes.append(
            KfdNode(
                number,
                card,
                partition=0 if exact else location & 7,
                gpu_id=gpu_id if isinstance(gpu_id, str) else "",
                render_node=f"renderD{facts.get('drm_render_minor')}",
                target=target_name(facts.get("gfx_target_version", 0)),
                unique_id=facts.get("unique_id", 0),
                hive=facts.get("hive_id", 0),
                dies=facts.get("num_xcc") or 1,
                memory_bytes=size if size and size < 1 << 62 else None,
            )
        )
    return KfdTopology(tuple(nodes), hides_some)


def target_name(version: int) -> str | None:
    """90010 is gfx90a."""
    return f"gfx{version // 10000}{version // 100 % 100:x}{version % 100:x}" if version else None


def limits_in(environment: Mapping[str, str]) -> dict[str, str]:
    """The variables that take effect, in the order in which they do."""
    later = next((name for name in (*_OF_HIP, _OF_OPENCL) if name in environment), None)
    return {name: environment[name] for name in (VARIABLE, later) if name and name in environment}


def left_by(limits: Mapping[str, str], nodes: list[KfdNode]) -> tuple[list[KfdNode], str | None]:
    """What a program gets, in its order, and the first entry that named nothing."""
    bad_entry = None
    for value in limits.values():
        chosen: list[KfdNode] = []
        for entry in (each.strip() for each in value.rstrip(", ").split(",")):
            if (node := _named(entry, nodes)) is None or node in chosen:
                bad_entry = bad_entry or entry
                break
            chosen.append(node)
        nodes = chosen
    return nodes, bad_entry


def _named(entry: str, nodes: list[KfdNode]) -> KfdNode | None:
    if re.fullmatch("[0-9]{1,9}", entry):
        return nodes[int(entry)] if int(entry) < len(nodes) else None
    if not re.fullmatch("gpu-[0-9a-f]+", start := entry.lower()):
        return None
    found = [n for n in nodes if n.unique_id and f"gpu-{n.unique_id:016x}".startswith(start)]
    return found[0] if len(found) == 1 else None


def _properties(text: str) -> dict[str, int]:
    pairs = (line.partition(" ") for line in text.splitlines())
    return {
        key: int(value)
        for key, _, value in pairs
        if value.isascii() and value.isdigit() and len(value) <= _MOST_DIGITS
    }
