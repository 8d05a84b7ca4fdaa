"""The doctor's checks of TPU chips."""

from accmon.model.checks import Checks, Result
from accmon.model.metrics import explain
from accmon.model.snapshot import Device, Snapshot
from accmon.vendors.judging import by_device, cause_and_fix, devices_of
from accmon.vendors.tpu import VENDOR


def owners(snapshot: Snapshot) -> Result | None:
    return by_device((chip, _owner(snapshot, chip)) for chip in devices_of(snapshot, VENDOR.name))


def _owner(snapshot: Snapshot, chip: Device) -> Result:
    pids = [str(each.pid) for each in snapshot.processes if each.device == chip.id]
    if pids or chip.runtime_state == "serving":
        owner = f"pid {', '.join(pids[:4])}" if pids else "a process that this user cannot see"
        summary = f"held by {owner}. A chip takes one process at a time."
        return Result("note", summary, "To start another job, end that one first.")
    if chip.runtime_state == "no_job" and not chip.hidden_processes:
        return Result("pass", chip.detail or "No job is using it.")
    return Result(
        "skip",
        f"whether a job holds it is unknown, since {explain(chip.runtime_state)}.",
        "Run accmon on the host, as the user who runs the jobs or with sudo.",
    )


def metrics(snapshot: Snapshot) -> Result | None:
    return by_device((chip, _metrics(chip)) for chip in devices_of(snapshot, VENDOR.name))


def _metrics(chip: Device) -> Result:
    if chip.runtime_state == "serving":
        return Result("pass", "metrics are served.")
    if chip.runtime_state == "no_job":
        return Result("skip", "no job, and so no metrics to check.")
    if chip.runtime_state in ("pending", None):
        return Result("skip", f"not checked: {explain(chip.missing.get('utilization_percent'))}.")
    detail = chip.detail or explain(chip.runtime_state)
    if chip.runtime_state == "not_answering":
        return Result("warn", detail, "See whether the job still makes progress.")
    cause, fix = cause_and_fix(detail)
    return Result("note", f"load and memory are unknown. {cause}", fix)


CHECKS = Checks(of_snapshot={"tpu-owners": owners, "tpu-metrics": metrics})
