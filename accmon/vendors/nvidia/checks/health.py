"""Whether each card is there, well and open to a job, as the driver, the bus and the log say."""

import os
import re
from collections.abc import Iterator
from functools import partial

from msgspec.structs import replace

from accmon import log, system
from accmon.doctor.results import (
    ASK_SLURM,
    CheckRequest,
    Fix,
    Result,
    about,
    as_root,
    by_device,
    judge_reading,
    unread,
)
from accmon.formatting import units
from accmon.formatting.words import named, plural
from accmon.model.device import Device
from accmon.model.snapshot import Snapshot
from accmon.system import pci
from accmon.vendors.nvidia import gpus_of, machine, xids

MAKE_MIG_INSTANCE = Fix(
    "Make one with `nvidia-smi mig -cgi PROFILE -C`, again after each boot, or turn MIG off with "
    "`nvidia-smi -mig 0`.",
    needs_root=True,
    in_container="Give the container an instance, as with --gpus device=MIG-UUID. If there is "
    "none, make one on the host with `nvidia-smi mig -cgi PROFILE -C`.",
    in_slurm_job="Ask Slurm for an instance, as with --gres=gpu:1g.10gb:1.",
)
_INSTALL_OPEN_MODULE = as_root(
    "Install the driver's open kernel modules (nvidia-open, or nvidia-driver-NNN-open), and reboot."
)
_ASK_ROOT = Fix(
    "Run `sudo dmesg | grep NVRM`.",
    in_container="On the host, run `sudo dmesg | grep NVRM`.",
    in_slurm_job="If jobs fail on this node alone, ask the administrators for its NVRM lines.",
)

_MPS_SERVER = "nvidia-cuda-mps"
_MOST_XIDS_TOLD = 8
_UNOWNED_KEY = "memory_unaccounted_bytes"
_NOTEWORTHY_BYTES = 1 << 30
# A real desktop's GPU had 2.3 GiB in use beyond its processes' own.
_DESKTOP_BYTES = 4 << 30
# On a server, an X server that draws nothing holds far less than this.
_DRAWING_BYTES = 100 << 20
# PCI device ids rise with the generation, and Blackwell's start here.
_FIRST_OPEN_ONLY_DEVICE = 0x2900

_ADDRESS = r"([0-9a-fA-F]{4,8}:[0-9a-fA-F]{2}:[0-9a-fA-F]{2})(?:\.[0-7])?"
# Old drivers omit "PCI:". Under MIG, the instances follow the address.
# The gravity comes after the process's name, which may hold the same word.
_XID = re.compile(
    rf"NVRM: Xid \((?:PCI:)?{_ADDRESS}[^)\n]{{0,40}}\): ([0-9]{{1,4}})\b"
    r"(?:[^\n]{0,120} (Fatal|Nonfatal)\b)?"
)
_FALLEN = re.compile(
    rf"NVRM: (?:The NVIDIA )?GPU (?:at )?{_ADDRESS}[^\n]{{0,160}}fallen off the bus"
)
_NOT_STARTED = re.compile(
    rf"NVRM: (?:GPU {_ADDRESS}: )?RmInitAdapter failed! (\([0-9a-fx:]{{1,40}}\))"
)
# /dev/kmsg spells a line break within a message as \x0a.
_CONTINUATION = re.compile(r"\s*(?:\\x0a)+(?:NVRM:)?\s*")
_NEEDS_OPEN_MODULE = "requires use of the NVIDIA open kernel modules"
_FALLEN_XID = xids.ReportedXid(79)


# Modes and states in which a GPU answers, and still takes no new job


def modes_and_fabric(snapshot: Snapshot) -> Iterator[Result]:
    gpus = [gpu for gpu in gpus_of(snapshot) if gpu.state == "ok"]
    yield from by_device((gpu, _mig(gpu) or _compute_mode(gpu, snapshot)) for gpu in gpus)
    yield from by_device((gpu, _fabric(gpu)) for gpu in gpus)


def lacks_mig_instance(gpu: Device) -> bool:
    """With a `detail`, the instances may only be unreadable."""
    return bool(gpu.mig_enabled) and not gpu.instances and not gpu.detail


def _mig(gpu: Device) -> Result | None:
    if not lacks_mig_instance(gpu):
        return None
    summary = "MIG mode is on with no instance, so it runs no CUDA work."
    return Result("warn", summary, MAKE_MIG_INSTANCE, "stops")


