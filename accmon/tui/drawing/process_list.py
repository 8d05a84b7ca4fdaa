"""The table of a host's processes. A row may stand for a desktop's programs, or for a parent."""

from collections.abc import Hashable, Mapping, Sequence
from functools import lru_cache, partial
from itertools import chain

from msgspec.structs import replace

from accmon.formatting.text import shorten
from accmon.model.snapshot import Process, Snapshot
from accmon.model.text import clean
from accmon.output import wording
from accmon.output.columns import ProcessRow, process_columns, process_rows
from accmon.output.lines import ACCENT, ALERT, DIM, GOOD, PLAIN, WARN, Line
from accmon.output.table import Column
from accmon.tui.column_config import chosen
from accmon.tui.drawing.device_text import desktop_programs, has_failed
from accmon.tui.drawing.row_list import RowList, matches
from accmon.tui.state import ViewState

_STYLES = {"job": ACCENT, "type": DIM, "time": DIM}
# In a narrow window the highest goes first. JOB tells a sweep apart, and shows findings.
_SPARE = {"job": 1, "cpu%": 2, "time": 3, "ram": 5, "type": 6}
_WIDE = 90
# Another host may send a line of parents of any length.
_DEEPEST = 64


class ProcessList(RowList[ProcessRow]):
    GIVEN_ORDER = "gpu"
    ASCENDING = "gpu", "pid"

    def __init__(self, state: ViewState) -> None:
        super().__init__()
        self._state = state
        self.is_tree = False
        self.has_desktop = False
        self.folds_desktop = True
        self._is_searched = False
        # The table only learns of more users, so that its columns do not come and go with them.
        self._users: set[str | None] = set()

    def load(self, whole: Snapshot, snapshot: Snapshot, search: str, width: int) -> None:
        """`snapshot` is what the filters leave of `whole`."""
        preferences, desktop = self._state.preferences, set(map(id, desktop_programs(whole)))
        everything = [
            replace(row, is_desktop=True) if id(row.process) in desktop else row
            for row in _by_device_and_job(process_rows(whole))
        ]
        passing = set(map(id, snapshot.processes))
        rows = [row for row in everything if id(row.process) in passing]
        if user := self._state.only_user:
            rows = [row for row in rows if row.process.user == user]
        if search:
            rows = [row for row in rows if matches(search, _searched_text(row))]
        self.has_desktop, self._is_searched = len(desktop) > 1, bool(search)
        filtered = bool(snapshot.processes) or preferences.filters.by_owner
        self.text_when_empty = wording.no_processes(snapshot, filtered)
        if len(self._users) < 2:
            self._users.update(each.user for each in snapshot.processes)
        kinds = frozenset([each.kind for each in snapshot.devices])
        columns = _columns(kinds, len(self._users) < 2, width)
        self.show(chosen(columns, preferences.view.process_columns), rows, everything)

    def identify(self, row: ProcessRow) -> Hashable:
        if row.members:
            return ("desktop", row.device.id) if row.is_desktop else ("parent", row.process.pid)
        return row.process.pid, row.process.device, row.process.started

    def members_of(self, row: ProcessRow) -> Sequence[ProcessRow]:
        return row.members or (row,)

    def arranged(self, rows: list[ProcessRow]) -> list[ProcessRow]:
        """Compute comes first, whatever the order."""
        work = [row for row in rows if not row.is_desktop]
        desktop = [row for row in rows if row.is_desktop]
        if self.folds_desktop and not self._is_searched:
            desktop = _folded(desktop)
        return (_tree(work) if self.is_tree else work) + desktop

    def draw_column(
        self, key: str, rows: list[ProcessRow], texts: list[str], count: int
    ) -> list[Line]:
        if key == "job":
            # Only a task and a sweep's run are cut in the middle, since they differ at the end.
            texts = [
                text if _differs_at_end(row) else shorten(text, count - 1)
                for row, text in zip(rows, texts, strict=True)
            ]
        return super().draw_column(key, rows, texts, count)


def _by_device_and_job(rows: list[ProcessRow]) -> list[ProcessRow]:
    """Each job's processes stay together, at the first of its devices."""
    jobs: dict[str | int, list[ProcessRow]] = {}
    for row in sorted(rows, key=lambda row: (row.device.kind, row.device.index, row.process.pid)):
        jobs.setdefault(row.process.job or row.process.pid, []).append(row)
    return list(chain.from_iterable(jobs.values()))


def _searched_text(row: ProcessRow) -> str:
    process, name = row.process, row.job.application if row.job else ""
    return (
        f"{process.pid} {process.user or ''} {row.job_title} {name or ''} {process.command or ''}"
    )


def _differs_at_end(row: ProcessRow) -> bool:
    return row.job is None or row.job.kind == "boinc" or bool(row.difference)


# Columns


