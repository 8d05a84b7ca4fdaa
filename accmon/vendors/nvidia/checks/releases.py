"""NVIDIA's drivers and CUDA releases, and which go together."""

from accmon import system
from accmon.model.snapshot import Backend
from accmon.vendors.nvidia.checks import runtimes
from accmon.vendors.nvidia.checks.architectures import Version, dotted
from accmon.vendors.nvidia.machine import version_tuple

# The Linux driver that each toolkit first shipped with.
SHIPPED_WITH: dict[Version, str] = {
    (11, 0): "450.51.05",
    (11, 1): "455.23",
    (11, 2): "460.27.03",
    (11, 3): "465.19.01",
    (11, 4): "470.42.01",
    (11, 5): "495.29.05",
    (11, 6): "510.39.01",
    (11, 7): "515.43.04",
    (11, 8): "520.61.05",
    (12, 0): "525.60.13",
    (12, 1): "530.30.02",
    (12, 2): "535.54.03",
    (12, 3): "545.23.06",
    (12, 4): "550.54.14",
    (12, 5): "555.42.02",
    (12, 6): "560.28.03",
    (12, 8): "570.26",
    (12, 9): "575.51.03",
    (13, 0): "580.65.06",
    (13, 1): "590.44.01",
    (13, 2): "595.45.04",
    (13, 3): "610.43.02",
}
# From these on, a driver runs every later minor version of its major one.
MINOR_COMPATIBLE_FROM = {11: "450.80.02", 12: "525.60.13", 13: "580.65.06"}
# The oldest compute capability that a major version builds for, and what it dropped.
OLDEST_ARCHITECTURE = {
    11: ((3, 5), "early Kepler"),
    12: ((5, 0), "Kepler"),
    13: ((7, 5), "Maxwell, Pascal and Volta"),
}


def driver_for(cuda: Version) -> str:
    """What to ask for. Windows' drivers, which WSL uses too, have other numbers than Linux's."""
    floor = MINOR_COMPATIBLE_FROM.get(cuda[0])
    shipped = floor if len(cuda) == 1 else SHIPPED_WITH.get(cuda)
    if shipped and not (system.IS_WINDOWS or system.on_wsl()):
        return f"driver {shipped} or later"
    return f"a driver for CUDA {dotted(cuda)} or later"


def own_cuda(driver: Backend | None) -> Version:
    """The CUDA version of the driver itself. Empty where it is unknown.

    NVML gives that of whichever libcuda loads. It is believed unless that one is seen to be a newer
    driver's: some drivers, such as Jetson's, have numbers that fit no table.
    """
    if not driver or not driver.driver_version or not driver.cuda_version:
        return ()
    claimed, branch = version_tuple(driver.cuda_version), version_tuple(driver.driver_version)[:1]
    if not runtimes.forward_compatibility_driver(driver.driver_version):
        return claimed
    shipped = (cuda for cuda, first in SHIPPED_WITH.items() if version_tuple(first)[:1] <= branch)
    return min(claimed, max(shipped, default=(10, 2)))