def _compute_mode(gpu: Device, snapshot: Snapshot) -> Result | None:
    if gpu.compute_mode == "prohibited":
        fix = as_root("Run `nvidia-smi --compute-mode DEFAULT`.")
        return Result("warn", "its compute mode prohibits every process.", fix, "stops")
    if not (gpu.compute_mode or "").startswith("exclusive") or gpu.mig_enabled:
        return None
    holders = [each for each in snapshot.processes if each.device == gpu.id and each.type != "G"]
    # An MPS server holds the one context on behalf of any number of clients.
    if any(each.type == "M" or _MPS_SERVER in (each.command or "") for each in holders):
        return None
    if holders:
        return Result(
            "note",
            f"in exclusive mode and taken by pid {holders[0].pid}, so it admits no other process.",
            Fix(
                "Wait for that process or end it, or use another GPU.",
                in_slurm_job="Give each process a GPU of its own, as with --gpus-per-task=1.",
            ),
            "stops",
        )
    if gpu.hidden_processes:
        summary = "in exclusive mode, and a process that is not visible here may have taken it."
        return Result("skip", summary, "Run accmon on the host.", "unknown")
    return None


def _fabric(gpu: Device) -> Result | None:
    """A fabric that is not up yet is left to the try of CUDA, which it fails."""
    if gpu.fabric_state not in ("failed", "unhealthy", "limited"):
        return None
    return Result(
        "warn",
        f"the state of its NVLink fabric is {gpu.fabric_state!r}, so jobs across GPUs may fail "
        "or be slow.",
        as_root("Read Fabric Manager's log, and restart it or reset the GPU."),
    )


# Memory that is in use, and that no process owns


def unowned_memory(snapshot: Snapshot) -> list[Result]:
    return judge_reading(gpus_of(snapshot), _UNOWNED_KEY, partial(_unowned, snapshot))


def _unowned(snapshot: Snapshot, gpu: Device) -> Result:
    size = gpu.memory_unaccounted_bytes or 0
    if size < _NOTEWORTHY_BYTES:
        return Result("pass", "the processes that the driver lists account for the memory in use.")
    seen = f"{units.size(size)} of memory is held by no visible process"
    drawing = (each for each in snapshot.processes if each.device == gpu.id and each.type == "G")
    draws = sum(each.device_memory_bytes or 0 for each in drawing) >= _DRAWING_BYTES
    if size < _DESKTOP_BYTES and (gpu.display_active or draws):
        return Result("note", f"{seen}, as is common on a GPU that draws a desktop.")
    fix = Fix(
        "Its owner may be a dead job's child. `sudo fuser -v /dev/nvidia*` names it.",
        on_windows="Its owner may be a dead job's child. Look for it in Task Manager.",
        in_container="Its owner is most likely outside this container. Run accmon on the host.",
        in_slurm_job="Its owner is another job, or is left from one. Tell the administrators.",
    )
    return Result("warn", f"{seen}, and a new job cannot have it.", fix)


def page_cache(snapshot: Snapshot, request: CheckRequest) -> Result | None:
    """GH200 and GB200 give their memory to the kernel, as a NUMA node without CPUs."""
    gpus = [gpu for gpu in gpus_of(snapshot) if gpu.missing.get(_UNOWNED_KEY) == "kernel_memory"]
    if not gpus or (cached := system.page_cache_without_cpus()) < _NOTEWORTHY_BYTES:
        return None
    return Result(
        "note",
        f"{named(gpus)}: {units.size(cached)} of the memory in use is page cache, which has no "
        "owner. It can still fail a job's test for free memory.",
        as_root("Only then, run `echo 1 > /proc/sys/vm/drop_caches`."),
    )


# What the driver has reported: the recovery that it asks for, Xids, and its lines in the log


def recovery(snapshot: Snapshot) -> list[Result]:
    # Drivers before 565 have no such verdict.
    gpus = [gpu for gpu in gpus_of(snapshot) if gpu.missing.get("recovery_action") != "unsupported"]
    return judge_reading(gpus, "recovery_action", _recovery)


def _recovery(gpu: Device) -> Result:
    action = gpu.recovery_action or ""
    if action == xids.recovery_action(0):
        return Result("pass", "the driver asks for no recovery.")
    summary = "the driver itself says that it needs recovery, and jobs may fail."
    fix = as_root(f"The driver's advice: {action}.")
    if gpu.needs_recovery:
        return Result("fail", summary, fix, "stops")
    return Result("warn", summary, fix)


