"""accmon's processes against nvidia-smi's, while a job holds memory."""

from collections.abc import Iterator

from tests.hardware import accmon_cli
from tests.hardware.findings import Finding, in_range, judged, skipped
from tests.hardware.nvidia import smi
from tests.hardware.nvidia.checks.fields import MIB
from tests.hardware.nvidia.rig import Rig

_SLACK_MIB = 16


def listed(rig: Rig) -> Iterator[Finding]:
    with rig.load("hold") as load:
        graphics = rig.neighbours.next_reading()["graphics"]
        before = smi.compute_processes(rig.gpu)
        snapshot = accmon_cli.ask("--once")
        after = smi.compute_processes(rig.gpu)
        used = smi.number(smi.gpus(["memory.used"])[rig.gpu]["memory.used"])
    rows = accmon_cli.processes_on(snapshot, rig.gpu)
    ours = {pid: row["device_memory_bytes"] for pid, row in rows.items() if row["type"] != "G"}
    rig.report.record("nvidia-smi, MiB by pid", after)
    rig.report.record("accmon, bytes by pid", ours)
    lasting = before.keys() & after.keys()
    text = f"accmon lists {len(ours)}, nvidia-smi {len(after)}"
    if not lasting and not ours:
        yield skipped("pids", "the driver lists no process here, not even the kit's own")
    elif not lasting <= ours.keys():
        yield Finding("pids", "fail", f"accmon lacks {sorted(lasting - ours.keys())}")
    else:
        # A neighbour's process may have come and gone between the two lists.
        is_same = ours.keys() <= before.keys() | after.keys()
        yield judged("pids", is_same, text, needs_gpu_alone=not is_same)

    if (held := after.get(load.pid)) is None:
        yield skipped("memory_mib", "nvidia-smi gives no memory for the job's pid")
    else:
        bounds = held - _SLACK_MIB, held + _SLACK_MIB
        yield in_range("memory_mib", _mib(ours.get(load.pid)), *bounds, needs_gpu_alone=False)

    sizes = [size for size in after.values() if size is not None]
    if used is None or len(sizes) < len(after) or graphics:
        yield skipped("unaccounted_mib", "nvidia-smi does not give every process's memory")
    else:
        rest = max(used - sum(sizes), 0)
        value = _mib(accmon_cli.device_in(snapshot, rig.gpu)["memory_unaccounted_bytes"])
        yield in_range("unaccounted_mib", value, max(rest - _SLACK_MIB, 0), rest + _SLACK_MIB)


def _mib(size: int | None) -> float | None:
    return None if size is None else size / MIB
