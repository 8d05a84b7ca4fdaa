"""Google TPUs, through sysfs and libtpu's metrics server, and how a program reaches their chips."""

from collections.abc import Sequence

from accmon.model.device import Device
from accmon.model.settings import Settings
from accmon.system import pci
from accmon.system.files import list_directory, system_path
from accmon.vendors.base import Labels, Reader, Vendor
from accmon.vendors.selector import Selector

VENDOR_ID = "0x1ae0"
_VARIABLE = "TPU_VISIBLE_CHIPS"
# The PCI ids of v2 and v3, and of v4. Later chips are reached through VFIO.
_WITH_ACCEL_NODES = ("0x0027", "0x005e")


class _TpuSelector(Selector):
    """Giving a program only some chips takes the shape of the slice as well."""

    def visible(self) -> list[Device] | None:
        value = self.environment.get(_VARIABLE) or self.environment.get("TPU_VISIBLE_DEVICES")
        if not value:
            return None
        named = {word.strip() for word in value.split(",")}
        return [chip for chip in self.devices if str(chip.index) in named]

    def caveat(self, chosen: Sequence[Device]) -> str | None:
        if len(chosen) == len(self.devices):
            return None
        return (
            "these numbers follow the PCI bus; to use only some chips, a program needs the "
            f"runtime's own in {_VARIABLE}, and their shape in TPU_CHIPS_PER_PROCESS_BOUNDS"
        )


def uses_vfio(functions: Sequence[pci.Function]) -> bool:
    """For the PCI functions of one chip."""
    return functions[0].read("device") not in _WITH_ACCEL_NODES


def nodes_of(index: int, functions: Sequence[pci.Function]) -> tuple[str, ...]:
    """The files in /dev through which a job reaches a chip, as sysfs names them."""
    if uses_vfio(functions):
        groups = (function.link("iommu_group") for function in functions)
        return tuple(system_path(f"/dev/vfio/{group}") for group in groups if group)
    names = list_directory(f"{functions[0].path}/accel") or [f"accel{index}"]
    return (system_path(f"/dev/{names[0]}"),)


def _open_reader(settings: Settings) -> Reader:
    from accmon.vendors.tpu.reader import TpuReader

    return TpuReader(settings)


VENDOR = Vendor(
    name="google",
    backend="tpu",
    open_reader=_open_reader,
    checks=f"{__name__}.checks",
    load_selector=lambda: _TpuSelector,
    visibility_variable=_VARIABLE,
    labels=Labels("Duty cycle", "Duty", "HBM", "HBM", "Cores"),
)
