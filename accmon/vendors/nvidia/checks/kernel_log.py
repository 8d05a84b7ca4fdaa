"""What the driver has written to the kernel's log."""

import re
from collections.abc import Iterator

from msgspec.structs import replace

from accmon import log, system
from accmon.model.checks import Fix, Request, Result, as_root
from accmon.model.device import Device
from accmon.model.snapshot import Snapshot
from accmon.system import pci
from accmon.vendors.judging import about
from accmon.vendors.nvidia import machine, xids
from accmon.vendors.nvidia.checks import bus
from accmon.vendors.nvidia.checks.errors import judge_xids
from accmon.vendors.nvidia.checks.gpus import gpus_of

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
_FALLEN_XID = 79
_ASK_ROOT = Fix(
    "Run `sudo dmesg | grep NVRM`.",
    in_container="On the host, run `sudo dmesg | grep NVRM`.",
    in_slurm_job="If jobs fail on this node alone, ask the administrators for its NVRM lines.",
)


def xids_in(text: str) -> dict[str, list[xids.Report]]:
    """By the card's address without its function."""
    reports: dict[str, list[xids.Report]] = {}
    for address, code, gravity in _XID.findall(text):
        reports.setdefault(address.lower(), []).append(xids.Report(int(code), gravity))
    return reports


def check(snapshot: Snapshot, request: Request) -> list[Result]:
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
    results = [*_failed_starts(text, gpus), *_errors(text)]
    return results or [
        Result("pass", "The kernel log holds no Xid, and no GPU's failure to start.")
    ]


def _errors(text: str) -> Iterator[Result]:
    reports = xids_in(text)
    for address, each in reports.items():
        result = judge_xids(each)
        yield replace(result, summary=f"The kernel log, for {address}: {result.summary}")
    for address in dict.fromkeys(map(str.lower, _FALLEN.findall(text))):
        if xids.Report(_FALLEN_XID) not in reports.get(address, ()):
            summary = f"The kernel log says that the GPU at {address} has fallen off the bus."
            yield Result("warn", summary, as_root(xids.advice(_FALLEN_XID)))


def _failed_starts(text: str, gpus: list[Device]) -> Iterator[Result]:
    module = machine.kernel_module()
    # The log outlives a change of module.
    needs_open_module = _NEEDS_OPEN_MODULE in text and not (module and module.is_open)
    if needs_open_module:
        summary = "The kernel log says that a card works only with NVIDIA's open kernel module."
        yield Result("warn", summary, bus.INSTALL_OPEN_MODULE, "stops")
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
        elif not rows and bus.is_given_only_some(gpus):
            yield Result("note", f"{seen} for {where}, which is not among those given here.")
        else:
            fix = as_root(
                "Check its power cables, turn on Above 4G Decoding and try Resizable BAR both ways "
                "in the BIOS, and reinstall the driver with its firmware. Then power the host off "
                "and on."
            )
            summary = f"{seen}: the driver cannot start {where}."
            yield about(rows, Result("warn", summary, fix, "stops"))