def recent_xids(snapshot: Snapshot) -> list[Result]:
    verdicts = []
    for gpu in gpus_of(snapshot):
        if gpu.xids:
            verdicts.append((gpu, judge_xids([xids.ReportedXid(each.code) for each in gpu.xids])))
        elif gpu.state == "ok" and gpu.missing.get("xid_errors") in ("error", "timeout"):
            verdicts.append((gpu, unread(gpu, "xid_errors")))
    return by_device(verdicts)


def judge_xids(reports: list[xids.ReportedXid]) -> Result:
    """A warning only where NVIDIA's catalogue asks for something to be done to the machine."""
    reports = list(dict.fromkeys(reports))
    faults = [each for each in reports if each.needs_repair]
    told = (faults or reports)[:_MOST_XIDS_TOLD]
    listed = "; ".join(f"Xid {each.code} ({each.meaning})" for each in told)
    fix = " ".join(dict.fromkeys(each.advice for each in told))
    if faults:
        return Result("warn", f"{listed}.", as_root(fix))
    return Result("note", f"{listed}.", fix)


def kernel_log(snapshot: Snapshot, request: CheckRequest) -> list[Result]:
    gpus = gpus_of(snapshot)
    # On WSL the driver runs in Windows, and logs nothing here.
    if system.on_wsl() or (not gpus and not machine.cards()):
        return []
    try:
        text = _CONTINUATION.sub(" ", system.kernel_log())
    except OSError as error:
        log.exception("reading the kernel log", error)
        summary = f"The kernel log is not readable ({error.strerror}), so past errors are unknown."
        return [Result("skip", summary, _ASK_ROOT)]
    if not text:
        return [
            Result("skip", "The kernel log is empty here, so past errors are unknown.", _ASK_ROOT)
        ]
    results = [*_failed_starts(text, gpus), *_logged_errors(text)]
    return results or [
        Result("pass", "The kernel log holds no Xid, and no GPU's failure to start.")
    ]


def xids_in(text: str) -> dict[str, list[xids.ReportedXid]]:
    """By the card's address without its function."""
    reports: dict[str, list[xids.ReportedXid]] = {}
    for address, code, gravity in _XID.findall(text):
        reports.setdefault(address.lower(), []).append(xids.ReportedXid(int(code), gravity))
    return reports


def _logged_errors(text: str) -> Iterator[Result]:
    reports = xids_in(text)
    for address, each in reports.items():
        result = judge_xids(each)
        yield replace(result, summary=f"The kernel log, for {address}: {result.summary}")
    for address in dict.fromkeys(map(str.lower, _FALLEN.findall(text))):
        if _FALLEN_XID not in reports.get(address, ()):
            summary = f"The kernel log says that the GPU at {address} has fallen off the bus."
            yield Result("warn", summary, as_root(_FALLEN_XID.advice))


def _failed_starts(text: str, gpus: list[Device]) -> Iterator[Result]:
    module = machine.kernel_module()
    # The log outlives a change of module.
    if _NEEDS_OPEN_MODULE in text and not (module and module.is_open):
        summary = "The kernel log says that a card works only with NVIDIA's open kernel module."
        yield Result("warn", summary, _INSTALL_OPEN_MODULE, "stops")
        return
    for address, codes in dict(_NOT_STARTED.findall(text)).items():
        card = pci.at(f"{address}.0")
        rows = [gpu for gpu in gpus if gpu.bus_id and pci.at(gpu.bus_id) == card]
        where = f"the card at {card.address}" if address else "a card"
        seen = f'The kernel log says "RmInitAdapter failed! {codes}"'
        if any(gpu.state == "ok" for gpu in rows):
            yield Result("note", f"{seen} for {where}, which has started since.")
        elif any(gpu.state == "asleep" for gpu in rows):
            yield Result("note", f"{seen} for {where}, which is asleep now.")
        elif not rows and _is_given_only_some(gpus):
            yield Result("note", f"{seen} for {where}, which is not among those given here.")
        else:
            fix = as_root(
                "Check its power cables, turn on Above 4G Decoding and try Resizable BAR both ways "
                "in the BIOS, and reinstall the driver with its firmware. Then power the host off "
                "and on."
            )
            summary = f"{seen}: the driver cannot start {where}."
            yield about(rows, Result("warn", summary, fix, "stops"))


