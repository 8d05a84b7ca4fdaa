"""What slows or breaks the traffic between GPUs, in one host and over InfiniBand."""

import os
import re
import struct

from accmon import system
from accmon.doctor.results import CheckRequest, Fix, Result, as_root
from accmon.formatting import units
from accmon.formatting.words import named
from accmon.model.device import Device
from accmon.model.snapshot import Snapshot
from accmon.system import pci
from accmon.system.files import read_bytes
from accmon.vendors.nvidia import gpus_of

_ACS_CAPABILITY = 0x000D
# Source validation and the two kinds of redirect: each sends peer traffic up to the CPU.
_ACS_REDIRECTS = 0b1101
_EXTENDED_CONFIG_START = 256
_AMPLE_LOCKED_MEMORY = 1 << 30


def _exemption(gpus: list[Device], what: str) -> Result | None:
    """The result that stands in for the check, where it need not or cannot be made."""
    if all(_has_nvlink_to_all(gpu, len(gpus)) for gpu in gpus):
        return Result("pass", f"NVLink joins every pair of GPUs, so {what} does not slow them.")
    if system.is_virtual_machine():
        return Result("pass", f"This is a virtual machine, where {what} is needed as it is.")
    if unseen := [gpu for gpu in gpus if not gpu.bus_id or not os.path.isdir(_card(gpu).path)]:
        return Result("skip", f"{named(unseen)}: not found in sysfs, so {what} was not checked.")
    return None


def _has_nvlink_to_all(gpu: Device, count: int) -> bool:
    nvlinks = [link for link in gpu.links or () if link.startswith("NV")]
    return gpu.state == "ok" and len(nvlinks) >= count - 1


def _card(gpu: Device) -> pci.Function:
    return pci.at(gpu.bus_id or "")


def iommu(snapshot: Snapshot, request: CheckRequest) -> Result | None:
    if len(gpus := gpus_of(snapshot)) < 2:
        return None
    if result := _exemption(gpus, "the IOMMU"):
        return result
    grouped = [gpu for gpu in gpus if "iommu_group" in os.listdir(_card(gpu).path)]
    modes = [(gpu, _card(gpu).read("iommu_group/type")) for gpu in grouped]
    if translated := [gpu for gpu, mode in modes if mode and mode.startswith("DMA")]:
        return Result(
            "warn",
            f"{named(translated)}: the IOMMU translates addresses on bare metal. CUDA does not "
            "support PCIe peer-to-peer copies then, and multi-GPU jobs can hang or corrupt data.",
            as_root(
                "NCCL_P2P_DISABLE=1 avoids it. To fix it, boot with iommu=pt or the IOMMU off."
            ),
        )
    unknown = any(mode != "identity" for _, mode in modes)
    if unknown and "iommu=pt" not in system.kernel_parameters():
        return Result(
            "skip", "The IOMMU is on, and this kernel does not say whether it translates."
        )
    return Result("pass", "The IOMMU is off or passes addresses through.")


def _acs_control(bridge: str) -> int | None:
    """0 where the bridge has no ACS. None where only root may read that far."""
    config = read_bytes(f"{bridge}/config", 4096)
    if len(config) < _EXTENDED_CONFIG_START:
        return None
    offset = _EXTENDED_CONFIG_START
    # Bounded, since a faulty device's list may form a ring.
    for _ in range(256):
        if not _EXTENDED_CONFIG_START <= offset <= len(config) - 8:
            break
        header, _, control = struct.unpack_from("<IHH", config, offset)
        if header & 0xFFFF == _ACS_CAPABILITY:
            return int(control)
        offset = header >> 20 & 0xFFC
    return 0


def acs(snapshot: Snapshot, request: CheckRequest) -> Result | None:
    if len(gpus := gpus_of(snapshot)) < 2:
        return None
    if result := _exemption(gpus, "ACS"):
        return result
    if asleep := [gpu for gpu in gpus if gpu.state == "asleep"]:
        return Result("skip", f"{named(asleep)}: asleep, and reading ACS would wake its bridges.")
    paths = [os.path.realpath(_card(gpu).path) for gpu in gpus]
    # Traffic that has reached a root port goes through the CPU anyway, so only switches count.
    chains = [[m.end() for m in re.finditer(r"/\w{4,}:\w\w:\w\w\.\w", path)] for path in paths]
    ports = {path[:end] for path, ends in zip(paths, chains, strict=True) for end in ends[1:-1]}
    controls = {os.path.basename(port): _acs_control(port) for port in sorted(ports)}
    if enabled := [port for port, control in controls.items() if (control or 0) & _ACS_REDIRECTS]:
        return Result(
            "warn",
            f"ACS is on at the PCIe switch ports {', '.join(enabled)}. It sends GPU-to-GPU traffic "
            "through the CPU, which slows NCCL or hangs it.",
            as_root("Turn ACS off in the BIOS, unless this host runs virtual machines."),
        )
    if None in controls.values():
        fix = "Run `sudo lspci -vvv | grep ACSCtl`, and look for SrcValid+."
        return Result("skip", "Only root can read whether ACS is on.", fix)
    return Result("pass", "No PCIe switch above the GPUs has ACS on.")


def locked_memory(snapshot: Snapshot, request: CheckRequest) -> Result | None:
    if not gpus_of(snapshot):
        return None
    if not system.has_infiniband():
        return Result("pass", "There is no InfiniBand, so the limit on locked memory is harmless.")
    limit = system.locked_memory_limit()
    if limit is None or limit >= _AMPLE_LOCKED_MEMORY:
        return Result("pass", "InfiniBand can lock the memory that it needs.")
    return Result(
        "warn",
        f"Locked memory is limited to {units.size(limit)} on a host with InfiniBand. NCCL then "
        "fails to register its buffers.",
        Fix(
            "Run `ulimit -l unlimited`. If that is refused, root must raise that limit.",
            in_container="Start the container with --ulimit memlock=-1.",
            in_slurm_job="Submit with --propagate=NONE, to leave the login node's limit behind.",
        ),
    )
