"""Finds the jobs that only draw a desktop, by the rule that `accmon free` uses.

An account does not say whether its processes draw, so one snapshot of each program is read.
"""

from collections import defaultdict
from collections.abc import Iterable

from accmon.accounts.availability import split_desktop
from accmon.accounts.job import JobAccount
from accmon.accounts.utilization import DESKTOP_BYTES
from accmon.model.snapshot import Snapshot
from accmon.report.merge import HostRecord

# Each takes a few milliseconds. A desktop runs for long, so the longest programs are looked up.
_MOST_LOOKUPS = 24

# A user, and a command.
_Program = tuple[str | None, str]


class Desktops:
    def __init__(self, record: HostRecord, parts: Iterable[JobAccount]) -> None:
        """`parts` are the jobs' accounts in each piece of the record, in order of time."""
        held: defaultdict[_Program, float] = defaultdict(float)
        latest: dict[_Program, JobAccount] = {}
        for part in filter(_is_small, parts):
            held[_program(part)] += part.device_seconds_held
            latest[_program(part)] = part
        self._drawing: set[_Program] = set()
        snapshots: dict[float, list[Snapshot]] = {}
        for program in sorted(held, key=lambda each: -held[each]):
            moment, id = latest[program].last_seen, latest[program].job.id
            if moment not in snapshots and len(snapshots) < _MOST_LOOKUPS:
                snapshots[moment] = record.snapshots_at(moment)
            if any(_only_draws(each, id) for each in snapshots.get(moment, ())):
                self._drawing.add(program)

    def __contains__(self, part: JobAccount) -> bool:
        return _program(part) in self._drawing and _is_small(part)


def _program(account: JobAccount) -> _Program:
    return account.job.user, account.command or account.job.name


def _is_small(account: JobAccount) -> bool:
    job = account.job
    if job.kind != "process" or job.assigned_devices or not job.devices:
        return False
    places = (account.on_devices or {}).values() or [account]
    return all((each.peak_memory_bytes or 0) < DESKTOP_BYTES for each in places)


def _only_draws(snapshot: Snapshot, id: str) -> bool:
    jobs = {job.id: job for job in snapshot.jobs}
    own = [row for row in snapshot.processes if row.job == id]
    for device in snapshot.devices:
        if any(row.device == device.id for row in own):
            rows = [row for row in snapshot.processes if row.device == device.id]
            if any(row.job == id for row in split_desktop(device, rows, jobs)[1]):
                return False
    return bool(own)
