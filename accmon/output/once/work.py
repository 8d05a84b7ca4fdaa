"""The work in --once: each process once, with what is known of its job."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from accmon.accounts.host_accounts import HostAccounts
from accmon.formatting import units
from accmon.formatting.colours import Style
from accmon.formatting.text import DASH
from accmon.formatting.words import ranges
from accmon.model.metrics import explain
from accmon.model.snapshot import SCHEDULER_KINDS, Job, Process, Snapshot
from accmon.model.text import clean
from accmon.output.columns import Column, column, device_noun
from accmon.output.job_columns import JobRow, job_differences, job_title
from accmon.output.once.devices import gibibytes
from accmon.output.process_columns import (
    ProcessRow,
    command_of,
    place_of,
    process_rows,
    short_command_of,
)
from accmon.output.screen import Screen
from accmon.output.tables import screen_table


class WorkRow(NamedTuple):
    """A process on all of its devices, or a job that is on none."""

    host: str
    place: str
    job: Job | None
    title: str
    command: str
    age: float | None
    user: str | None
    pid: int | None
    process: Process | None = None
    memory_bytes: int | None = None
    percent: float | None = None


def _title(job: Job | None, difference: str) -> str:
    name = job.application if job and job.kind in SCHEDULER_KINDS else difference
    return clean(f"{job_title(job)} {name or ''}".rstrip())


def work_rows(snapshot: Snapshot, screen: Screen) -> list[WorkRow]:
    same: dict[object, list[ProcessRow]] = {}
    for row in process_rows(snapshot):
        each = row.process
        # Only like figures are added up, so that an unknown one neither hides nor dilutes another.
        known = each.device_memory_bytes is None, each.utilization_percent is None
        key = each.pid, each.command, each.type, each.instance, row.device.kind, known
        same.setdefault(key, []).append(row)
    with_kind = len({device.kind for device in snapshot.devices}) > 1
    groups = sorted(
        same.values(),
        key=lambda rows: (rows[0].process.type == "G", rows[0].device.kind, rows[0].device.index),
    )
    return [_joined(rows, with_kind, screen) for rows in groups]


def _joined(rows: list[ProcessRow], with_kind: bool, screen: Screen) -> WorkRow:
    first, process = rows[0], rows[0].process
    place = place_of(first, with_kind)
    if len(rows) > 1:
        place = place.rstrip("0123456789") + ranges(list({row.device.index for row in rows}))
    sizes = sum(row.process.device_memory_bytes or 0 for row in rows)
    shares = sum(row.process.utilization_percent or 0 for row in rows)
    return WorkRow(
        first.snapshot.host.name,
        place,
        first.job,
        _title(first.job, first.difference),
        short_command_of(process) if screen.width else command_of(process),
        first.snapshot.age_of(process),
        process.user,
        process.pid,
        process,
        None if process.device_memory_bytes is None else sizes,
        None if process.utilization_percent is None else shares / len(rows),
    )


def waiting_rows(snapshot: Snapshot, accounts: HostAccounts) -> list[WorkRow]:
    """The jobs that have no process on a device, with their verdict in place of a command."""
    listed = {process.job for process in snapshot.processes}
    rows = []
    for job in snapshot.jobs:
        if job.id not in listed:
            given = [d.index for d in snapshot.devices if d.id in (job.assigned_devices or ())]
            verdict = JobRow(accounts.jobs[job.id], True, snapshot.host.name, accounts).verdict
            place, age = f"({ranges(given)})" if given else DASH, snapshot.age_of(job)
            title = _title(job, "")
            rows.append(
                WorkRow(
                    snapshot.host.name, place, job, title, f"({verdict})", age, job.user, job.pid
                )
            )
    return rows


def _size(size: int | None) -> str:
    return DASH if size is None else f"{gibibytes(size)} GiB"


def _part(title: str, path: str, show: Callable[[Any], str], spare: int) -> Column[WorkRow]:
    """A column for a key of the row's process or job, such as job.project."""
    part, key = path.split(".")
    return column(title, lambda row: getattr(getattr(row, part), key, None), show, spare=spare)


