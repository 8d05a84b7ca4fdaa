"""What is wrong with a value of CUDA_VISIBLE_DEVICES, and how to mend it."""

import os

from accmon.formatting.words import capitalized, plural
from accmon.model.checks import Fix, Result
from accmon.model.device import Device
from accmon.vendors.nvidia import VARIABLE as VARIABLE
from accmon.vendors.nvidia.selector import select as select

_LONGEST_QUOTE = 400
_OTHER_SCHEDULERS = ("FLUX_JOB_ID", "PBS_JOBID", "LSB_JOBID", "_CONDOR_SLOT")


def quoted(value: str) -> str:
    return f"{VARIABLE}={value[:_LONGEST_QUOTE]}" if value else f"an empty {VARIABLE}"


def problem(value: str, gpus: list[Device]) -> Result | None:
    selection = select(value, gpus)
    if selection.bad_entry is None:
        return None
    entry = selection.bad_entry[:60]
    if selection.is_repeat:
        effect = f"hides every GPU, since it names {entry} twice"
    elif selection.count:
        effect = (
            f"gives only {plural(selection.count, 'GPU')}, since CUDA stops reading at {entry!r}"
        )
    elif value.strip():
        effect = f"hides every GPU, since {entry!r} names none"
    else:
        effect = "hides every GPU"
    return Result("warn", f"{capitalized(quoted(value))} {effect}.", how_to_show(len(gpus)))


def how_to_show(gpu_count: int) -> Fix:
    indices = f"from 0 to {gpu_count - 1}" if gpu_count > 1 else "from 0"
    if any(name in os.environ for name in _OTHER_SCHEDULERS):
        return Fix("Ask the scheduler for GPUs: it hides them from a job that asked for none.")
    return Fix(
        f"Run `unset {VARIABLE}`, or set it to distinct indices {indices}, or to UUIDs.",
        in_container=f"Run `unset {VARIABLE}`. Here its indices count only the GPUs that the "
        "container was given, from 0.",
        on_windows=f"Remove {VARIABLE}, or set it to distinct indices {indices}, or to UUIDs.",
        in_slurm_job="Ask Slurm for GPUs, as with --gres=gpu:1, and leave the variable to it.",
    )
