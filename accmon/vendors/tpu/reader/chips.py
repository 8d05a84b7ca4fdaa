"""Finds TPU chips in sysfs. No device node is ever opened: that would lock out the next job."""

from msgspec import Struct

from accmon.system import pci
from accmon.system.files import list_directory, system_path

GIB = 1 << 30
_VENDOR_ID = "0x1ae0"


class Generation(Struct, frozen=True):
    name: str
    memory_bytes: int | None
    # How many ids the runtime gives one chip. None where that is not known yet.
    cores: int | None
    # On v2 and v3 memory is reported by core, and the duty cycle by chip.
    duty_by_chip: bool = False
    vfio: bool = True


# Ids that tpu-info does not list yet.
_NEWER = {
    "0x0083": Generation("TPU 8i", None, None),
    "0x007c": Generation("TPU 8t", None, None),
    "0x0056": Generation("TPU plc", None, None),
}


class Chip(Struct, frozen=True):
    index: int
    generation: Generation
    functions: tuple[pci.Function, ...]
    nodes: tuple[str, ...]

    @property
    def id(self) -> str:
        return f"TPU-{self.functions[0].address}"


def find_chips() -> list[Chip]:
    """Raises OSError where the bus cannot be read."""
    by_slot: dict[str, tuple[Generation, list[pci.Function]]] = {}
    for function in pci.functions(_VENDOR_ID):
        if generation := _generation(function):
            slot = function.address.rpartition(".")[0]
            by_slot.setdefault(slot, (generation, []))[1].append(function)
    return [
        Chip(index, generation, tuple(functions), _nodes(index, generation, functions))
        for index, (generation, functions) in enumerate(by_slot.values())
    ]


def _generation(function: pci.Function) -> Generation | None:
    # Every Google Cloud VM has a network card or disk of this vendor; they need no import.
    if (function.read("class") or "")[:4] in ("0x01", "0x02"):
        return None
    from tpu_info.device import TpuChip

    device = function.read("device") or ""
    chip = TpuChip.from_pci_device_id(device, function.read("subsystem_device") or "")
    if chip is None:
        return _NEWER.get(device)
    name, memory_gib, cores = chip.value
    early = name in ("v2", "v3")
    # tpu-info's figure is for a core on v2 and v3, and for the chip afterwards.
    memory = memory_gib * GIB * (cores if early else 1)
    return Generation(f"TPU {name}", memory, cores, early, vfio=not early and name != "v4")


def _nodes(index: int, generation: Generation, functions: list[pci.Function]) -> tuple[str, ...]:
    if generation.vfio:
        groups = (function.link("iommu_group") for function in functions)
        return tuple(system_path(f"/dev/vfio/{group}") for group in groups if group)
    names = list_directory(f"{functions[0].path}/accel") or [f"accel{index}"]
    return (system_path(f"/dev/{names[0]}"),)
