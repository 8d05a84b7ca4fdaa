"""Finds TPU chips in sysfs. No device node is ever opened: that would lock out the next job."""

from msgspec import Struct

from accmon.system import pci
from accmon.vendors.tpu.nodes import VENDOR_ID, nodes_of, uses_vfio

GIB = 1 << 30


class Generation(Struct, frozen=True):
    name: str
    memory_bytes: int | None
    # How many ids the runtime gives one chip. None where that is not known yet.
    cores: int | None
    # On v2 and v3 memory is reported by core, and the duty cycle by chip.
    duty_by_chip: bool = False

    @property
    def vfio(self) -> bool:
        return uses_vfio(self.name)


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
    for function in pci.functions(VENDOR_ID):
        if generation := _generation(function):
            slot = function.address.rpartition(".")[0]
            by_slot.setdefault(slot, (generation, []))[1].append(function)
    return [
        Chip(index, generation, tuple(functions), nodes_of(index, generation.name, functions))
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
    return Generation(f"TPU {name}", memory, cores, early)
