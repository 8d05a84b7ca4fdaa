"""The kinds of accelerator that accmon reads. A vendor is one folder, and one line here."""

from importlib import import_module

from accmon.model.device import Device
from accmon.vendors.base import Labels, Vendor

# Each has a `VENDOR`. Their devices are listed in this order.
_FOLDERS = (
    "nvidia",
    "tpu",
    "amd",
    "intel",
)

VENDORS: tuple[Vendor, ...] = tuple(import_module(f"{__name__}.{each}").VENDOR for each in _FOLDERS)
_LABELS = {each.name: each.labels for each in VENDORS}


def labels_of(device: Device) -> Labels:
    """Another host may have a vendor that this accmon does not know."""
    return _LABELS.get(device.vendor) or Labels()


def title_of(backend: str) -> str:
    """How a sentence spells a backend's name."""
    titles = {each.backend: each.title for each in VENDORS}
    return titles.get(backend) or backend.upper()
