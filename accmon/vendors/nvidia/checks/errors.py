"""What the driver itself has reported: Xids, and the recovery that it asks for."""

from accmon.model.checks import Result, as_root
from accmon.model.device import Device
from accmon.model.snapshot import Snapshot
from accmon.vendors.judging import by_device, judge_reading, unread
from accmon.vendors.nvidia import xids
from accmon.vendors.nvidia.checks.gpus import gpus_of

_MOST_XIDS_TOLD = 8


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


def judge_xids(reports: list[xids.Report]) -> Result:
    """A warning only where NVIDIA's catalogue asks for something to be done to the machine."""
    reports = list(dict.fromkeys(reports))
    faults = [each for each in reports if xids.needs_repair(*each)]
    told = (faults or reports)[:_MOST_XIDS_TOLD]
    listed = "; ".join(f"Xid {each.code} ({xids.meaning(*each)})" for each in told)
    fix = " ".join(dict.fromkeys(xids.advice(*each) for each in told))
    if faults:
        return Result("warn", f"{listed}.", as_root(fix))
    return Result("note", f"{listed}.", fix)


def recent_xids(snapshot: Snapshot) -> list[Result]:
    verdicts = []
    for gpu in gpus_of(snapshot):
        if gpu.xids:
            verdicts.append((gpu, judge_xids([xids.Report(each.code) for each in gpu.xids])))
        elif gpu.state == "ok" and gpu.missing.get("xid_errors") in ("error", "timeout"):
            verdicts.append((gpu, unread(gpu, "xid_errors")))
    return by_device(verdicts)
