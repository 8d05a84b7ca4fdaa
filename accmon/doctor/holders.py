"""Devices whose memory is taken: by a job at work, by orphaned workers, or by the dead."""

import math

from accmon import system
from accmon.accounts.findings.job_window import INITS
from accmon.formatting import units
from accmon.model.checks import Fix, Request, Result
from accmon.model.device import Device
from accmon.model.snapshot import Process, Snapshot
from accmon.system.files import read_text
from accmon.vendors.judging import by_device, holders_of

# The driver's own reserve and a job's context each take some hundreds of MiB.
_CONTEXT_BYTES = 1 << 30
_NEARLY_ALL = 0.9
_MUCH = 0.25


def full_memory(snapshot: Snapshot) -> list[Result]:
    return by_device((device, _fullness(device, snapshot)) for device in snapshot.devices)


def _fullness(device: Device, snapshot: Snapshot) -> Result | None:
    used, total = device.memory_used_bytes, device.memory_total_bytes
    # A device with a runtime takes one job at a time anyway, and the kernel frees its own caches.
    is_kernels = device.missing.get("memory_unaccounted_bytes") == "kernel_memory"
    if (
        used is None
        or not total
        or device.runtime_state
        or is_kernels
        or used < _NEARLY_ALL * total
    ):
        return None
    if total - used >= _CONTEXT_BYTES:
        return Result("note", "over 90% of its memory is in use, so only a small job will fit.")
    fix = "Wait for its jobs, which `accmon --once` shows, or use another device."
    holders = holders_of(snapshot, device) or "processes that are not visible here"
    summary = f"its memory is full, held by {holders}, with no room for another job."
    return Result("note", summary, fix, "in_use")


def dead_holders(snapshot: Snapshot, request: Request) -> list[Result]:
    return by_device((device, _dead_on(device, snapshot)) for device in snapshot.devices)


def _dead_on(device: Device, snapshot: Snapshot) -> Result | None:
    rows = [
        row for row in snapshot.processes if row.device == device.id and row.device_memory_bytes
    ]
    # The other reasons are for a pid that may be of another namespace, or was not looked up.
    ended = [row for row in rows if row.missing.get("command") == "gone" and _is_gone(row.pid)]
    # A process is a zombie too once its main thread has ended, though others may be at work.
    idle = (row for row in rows if row.started and _is_idle(row, device))
    stuck = [row for row in idle if _is_zombie(row.pid) and system.stat(row.pid)]
    dead = {row.pid: row.device_memory_bytes or 0 for row in (*ended, *stuck)}
    if (held := sum(dead.values())) < _CONTEXT_BYTES:
        return None
    named = ", and ".join(
        f"pid {pid}, {'a zombie' if _is_zombie(pid) else 'which no longer exists'}" for pid in dead
    )
    threads = " ".join(str(row.pid) for row in stuck)
    fix = (
        f"Run `kill -9 {threads}` to end the threads that are left."
        if threads
        else "End any process that it left behind: `sudo fuser -v /dev/nvidia* /dev/dri/*` names "
        "those that have a GPU open."
    )
    return Result(
        "warn",
        f"{units.size(held)} of memory is held by {named}, and a new job cannot have it.",
        Fix(
            f"{fix} If the memory stays taken, root must reset the GPU, or reboot.",
            in_slurm_job="It is left from a job that has ended. Tell the administrators.",
        ),
        "stops" if held >= _NEARLY_ALL * (device.memory_total_bytes or math.inf) else None,
    )


def orphans(snapshot: Snapshot, request: Request) -> list[Result]:
    return by_device((device, _orphans_on(device, snapshot)) for device in snapshot.devices)


def _orphans_on(device: Device, snapshot: Snapshot) -> Result | None:
    total = device.memory_total_bytes
    # Without a start time, the pid may be from another namespace.
    idle = [
        each
        for each in snapshot.processes
        if each.device == device.id and each.started and each.type != "G" and _is_idle(each, device)
    ]
    left = [each for each in idle if _has_lost_its_launcher(each.pid)]
    held = sum(each.device_memory_bytes or 0 for each in left)
    if not total or held < _MUCH * total:
        return None
    pids = [str(each.pid) for each in left]
    is_ours = all(system.user_id(each.pid) == system.own_user_id() for each in left)
    kill = f"If it is not wanted, run `kill {' '.join(pids)}`."
    return Result(
        "warn",
        f"pid {', '.join(pids)}, idle and with its launcher gone, holds {units.size(held)}, which "
        f"is {100 * held / total:.0f}% of the memory.",
        kill if is_ours else Fix(f"It is another user's. {kill}", needs_root=True),
        "stops" if held >= _NEARLY_ALL * total else None,
    )


def _is_idle(process: Process, device: Device) -> bool:
    if process.utilization_percent is None:
        return device.utilization_percent == 0
    return process.utilization_percent == 0 and not process.utilization_peak_percent


def _has_lost_its_launcher(pid: int) -> bool:
    """Its parent alone does not tell: a service's is pid 1 too, and an orphan's need not be."""
    stat = system.stat(pid)
    parent = stat and stat.parent and system.stat(stat.parent)
    if not parent:
        return False
    try:
        group, session = system.group_and_session(pid)
        is_adopted = parent.pid == 1 or system.group_and_session(parent.pid)[1] != session
    except ProcessLookupError:
        return False
    if session == pid:
        # torchrun gives each worker a session of its own, as a service has.
        return parent.name in INITS and bool(system.environment(pid, ["TORCHELASTIC_RUN_ID"]))
    return is_adopted and (_is_gone(group) or _is_gone(session))


def _is_gone(pid: int) -> bool:
    return pid > 0 and system.stat(pid) is None and not system.is_hidden(pid)


def _is_zombie(pid: int) -> bool:
    return "\nState:\tZ" in (read_text(f"/proc/{pid}/status") or "")
