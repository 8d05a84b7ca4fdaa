"""Many hosts, a line each: where can I run, and where is something wrong?"""

from collections import Counter
from collections.abc import Hashable
from functools import cached_property

from accmon.accounts.hosts import HostState, Totals, device_totals
from accmon.formatting import units
from accmon.formatting.text import DASH
from accmon.model.device import Device
from accmon.model.snapshot import Snapshot
from accmon.model.text import clean
from accmon.output import phrases
from accmon.output.columns import Column, column
from accmon.tui.drawing import figures, lines, notes
from accmon.tui.drawing.cards import desktop_programs
from accmon.tui.drawing.graphs import block
from accmon.tui.drawing.lines import ALERT, BAD, DIM, PLAIN, SELECTED, TITLE, WARN, Line, span
from accmon.tui.state import State
from accmon.tui.widgets.scrolling import matches
from accmon.tui.widgets.table import Table

_MOST_USERS = 12
_EACH_TITLE = "EACH DEVICE"
# A device takes this many cells with its load as a block, and as a figure.
_BLOCK_CELLS, _FIGURE_CELLS = 3, 5
# What the other columns take, before the loads become figures and before the devices are cut.
_AMPLE_OTHER_CELLS, _LEAST_OTHER_CELLS = 78, 32
_SIGNS = {"free": ("··", "free"), "allocated": ("○○", "○○"), "unusable": ("xx", "xx")}


class HostRow:
    """What only a row in view shows is worked out on request: a cluster has hundreds of rows."""

    def __init__(self, host_state: HostState, filtered: Snapshot | None) -> None:
        self.host_state = host_state
        # The snapshot that the rest was made from, before the filters.
        self.latest = host_state.latest if filtered else None
        self.devices = filtered.devices if filtered else ()
        self._jobs, processes = (filtered.jobs, filtered.processes) if filtered else ((), ())
        self.free_count = [each.availability for each in self.devices].count("free")
        self.jobs = len([job for job in self._jobs if job.state != "finished"])
        desktop = set(map(id, desktop_programs(filtered))) if filtered else set()
        places = {(each.user or "?", each.device) for each in processes if id(each) not in desktop}
        # For each user, once for each device that the user is on.
        self.users = sorted([user for user, _ in places])

    @cached_property
    def totals(self) -> Totals:
        return device_totals(self.devices)

    @cached_property
    def users_text(self) -> str:
        return users_text(self.users)

    @cached_property
    def troubled_ids(self) -> set[str]:
        """The devices that have a warning or a finding."""
        found = {id for job in self._jobs for each in job.findings for id in each.devices}
        return found | {each.id for each in self.devices if notes.has_problem(each)}


def users_text(users: list[str]) -> str:
    counts = Counter(users).most_common(_MOST_USERS)
    return clean("  ".join(f"{user} ({count})" for user, count in counts))


def why_no_devices(host_state: HostState) -> Line:
    latest = host_state.latest
    if latest is None:
        return span("no data", DIM)
    if latest.host.state == "starting":
        return span("connecting…", DIM)
    if latest.devices:
        return span("no device matches the filter", DIM)
    if latest.host.state == "ok":
        return span(" ".join(phrases.host_notes(latest)) or "no accelerator", WARN)
    age = notes.age_of_readings(host_state)
    seen = span(f"last data {age} ago" if age else "no data yet")
    return lines.apart((seen, span(clean(latest.host.detail or latest.host.state), BAD)))


def _model(row: HostRow) -> str:
    models = {figures.model_name(device) for device in row.devices}
    return f"{len(row.devices)}x {models.pop() if len(models) == 1 else 'mixed'}"


def _hottest(row: HostRow) -> float | None:
    known = (each.temperature_celsius for each in row.devices)
    return max((each for each in known if each is not None), default=None)


def _device_cell(device: Device, is_troubled: bool, with_figures: bool) -> Line:
    """Its load and its memory, or the sign of its availability, and then its mark."""
    cells = (_FIGURE_CELLS if with_figures else _BLOCK_CELLS) - 1
    mark = span("!", ALERT if notes.has_failed(device) else WARN) if is_troubled else lines.SPACE
    if device.availability in _SIGNS:
        sign = _SIGNS[device.availability][int(with_figures)].rjust(cells)
        return lines.join(span(sign, figures.AVAILABILITY_STYLES[device.availability]), mark)
    load, memory = device.utilization_percent, device.memory_percent
    if with_figures or load is None:
        first = span(units.number(load).rjust(cells - 1), DIM if not load else PLAIN)
    else:
        first = span(block(load), lines.LOAD)
    return lines.join(first, span(DASH if memory is None else block(memory), lines.MEMORY), mark)


