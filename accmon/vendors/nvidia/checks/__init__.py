"""The doctor's checks of NVIDIA's GPUs, driver and CUDA."""

from accmon.doctor.results import Checks
from accmon.vendors.nvidia.checks import health, libraries, peers, software, start

CHECKS = Checks(
    of_snapshot={
        "devices": health.modes_and_fabric,
        "recovery": health.recovery,
        "unowned-memory": health.unowned_memory,
        "recent-xids": health.recent_xids,
    },
    of_this_machine={
        "bus": health.bus,
        "kernel-log": health.kernel_log,
        "cuda-version": software.cuda_version,
        "cuda-architecture": software.cuda_architecture,
        "unowned-memory": health.page_cache,
        "iommu": peers.iommu,
        "acs": peers.acs,
        "locked-memory": peers.locked_memory,
    },
    of_process={
        "process-libraries": libraries.check,
        "process-devices": start.visible_to_process,
    },
    trials={"cuda-start": start.check, "framework": software.CudaFrameworks.run},
    portable=("cuda-version", "cuda-architecture", "process-devices", "cuda-start", "framework"),
)
