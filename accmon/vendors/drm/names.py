"""A card's name, from the lists that the system has."""

import re
from functools import cache

from accmon.system.files import read_system

_PCI_LISTS = ("/usr/share/misc/pci.ids", "/usr/share/hwdata/pci.ids")
_MOST_LIST_BYTES = 8 << 20


@cache
def from_pci_ids(brand: str, pci_id: str) -> str:
    """Such as "AMD Radeon RX 7900 XT/7900 XTX". Slim containers have no list, and get the id."""
    vendor, _, device = map(re.escape, pci_id.partition(":"))
    # A device's number means something only inside its vendor's block.
    pattern = rf"\n{vendor} .*\n(?:[\t#].*\n)*?\t{device} +(.+)"
    for path in _PCI_LISTS:
        if match := re.search(pattern, read_system(path, _MOST_LIST_BYTES) or ""):
            # As in "Navi 31 [Radeon RX 7900 XT/7900 XTX]", the product follows the chip.
            product = re.search(r"\[(.+)\]", match[1])
            return f"{brand} {(product[1] if product else match[1]).removeprefix(brand + ' ')}"
    return f"{brand} GPU {pci_id}"
