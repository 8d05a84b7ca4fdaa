"""The PCI bus as sysfs shows it. Nothing here opens or wakes a device."""

import os

from msgspec import Struct

from accmon.system.common import IS_LINUX, Unsupported
from accmon.system.files import link_target, read_bytes, read_text, system_path

_DEVICES = "/sys/bus/pci/devices"
# Of the functions that were on the bus at the last look. A server has hundreds.
_vendor_ids: dict[str, str | None] = {}


class Function(Struct, frozen=True):
    """One PCI function, by its sysfs address such as 0000:2f:00.0."""

    address: str

    @property
    def path(self) -> str:
        return system_path(f"{_DEVICES}/{self.address}")

    @property
    def bus_id(self) -> str:
        """The address as a snapshot spells it, such as 00000000:2F:00.0."""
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


def functions(vendor_id: str) -> list[Function]:
    """Those with a vendor id such as 0x10de. Raises OSError where the bus cannot be read."""
    if not IS_LINUX:
        raise Unsupported("list of PCI cards that accmon reads")
    try:
        addresses = sorted(os.listdir(system_path(_DEVICES)))
    except FileNotFoundError:
        # A machine can have no PCI bus, but every Linux has /sys/bus where sysfs is mounted.
        os.listdir("/sys/bus")
        return []
    global _vendor_ids
    found = {each: _vendor_ids.get(each) or _vendor_id(Function(each)) for each in addresses}
    _vendor_ids = found
    return [Function(each) for each in addresses if found[each] == vendor_id]


def _vendor_id(function: Function) -> str | None:
    try:
        return read_bytes(f"{function.path}/vendor", 64).decode(errors="replace").strip()
    except FileNotFoundError:
        # It was removed a moment ago.
        return None
