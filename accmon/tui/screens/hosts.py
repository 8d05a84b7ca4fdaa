"""The overview of many hosts: where can I run, and where is something wrong?

It has a line for each host, their totals, and the selected one's devices.
"""

from collections import Counter
from collections.abc import Hashable
from functools import cached_property

from accmon.accounts.hosts import HostState, Totals, device_totals
from accmon.formatting import units
from accmon.formatting.text import DASH
from accmon.formatting.words import plural
from accmon.model.device import Device
from accmon.model.snapshot import Snapshot
from accmon.model.text import clean
from accmon.output import lines, wording
from accmon.output.lines import ALERT, BAD, DIM, EMPTY, FREE, PLAIN, TITLE, WARN, Line, span
from accmon.output.table import Column, column
from accmon.tui.drawing import notes
from accmon.tui.drawing.device_grid import DeviceGrid, within
from accmon.tui.drawing.device_text import (
    AVAILABILITY_STYLES,
    cards_of,
    desktop_programs,
    has_failed,
)
from accmon.tui.drawing.graphs import glyph
from accmon.tui.drawing.row_list import RowList, matches
from accmon.tui.screens.table_page import TablePage
from accmon.tui.state import ViewState

# In a window of at least this many rows, a long list leaves up to a third to the selected host.
_ROWS_TO_SHARE = 18
_MOST_RESERVED = 11
_MOST_NOTE_LINES = 3
_MOST_USERS = 12
# A device takes this many cells with its utilisation as a block, and as a figure.
_BLOCK_CELLS, _FIGURE_CELLS = 3, 5
# What the other columns take, before the bars become figures and before the devices are cut.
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
        self.jobs = len([job for job in self._jobs if job.state not in ("finished", "waiting")])
        desktop = set(map(id, desktop_programs(filtered))) if filtered else set()
        places = {(each.user or "?", each.device) for each in processes if id(each) not in desktop}
        # For each user, once for each device that the user is on.
        self.users = sorted([user for user, _ in places])

    @cached_property
    def totals(self) -> Totals:
        return device_totals(self.devices)

    @cached_property
    def users_text(self) -> str:
        return _users_text(self.users)

    @cached_property
    def troubled_ids(self) -> set[str]:
        """The devices that have a warning or a finding."""
        found = {id for job in self._jobs for each in job.findings for id in each.devices}
        return found | {each.id for each in self.devices if _has_problem(each)}


