"""CUDA_VISIBLE_DEVICES, read as the driver reads it."""

import os
import re

from msgspec import Struct

from accmon.formatting.text import capitalized, plural
from accmon.model.checks import Fix, Result
from accmon.model.snapshot import Device
from accmon.vendors.nvidia.checks.gpus import ids_of

VARIABLE = "CUDA_VISIBLE_DEVICES"
_UUID_STARTS = ("GPU-", "MIG-")
_LONGEST_QUOTE = 400
_OTHER_SCHEDULERS = ("FLUX_JOB_ID", "PBS_JOBID", "LSB_JOBID", "_CONDOR_SLOT")


class Selection(Struct, frozen=True):
    # How many devices CUDA gives for the value.
    count: int
    # The entry at which CUDA stops reading, if it does.
    bad_entry: str | None = None
    is_repeat: bool = False


def select(value: str, gpus: list[Device]) -> Selection:
    """`gpus` are those that the container or cgroup allows, since indices count only them."""
    entries = [entry.strip() for entry in value.rstrip(", ").split(",")]
    chosen: list[int | str] = []
    for entry in entries:
        # A list that starts with a UUID ends at the first entry of another kind.
        is_other_kind = entries[0].startswith(_UUID_STARTS) and entry[:4] != entries[0][:4]
        device = None if is_other_kind else _device_of(entry, gpus)
        if device is None:
            return Selection(len(chosen), entry)
        if device in chosen:
            return Selection(0, entry, is_repeat=True)
        chosen.append(device)
    return Selection(len(chosen))


def _device_of(entry: str, gpus: list[Device]) -> int | str | None:
    if match := re.match(r"\+?([0-9]{1,9})", entry):
        count = sum(len(gpu.instances) or 1 for gpu in gpus)
        return int(match[1]) if int(match[1]) < count or not gpus else None
    if not entry.startswith(_UUID_STARTS):
        return None
    ids = [id for gpu in gpus for id in ids_of(gpu)]
    # Before driver 470, an instance was MIG-GPU-uuid/1/0.
    start = entry.removeprefix("MIG-").partition("/")[0] if entry.startswith("MIG-GPU-") else entry
    matches = [id for id in ids if id.lower().startswith(start.lower())]
    if len(matches) == 1:
        return matches[0] if start == entry else entry
    all_are_known = bool(gpus) and all(gpu.state == "ok" for gpu in gpus)
    return None if matches or all_are_known else entry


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
        in_slurm_job="Ask Slurm for GPUs, as with --gres=gpu:1, and leave the variable to it.",
    )
