"""NVIDIA GPUs, through NVML."""

from accmon.model.settings import Settings
from accmon.vendors.base import Labels, Reader, Vendor


def _open_reader(settings: Settings) -> Reader:
    from accmon.vendors.nvidia.vendor import Nvidia

    return Nvidia(settings)  # type: ignore[return-value]


VENDOR = Vendor(
    name="nvidia",
    backend="nvidia",
    open_reader=_open_reader,
    visibility_variable="CUDA_VISIBLE_DEVICES",
    labels=Labels(instances="MIG instances"),
)