def work_table(
    rows: Sequence[WorkRow], kinds: set[str], screen: Screen, with_host: bool = False
) -> list[str]:
    """Where room is short, it keeps what differs: a sweep's arguments, or a task's progress."""
    noun = clean(device_noun(kinds))
    jobs = [row.job for row in rows if row.job]
    has_tasks = any(job.progress_percent is not None for job in jobs)
    has_sweep = any(
        r.job and r.job.kind == "process" and r.title != clean(r.job.name) for r in rows
    )
    # A title such as train.py would only repeat the command.
    has_titles = has_sweep or any(row.job and row.title not in row.command for row in rows)
    is_tight = has_tasks and (screen.width or 0) < 100
    job_cells, job_spare = (40, 0) if has_sweep else (12 if is_tight else 24, 2)
    command_cells = 16 if is_tight or has_sweep else 20 if has_titles else 32
    wanted: list[tuple[bool, Column[WorkRow]]] = [
        (with_host, column("HOST", lambda row: row.host, units.text, 10)),
        (True, column(noun, lambda row: row.place, str)),
        (True, column("PID", lambda row: row.pid, units.number, spare=6 if has_tasks else 1)),
        (
            any(row.process and row.process.type != "C" for row in rows),
            _part("TYPE", "process.type", units.text, 9),
        ),
        (True, column("USER", lambda row: row.user, units.text, 8, spare=6 if has_tasks else 0)),
        (True, column("MEMORY", lambda row: row.memory_bytes, _size)),
        (True, column(f"{noun}%", lambda row: row.percent, units.number)),
        (True, _part("CPU%", "process.cpu_percent", units.number, 7)),
        (True, _part("RAM", "process.host_memory_bytes", _size, 10)),
        (True, column("TIME", lambda row: row.age, units.duration, spare=8)),
        (
            any(job.project for job in jobs),
            _part("PROJECT", "job.project", units.text, 3 if has_tasks else 9)._replace(width=13),
        ),
        (has_tasks, _part("DONE", "job.progress_percent", units.percent, 4)),
        (has_tasks, _part("LEFT", "job.remaining_seconds", units.duration, 5)),
        (
            has_titles,
            Column("JOB", str, lambda row: row.title, job_cells, spare=job_spare, cut_middle=True),
        ),
        (
            True,
            Column(
                "COMMAND", str, lambda row: row.command, command_cells, spare=2 if has_sweep else 0
            ),
        ),
    ]
    return screen_table([each for is_wanted, each in wanted if is_wanted], rows, screen, _style)


def _style(title: str, row: WorkRow) -> Style:
    if row.job and row.job.findings and title in ("JOB", "COMMAND"):
        return "warn"
    if row.process is None or row.process.type == "G":
        return "dim"
    return "cool" if title == "USER" else "plain"


def work_remarks(snapshot: Snapshot) -> list[tuple[Style, str]]:
    told = job_differences(snapshot)
    remarks: list[tuple[Style, str]] = []
    for job in snapshot.jobs:
        title = _title(job, told.get(job.id, ""))
        for finding in job.findings:
            kind = finding.kind.replace("_", " ")
            remarks.append(("warn", clean(f"{title}: {kind}. {finding.summary}")))
        if job.detail:
            remarks.append(("plain", clean(f"{title}: {job.detail}")))
    unnamed: dict[str, set[int]] = {}
    for process in snapshot.processes:
        if process.command is None:
            unnamed.setdefault(explain(process.missing.get("command")), set()).add(process.pid)
    for reason, pids in unnamed.items():
        which = f"pid {min(pids)}" if len(pids) == 1 else f"{len(pids)} processes"
        remarks.append(("plain", clean(f"{which} cannot be named: {reason}")))
    return remarks
