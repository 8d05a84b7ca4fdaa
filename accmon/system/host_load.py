"""How hard pressed the host is, on any system."""

import os
import warnings

import psutil

# In a sandbox psutil warns that it lacks the swap traffic, which is not used here.
warnings.filterwarnings("ignore", "'sin' and 'sout' swap memory stats", RuntimeWarning)


def host_swap() -> tuple[int, int]:
    """Bytes used and in all."""
    swap = psutil.swap_memory()
    return swap.used, swap.total


def host_cpu_count() -> int | None:
    return os.cpu_count()


def host_load_average() -> float:
    return round(psutil.getloadavg()[0], 2)
