"""Checks that concern no device: shared memory, the BOINC client, and frameworks on the CPU."""

from accmon import system
from accmon.formatting import units
from accmon.formatting.words import plural
from accmon.frameworks import trial
from accmon.model.checks import Fix, Request, Result
from accmon.model.metrics import explain
from accmon.model.snapshot import Snapshot
from accmon.vendors.judging import backend_of, cause_and_fix

_DOCKER_DEFAULT_SHM = 64 << 20
_NEARLY_FULL = 0.9


def shm(snapshot: Snapshot) -> Result:
    host = snapshot.host
    if host.missing.get("shm_total_bytes") == "unsupported" and not system.IS_LINUX:
        return Result("skip", "The host has no file system for shared memory, which could fill.")
    if host.shm_used_bytes is None or host.shm_total_bytes is None:
        reason = host.missing.get("shm_total_bytes") if host.state == "ok" else "pending"
        what = "/dev/shm" if system.IS_LINUX else "Shared memory"
        return Result("skip", f"{what} could not be read: {explain(reason)}.")
    return _judge_shm(host.shm_used_bytes, host.shm_total_bytes, "/dev/shm")


def process_shm(snapshot: Snapshot, pid: int) -> Result:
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
    if total and used >= _NEARLY_FULL * total:
        summary = f"{whose} is nearly full: {units.used_of(used, total)}. {why}"
        clear = "Delete what dead jobs left there."
        fix = Fix(
            f"{clear} Root can also enlarge it: `mount -o remount,size=50% /dev/shm`.",
            in_container=f"{clear} {grow}",
            in_slurm_job=f"{clear} Tell the administrators if it is not yours.",
        )
        return Result("warn", summary, fix)
    return Result("pass", f"{whose} has room: {units.used_of(used, total or None)} in use.")


def boinc(snapshot: Snapshot) -> Result | None:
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


def frameworks_without_devices(snapshot: Snapshot, request: Request) -> list[Result]:
    """Where there is a device, its vendor tries the frameworks."""
    if snapshot.devices or not request.python:
        return []
    results = []
    for each in trial.run_all(request.python, "cpu", {}, request.deadline):
        tried = trial.as_a_whole(each, "CPU device", (), f"Install {each.framework} afresh.")
        results.append(
            Result("note" if tried.status == "pass" else tried.status, tried.summary, tried.fix)
        )
    return results or [Result("skip", f"{request.python} has no framework that accmon knows.")]
