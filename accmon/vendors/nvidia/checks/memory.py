"""Memory that is in use, and that no process owns."""

from functools import partial

from accmon import system
from accmon.formatting import units
from accmon.formatting.words import named
from accmon.model.checks import Fix, Request, Result, as_root
from accmon.model.snapshot import Device, Snapshot
from accmon.vendors.judging import judge_reading
from accmon.vendors.nvidia.checks.gpus import gpus_of

_KEY = "memory_unaccounted_bytes"
_NOTEWORTHY_BYTES = 1 << 30
# A real desktop's GPU had 2.3 GiB in use beyond its processes' own.
_DESKTOP_BYTES = 4 << 30
# On a server, an X server that draws nothing holds far less than this.
_DRAWING_BYTES = 100 << 20


def unowned(snapshot: Snapshot) -> list[Result]:
    return judge_reading(gpus_of(snapshot), _KEY, partial(_unowned, snapshot))


def _unowned(snapshot: Snapshot, gpu: Device) -> Result:
    size = gpu.memory_unaccounted_bytes or 0
    if size < _NOTEWORTHY_BYTES:
        return Result("pass", "the processes that the driver lists account for the memory in use.")
    seen = f"{units.size(size)} of memory is held by no visible process"
    drawing = (each for each in snapshot.processes if each.device == gpu.id and each.type == "G")
    draws = sum(each.device_memory_bytes or 0 for each in drawing) >= _DRAWING_BYTES
    if size < _DESKTOP_BYTES and (gpu.display_active or draws):
        return Result("note", f"{seen}, as is common on a GPU that draws a desktop.")
    fix = Fix(
        "Its owner may be a dead job's child. `sudo fuser -v /dev/nvidia*` names it.",
        on_windows="Its owner may be a dead job's child. Look for it in Task Manager.",
        in_container="Its owner is most likely outside this container. Run accmon on the host.",
        in_slurm_job="Its owner is another job, or is left from one. Tell the administrators.",
    )
    return Result("warn", f"{seen}, and a new job cannot have it.", fix)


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
