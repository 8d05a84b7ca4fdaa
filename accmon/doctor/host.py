"""Checks of this machine's bus, kernel log and limits."""

import os
import re
import resource
import struct
from contextlib import suppress

from accmon import system
from accmon.doctor.devices import judge_xids
from accmon.formatting import units
from accmon.formatting.devices import named
from accmon.formatting.text import plural
from accmon.model.checks import Result, gravest
from accmon.model.snapshot import Snapshot
from accmon.system import pci
from accmon.system.files import list_directory, read_bytes, read_system, system_path
from accmon.vendors.nvidia import machine

_MAX_LOG_READS = 200_000
_ACS_CAPABILITY = 0x000D
# Source validation and the two kinds of redirect: each sends peer traffic up to the CPU.
_ACS_REDIRECTS = 0b1101
_AMPLE_LOCKED_MEMORY = 1 << 30


def bus(snapshot: Snapshot) -> Result | None:
    cards, listed = machine.cards(), snapshot.gpus
    if snapshot.host.state != "ok":
        return Result("skip", "The driver gave no list to compare with the PCI bus.")
    if not cards:
        return (
            Result("skip", "The PCI bus shows no NVIDIA card to compare with.") if listed else None
        )
    addresses = {pci.at(gpu.bus_id).address for gpu in listed if gpu.bus_id}
    # A GPU that cannot be opened has a row, but no address.
    nameless = sum(gpu.bus_id is None for gpu in listed)
    absent = [card for card in cards if card.address not in addresses]
    if len(absent) <= nameless:
        return Result(
            "pass", f"The driver lists each of the bus's {plural(len(cards), 'NVIDIA card')}."
        )
    where = ", ".join(f"{card.address} ({card.driver or 'no driver bound'})" for card in absent)
    count = plural(len(absent), "NVIDIA card")
    seen = f"The PCI bus has {count} that the driver does not list: {where}."
    if all(card.driver in ("vfio-pci", "pci-stub") for card in absent):
        return Result("note", f"{seen} That is how a card is set aside for a virtual machine.")
    if listed and (system.in_container() or "SLURM_JOB_ID" in os.environ):
        return Result("note", f"{seen} A container or a batch job sees only what it was given.")
    return Result(
        "warn",
        f"{seen} No job can use such a card.",
        "Look for NVRM lines in the kernel log. Check its power cables, and that the driver's "
        "branch supports it.",
    )


def _kernel_log() -> str | None:
    try:
        descriptor = os.open(system_path("/dev/kmsg"), os.O_RDONLY | os.O_NONBLOCK)
    except OSError:
        return None
    records = []
    with open(descriptor, "rb", buffering=0) as log:
        for _ in range(_MAX_LOG_READS):
            # A record was overwritten while we read; the next read carries on.
            with suppress(BrokenPipeError):
                if not (record := log.read(8192)):
                    break
                records.append(record)
    return b"".join(records).decode(errors="replace")


def kernel_log(snapshot: Snapshot) -> Result | None:
    if not snapshot.gpus and not machine.cards():
        return None
    if (log := _kernel_log()) is None:
        fix = "Run `sudo dmesg | grep Xid`."
        return Result(
            "skip", "The kernel log is not readable, so past Xid errors are unknown.", fix
        )
    codes: dict[str, list[int]] = {}
    for address, code in re.findall(r"NVRM: Xid \((?:PCI:)?([0-9a-fA-F:.]+)\): (\d{1,4})\b", log):
        codes.setdefault(address, []).append(int(code))
    results = [judge_xids(found, f"The kernel log, for {card}") for card, found in codes.items()]
    return gravest(results) if results else Result("pass", "The kernel log holds no Xid error.")


def _peer_traffic_matters(snapshot: Snapshot, what: str) -> Result | None:
    """The result that stands in for the check, where it need not be made."""
    if re.search(r"^flags.*\bhypervisor\b", read_system("/proc/cpuinfo") or "", re.M):
        return Result("pass", f"This is a virtual machine, where {what} is needed as it is.")
    if all(link == "X" or link.startswith("NV") for g in snapshot.gpus for link in g.links or "?"):
        return Result("pass", f"NVLink joins every pair of GPUs, so {what} does not slow them.")
    return None


