"""The checks that need no vendor's knowledge: of drivers, devices, their memory, and the host."""

import math
import re

from accmon import system
from accmon.accounts.findings.job_window import INITS
from accmon.doctor import frameworks
from accmon.doctor.results import (
    CheckRequest,
    Checks,
    Fix,
    Result,
    as_root,
    backend_of,
    by_device,
    cause_and_fix,
    devices_of,
    holders_of,
    judge_reading,
    unread,
)
from accmon.formatting import units
from accmon.formatting.words import named, plural
from accmon.model.device import Device
from accmon.model.metrics import explain, metrics_of
from accmon.model.snapshot import Backend, Host, Process, Snapshot
from accmon.system.files import read_text
from accmon.vendors import VENDORS, title_of

_UNDER_LOAD_PERCENT = 50
# Healthy GPUs count a few corrected errors, and one whose memory fails thousands a second.
_NOTABLE_CORRECTED_ERRORS, _TOO_MANY_CORRECTED_ERRORS = 1000, 1_000_000
_DANGEROUS_SLOWDOWNS = {"thermal limit", "hardware thermal slowdown", "hardware slowdown"}
_BASIC_READINGS = ("utilization_percent", "memory_used_bytes", "temperature_celsius")
_FAILED_READS = ("error", "timeout", "invalid")
_PCIE_READINGS = ("pcie_generation", "pcie_generation_max", "pcie_width", "pcie_width_max")
# The driver's own reserve and a job's context each take some hundreds of MiB.
_CONTEXT_BYTES = 1 << 30
_NEARLY_ALL = 0.9
_MUCH = 0.25
_DOCKER_DEFAULT_SHM = 64 << 20


# Drivers and devices


def _drivers(snapshot: Snapshot) -> list[Result]:
    if snapshot.host.state != "ok":
        return [_unread_host(snapshot.host)]
    if results := [result for each in snapshot.backends if (result := _backend(snapshot, each))]:
        return results
    if snapshot.devices:
        return [Result("skip", f"{named(snapshot.devices)}: nothing is known of the driver.")]
    absences = [each.detail.partition(". ") for each in snapshot.backends if each.detail]
    causes = "; ".join(cause.rstrip(".") for cause, _, _ in absences) or "no driver lists one"
    fix = " ".join(fix for _, _, fix in absences if fix) or (
        "If this machine should have one, check that the card is seated or attached to the VM."
    )
    return [Result("fail", f"accmon finds no accelerator: {causes}.", _placed(fix))]


def _unread_host(host: Host) -> Result:
    if host.state == "starting":
        wait = "`accmon --once` waits long enough to tell."
        return Result(
            "skip",
            "The driver did not start in time, so no device was checked. It may be hung, or only "
            "slow: with several cards and no persistence mode, it can take 30 s.",
            Fix(f"{wait} Persistence mode makes it start at once.", on_windows=wait),
            "unknown",
        )
    if host.state == "unreachable":
        summary = f"The host cannot be reached, so its driver was not checked: {host.detail}"
        return Result(
            "fail", summary, f"See whether `ssh {host.name} accmon --once` works.", "unknown"
        )
    fix = "If it recurs, read the system's log, and install accmon afresh."
    return Result("fail", f"Nothing could be read: {host.detail}", fix, "unknown")


def _backend(snapshot: Snapshot, backend: Backend) -> Result | None:
    vendor = next((each for each in VENDORS if each.backend == backend.name), None)
    name = title_of(backend.name)
    if backend.state not in ("ok", "absent"):
        cause, fix = cause_and_fix(backend.detail or f"The {name} backend is {backend.state}")
        if backend.state != "failed":
            return Result("skip", cause, fix, "unknown")
        summary = f"{cause} No job can use its devices until that is fixed."
        return Result("fail", summary, _placed(fix))
    if not (listed := devices_of(snapshot, vendor.name if vendor else backend.name)):
        return None
    if backend.driver_version:
        return Result("pass", f"{name} driver {backend.driver_version} is loaded.")
    if all(each.state == "asleep" for each in listed):
        return Result("skip", f"The {name} driver was not asked: that would wake {named(listed)}.")
    return Result("pass", f"{named(listed)}: listed, with no driver version to show.")


def _devices(snapshot: Snapshot) -> list[Result]:
    working_vendors = {each.vendor for each in snapshot.devices if each.state == "ok"}
    states = ((each, _device(each, each.vendor in working_vendors)) for each in snapshot.devices)
    fullness = ((each, _fullness(each, snapshot)) for each in snapshot.devices)
    return by_device(states) + by_device(fullness)


def _device(device: Device, others_work: bool) -> Result:
    # Such a device is read through its job, so a job that is silent is no fault of the device.
    if device.runtime_state and device.state in ("ok", "unresponsive"):
        return Result("pass", "found on the PCI bus.")
    if device.state == "ok":
        return _answers(device)
    if device.state == "asleep":
        return Result("note", "asleep, and so not checked.")
    cause, fix = cause_and_fix(device.detail or "No cause is known")
    if device.state == "denied" and others_work:
        return Result("note", "not open to this user.", fix, "in_use")
    if device.state != "denied":
        return Result("fail", f"{device.state}: {cause}", _placed(fix), "stops")
    return Result("fail", f"denied: {cause}", fix or "Ask for access to it.", "stops")


