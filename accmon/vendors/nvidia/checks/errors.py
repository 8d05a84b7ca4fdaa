"""What the driver itself has reported: Xids, and the recovery that it asks for."""

import re

from accmon import log, system
from accmon.model.checks import Result, gravest
from accmon.model.snapshot import Device, Snapshot
from accmon.vendors.judging import by_device, judge_reading, unread
from accmon.vendors.nvidia import machine, xids
from accmon.vendors.nvidia.checks.gpus import gpus_of

# Old drivers omit "PCI:". Under MIG, the instances follow the address.
_XID_LINE = re.compile(r"NVRM: Xid \((?:PCI:)?([0-9a-fA-F:.]+)[^)\n]{0,40}\): ([0-9]{1,4})\b")
_MOST_XIDS_TOLD = 8


def recovery(snapshot: Snapshot) -> Result | None:
    # Drivers before 565 have no such verdict.
    gpus = [gpu for gpu in gpus_of(snapshot) if gpu.missing.get("recovery_action") != "unsupported"]
    return judge_reading(gpus, "recovery_action", _recovery)


def _recovery(gpu: Device) -> Result:
    action = gpu.recovery_action or ""
    if action == xids.recovery_action(0):
        return Result("pass", "the driver asks for no recovery.")
    return Result(
        "fail" if xids.recovery_stops_jobs(action) else "warn",
        "the driver itself says that it needs recovery, and jobs may fail.",
        f"The driver's advice: {action}.",
    )


def judge_xids(codes: list[int]) -> Result:
    """A warning only where NVIDIA's catalogue asks for something to be done to the machine."""
    codes = list(dict.fromkeys(codes))
    faults = [code for code in codes if xids.needs_repair(code)]
    told = (faults or codes)[:_MOST_XIDS_TOLD]
    listed = "; ".join(f"Xid {code} ({xids.meaning(code)})" for code in told)
    fix = " ".join(dict.fromkeys(map(xids.advice, told)))
    return Result("warn" if faults else "note", f"{listed}.", fix)


def recent_xids(snapshot: Snapshot) -> Result | None:
    verdicts = []
    for gpu in gpus_of(snapshot):
        if gpu.xids:
            verdicts.append((gpu, judge_xids([each.code for each in gpu.xids])))
        elif gpu.state == "ok" and gpu.missing.get("xid_errors") in ("error", "timeout"):
            verdicts.append((gpu, unread(gpu, "xid_errors")))
    return by_device(verdicts)


def xids_in(text: str) -> dict[str, list[int]]:
    """The codes in a kernel log, by the card's address."""
    codes: dict[str, list[int]] = {}
    for address, code in _XID_LINE.findall(text):
        codes.setdefault(address, []).append(int(code))
    return codes


def kernel_log(snapshot: Snapshot) -> Result | None:
    if not gpus_of(snapshot) and not machine.cards():
        return None
    ask_root = "Run `sudo dmesg | grep NVRM` on the host."
    try:
        text = system.kernel_log()
    except OSError as error:
        log.exception("reading the kernel log", error)
        summary = f"The kernel log is not readable ({error.strerror}), so past errors are unknown."
        return Result("skip", summary, ask_root)
    if not text:
        return Result("skip", "The kernel log is empty here, so past errors are unknown.", ask_root)
    results = []
    for address, codes in xids_in(text).items():
        result = judge_xids(codes)
        summary = f"The kernel log, for {address}: {result.summary}"
        results.append(Result(result.status, summary, result.fix))
    return gravest(results) if results else Result("pass", "The kernel log holds no Xid error.")