def iommu(snapshot: Snapshot) -> Result | None:
    cards = {gpu.index: (gpu, pci.at(gpu.bus_id)) for gpu in snapshot.gpus if gpu.bus_id}
    if len(cards) < 2:
        return None
    if result := _peer_traffic_matters(snapshot, "the IOMMU"):
        return result
    if not all(os.path.isdir(card.path) for _, card in cards.values()):
        return Result("skip", "The IOMMU could not be checked: sysfs does not show the GPUs.")
    modes = {
        i: card.read("iommu_group/type")
        for i, (_, card) in cards.items()
        if card.link("iommu_group")
    }
    if translated := [cards[i][0] for i, mode in modes.items() if (mode or "").startswith("DMA")]:
        return Result(
            "warn",
            f"{named(translated)}: the IOMMU translates addresses on bare metal. CUDA does not "
            "support PCIe peer-to-peer copies then, and multi-GPU jobs can hang or corrupt data.",
            "Boot with iommu=pt, or turn the IOMMU off. NCCL_P2P_DISABLE=1 avoids it meanwhile.",
        )
    if None in modes.values() and "iommu=pt" not in (read_system("/proc/cmdline") or "").split():
        return Result(
            "skip", "The IOMMU is on, and this kernel does not say whether it translates."
        )
    return Result("pass", "The IOMMU is off or passes addresses through.")


def _acs_control(bridge: str) -> int | None:
    """0 where the bridge has no ACS. None where only root may read that far."""
    try:
        config = read_bytes(f"{bridge}/config", 4096)
    except OSError:
        return None
    if len(config) < 256:
        return None
    offset = 256
    for _ in range(256):
        if not 256 <= offset <= len(config) - 8:
            break
        header, _, control = struct.unpack_from("<IHH", config, offset)
        if header & 0xFFFF == _ACS_CAPABILITY:
            return int(control)
        offset = header >> 20 & 0xFFC
    return 0


def acs(snapshot: Snapshot) -> Result | None:
    awake = [gpu.bus_id for gpu in snapshot.gpus if gpu.bus_id and gpu.state == "ok"]
    if len(awake) < 2:
        return None
    if result := _peer_traffic_matters(snapshot, "ACS"):
        return result
    paths = [os.path.realpath(pci.at(bus_id).path) for bus_id in awake]
    if not all(map(os.path.isdir, paths)):
        return Result("skip", "ACS could not be checked: sysfs does not show the GPUs.")
    # Traffic that has reached a root port goes through the CPU anyway, so only switches count.
    chains = [[m.end() for m in re.finditer(r"/\w{4,}:\w\w:\w\w\.\w", path)] for path in paths]
    ports = {path[:end] for path, ends in zip(paths, chains, strict=True) for end in ends[1:-1]}
    controls = {os.path.basename(port): _acs_control(port) for port in sorted(ports)}
    if enabled := [port for port, control in controls.items() if (control or 0) & _ACS_REDIRECTS]:
        return Result(
            "warn",
            f"ACS is on at the PCIe switch ports {', '.join(enabled)}. It sends GPU-to-GPU traffic "
            "through the CPU, which slows NCCL or hangs it.",
            "Turn ACS off in the BIOS, unless this host runs virtual machines.",
        )
    if None in controls.values():
        fix = "Run `sudo lspci -vvv | grep ACSCtl`, and look for SrcValid+."
        return Result("skip", "Only root can read whether ACS is on.", fix)
    return Result("pass", "No PCIe switch above the GPUs has ACS on.")


def locked_memory(snapshot: Snapshot) -> Result | None:
    if not snapshot.gpus:
        return None
    limit, _ = resource.getrlimit(resource.RLIMIT_MEMLOCK)
    if not list_directory(system_path("/sys/class/infiniband")):
        return Result("pass", "There is no InfiniBand, so the limit on locked memory is harmless.")
    if limit == resource.RLIM_INFINITY or limit >= _AMPLE_LOCKED_MEMORY:
        return Result("pass", "InfiniBand can lock the memory that it needs.")
    return Result(
        "warn",
        f"Locked memory is limited to {units.size(limit)} on a host with InfiniBand. NCCL then "
        "fails to register its buffers.",
        "Run `ulimit -l unlimited`, or start the container with --ulimit memlock=-1.",
    )