@lru_cache(maxsize=4)
def _columns(
    kinds: frozenset[str], has_one_user: bool, width: int
) -> dict[str, Column[ProcessRow]]:
    """Where all is one user's, the name can be spared.

    Other columns go before the command gets under a quarter of the width, or the job under a fifth.
    """
    spare = _SPARE | {"user": 4} if has_one_user else _SPARE
    widths = {"job": width // 5, "command": width // 4} if width >= _WIDE else {}
    return {
        key: each._replace(
            text=partial(_text, key, each),
            style=partial(_style, key),
            width=widths.get(key, each.width),
            spare=spare.get(key, 0),
        )
        for key, each in process_columns(set(kinds)).items()
    }


def _text(key: str, column: Column[ProcessRow], row: ProcessRow) -> str:
    if not row.members:
        is_flagged = key == "job" and row.job and row.job.findings
        return f"! {column.text(row)}" if is_flagged else column.text(row)
    if not row.is_desktop:
        return column.text(row) if key in ("pid", "command") else ""
    own = {"pid": f"▸ {len(row.members)}", "job": "desktop", "time": ""}
    return own[key] if key in own else column.text(row)


def _style(key: str, row: ProcessRow) -> str:
    if row.members or row.is_desktop:
        return DIM
    if key == "job" and row.job and row.job.findings:
        return WARN
    if key == "gpu":
        return ALERT if has_failed(row.device) else PLAIN
    if key == "gpu%":
        return GOOD if row.process.utilization_percent else DIM
    if key == "command" and row.process.command is None:
        return DIM
    return _STYLES.get(key, PLAIN)


# Groups


def _group(members: Sequence[ProcessRow], pid: int, command: str) -> ProcessRow:
    first, users = members[0], {row.process.user for row in members}
    process = Process(
        pid,
        first.device.id,
        "G",
        user=(", ".join(sorted(filter(None, users))) or None),
        command=command,
        device_memory_bytes=_sum(members, "device_memory_bytes"),
        utilization_percent=_sum(members, "utilization_percent"),
        cpu_percent=_sum(members, "cpu_percent"),
        host_memory_bytes=_sum(members, "host_memory_bytes"),
    )
    return replace(first, process=process, job=None, difference="", members=members)


def _sum(members: Sequence[ProcessRow], key: str) -> int | None:
    """Of what is known. A process on several devices has its CPU and its RAM only once."""
    is_per_device = key in ("device_memory_bytes", "utilization_percent")
    rows = (row.process for row in members)
    values = {(p.pid, p.device if is_per_device else ""): getattr(p, key) for p in rows}
    known = [each for each in values.values() if each is not None]
    return sum(known) if known else None


def _folded(rows: Sequence[ProcessRow]) -> list[ProcessRow]:
    """A row for each device's desktop programs."""
    by_device: dict[str, list[ProcessRow]] = {}
    for row in rows:
        by_device.setdefault(row.device.id, []).append(row)
    groups = []
    for members in by_device.values():
        programs = (wording.short_command_of(row.process).partition(" ")[0] for row in members)
        names = ", ".join(dict.fromkeys(each.rpartition("/")[2] for each in programs))
        groups.append(_group(members, 0, names) if len(members) > 1 else members[0])
    return groups


class _TreeNode:
    def __init__(self, name: str) -> None:
        self.name = name
        # Its own, one for each device that it is on, and all that are at or below it.
        self.rows: list[ProcessRow] = []
        self.members: list[ProcessRow] = []
        self.children: dict[int, _TreeNode] = {}


def _tree(rows: Sequence[ProcessRow]) -> list[ProcessRow]:
    """Each process under its parents."""
    root, parents = _TreeNode(""), _known_parents(rows)
    for row in rows:
        node = root
        for pid, name in _line_to(row.process.pid, parents):
            node = node.children.setdefault(pid, _TreeNode(name))
            node.members.append(row)
        node.rows.append(row)
    listed = []
    waiting = [(pid, node, "", "") for pid, node in reversed(root.children.items())]
    while waiting:
        pid, node, branch, below = waiting.pop()
        first, *others = node.rows or [_group(node.members, pid, clean(node.name))]
        listed += [replace(first, branch=branch), *(replace(row, branch=below) for row in others)]
        for at, (child_pid, child) in enumerate(reversed(node.children.items())):
            glyphs = ("├ ", "│ ") if at else ("└ ", "  ")
            waiting.append((child_pid, child, below + glyphs[0], below + glyphs[1]))
    return listed


def _known_parents(rows: Sequence[ProcessRow]) -> dict[int, tuple[int, str]]:
    """By pid, its parent's pid and name. The first process, which is everybody's, is left out.

    A row names only its nearest parents, so a deep one's line goes on in those of other rows.
    """
    parents: dict[int, tuple[int, str]] = {}
    for row in rows:
        child = row.process.pid
        for pid, _, name in (each.partition(" ") for each in row.process.parents):
            if pid.isdecimal() and len(pid) < 11 and pid != "1":
                parents.setdefault(child, (int(pid), name))
                child = int(pid)
    return parents


def _line_to(pid: int, parents: Mapping[int, tuple[int, str]]) -> list[tuple[int, str]]:
    """Each pid and name, from the eldest."""
    line = {pid: ""}
    while pid in parents and parents[pid][0] not in line and len(line) < _DEEPEST:
        pid, name = parents[pid]
        line[pid] = name
    return list(reversed(line.items()))
