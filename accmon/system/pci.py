"""The PCI bus as sysfs shows it. Nothing here opens or wakes a device."""

import os
from typing import NamedTuple

from accmon.system.files import link_target, list_directory, read_text, system_path

NVIDIA = "0x10de"
GOOGLE = "0x1ae0"


class Function(NamedTuple):
    """One PCI function, by its sysfs address such as 0000:2f:00.0."""

    address: str

    @property
    def path(self) -> str:
        return system_path(f"/sys/bus/pci/devices/{self.address}")

    @property
    def bus_id(self) -> str:
        """The address as nvidia-smi spells it."""
        return self.address.upper().rjust(16, "0")

    @property
    def driver(self) -> str | None:
        return self.link("driver")

    @property
    def asleep(self) -> bool:
        return self.read("power/runtime_status") in ("suspended", "suspending")

    def read(self, name: str) -> str | None:
        return read_text(f"{self.path}/{name}")

    def link(self, name: str) -> str | None:
        target = link_target(f"{self.path}/{name}")
        return target and os.path.basename(target)


def at(bus_id: str) -> Function:
    domain, _, rest = bus_id.lower().partition(":")
    return Function(f"{domain.lstrip('0').rjust(4, '0')}:{rest}")


def functions(vendor: str) -> list[Function]:
    everything = map(Function, list_directory(system_path("/sys/bus/pci/devices")))
    return [function for function in everything if function.read("vendor") == vendor]


def nvidia_cards() -> list[Function]:
    """GPUs alone: their audio functions and NVSwitches have the same vendor."""
    return [each for each in functions(NVIDIA) if (each.read("class") or "").startswith("0x03")]
