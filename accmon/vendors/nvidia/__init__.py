"""NVIDIA GPUs, through NVML."""

from accmon.model.checks import Checks
from accmon.model.settings import Settings
from accmon.vendors.base import Labels, Reader, Vendor


def _open_reader(settings: Settings) -> Reader:
    from accmon.vendors.nvidia.vendor import Nvidia

    return Nvidia(settings)  # type: ignore[return-value]


def _load_checks() -> Checks:
    from accmon.vendors.nvidia.checks import CHECKS

    return CHECKS


VENDOR = Vendor(
    name="nvidia",
    backend="nvidia",
    open_reader=_open_reader,
    load_checks=_load_checks,
    visibility_variable="CUDA_VISIBLE_DEVICES",
    labels=Labels(instances="MIG instances", memory_in_mebibytes=True),
)
