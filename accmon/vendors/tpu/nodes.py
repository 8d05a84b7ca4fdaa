"""The files in /dev through which a job reaches a chip, as sysfs names them."""

from accmon.system import pci
from accmon.system.files import list_directory, system_path

VENDOR_ID = "0x1ae0"


def uses_vfio(name: str) -> bool:
    return name not in ("TPU v2", "TPU v3", "TPU v4")


def nodes_of(index: int, name: str, functions: list[pci.Function]) -> tuple[str, ...]:
    if uses_vfio(name):
        groups = (function.link("iommu_group") for function in functions)
        return tuple(system_path(f"/dev/vfio/{group}") for group in groups if group)
    names = list_directory(f"{functions[0].path}/accel") or [f"accel{index}"]
    return (system_path(f"/dev/{names[0]}"),)
