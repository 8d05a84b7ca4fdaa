"""The list of checks, and how they are run. The ids are public."""

import os
import re
import threading
import time
from collections.abc import Callable, Iterable
from functools import partial

from accmon.doctor import cuda, devices, host, process
from accmon.doctor.findings import Finding
from accmon.model.checks import GRAVEST_FIRST, Result
from accmon.model.snapshot import Snapshot
from accmon.model.text import clean

Check = Callable[[Snapshot], Result | None]

OF_SNAPSHOT: dict[str, Check] = {
    "driver": devices.driver,
    "devices": devices.devices,
    "recovery": devices.recovery,
    "ecc": devices.ecc,
    "memory-repair": devices.memory_repair,
    "slowdown": devices.slowdown,
    "pcie": devices.pcie,
    "unowned-memory": devices.unowned_memory,
    "recent-xids": devices.recent_xids,
    "shm": devices.shm,
    "tpu-owners": devices.tpu_owners,
    "tpu-metrics": devices.tpu_metrics,
    "boinc": devices.boinc,
}
OF_THIS_MACHINE: dict[str, Check] = {
    "cuda-version": cuda.cuda_version,
    "cuda-architecture": cuda.cuda_architecture,
    "bus": host.bus,
    "kernel-log": host.kernel_log,
    "iommu": host.iommu,
    "acs": host.acs,
    "locked-memory": host.locked_memory,
}
OF_PROCESS = {
    "process-libraries": process.libraries,
    "process-devices": process.visible_devices,
    "process-shm": process.shm,
}

_PATIENCE_SECONDS = 1.5


def _safe_to_paste(text: str) -> str:
    """Home directories carry user names."""
    home = os.path.expanduser("~")
    text = text.replace(f"{home}/", "~/") if len(home) > 1 else text
    return "\n".join(map(clean, re.sub(r"(?<![\w/])/home/[^/\s]+", "/home/USER", text).split("\n")))


def _finding(id: str, check: Callable[[], Result | None]) -> Finding | None:
    try:
        result = check()
    except Exception as error:
        result = Result("skip", f"This could not be checked ({type(error).__name__}).")
    if result is None:
        return None
    fix = result.fix and _safe_to_paste(result.fix)
    return Finding(id, result.status, _safe_to_paste(result.summary), fix)


def of_snapshot(snapshot: Snapshot) -> list[Finding]:
    found = (_finding(id, partial(check, snapshot)) for id, check in OF_SNAPSHOT.items())
    return list(filter(None, found))


def of_this_machine(snapshot: Snapshot, pids: Iterable[int] = ()) -> list[Finding]:
    """Each check has a thread: a dead network mount or a stuck process can block a read."""
    checks = [(id, partial(check, snapshot)) for id, check in OF_THIS_MACHINE.items()]
    checks += [
        (id, partial(each, snapshot, pid)) for pid in pids for id, each in OF_PROCESS.items()
    ]
    late = "This could not be checked: a file that it reads did not answer in time."
    findings: list[Finding | None] = [Finding(id, "skip", late, None) for id, _ in checks]

    def run(position: int) -> None:
        findings[position] = _finding(*checks[position])

    threads = [threading.Thread(target=run, args=(n,), daemon=True) for n in range(len(checks))]
    deadline = time.monotonic() + _PATIENCE_SECONDS
    for thread in threads:
        thread.start()
        thread.join(0.02)
    for thread in threads:
        thread.join(max(deadline - time.monotonic(), 0))
    return list(filter(None, findings))


def gravest_first(findings: list[Finding]) -> list[Finding]:
    return sorted(findings, key=lambda finding: GRAVEST_FIRST.index(finding.status))