class HostsScreen(TablePage[HostRow]):
    LISTS_WORK = False

    def __init__(self, state: ViewState) -> None:
        self._hosts = _HostList(state)
        super().__init__(state, self._hosts)
        self._below: list[Line] = []

    def load(self, width: int, height: int) -> None:
        hosts = self._hosts
        hosts.load(self.search, width)
        rows = list(hosts.all_rows.values())
        existing = sum(len(row.latest.devices) for row in rows if row.latest)
        self._below = notes.filter_line(
            self.state.preferences.filters,
            self.search,
            only_user=None,
            hosts=(len(hosts.rows), len(rows)),
            devices=(sum(len(row.devices) for row in rows), existing),
        )
        self._below += [hosts.legend(width), _totals(rows, width)]
        reserved = min(height // 3, _MOST_RESERVED) if height >= _ROWS_TO_SHARE else 0
        hosts.height = min(hosts.whole_height, max(height - len(self._below) - reserved, 2))

    def draw(self, width: int, height: int) -> list[Line]:
        drawn = self._hosts.draw(width) + self._below
        if row := self._hosts.selected:
            drawn += self._details(row, width, height - len(drawn))
        return drawn

    def remarks(self) -> list[Line]:
        latest = (each.latest for each in self.state.host_states.values() if each.latest)
        interval = max((each.interval_seconds for each in latest), default=0)
        pace = [lines.labelled("every", units.duration(interval))] if interval > 1 else []
        return pace + super().remarks()

    async def open(self, row: HostRow) -> None:
        await self.app.run_action(("", "open_host", (row.host_state.host,)))

    def _details(self, row: HostRow, width: int, room: int) -> list[Line]:
        if row.latest is None:
            return []
        name = clean(row.host_state.host)
        if not row.devices:
            # A host's line has no room for the whole cause and the fix.
            reason = lines.paragraph(f"{name}: {_why_no_devices(row.host_state)[0]}", width, WARN)
            return [EMPTY, *reason] if len(reason) < room else reason
        if room < 3:
            return []
        cards, layout = cards_of(row.latest, row.devices), within(row.devices, width, room - 1)
        found = notes.under_devices(cards, layout.form)
        if alarms := self.state.doctor.alarms_of(row.host_state):
            found.append((f"The Doctor tab lists {plural(alarms, 'problem')}.", BAD))
        roomier = within(row.devices, width, room - 1 - min(len(found), _MOST_NOTE_LINES))
        if roomier.rows_in_view * roomier.columns >= len(cards) and roomier.form == layout.form:
            layout = roomier
        grid = DeviceGrid()
        grid.show(cards, self.state.graphs_of(row.host_state), layout)
        hidden = grid.count_out_of_view
        more = span(f" {hidden} more: Enter ─", DIM) if hidden else EMPTY
        title = lines.join(span("─", DIM), span(f" {name} ", TITLE))
        drawn = [lines.spread(title, more, width, ("─", DIM)), *grid.draw(width)]
        return drawn + notes.fitted(found, width, room - len(drawn))


class _HostList(RowList[HostRow]):
    def __init__(self, state: ViewState) -> None:
        super().__init__()
        self._state = state
        self.text_when_empty = "No host matches."
        self.all_rows: dict[str, HostRow] = {}
        self._with_figures = False

    def load(self, search: str, width: int) -> None:
        for name, host_state in self._state.host_states.items():
            row = self.all_rows.get(name)
            if not (row and row.host_state is host_state and row.latest is host_state.latest):
                self.all_rows[name] = HostRow(host_state, self._state.snapshot_of(host_state))
        rows = list(self.all_rows.values())
        most = max(len(row.devices) for row in rows)
        self._with_figures = most * _FIGURE_CELLS <= width - _AMPLE_OTHER_CELLS
        each_cells = most * (_FIGURE_CELLS if self._with_figures else _BLOCK_CELLS)
        if search:
            rows = [row for row in rows if matches(search, self._searched_text(row))]
        self.show(self._columns_for(min(each_cells, width - _LEAST_OTHER_CELLS)), rows, [])
        if self.position is None and self.rows:
            self.position = 0

    def legend(self, width: int) -> Line:
        utilization = span("89") if self._with_figures else span("▆", lines.UTIL)
        parts = [lines.join(utilization, span("▃", lines.MEMORY), span(" util, memory", DIM))]
        parts.append(lines.join(span("!", WARN), span(" problem", DIM)))
        for word, signs in _SIGNS.items():
            if (sign := signs[int(self._with_figures)]) != word:
                style = AVAILABILITY_STYLES[word]
                parts.append(
                    lines.join(span(sign, style), span(f" {wording.availability(word)}", DIM))
                )
        parts.append(lines.join(span(DASH), span(" unknown", DIM)))
        return lines.join(lines.SPACE, lines.as_many_as_fit(parts, width - 1))

    def identify(self, row: HostRow) -> Hashable:
        return row.host_state.host

    def draw_column(
        self, key: str, rows: list[HostRow], texts: list[str], count: int
    ) -> list[Line]:
        if key != "each device":
            return super().draw_column(key, rows, texts, count)
        return [lines.fit(self._each_device(row), count) for row in rows]

    def join_cells(self, row: HostRow, parts: list[Line], is_selected: bool) -> Line:
        """Only the name shows the selection, so that the signs keep their colours."""
        mark, name, *rest = parts
        name = span(name[0], lines.SELECTED) if is_selected else name
        rest = rest if row.devices else [_why_no_devices(row.host_state)]
        return lines.apart((mark, name, *rest), lines.SPACE)

    def _columns_for(self, each_cells: int) -> dict[str, Column[HostRow]]:
        columns: list[Column[HostRow]] = [
            Column(
                "!",
                self._gravity,
                lambda row: "!" if self._gravity(row) else "",
                2,
                numeric=True,
                style=lambda row: ALERT if self._gravity(row) > 1 else WARN,
            ),
            Column(
                "HOST",
                lambda row: row.host_state.host,
                lambda row: clean(row.host_state.host),
                12,
                cut_middle=True,
                style=lambda _: TITLE,
            ),
            Column(
                "FREE",
                lambda row: row.free_count if row.devices else None,
                lambda row: f"{row.free_count}/{len(row.devices)}",
                5,
                numeric=True,
                style=lambda row: FREE if row.free_count else DIM,
            ),
            column("DEVICES", _model, units.text, 12, spare=2),
            Column(
                "EACH DEVICE", lambda row: len(row.devices), lambda _: " " * each_cells, each_cells
            ),
            column("UTIL", lambda row: row.totals.utilization_percent, units.percent, 5, spare=1),
            column("MEM", lambda row: row.totals.memory_percent, units.percent, 4, spare=3),
            column("TEMP", _hottest, units.celsius, 5, spare=4),
            column("POWER", lambda row: row.totals.watts, units.watts, 7, spare=5),
            column("CPU", _cpu, units.percent, 4, spare=6),
            column("USERS", lambda row: row.users_text, units.text, 8),
        ]
        return {each.title.lower(): each for each in columns}

    def _each_device(self, row: HostRow) -> Line:
        each = (_device_cell(d, d.id in row.troubled_ids, self._with_figures) for d in row.devices)
        return lines.join(lines.SPACE, *each)

    def _gravity(self, row: HostRow) -> int:
        """2 for a failure, 1 for a warning or a finding, and otherwise 0."""
        if row.latest is None or row.latest.host.state == "starting":
            return 0
        if row.latest.host.state != "ok" or any(d.availability == "unusable" for d in row.devices):
            return 2
        return 1 if row.troubled_ids or self._state.doctor.alarms_of(row.host_state) else 0

    def _searched_text(self, row: HostRow) -> str:
        names = {device.name for device in row.devices}
        states = {wording.availability(device.availability) for device in row.devices}
        mark = "! problem" if self._gravity(row) else ""
        return " ".join((row.host_state.host, *names, *row.users, *states, mark))


def _totals(rows: list[HostRow], width: int) -> Line:
    free, devices = sum(row.free_count for row in rows), sum(len(row.devices) for row in rows)
    up = sum(1 for row in rows if row.latest and row.latest.host.state == "ok")
    counts = (
        span(f" {free} of {plural(devices, 'device')} free", FREE if free else PLAIN),
        span(f"{up} of {plural(len(rows), 'host')} up", WARN if up < len(rows) else PLAIN),
        span(plural(sum(row.jobs for row in rows), "job")),
        span(_users_text([user for row in rows for user in row.users]), DIM),
    )
    return lines.fit(lines.apart(counts), width)


def _users_text(users: list[str]) -> str:
    counts = Counter(users).most_common(_MOST_USERS)
    return clean("  ".join(f"{user} ({count})" for user, count in counts))


def _why_no_devices(host_state: HostState) -> Line:
    latest = host_state.latest
    if latest is None:
        return span("no data", DIM)
    if latest.host.state == "starting":
        return span("connecting…", DIM)
    if latest.devices:
        return span("no device matches the filter", DIM)
    if latest.host.state == "ok":
        return span(" ".join(wording.host_notes(latest)) or "no accelerator", WARN)
    age = notes.age_of_readings(host_state)
    seen = span(f"last data {age} ago" if age else "no data yet")
    return lines.apart((seen, span(clean(latest.host.detail or latest.host.state), BAD)))


def _model(row: HostRow) -> str:
    models = {wording.model_name(device) for device in row.devices}
    return f"{len(row.devices)}x {models.pop() if len(models) == 1 else 'mixed'}"


def _hottest(row: HostRow) -> float | None:
    known = (each.temperature_celsius for each in row.devices)
    return max((each for each in known if each is not None), default=None)


def _cpu(row: HostRow) -> float | None:
    return row.latest.host.cpu_percent if row.latest else None


def _has_problem(device: Device) -> bool:
    return any(gravity in (BAD, WARN) for _, gravity in wording.device_notes(device))


def _device_cell(device: Device, is_troubled: bool, with_figures: bool) -> Line:
    """Its utilisation and its memory, or the sign of its availability, and then its mark."""
    cells = (_FIGURE_CELLS if with_figures else _BLOCK_CELLS) - 1
    mark = span("!", ALERT if has_failed(device) else WARN) if is_troubled else lines.SPACE
    if device.availability in _SIGNS:
        sign = _SIGNS[device.availability][int(with_figures)].rjust(cells)
        return lines.join(span(sign, AVAILABILITY_STYLES[device.availability]), mark)
    utilization, memory = device.utilization_percent, device.memory_percent
    if with_figures or utilization is None:
        first = span(units.number(utilization).rjust(cells - 1), DIM if not utilization else PLAIN)
    else:
        first = span(glyph(utilization), lines.UTIL)
    return lines.join(first, span(DASH if memory is None else glyph(memory), lines.MEMORY), mark)
