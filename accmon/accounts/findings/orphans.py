"""The rule about a job whose launcher has died."""

import re
from collections.abc import Sequence

from accmon.accounts.findings.case import Case, names
from accmon.accounts.findings.minutes import held_bytes
from accmon.formatting import units
from accmon.formatting.words import plural
from accmon.model.snapshot import Finding, Job, Process

# Workers may take a while to follow their launcher.
_GRACE_SECONDS = 110
# A list of parents this long may have been cut.
_MOST_PARENTS = 12
_PIDS_NAMED = 8
INITS = frozenset({"systemd", "init", "tini", "docker-init", "dumb-init", "launchd"})
# Commands that nobody starts by hand.
_WORKER = re.compile(r"^(VLLM|sglang)::|from multiprocessing\.(spawn|forkserver) import")


def orphans_among(job: Job, rows: Sequence[Process]) -> list[Process]:
    """A process that was started with nohup also has init for a parent, and is no orphan."""
    adopted = [row for row in rows if row.parents and row.type != "G" and _is_adopted(row)]
    if adopted and _has_lost_its_leader(job, rows):
        return adopted
    return [
        row
        for row in adopted
        if row.parents[0].partition(" ")[2] in INITS and _WORKER.search(row.command or "")
    ]


def _is_adopted(row: Process) -> bool:
    """Whether init is its parent, or that of the server's engine that is."""
    for parent in row.parents:
        pid, _, name = parent.partition(" ")
        if "::" not in name:
            return pid == "1" or name in INITS
    return False


def _has_lost_its_leader(job: Job, rows: Sequence[Process]) -> bool:
    # Only in a process tree does everything descend from the job's pid.
    if job.kind != "process" or job.pid is None:
        return False
    return not any(
        row.pid == job.pid
        or not 0 < len(row.parents) < _MOST_PARENTS
        or any(parent.startswith(f"{job.pid} ") for parent in row.parents)
        for row in rows
    )


def orphaned(case: Case, orphans: Sequence[Process], since: float) -> Finding | None:
    if case.now - since < _GRACE_SECONDS:
        return None
    devices = {row.device for row in orphans}
    parts = [part for part in case.parts if part.place.device.id in devices]
    sizes = [held_bytes(part.place) for part in parts]
    held = "" if None in sizes else f"{units.size(sum(filter(None, sizes)))} on "
    pids = list(dict.fromkeys(row.pid for row in orphans))
    named = " ".join(map(str, pids[:_PIDS_NAMED])) + (" ..." if len(pids) > _PIDS_NAMED else "")
    summary = (
        f"Its launcher has been gone for {units.duration(case.now - since)}, and left "
        f"{plural(len(pids), 'worker')} holding {held}{names(parts)}. "
        f"If that was not meant, end {'it' if len(pids) == 1 else 'them'}: pid {named}."
    )
    return case.finding("orphaned", parts, summary, since)