def _answers(device: Device) -> Result:
    for key in _BASIC_READINGS:
        if (reason := device.missing.get(key)) in _FAILED_READS:
            title = metrics_of(Device)[key].title.lower()
            return Result(
                "skip",
                f"found, but with no reading of {title}: {explain(reason)}.",
                effect="unknown",
            )
    if all(getattr(device, key) is None for key in _BASIC_READINGS):
        return Result("skip", "found, but it gives no utilisation, memory or temperature.")
    return Result("pass", "found and answering.")


def _placed(fix: str | None) -> Fix:
    """A snapshot's advice is the same everywhere, and only its words show that it needs root."""
    text = fix or "Read the system's log, and reboot the host."
    return Fix(text, needs_root=bool(re.search("[Rr]eboot|as root|[Ii]nstall the", text)))


# Health


def _ecc(snapshot: Snapshot) -> list[Result]:
    def judge(device: Device) -> Result:
        if not device.ecc_uncorrected_errors:
            return Result("pass", "no uncorrected ECC error.")
        return Result(
            "fail",
            f"{plural(device.ecc_uncorrected_errors, 'uncorrected ECC error')} since the driver "
            "was loaded. Results from it may be wrong, and jobs may crash.",
            as_root(
                "End its jobs and reset the GPU, or reboot. If errors return, have it replaced."
            ),
            "stops",
        )

    off = [d for d in snapshot.devices if d.ecc_enabled is False and not d.ecc_uncorrected_errors]
    others = [device for device in snapshot.devices if device not in off]
    return [
        *judge_reading(others, "ecc_uncorrected_errors", judge),
        *by_device((device, _corrected_errors(device)) for device in others),
        *by_device((device, Result("skip", "not checked, since ECC is off.")) for device in off),
    ]


def _corrected_errors(device: Device) -> Result | None:
    if (count := device.ecc_corrected_errors) is None:
        has_failed = device.missing.get("ecc_corrected_errors") in _FAILED_READS
        return unread(device, "ecc_corrected_errors") if has_failed else None
    if count < _NOTABLE_CORRECTED_ERRORS:
        return None
    seen = f"{count:,} corrected ECC errors since the driver was loaded, where a few are normal."
    if count < _TOO_MANY_CORRECTED_ERRORS:
        return Result("note", seen, "See whether the count rises under load.")
    return Result(
        "warn",
        f"{seen} Its memory is failing, and jobs may slow down or crash.",
        as_root("End its jobs and reset the GPU. If the count climbs again, have it replaced."),
    )


def _memory_repair(snapshot: Snapshot) -> list[Result]:
    def judge(device: Device) -> Result:
        if device.memory_repair == "none":
            return Result("pass", "no remap of faulty memory is pending.")
        if device.memory_repair == "pending":
            return Result(
                "warn",
                "a remap of faulty memory is pending. Until then the fault can hit another job.",
                as_root("End its jobs and reset the GPU, or reboot."),
            )
        if device.memory_repair == "failed":
            return Result(
                "fail",
                "a remap of faulty memory has failed, so the fault stays in use.",
                as_root("Take the GPU out of service and ask its vendor to replace it."),
                "stops",
            )
        return Result("skip", f"this accmon does not know the state {device.memory_repair!r}.")

    return judge_reading(snapshot.devices, "memory_repair", judge)


def _slowdown(snapshot: Snapshot) -> list[Result]:
    def judge(device: Device) -> Result:
        if "power brake" in device.slowdowns:
            return Result(
                "warn",
                "the power brake is on, which cuts the clocks by half or more.",
                _at_the_machine(
                    "Check the power supply, the GPU's cables and the server's power policy."
                ),
            )
        if _DANGEROUS_SLOWDOWNS & set(device.slowdowns):
            return Result(
                "warn",
                f"slowed by its {' and '.join(device.slowdowns)} at "
                f"{units.celsius(device.temperature_celsius)}, so jobs run slower than they could.",
                _at_the_machine("Check its fans, dust and airflow, and the room's temperature."),
            )
        return Result("pass", "no thermal or power-brake slowdown.")

    return judge_reading(snapshot.devices, "throttle_reasons", judge)


def _pcie(snapshot: Snapshot) -> list[Result]:
    return judge_reading(snapshot.devices, "pcie_generation", _pcie_link)


