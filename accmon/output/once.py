"""--once: one snapshot as text that is worth pasting into a forum.

`width` is the terminal's. It is None for a file or a pipe, which gets everything, whole.
"""

from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any, NamedTuple

from accmon import vendors
from accmon.accounts.availability import split_desktop
from accmon.accounts.host_accounts import HostAccounts
from accmon.accounts.namesakes import job_differences
from accmon.formatting import units
from accmon.formatting.text import DASH
from accmon.formatting.words import plural, ranges
from accmon.model.device import Device
from accmon.model.metrics import unit_of
from accmon.model.outcome import outcome_of
from accmon.model.snapshot import SCHEDULER_KINDS, Job, Process, Snapshot
from accmon.model.text import clean
from accmon.model.times import local
from accmon.output import lines, wording
from accmon.output.columns import (
    JobRow,
    ProcessRow,
    job_columns,
    process_columns,
    process_rows,
    told_apart,
)
from accmon.output.lines import ACCENT, ALERT, BAD, BOLD, DIM, EMPTY, FREE, PLAIN, WARN, Line, span
from accmon.output.rows import Row, RowTable
from accmon.output.table import (
    GAP_CELLS,
    Column,
    column,
    fit_columns,
    fits_whole,
    natural_width,
    table_lines,
)
from accmon.output.wording import Note

_PROSE_WIDTH = 120
_AVAILABILITY_STYLES = {
    "free": FREE,
    "held": WARN,
    "allocated": ACCENT,
    "unusable": ALERT,
    "unknown": WARN,
}


class OwnedDevice(NamedTuple):
    device: Device
    owners: str
    host: str

    @property
    def style(self) -> str:
        return _AVAILABILITY_STYLES.get(self.device.availability, PLAIN)


class _WorkRow(NamedTuple):
    """A process on all of its devices, or a job that is on none."""

    # By a column's key.
    texts: dict[str, str]
    job: Job | None
    process: Process | None = None


def render(
    snapshot: Snapshot, accounts: HostAccounts, width: int | None, filtered: bool
) -> list[Line]:
    """One host in full."""
    heading = title(snapshot, width)
    if snapshot.host.state != "ok":
        heading += prose([(wording.why_no_device(snapshot)[0], BAD)], width)
    devices = [_with_instances(rows, width) for rows in _by_kind(owned_devices(snapshot))]
    rows = _work_rows(snapshot, width) + _rows_off_devices(snapshot, accounts)
    work = _work_table(rows, {each.kind for each in snapshot.devices}, width) if rows else []
    if snapshot.devices and not snapshot.processes:
        work += prose([(wording.no_processes(snapshot, filtered), PLAIN)], width)

    def notes_of(device: Device) -> list[Note]:
        modes = wording.modes(device, whole=not width) if device.state == "ok" else ""
        return [*device_notes(device), (modes, DIM)] if modes else device_notes(device)

    notes = work_notes(snapshot) + wording.notes_of_all(snapshot.devices, notes_of)
    if snapshot.devices:
        notes += [(text, PLAIN) for text in wording.host_notes(snapshot)]
    return _sections([heading, *devices, work, prose(wording.gravest_first(notes), width)])


def title(snapshot: Snapshot, width: int | None, hosts: int = 1) -> list[Line]:
    facts = [span("accmon", DIM)]
    if snapshot.simulated:
        facts.append(span(wording.SIMULATED, WARN))
    when = span(local(snapshot.timestamp, "%Y-%m-%d %H:%M:%S %Z"), DIM)
    if hosts > 1:
        return lines.flowed([*facts, span(plural(hosts, "host")), when], width)
    facts += [span(clean(snapshot.host.name), BOLD), *map(span, wording.versions(snapshot))]
    load = wording.host_load(snapshot.host) if snapshot.host.state == "ok" else []
    if waiting := wording.waiting_words([snapshot]):
        facts.append(span(waiting, ACCENT))
    return lines.flowed(facts, width) + lines.flowed([*map(span, load), when], width)


