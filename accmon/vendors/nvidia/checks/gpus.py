"""NVIDIA's part of a snapshot."""

from accmon.model.device import Device
from accmon.model.snapshot import Backend, Snapshot
from accmon.vendors.judging import backend_of, devices_of
from accmon.vendors.nvidia import VENDOR


def gpus_of(snapshot: Snapshot) -> list[Device]:
    return devices_of(snapshot, VENDOR.name)


def driver_of(snapshot: Snapshot) -> Backend | None:
    return backend_of(snapshot, VENDOR.backend)