def _pcie_link(device: Device) -> Result:
    if device.memory_shared:
        return Result("pass", "built in, so its PCIe link does not matter.")
    if device.utilization_percent is None:
        return unread(device, "utilization_percent")
    if device.utilization_percent < _UNDER_LOAD_PERCENT:
        # An idle link slows down to save power.
        return Result("skip", "not under load, so the PCIe link's speed was not judged.")
    # Drivers give 0 for a figure that they do not have.
    generation, best, lanes, most = (getattr(device, key) or 0 for key in _PCIE_READINGS)
    link = f"PCIe gen {generation or '?'} x{lanes or '?'}, of gen {best or '?'} x{most or '?'}"
    # Cloud hosts and many boards give a card half of its lanes by design.
    if 0 < generation < best or 0 < 2 * lanes < most:
        return Result(
            "warn",
            f"under load at {link}. Copies to and from the host are slow.",
            _at_the_machine(
                "Reseat the card, avoid risers, and check the slot's lanes and BIOS setting."
            ),
        )
    if not all((generation, best, lanes, most)):
        return Result("skip", f"not judged, since the driver gives only {link}.")
    return Result("pass", f"under load at {link}.")


def _at_the_machine(text: str) -> Fix:
    return Fix(text, in_slurm_job=f"Pass this on to the cluster's administrators: {text}")


# Memory that is taken: by a job at work, by the dead, or by orphaned workers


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


def _dead_holders(snapshot: Snapshot, request: CheckRequest) -> list[Result]:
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
    who = ", and ".join(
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
        f"{units.size(held)} of memory is held by {who}, and a new job cannot have it.",
        Fix(
            f"{fix} If the memory stays taken, root must reset the GPU, or reboot.",
            in_slurm_job="It is left from a job that has ended. Tell the administrators.",
        ),
        "stops" if held >= _NEARLY_ALL * (device.memory_total_bytes or math.inf) else None,
    )


def _orphans(snapshot: Snapshot, request: CheckRequest) -> list[Result]:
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


# The host


def _shm(snapshot: Snapshot) -> Result:
    host = snapshot.host
    if host.missing.get("shm_total_bytes") == "unsupported" and not system.IS_LINUX:
        return Result("skip", "The host has no file system for shared memory, which could fill.")
    if host.shm_used_bytes is None or host.shm_total_bytes is None:
        reason = host.missing.get("shm_total_bytes") if host.state == "ok" else "pending"
        what = "/dev/shm" if system.IS_LINUX else "Shared memory"
        return Result("skip", f"{what} could not be read: {explain(reason)}.")
    return _judge_shm(host.shm_used_bytes, host.shm_total_bytes, "/dev/shm")


def _process_shm(snapshot: Snapshot, pid: int) -> Result:
    return _judge_shm(*system.shm_usage(pid), f"The /dev/shm of process {pid}")


def _judge_shm(used: int, total: int, whose: str) -> Result:
    why = 'NCCL and data loaders share data there, and die with "Bus error" or "No space left on '
    why += 'device" when it fills, however much disk is free.'
    grow = (
        "Start the container with --shm-size=8g or --ipc=host. In Kubernetes, mount an emptyDir "
        "with medium Memory at /dev/shm."
    )
    # A size of 0 is a tmpfs without a limit.
    if 0 < total <= _DOCKER_DEFAULT_SHM:
        return Result("warn", f"{whose} is only {units.size(total)}, Docker's default. {why}", grow)
    if total and used >= _NEARLY_ALL * total:
        summary = f"{whose} is nearly full: {units.used_of(used, total)}. {why}"
        clear = "Delete what dead jobs left there."
        fix = Fix(
            f"{clear} Root can also enlarge it: `mount -o remount,size=50% /dev/shm`.",
            in_container=f"{clear} {grow}",
            in_slurm_job=f"{clear} Tell the administrators if it is not yours.",
        )
        return Result("warn", summary, fix)
    return Result("pass", f"{whose} has room: {units.used_of(used, total or None)} in use.")


def _boinc(snapshot: Snapshot) -> Result | None:
    if (client := backend_of(snapshot, "boinc")) is None:
        return None
    if client.state == "absent":
        return Result("skip", "No BOINC client is running, or none listens on its port.")
    if client.state == "no_gpu":
        return Result("warn", *cause_and_fix(client.detail or ""))
    if client.state != "ok":
        return Result(
            "warn",
            f"{client.detail} Its tasks may be missing or out of date.",
            "Restart the client without --no_gui_rpc, or name its port in ACCMON_BOINC_PORT.",
        )
    if client.detail:
        fix = "Change that in BOINC's computing preferences or its Activity menu."
        return Result("note", f"{client.detail}, so its GPU tasks wait.", fix)
    tasks = sum(1 for job in snapshot.jobs if job.kind == "boinc")
    return Result("pass", f"The BOINC client answers, and has {plural(tasks, 'GPU task')}.")


# The ids are public.
CHECKS = Checks(
    of_snapshot={
        "driver": _drivers,
        "devices": _devices,
        "ecc": _ecc,
        "memory-repair": _memory_repair,
        "slowdown": _slowdown,
        "pcie": _pcie,
        "shm": _shm,
        "boinc": _boinc,
    },
    of_this_machine={"devices": _orphans, "unowned-memory": _dead_holders},
    of_process={"process-shm": _process_shm},
    trials={"framework": frameworks.without_devices},
    portable=("framework", "unowned-memory"),
)