def usual_tables(
    taken: Sequence[tuple[Snapshot, HostAccounts]],
    table: RowTable,
    width: int | None,
    with_host: bool,
) -> list[list[Line]]:
    """--table, over all hosts. Each has its header first. Devices have one for each kind."""
    if table.name == "devices":
        rows = [row for snapshot, _ in taken for row in owned_devices(snapshot)]
        return [_device_table(alike, width, with_host) for alike in _by_kind(rows)]
    if table.name == "processes":
        kinds = {device.kind for snapshot, _ in taken for device in snapshot.devices}
        work = [row for snapshot, _ in taken for row in _work_rows(snapshot, width)]
        return [_work_table(work, kinds, width, with_host)]
    jobs = told_apart(
        [
            _job_row(job, snapshot, accounts)
            for snapshot, accounts in taken
            for job in sorted(snapshot.jobs, key=wording.queue_order)
        ]
    )
    columns = job_columns("JOB,KIND,USER,PROJECT,ON,DONE,TIME,LEFT,LIMIT,VERDICT", jobs, with_host)
    return [table_lines(columns, jobs, width)]


def fields_table(
    snapshots: Sequence[Snapshot], table: RowTable, keys: Sequence[str], width: int | None
) -> list[Line]:
    """--fields, in people's units. Columns that do not fit go on below, after the first again."""
    marks = ["estimated"] if "estimated" in table.keys else []
    rows = [row for snapshot in snapshots for row in table.rows(snapshot, [*keys, *marks])]

    def column_of(key: str) -> Column[Row]:
        show = units.by_key(key)

        def text(row: Row) -> str:
            marked = row.get("estimated")
            return wording.estimate(show(row[key]), isinstance(marked, tuple) and key in marked)

        is_number = bool(unit_of(key)) or any(type(row[key]) in (int, float) for row in rows)
        return Column(key, text, text, (width or 0) // 2, is_number)

    first, *others = map(column_of, keys)
    parts = [[first]]
    for each in others:
        if len(parts[-1]) > 1 and not fits_whole([*parts[-1], each], rows, width):
            parts.append([first])
        parts[-1].append(each)
    # Only a pair that is too wide by itself is cut, such as a pid and a long command.
    return _sections(
        table_lines(part, rows, None if fits_whole(part, rows, width) else width) for part in parts
    )


def prose(notes: Iterable[Note], width: int | None, indent: int = 0) -> list[Line]:
    cells, drawn = (width or _PROSE_WIDTH) - indent, []
    for text, style in notes:
        drawn += lines.wrapped(text, cells, ALERT if style == BAD else style)
    return lines.indented(drawn, indent)


def _sections(sections: Iterable[list[Line]]) -> list[Line]:
    return [line for section in sections if section for line in (EMPTY, *section)][1:]


# Devices


def owned_devices(snapshot: Snapshot) -> list[OwnedDevice]:
    jobs = {job.id: job for job in snapshot.jobs}
    rows = []
    for device in snapshot.devices:
        here = [each for each in snapshot.processes if each.device == device.id]
        desktop, work = split_desktop(device, here, jobs)
        work.sort(key=lambda each: -(each.device_memory_bytes or 0))
        given = (job.user for job in snapshot.jobs if device.id in wording.claimed_devices(job))
        names = [*(each.user or "(unknown)" for each in work), *filter(None, given)]
        if device.hidden_processes:
            names.append("…" if names else "(not listed)")
        owners = ",".join(dict.fromkeys(names)) or ("(desktop)" if desktop else "")
        if names and device.availability == "allocated":
            owners = f"for {owners}"
        rows.append(OwnedDevice(device, clean(owners), snapshot.host.name))
    return rows


def device_notes(device: Device) -> list[Note]:
    """A line has no room beside a dash to say why it is one, as a graph of the view has."""
    return wording.device_notes(device) + wording.unknown_notes(device)


def _by_kind(rows: Sequence[OwnedDevice]) -> list[list[OwnedDevice]]:
    kinds: dict[str, list[OwnedDevice]] = {}
    for row in rows:
        kinds.setdefault(row.device.kind, []).append(row)
    return list(kinds.values())


def _with_instances(rows: list[OwnedDevice], width: int | None) -> list[Line]:
    header, *listed = _device_table(rows, width)
    drawn = [header]
    for (device, *_), line in zip(rows, listed, strict=True):
        drawn.append(line)
        if device.partitions or device.memory_used_bytes is not None:
            drawn += prose(((each, PLAIN) for each in wording.instance_lines(device)), width, 5)
    return drawn


def _device_table(
    rows: Sequence[OwnedDevice], width: int | None, with_host: bool = False
) -> list[Line]:
    """A header, and a line for each. They are all of one kind."""
    columns = _device_columns([row.device for row in rows], with_host)
    if width and not fits_whole(list(columns.values()), rows, width):
        # The maker's name and these two go before anything is cut.
        columns["name"] = columns["name"]._replace(text=lambda row: wording.short_name(row.device))
        extras = {key: spare for key, spare in (("bus", 2), ("perf", 1)) if key in columns}
        whole = {key: natural_width(each, rows) for key, each in columns.items()}
        columns = {key: columns[key] for key in fit_columns(width, GAP_CELLS, whole, extras)}
    return table_lines(list(columns.values()), rows, width)


def _device_columns(devices: list[Device], with_host: bool) -> dict[str, Column[OwnedDevice]]:
    """A sensor that none of them has gets no column."""
    labels = vendors.labels_of(devices[0])

    def has(key: str) -> bool:
        return any(
            getattr(each, key) is not None
            or (
                each.can_report(key)
                and each.state == "ok"
                and each.missing.get(key) != "unsupported"
            )
            for each in devices
        )

    def reading(title: str, key: str, spare: int = 0) -> Column[OwnedDevice]:
        return column(title, lambda row: wording.reading(row.device, key), str, spare=spare)

    def use(title: str, key: str) -> Column[OwnedDevice]:
        return column(title, lambda row: getattr(row.device, key), units.percent, spare=1)

    def power(row: OwnedDevice) -> str:
        return units.power_of(row.device.power_watts, row.device.power_limit_watts)

    def heat_style(row: OwnedDevice) -> str:
        return WARN if any("thermal" in each for each in row.device.slowdowns) else PLAIN

    def owners_style(row: OwnedDevice) -> str:
        return PLAIN if row.owners.startswith("(") else ACCENT

    columns: dict[str, Column[OwnedDevice]] = {
        "host": column("HOST", lambda row: row.host, units.text, 10),
        "index": column(clean(devices[0].kind.upper()), lambda row: row.device.index, str),
        "name": column("NAME", lambda row: row.device.name, units.text, 11, spare=4),
        "bus": column("BUS ID", lambda row: row.device.bus_id, units.text, style=lambda _: DIM),
        "utilization": reading(labels.short_utilization.upper(), "utilization_percent"),
        "compute": use("COMPUTE", "compute_percent"),
        "bandwidth": use(f"{labels.short_memory.upper()} BW", "bandwidth_percent"),
        "memory": column(labels.memory.upper(), lambda row: row.device, wording.device_memory),
        "temp": reading("TEMP", "temperature_celsius", 1)._replace(style=heat_style),
        "power": column("POWER", power, str, spare=2),
        "fan": reading("FAN", "fan_percent", 3),
        "perf": column(
            "PERF", lambda row: row.device.performance_state, units.text, style=lambda _: DIM
        ),
        "status": column(
            "STATUS",
            lambda row: wording.availability(row.device.availability),
            units.text,
            style=lambda row: row.style,
        ),
        "owners": column("OWNERS", lambda row: row.owners, units.text, 6, style=owners_style),
    }
    is_wanted = {
        "host": with_host,
        "temp": has("temperature_celsius"),
        "power": has("power_watts"),
        "fan": has("fan_percent"),
        "perf": has("performance_state"),
        "compute": any(each.compute_percent is not None for each in devices),
        "bandwidth": any(each.bandwidth_percent is not None for each in devices),
    }
    return {key: each for key, each in columns.items() if is_wanted.get(key, True)}


# Work: each process once, with what is known of its job


def work_notes(snapshot: Snapshot) -> list[Note]:
    told, notes = job_differences(snapshot), []
    for job in snapshot.jobs:
        name = _job_title(job, told.get(job.id, ""))
        for finding in job.findings:
            kind = finding.kind.replace("_", " ")
            notes.append((clean(f"{name}: {kind}. {finding.summary}"), WARN))
        if (outcome := outcome_of(job)).is_failure:
            notes.append((clean(": ".join(filter(None, (name, outcome.words, job.detail)))), BAD))
        elif text := wording.warning_of(job):
            notes.append((clean(f"{name}: {text}"), PLAIN))
    unnamed: dict[str, set[int]] = {}
    for process in snapshot.processes:
        if process.command is None:
            unnamed.setdefault(wording.why_missing(process, "command"), set()).add(process.pid)
    for reason, pids in unnamed.items():
        which = f"pid {min(pids)}" if len(pids) == 1 else f"{len(pids)} processes"
        notes.append((f"{which} cannot be named: {reason}", PLAIN))
    return notes


def _job_row(job: Job, snapshot: Snapshot, accounts: HostAccounts) -> JobRow:
    account, current = accounts.jobs[job.id], job.state != "finished"
    return JobRow(account, current, snapshot.host.name, accounts, limit_now=job.limit)


def _job_title(job: Job | None, difference: str) -> str:
    """There is room here for both a scheduler and the job's name, as in "slurm 4242 llm-13b"."""
    if job and job.kind in SCHEDULER_KINDS:
        return wording.job_title(job, job.application or "")
    return wording.job_title(job, difference)


def _job_texts(snapshot: Snapshot, job: Job | None, difference: str = "") -> dict[str, str]:
    texts = {"host": clean(snapshot.host.name), "job": _job_title(job, difference)}
    if job:
        texts["project"] = units.text(job.project)
        texts["done"] = units.percent(job.progress_percent)
        texts["left"] = units.duration(job.remaining_seconds)
    return texts


def _work_rows(snapshot: Snapshot, width: int | None) -> list[_WorkRow]:
    same: dict[object, list[ProcessRow]] = {}
    for row in process_rows(snapshot):
        each = row.process
        # Only like figures are added up, so that an unknown one neither hides nor dilutes another.
        known = each.device_memory_bytes is None, each.utilization_percent is None
        key = each.pid, each.command, each.type, each.instance, row.device.kind, known
        same.setdefault(key, []).append(row)
    groups = sorted(
        same.values(),
        key=lambda rows: (rows[0].process.type == "G", rows[0].device.kind, rows[0].device.index),
    )
    columns = process_columns({device.kind for device in snapshot.devices})
    return [_joined(rows, columns, width) for rows in groups]


def _joined(
    rows: list[ProcessRow], columns: dict[str, Column[ProcessRow]], width: int | None
) -> _WorkRow:
    """One process, from its row on each device."""
    first, process = rows[0], rows[0].process
    texts = {key: each.text(first) for key, each in columns.items()}
    texts |= _job_texts(first.snapshot, first.job, first.difference)
    if len(rows) > 1:
        indices = {row.device.index for row in rows}
        texts["gpu"] = texts["gpu"].rstrip("0123456789") + ranges(list(indices))
    if process.device_memory_bytes is not None:
        held = sum(row.process.device_memory_bytes or 0 for row in rows)
        texts["gpu mem"] = units.in_gibibytes(held)
    if process.utilization_percent is not None:
        shares = sum(row.process.utilization_percent or 0 for row in rows)
        texts["gpu%"] = units.number(shares / len(rows))
    texts["ram"] = units.in_gibibytes(process.host_memory_bytes)
    if not width:
        texts["command"] = wording.command_of(process)
    return _WorkRow(texts, first.job, process)


def _rows_off_devices(snapshot: Snapshot, accounts: HostAccounts) -> list[_WorkRow]:
    """The jobs that have no process on a device, with their verdict in place of a command."""
    listed, rows = {process.job for process in snapshot.processes}, []
    jobs = (each for each in snapshot.jobs if each.id not in listed)
    told = job_differences(snapshot)
    for job in sorted(jobs, key=wording.queue_order):
        given = [d.index for d in snapshot.devices if d.id in (job.assigned_devices or ())]
        verdict = _job_row(job, snapshot, accounts).verdict
        texts = {
            "gpu": f"({ranges(given)})" if given else DASH,
            "pid": units.number(job.pid),
            "user": units.text(job.user),
            "time": units.duration(snapshot.age_of(job)),
            "command": f"({verdict})",
        }
        rows.append(_WorkRow(texts | _job_texts(snapshot, job, told.get(job.id, "")), job))
    return rows


def _work_table(
    rows: Sequence[_WorkRow], kinds: set[str], width: int | None, with_host: bool = False
) -> list[Line]:
    """Where room is short, it keeps what differs: a sweep's arguments, or a task's progress."""
    of_jobs = [(row.job, row.texts) for row in rows if row.job]
    has_tasks = any(job.progress_percent is not None for job, _ in of_jobs)
    has_sweep = any(job.kind == "process" and own["job"] != clean(job.name) for job, own in of_jobs)
    # A title such as train.py would only repeat the command.
    has_titles = has_sweep or any(own["job"] not in own["command"] for _, own in of_jobs)
    is_tight = has_tasks and (width or 0) < 100
    shared = process_columns(kinds)
    columns: dict[str, Column[Any]] = {
        "host": column("HOST", str, units.text, 10),
        "gpu": shared["gpu"],
        "pid": shared["pid"]._replace(spare=6 if has_tasks else 1),
        "type": shared["type"]._replace(spare=9),
        "user": shared["user"]._replace(spare=6 if has_tasks else 0),
        "gpu mem": shared["gpu mem"]._replace(title="MEMORY"),
        "gpu%": shared["gpu%"],
        "cpu%": shared["cpu%"]._replace(spare=7),
        "ram": shared["ram"]._replace(spare=10),
        "time": shared["time"]._replace(spare=8),
        "project": column("PROJECT", str, units.text, 13, spare=3 if has_tasks else 9),
        "done": column("DONE", str, str, spare=4),
        "left": column("LEFT", str, str, spare=5),
        "job": shared["job"]._replace(
            width=40 if has_sweep else 12 if is_tight else 24, spare=0 if has_sweep else 2
        ),
        "command": shared["command"]._replace(
            width=16 if is_tight or has_sweep else 20 if has_titles else 32,
            spare=2 if has_sweep else 0,
        ),
    }
    is_wanted = {
        "host": with_host,
        "type": any(row.process and row.process.type != "C" for row in rows),
        "project": any(job.project for job, _ in of_jobs),
        "done": has_tasks,
        "left": has_tasks,
        "job": has_titles,
    }
    shown = [
        each._replace(text=partial(_work_text, key), style=partial(_work_style, key))
        for key, each in columns.items()
        if is_wanted.get(key, True)
    ]
    return table_lines(shown, rows, width)


def _work_text(key: str, row: _WorkRow) -> str:
    return row.texts.get(key, DASH)


def _work_style(key: str, row: _WorkRow) -> str:
    if row.job and key in ("job", "command"):
        if outcome_of(row.job).is_failure:
            return BAD
        if row.job.findings:
            return WARN
    if row.process is None or row.process.type == "G":
        return DIM
    return ACCENT if key == "user" else PLAIN
