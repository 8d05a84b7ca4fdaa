"""The doctor's checks of NVIDIA's GPUs, driver and CUDA."""

from accmon.model.checks import Checks
from accmon.vendors.nvidia.checks import bus, errors, memory, peers, process, versions

CHECKS = Checks(
    of_snapshot={
        "recovery": errors.recovery,
        "unowned-memory": memory.unowned,
        "recent-xids": errors.recent_xids,
    },
    of_this_machine={
        "cuda-version": versions.cuda_version,
        "cuda-architecture": versions.cuda_architecture,
        "bus": bus.compare_with_driver,
        "kernel-log": errors.kernel_log,
        "iommu": peers.iommu,
        "acs": peers.acs,
        "locked-memory": peers.locked_memory,
    },
    of_process={
        "process-libraries": process.libraries,
        "process-devices": process.visible_devices,
    },
)
