"""The kinds of accelerator that accmon reads. A vendor is one folder, and one line here."""

from accmon.model.snapshot import Device
from accmon.vendors import nvidia, tpu
from accmon.vendors.base import Labels

VENDORS = (nvidia.VENDOR, tpu.VENDOR)


def labels_of(device: Device) -> Labels:
    """Another host may have a vendor that this accmon does not know."""
    return next((each.labels for each in VENDORS if each.name == device.vendor), Labels())
