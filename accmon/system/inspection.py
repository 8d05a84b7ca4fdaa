"""What a process's page shows and no snapshot holds. It blocks while the process is stuck."""

from typing import NamedTuple

import psutil

from accmon.model import secrets
from accmon.model.metrics import explain
from accmon.model.snapshot import Process
from accmon.system import portable

_MOST_CHILDREN = 40
_LONGEST_VALUE = 1000
# The variables that choose a job's devices, its software and its place among its ranks.
_NAMES = {
    *("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"),
    *("VIRTUAL_ENV", "CONDA_DEFAULT_ENV", "CONDA_PREFIX", "PYTHONPATH"),
    *("LD_LIBRARY_PATH", "LD_PRELOAD", "OMP_NUM_THREADS", "MKL_NUM_THREADS"),
    *("SLURM_JOB_ID", "SLURM_JOB_NAME", "SLURM_JOB_GPUS", "SLURM_STEP_GPUS", "SLURM_PROCID"),
    *("PBS_JOBID", "LSB_JOBID", "NVIDIA_VISIBLE_DEVICES", "GPU_DEVICE_ORDINAL"),
    *("ZE_AFFINITY_MASK", "ONEAPI_DEVICE_SELECTOR", "LIBTPU_INIT_ARGS"),
    *("TF_FORCE_GPU_ALLOW_GROWTH", "TF_GPU_ALLOCATOR"),
}
_PREFIXES = (
    *("CUDA_", "NCCL_", "CUDNN_", "CUBLAS_", "HIP_", "ROCR_", "HSA_"),
    *("TPU_", "XLA_", "JAX_", "PYTORCH_", "TORCH_"),
)
_SECRET_WORDS = ("KEY", "TOKEN", "SECRET", "PASS", "PWD", "AUTH", "CRED", "COOKIE", "PRIVATE")


class Inspection(NamedTuple):
    # These two are None where this user may not read them.
    folder: str | None
    variables: dict[str, str] | None
    other_variables: int
    # The first of them, each with its command.
    children: list[tuple[int, str]]
    child_count: int


def _matters(name: str) -> bool:
    is_known = name in _NAMES or name.startswith(_PREFIXES)
    return is_known and not any(word in name.upper() for word in _SECRET_WORDS)


def _command_of(pid: int) -> str:
    words = portable.arguments(pid)
    return " ".join(secrets.hide_in_arguments(words)) if words else "(ended, or hidden)"


def inspect(target: Process) -> Inspection | str:
    """Exactly the process that the user saw, or else why not."""
    if target.started is None:
        return explain(target.missing.get("started"))
    try:
        process = psutil.Process(target.pid)
        if not portable.is_same_process(process, target):
            return explain("gone")
        children = sorted(each.pid for each in process.children())
        found = process.as_dict(["cwd", "environ"])
    except psutil.NoSuchProcess:
        return explain("gone")
    except psutil.AccessDenied:
        return explain("denied")
    everything = found["environ"] or {}
    names = sorted(filter(_matters, everything))
    variables = {name: secrets.hide(everything[name])[:_LONGEST_VALUE] for name in names}
    return Inspection(
        found["cwd"],
        None if found["environ"] is None else variables,
        len(everything) - len(variables),
        [(pid, _command_of(pid)) for pid in children[:_MOST_CHILDREN]],
        len(children),
    )
