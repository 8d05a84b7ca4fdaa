"""NVIDIA GPUs, through NVML."""

from accmon.model.device import Device
from accmon.model.settings import Settings
from accmon.model.snapshot import Backend, Snapshot
from accmon.vendors.base import Labels, Reader, Vendor
from accmon.vendors.selector import Selector

VARIABLE = "CUDA_VISIBLE_DEVICES"


def gpus_of(snapshot: Snapshot) -> list[Device]:
    return [device for device in snapshot.devices if device.vendor == VENDOR.name]


def driver_of(snapshot: Snapshot) -> Backend | None:
    return next((each for each in snapshot.backends if each.name == VENDOR.backend), None)


def _open_reader(settings: Settings) -> Reader:
    try:
        from accmon.vendors.nvidia.reader.driver import NvidiaReader
    except AttributeError as error:
        raise ImportError(f"another package may have replaced pynvml: {error}") from error
    return NvidiaReader(settings)


def _load_selector() -> type[Selector]:
    from accmon.vendors.nvidia.selector import CudaSelector

    return CudaSelector


VENDOR = Vendor(
    name="nvidia",
    backend="nvidia",
    open_reader=_open_reader,
    checks=f"{__name__}.checks",
    load_selector=_load_selector,
    systems=("Linux", "Windows"),
    visibility_variable=VARIABLE,
    labels=Labels(instances="MIG instances", direct_link="NVLink"),
)
