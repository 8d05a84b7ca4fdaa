"""What the system's files say about NVIDIA's cards and driver. Nothing here asks the driver."""

import os
import re

from msgspec import Struct

from accmon.system import pci
from accmon.system.files import list_directory, read_system, system_path

_VENDOR_ID = "0x10de"
_DISPLAY_CLASS = "0x03"


class KernelModule(Struct, frozen=True):
    version: str
    is_open: bool


def cards() -> list[pci.Function]:
    """GPUs alone, without their audio functions and NVSwitches. Raises OSError."""
    functions = pci.functions(_VENDOR_ID)
    return [each for each in functions if (each.read("class") or "").startswith(_DISPLAY_CLASS)]


def device_nodes() -> set[str]:
    """Such as nvidia0. A container that is given another GPU gets another of these."""
    return {
        name for name in list_directory(system_path("/dev")) if re.fullmatch(r"nvidia\d+", name)
    }


def runs_persistence_daemon() -> bool:
    return os.path.exists(system_path("/var/run/nvidia-persistenced/socket"))


def kernel_module() -> KernelModule | None:
    text = read_system("/proc/driver/nvidia/version") or ""
    match = re.search(r"\s(\d{3}\.\d+(?:\.\d+)?)\s", text + " ")
    return KernelModule(match[1], "Open Kernel Module" in text) if match else None


def driver_of_library(real_path: str) -> str | None:
    """The version of the driver that a libcuda belongs to, which ends its name."""
    match = re.search(r"\.so\.([0-9]{3}\.[0-9.]+)$", real_path)
    return match[1] if match else None


def version_tuple(version: str) -> tuple[int, ...]:
    return tuple(int(part) for part in re.findall(r"[0-9]{1,9}", version))
