"""The processes on a host's devices."""

from collections.abc import Hashable

from accmon.model.snapshot import Snapshot
from accmon.outputs import phrases
from accmon.outputs.columns import (
    Column,
    ProcessRow,
    command_of,
    device_noun,
    job_title,
    process_columns,
    process_rows,
)
from accmon.tui.drawing.lines import ACCENT, ALERT, DIM, GOOD, PLAIN
from accmon.tui.drawing.notes import has_failed
from accmon.tui.widgets.scrolling import matches
from accmon.tui.widgets.table import Table

_COLUMN_STYLES = {"JOB": ACCENT, "TYPE": DIM, "TIME": DIM}


def _searched_text(row: ProcessRow) -> str:
    process = row.process
    return f"{process.pid} {process.user or ''} {job_title(row.job)} {process.command or ''}"


def _brief_command(row: ProcessRow) -> str:
    """The way to a virtual environment's python would crowd out the script."""
    program, space, arguments = command_of(row.process).partition(" ")
    return (program.rpartition("/")[2] if program.startswith("/") else program) + space + arguments


class ProcessTable(Table[ProcessRow]):
    # What the columns' titles call a device, such as GPU.
    _noun = ""

    def show_processes(self, snapshot: Snapshot, search: str) -> None:
        kinds = {device.kind for device in snapshot.devices}
        self._noun = device_noun(kinds)
        *columns, command = process_columns(kinds)
        rows = process_rows(snapshot)
        if search:
            rows = [row for row in rows if matches(search, _searched_text(row))]
        filtered = bool(snapshot.processes) or self.state.preferences.filters.by_owner
        self.text_when_empty = phrases.no_processes(snapshot, filtered)
        self.show([*columns, command._replace(text=_brief_command)], rows)

    def identify(self, row: ProcessRow) -> Hashable:
        return row.process.pid, row.process.device, row.process.started

    def sorts_by_default(self, column: Column[ProcessRow]) -> bool:
        return column.title == f"{self._noun} MEM"

    def starts_descending(self, column: Column[ProcessRow]) -> bool:
        return column.numeric and column.title not in (self._noun, "PID")

    def style_of(self, row: ProcessRow, column: Column[ProcessRow]) -> str:
        if column.title == self._noun:
            return ALERT if has_failed(row.device) else PLAIN
        if column.title == f"{self._noun}%":
            return GOOD if row.process.utilization_percent else DIM
        if column.title == "COMMAND" and row.process.command is None:
            return DIM
        return _COLUMN_STYLES.get(column.title, PLAIN)
