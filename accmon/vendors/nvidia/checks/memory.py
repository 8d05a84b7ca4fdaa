"""Memory that is in use, and that no process owns."""

from accmon import system
from accmon.formatting import units
from accmon.formatting.devices import named
from accmon.model.checks import Fix, Request, Result, as_root
from accmon.model.snapshot import Device, Snapshot
from accmon.vendors.judging import judge_reading
from accmon.vendors.nvidia.checks.gpus import gpus_of

_KEY = "memory_unaccounted_bytes"
_NOTEWORTHY_BYTES = 1 << 30


def unowned(snapshot: Snapshot) -> list[Result]:
    return judge_reading(gpus_of(snapshot), _KEY, _unowned)


def _unowned(gpu: Device) -> Result:
    if (gpu.memory_unaccounted_bytes or 0) < _NOTEWORTHY_BYTES:
        return Result("pass", "visible processes account for the memory in use.")
    fix = Fix(
        "Its owner may be a dead job's child. `sudo fuser -v /dev/nvidia*` names it.",
        on_windows="Its owner may be a dead job's child. Look for it in Task Manager.",
        in_container="Its owner is most likely outside this container. Run accmon on the host.",
        in_slurm_job="Its owner is another job, or is left from one. Tell the administrators.",
    )
    held = units.size(gpu.memory_unaccounted_bytes)
    summary = f"{held} of memory is held by no visible process, and a new job cannot have it."
    return Result("warn", summary, fix)


def page_cache(snapshot: Snapshot, request: Request) -> Result | None:
    """GH200 and GB200 give their memory to the kernel, as a NUMA node without CPUs."""
    gpus = [gpu for gpu in gpus_of(snapshot) if gpu.missing.get(_KEY) == "kernel_memory"]
    if not gpus or (cached := system.page_cache_without_cpus()) < _NOTEWORTHY_BYTES:
        return None
    return Result(
        "note",
        f"{named(gpus)}: {units.size(cached)} of the memory in use is page cache, which has no "
        "owner. It can still fail a job's test for free memory.",
        as_root("Only then, run `echo 1 > /proc/sys/vm/drop_caches`."),
    )
