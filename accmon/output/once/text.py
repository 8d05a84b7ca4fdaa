"""--once: one snapshot as text that is worth pasting into a forum."""

from collections.abc import Sequence

from accmon.accounts.host_accounts import HostAccounts
from accmon.formatting import units
from accmon.formatting.colours import Style
from accmon.formatting.words import plural
from accmon.model.metrics import unit_of
from accmon.model.snapshot import Snapshot
from accmon.model.text import clean
from accmon.model.times import local
from accmon.output import phrases
from accmon.output.columns import Column
from accmon.output.job_columns import JobRow, job_columns, told_apart
from accmon.output.once.devices import (
    DeviceRow,
    device_rows,
    device_table,
    gravest_first,
    instance_lines,
    remarks,
)
from accmon.output.once.work import waiting_rows, work_remarks, work_rows, work_table
from accmon.output.rows import Row, RowTable
from accmon.output.screen import Screen
from accmon.output.tables import natural_width, screen_table


def title(snapshot: Snapshot, screen: Screen, hosts: int = 1) -> list[str]:
    facts: list[tuple[str, Style]] = [("accmon", "dim")]
    if snapshot.simulated:
        facts.append((phrases.SIMULATED, "warn"))
    when = local(snapshot.timestamp, "%Y-%m-%d %H:%M:%S %Z")
    if hosts > 1:
        return screen.facts([*facts, (plural(hosts, "host"), "plain"), (when, "dim")])
    facts.append((clean(snapshot.host.name), "bold"))
    facts += [(f"{name} {version}", "plain") for name, version in phrases.versions(snapshot)]
    load: list[tuple[str, Style]] = [
        (f"{name} {value}", "plain") for name, value in phrases.host_load(snapshot.host)
    ]
    return screen.facts(facts) + screen.facts(
        [*(load if snapshot.host.state == "ok" else []), (when, "dim")]
    )


def _by_kind(rows: Sequence[DeviceRow]) -> list[list[DeviceRow]]:
    kinds: dict[str, list[DeviceRow]] = {}
    for row in rows:
        kinds.setdefault(row.device.kind, []).append(row)
    return list(kinds.values())


def _devices(rows: list[DeviceRow], screen: Screen) -> list[str]:
    header, *texts = device_table(rows, screen)
    lines = [header]
    for row, text in zip(rows, texts, strict=True):
        lines.append(text)
        for each in instance_lines(row.device):
            lines += screen.prose(each, indent="     ")
    return lines


def render(snapshot: Snapshot, accounts: HostAccounts, screen: Screen, filtered: bool) -> str:
    """One host in full."""
    sections = [title(snapshot, screen)]
    if snapshot.host.state != "ok":
        sections[0] += screen.prose(phrases.why_no_device(snapshot)[0], "bad")
    sections += [_devices(rows, screen) for rows in _by_kind(device_rows(snapshot))]
    work = work_rows(snapshot, screen) + waiting_rows(snapshot, accounts)
    kinds = {device.kind for device in snapshot.devices}
    lines = work_table(work, kinds, screen) if work else []
    if snapshot.devices and not snapshot.processes:
        lines += screen.prose(phrases.no_processes(snapshot, filtered))
    notes = work_remarks(snapshot) + remarks(snapshot.devices, screen, with_modes=True)
    if snapshot.devices:
        notes += [("plain", note) for note in phrases.host_notes(snapshot)]
    notes = gravest_first(notes)
    sections += [lines, [line for style, text in notes for line in screen.prose(text, style)]]
    return "\n\n".join("\n".join(section) for section in sections if section) + "\n"


def usual_tables(
    taken: Sequence[tuple[Snapshot, HostAccounts]], table: RowTable, screen: Screen, with_host: bool
) -> list[list[str]]:
    """--table, over all hosts. Each has its header first. Devices have one for each kind."""
    if table.name == "devices":
        rows = [row for snapshot, _ in taken for row in device_rows(snapshot)]
        return [device_table(alike, screen, with_host) for alike in _by_kind(rows)]
    if table.name == "processes":
        kinds = {device.kind for snapshot, _ in taken for device in snapshot.devices}
        work = [row for snapshot, _ in taken for row in work_rows(snapshot, screen)]
        return [work_table(work, kinds, screen, with_host)]
    jobs = told_apart(
        [
            JobRow(accounts.jobs[job.id], True, snapshot.host.name, accounts)
            for snapshot, accounts in taken
            for job in snapshot.jobs
        ]
    )
    columns = job_columns("JOB,KIND,USER,PROJECT,ON,DONE,TIME,LEFT,VERDICT", jobs, with_host)
    return [screen_table(columns, jobs, screen)]


def fields_table(
    snapshots: Sequence[Snapshot], table: RowTable, keys: Sequence[str], screen: Screen
) -> list[str]:
    """--fields, in people's units. Columns that do not fit go on below, after the first again."""
    marks = ["estimated"] if "estimated" in table.keys else []
    rows = [row for snapshot in snapshots for row in table.rows(snapshot, [*keys, *marks])]

    def column_of(key: str) -> Column[Row]:
        show = units.by_key(key)

        def text(row: Row) -> str:
            estimated = row.get("estimated")
            is_estimate = isinstance(estimated, tuple) and key in estimated and row[key] is not None
            return ("~" if is_estimate else "") + show(row[key])

        is_number = bool(unit_of(key)) or any(type(row[key]) in (int, float) for row in rows)
        return Column(key, text, text, (screen.width or 0) // 2, is_number)

    def fits(columns: list[Column[Row]]) -> bool:
        return not screen.width or natural_width(columns, rows) <= screen.width

    first, *others = map(column_of, keys)
    parts = [[first]]
    for each in others:
        if len(parts[-1]) > 1 and not fits([*parts[-1], each]):
            parts.append([first])
        parts[-1].append(each)
    # Only a pair that is too wide by itself is cut, such as a pid and a long command.
    whole = Screen(None, screen.colour)
    tables = (screen_table(part, rows, whole if fits(part) else screen) for part in parts)
    return [line for lines in tables for line in ("", *lines)][1:]
