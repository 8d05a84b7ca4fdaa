"""The processes on a host's devices."""

from collections.abc import Hashable, Sequence
from functools import lru_cache
from operator import attrgetter

from accmon.model.snapshot import Snapshot
from accmon.output import phrases
from accmon.output.columns import Column, device_noun
from accmon.output.process_columns import ProcessRow, process_columns
from accmon.tui.choices import chosen
from accmon.tui.drawing.lines import ACCENT, ALERT, DIM, GOOD, PLAIN, WARN, Line
from accmon.tui.drawing.notes import has_failed
from accmon.tui.roster import Roster
from accmon.tui.state import State
from accmon.tui.widgets.process_groups import Group, folded, tree
from accmon.tui.widgets.scrolling import matches
from accmon.tui.widgets.table import Table

_COLUMN_STYLES = {"JOB": ACCENT, "TYPE": DIM, "TIME": DIM}
# In a narrow window the highest goes first. JOB tells a sweep apart, and shows findings.
_SPARE = {"JOB": 1, "CPU%": 2, "TIME": 3, "RAM": 5, "TYPE": 6}
_WIDE = 90
_steady_facts = attrgetter(
    *("process.pid", "process.instance", "process.type", "process.user", "process.command"),
    *("device.id", "device.index", "device.state", "difference"),
)


def _searched_text(row: ProcessRow) -> str:
    process, name = row.process, row.job.application if row.job else ""
    return (
        f"{process.pid} {process.user or ''} {row.job_title} {name or ''} {process.command or ''}"
    )


@lru_cache(maxsize=4)
def _columns(kinds: frozenset[str], has_one_user: bool, width: int) -> list[Column[ProcessRow]]:
    """Where all is one user's, the name can be spared.

    Other columns go before the command gets under a quarter of the width, or the job under a fifth.
    """
    *columns, command = (
        each._replace(spare=_SPARE[each.title]) if each.title in _SPARE else each
        for each in process_columns(set(kinds))
    )
    if width >= _WIDE:
        columns = [c._replace(width=width // 5) if c.title == "JOB" else c for c in columns]
    if has_one_user:
        columns = [each._replace(spare=4) if each.title == "USER" else each for each in columns]
    return [*columns, command._replace(width=width // 4 if width >= _WIDE else command.width)]


class ProcessTable(Table[ProcessRow]):
    def __init__(self, state: State) -> None:
        super().__init__(state)
        self.is_tree = False
        self.folds_desktop = True
        # What the columns' titles call a device, such as GPU.
        self._noun = ""
        # Both go by the id() of a row's process.
        self._desktop: set[int] = set()
        self._branches: dict[int, str] = {}
        self._is_searched = False
        # The table only learns of more users, so that its columns do not come and go with them.
        self._users: set[str | None] = set()

    def show_processes(self, roster: Roster, snapshot: Snapshot, search: str, width: int) -> None:
        """`snapshot` is what the filters leave of the roster's."""
        kinds = {device.kind for device in snapshot.devices}
        self._noun, self._is_searched = device_noun(kinds), bool(search)
        self._desktop = roster.desktop_ids()
        rows = everything = roster.rows()
        if len(rows) > len(snapshot.processes):
            passing = set(map(id, snapshot.processes))
            rows = [row for row in rows if id(row.process) in passing]
        if len(self._users) < 2:
            self._users.update(map(attrgetter("user"), snapshot.processes))
        if user := self.state.only_user:
            rows = [row for row in rows if row.process.user == user]
        if search:
            rows = [row for row in rows if matches(search, _searched_text(row))]
        filtered = bool(snapshot.processes) or self.state.preferences.filters.by_owner
        self.text_when_empty = phrases.no_processes(snapshot, filtered)
        place, *others = _columns(frozenset(kinds), len(self._users) < 2, width)
        columns = [place._replace(width=5), *others]
        self.changing_titles = f"{self._noun} MEM", f"{self._noun}%", "CPU%", "RAM", "TIME"
        titles = self.state.preferences.view.process_columns
        self.show(chosen(columns, titles, self._noun), rows, everything)

    @property
    def has_desktop(self) -> bool:
        return len(self._desktop) > 1

    def arranged(self, rows: list[ProcessRow]) -> list[ProcessRow]:
        """Compute comes first, whatever the order."""
        desktop = [row for row in rows if id(row.process) in self._desktop] if self._desktop else []
        work = [row for row in rows if id(row.process) not in self._desktop] if desktop else rows
        last = folded(desktop) if self.folds_desktop and not self._is_searched else desktop
        if not self.is_tree:
            self._branches = {}
            return work + last
        listed = tree(work)
        self._branches = {id(row.process): branch for row, branch in listed}
        return [row for row, _ in listed] + last

    def identify(self, row: ProcessRow) -> Hashable:
        if isinstance(row, Group):
            return row.key
        return row.process.pid, row.process.device, row.process.started

    def steady_key(self, row: ProcessRow) -> Hashable:
        if isinstance(row, Group):
            return None
        process, job = row.process, row.job
        return (
            _steady_facts(row),
            job and (job.name, bool(job.findings)),
            id(process) in self._desktop,
            self._branches.get(id(process)),
        )

    def members_of(self, row: ProcessRow) -> Sequence[ProcessRow]:
        return row.members if isinstance(row, Group) else (row,)

    def is_given_order(self, column: Column[ProcessRow]) -> bool:
        return column.title == self._noun

    def starts_descending(self, column: Column[ProcessRow]) -> bool:
        return column.numeric and column.title not in (self._noun, "PID")

    def text_of(self, row: ProcessRow, column: Column[ProcessRow]) -> str:
        title = column.title
        if title == "COMMAND":
            return self._branches.get(id(row.process), "") + column.text(row)
        if not isinstance(row, Group):
            is_flagged = title == "JOB" and row.job and row.job.findings
            return f"! {column.text(row)}" if is_flagged else column.text(row)
        if not row.is_desktop:
            return column.text(row) if title == "PID" else ""
        own = {"PID": f"▸ {len(row.members)}", "JOB": "desktop", "TIME": ""}
        return own[title] if title in own else column.text(row)

    def draw_cell(self, row: ProcessRow, column: Column[ProcessRow], cells: int) -> Line:
        if column.title == "JOB" and row.job and not row.difference and row.job.kind != "boinc":
            column = column._replace(cut_middle=False)
        return super().draw_cell(row, column, cells)

    def style_of(self, row: ProcessRow, column: Column[ProcessRow]) -> str:
        title = column.title
        if isinstance(row, Group) or id(row.process) in self._desktop:
            return DIM
        if title == "JOB" and row.job and row.job.findings:
            return WARN
        if title == self._noun:
            return ALERT if has_failed(row.device) else PLAIN
        if title == f"{self._noun}%":
            return GOOD if row.process.utilization_percent else DIM
        if title == "COMMAND" and row.process.command is None:
            return DIM
        return _COLUMN_STYLES.get(title, PLAIN)