class HostList(Table[HostRow]):
    def __init__(self, state: State) -> None:
        super().__init__(state)
        self.text_when_empty = "No host matches."
        self.all_rows: dict[str, HostRow] = {}
        self._with_figures = False

    def show_hosts(self, search: str, width: int) -> None:
        for name, host_state in self.state.host_states.items():
            row = self.all_rows.get(name)
            if (
                row is None
                or row.host_state is not host_state
                or row.latest is not host_state.latest
            ):
                self.all_rows[name] = HostRow(host_state, self.state.snapshot_of(host_state))
        rows = list(self.all_rows.values())
        most = max(len(row.devices) for row in rows)
        self._with_figures = most * _FIGURE_CELLS <= width - _AMPLE_OTHER_CELLS
        each_cells = most * (_FIGURE_CELLS if self._with_figures else _BLOCK_CELLS)
        if search:
            rows = [row for row in rows if matches(search, self._searched_text(row))]
        self.show(self._columns_for(min(each_cells, width - _LEAST_OTHER_CELLS)), rows, [])
        if self.position is None and self.rows:
            self.position = 0

    def _columns_for(self, each_cells: int) -> list[Column[HostRow]]:
        return [
            Column("!", self.gravity, lambda row: "!" if self.gravity(row) else "", 2, True),
            Column(
                "HOST",
                lambda row: row.host_state.host,
                lambda row: clean(row.host_state.host),
                12,
                cut_middle=True,
            ),
            Column(
                "FREE",
                lambda row: row.free_count if row.devices else None,
                lambda row: f"{row.free_count}/{len(row.devices)}",
                5,
                numeric=True,
            ),
            column("DEVICES", _model, units.text, 12, spare=2),
            Column(
                _EACH_TITLE, lambda row: len(row.devices), lambda _: " " * each_cells, each_cells
            ),
            column("UTIL", lambda row: row.totals.load_percent, units.percent, 5, spare=1),
            column("MEM", lambda row: row.totals.memory_percent, units.percent, 4, spare=3),
            column("TEMP", _hottest, units.celsius, 5, spare=4),
            column("POWER", lambda row: row.totals.watts, units.watts, 7, spare=5),
            column(
                "CPU",
                lambda row: row.latest and row.latest.host.cpu_percent,
                units.percent,
                4,
                spare=6,
            ),
            column("USERS", lambda row: row.users_text, units.text, 8),
        ]

    def gravity(self, row: HostRow) -> int:
        """2 for a failure, 1 for a warning or a finding, and otherwise 0."""
        if row.latest is None or row.latest.host.state == "starting":
            return 0
        if row.latest.host.state != "ok" or any(d.availability == "unusable" for d in row.devices):
            return 2
        return 1 if row.troubled_ids or self.state.reports.alarms_of(row.host_state) else 0

    def _searched_text(self, row: HostRow) -> str:
        names = {device.name for device in row.devices}
        states = {device.availability for device in row.devices}
        mark = "! problem" if self.gravity(row) else ""
        return " ".join((row.host_state.host, *names, *row.users, *states, mark))

    def legend(self, width: int) -> Line:
        load = span("89") if self._with_figures else span("▆", lines.LOAD)
        parts = [lines.join(load, span("▃", lines.MEMORY), span(" load, memory", DIM))]
        parts.append(lines.join(span("!", WARN), span(" problem", DIM)))
        for word, signs in _SIGNS.items():
            if (sign := signs[int(self._with_figures)]) != word:
                style = figures.AVAILABILITY_STYLES[word]
                parts.append(lines.join(span(sign, style), span(f" {word}", DIM)))
        parts.append(lines.join(span(DASH), span(" unknown", DIM)))
        return lines.join(lines.SPACE, lines.as_many_as_fit(parts, width - 1))

    def identify(self, row: HostRow) -> Hashable:
        return row.host_state.host

    def steady_key(self, row: HostRow) -> Hashable:
        return row.host_state.host, row.latest and row.latest.time, self.gravity(row)

    def style_of(self, row: HostRow, column: Column[HostRow]) -> str:
        if column.title == "!":
            return ALERT if self.gravity(row) > 1 else WARN
        if column.title == "FREE":
            return lines.FREE if row.free_count else DIM
        return TITLE if column.title == "HOST" else PLAIN

    def draw_cell(self, row: HostRow, column: Column[HostRow], cells: int) -> Line:
        if column.title != _EACH_TITLE:
            return super().draw_cell(row, column, cells)
        each = (_device_cell(d, d.id in row.troubled_ids, self._with_figures) for d in row.devices)
        return lines.fit(lines.join(lines.SPACE, *each), cells)

    def join_cells(self, row: HostRow, parts: list[Line], is_selected: bool) -> Line:
        """Only the name shows the selection, so that the signs keep their colours."""
        mark, name, *rest = parts
        name = span(name[0], SELECTED) if is_selected else name
        rest = rest if row.devices else [why_no_devices(row.host_state)]
        return lines.apart((mark, name, *rest), lines.SPACE)
