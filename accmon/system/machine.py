"""What kind of place accmon is running in."""

import os
import re
from functools import cache

from accmon.system.files import link_target, read_system, system_path

# The kernel gives its first PID namespace this fixed inode number.
_INITIAL_PID_NAMESPACE = "pid:[4026531836]"


@cache
def sees_host_pids() -> bool:
    return link_target(system_path("/proc/self/ns/pid")) in (None, _INITIAL_PID_NAMESPACE)


@cache
def in_container() -> bool:
    markers = ("/.dockerenv", "/run/.containerenv", "/.singularity.d", "/run/secrets/kubernetes.io")
    if any(os.path.exists(system_path(marker)) for marker in markers):
        return True
    return not sees_host_pids() and not on_wsl()


def on_wsl() -> bool:
    return os.path.exists(system_path("/dev/dxg"))


def runs_persistence_daemon() -> bool:
    return os.path.exists(system_path("/var/run/nvidia-persistenced/socket"))


def nvidia_module() -> tuple[str, bool] | None:
    """The loaded kernel module's version, and whether it is the open one."""
    text = read_system("/proc/driver/nvidia/version") or ""
    match = re.search(r"\s(\d{3}\.\d+(?:\.\d+)?)\s", text + " ")
    return (match[1], "Open Kernel Module" in text) if match else None


def version_tuple(version: str) -> tuple[int, ...]:
    return tuple(int(part) for part in re.findall(r"[0-9]{1,9}", version))


def shm_usage(path: str) -> tuple[int, int] | None:
    """Bytes used and in all."""
    try:
        status = os.statvfs(path)
    except OSError:
        return None
    return (status.f_blocks - status.f_bfree) * status.f_frsize, status.f_blocks * status.f_frsize
