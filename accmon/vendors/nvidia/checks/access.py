"""Modes and states in which a GPU answers, and still takes no new job."""

from collections.abc import Iterator

from accmon.model.checks import Fix, Result, as_root
from accmon.model.device import Device
from accmon.model.snapshot import Snapshot
from accmon.vendors.judging import by_device
from accmon.vendors.nvidia.checks.gpus import gpus_of

MAKE_MIG_INSTANCE = Fix(
    "Make one with `nvidia-smi mig -cgi PROFILE -C`, again after each boot, or turn MIG off with "
    "`nvidia-smi -mig 0`.",
    needs_root=True,
    in_container="Give the container an instance, as with --gpus device=MIG-UUID. If there is "
    "none, make one on the host with `nvidia-smi mig -cgi PROFILE -C`.",
    in_slurm_job="Ask Slurm for an instance, as with --gres=gpu:1g.10gb:1.",
)
_MPS_SERVER = "nvidia-cuda-mps"


def check(snapshot: Snapshot) -> Iterator[Result]:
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
