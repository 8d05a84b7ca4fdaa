"""The doctor's checks of NVIDIA's GPUs, driver and CUDA."""

from accmon.model.checks import Checks
from accmon.vendors.nvidia.checks import (
    access,
    bus,
    errors,
    frameworks,
    kernel_log,
    libraries,
    memory,
    peers,
    process,
    start,
    versions,
)

CHECKS = Checks(
    of_snapshot={
        "devices": access.check,
        "recovery": errors.recovery,
        "unowned-memory": memory.unowned,
        "recent-xids": errors.recent_xids,
    },
    of_this_machine={
        "bus": bus.compare_with_driver,
        "kernel-log": kernel_log.check,
        "cuda-version": versions.cuda_version,
        "cuda-architecture": versions.cuda_architecture,
        "unowned-memory": memory.page_cache,
        "iommu": peers.iommu,
        "acs": peers.acs,
        "locked-memory": peers.locked_memory,
    },
    of_process={
        "process-libraries": libraries.check,
        "process-devices": process.visible_devices,
    },
    trials={"cuda-start": start.check, "framework": frameworks.check},
    portable=("cuda-version", "cuda-architecture", "process-devices", "cuda-start", "framework"),
)