# The cards on the PCI bus, against those that the driver lists


def bus(snapshot: Snapshot, request: CheckRequest) -> Iterator[Result]:
    cards, listed = machine.cards(), gpus_of(snapshot)
    if snapshot.host.state != "ok":
        yield Result("skip", "The driver gave no list to compare with the PCI bus.")
        return
    if not cards:
        if listed:
            yield Result("skip", "The PCI bus shows no NVIDIA card to compare with.")
        return
    gpu_of = {pci.at(gpu.bus_id): gpu for gpu in listed if gpu.bus_id}
    absent = [card for card in cards if card not in gpu_of]
    # The row of a sleeping GPU comes from the bus, and not from the driver.
    asleep = {card: gpu for card, gpu in gpu_of.items() if gpu.state == "asleep"}
    # A GPU that cannot be opened has a row, but no address.
    nameless = [gpu for gpu in listed if gpu.bus_id is None]
    unbound = [card for card in (*absent, *asleep) if card.asleep and card.driver is None]
    if unbound:
        yield about([asleep[card] for card in unbound if card in asleep], _no_driver(unbound))
    if too_new := _need_the_open_module([*absent, *asleep]):
        summary = (
            f"The card at {_addresses(too_new)} is a Blackwell or later, which works only with "
            "NVIDIA's open kernel module, and the proprietary one is loaded."
        )
        rows = [asleep[card] for card in too_new if card in asleep]
        yield about(rows, Result("warn", summary, _INSTALL_OPEN_MODULE, "stops"))
    unexplained = [card for card in absent if card not in (*unbound, *too_new)]
    if len(unexplained) > len(nameless):
        yield _not_listed(unexplained, listed)
    elif unexplained:
        yield Result("skip", f"{named(nameless)}: no address to compare with the PCI bus.")
    elif unasked := [gpu for card, gpu in asleep.items() if card not in (*unbound, *too_new)]:
        yield Result("skip", f"{named(unasked)}: asleep, so the driver was not asked for it.")
    else:
        yield Result(
            "pass", f"The driver lists each of the bus's {plural(len(cards), 'NVIDIA card')}."
        )


def _no_driver(cards: list[pci.Function]) -> Result:
    fix = as_root(
        "Install the NVIDIA driver, or run `modprobe nvidia`. On a laptop, also leave its "
        "integrated-only mode."
    )
    summary = f"The NVIDIA card at {_addresses(cards)} is suspended, with no driver bound to it."
    return Result("warn", summary, fix, "stops")


def _need_the_open_module(cards: list[pci.Function]) -> list[pci.Function]:
    module = machine.kernel_module()
    if module is None or module.is_open:
        return []
    ids = {card: card.read("device") or "" for card in cards if card.driver in (None, "nvidia")}
    return [
        card
        for card, id in ids.items()
        if re.fullmatch("0x[0-9a-f]{4}", id) and int(id, 16) >= _FIRST_OPEN_ONLY_DEVICE
    ]


def _not_listed(absent: list[pci.Function], listed: list[Device]) -> Result:
    where = ", ".join(f"{card.address} ({card.driver or 'no driver bound'})" for card in absent)
    count = plural(len(absent), "NVIDIA card")
    seen = f"The PCI bus has {count} that the driver does not list: {where}."
    if all(card.driver in ("vfio-pci", "pci-stub") for card in absent):
        return Result("note", f"{seen} That is how a card is set aside for a virtual machine.")
    if _is_given_only_some(listed):
        return Result("note", f"{seen} A container or a batch job sees only what it was given.")
    fix = Fix(
        "Look for NVRM lines in the kernel log. Check its power cables, and that the driver's "
        "branch supports it.",
        needs_root=True,
        in_container="Recreate the container with --gpus all, and with `compute,utility` as its "
        "NVIDIA_DRIVER_CAPABILITIES.",
        in_slurm_job=ASK_SLURM,
    )
    return Result("warn", f"{seen} It cannot be watched, and most likely not used.", fix)


def _is_given_only_some(listed: list[Device]) -> bool:
    """A container or a batch job sees the whole bus, but not every GPU."""
    return bool(listed) and (system.in_container() or "SLURM_JOB_ID" in os.environ)


def _addresses(cards: list[pci.Function]) -> str:
    return ", ".join(card.address for card in cards)
