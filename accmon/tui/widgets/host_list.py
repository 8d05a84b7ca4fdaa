"""Many hosts, a line each: where can I run?"""

from collections import Counter
from collections.abc import Hashable
from typing import NamedTuple

from accmon.accounts.watch import Watch
from accmon.formatting import units
from accmon.formatting.text import DASH, fit
from accmon.model.snapshot import Device, Snapshot
from accmon.model.text import clean
from accmon.outputs import phrases
from accmon.tui.drawing import lines, notes
from accmon.tui.drawing.lines import BAD, BOLD, DIM, GOOD, SELECTED, TITLE, WARN, Line, span
from accmon.tui.drawing.panels import short_name
from accmon.tui.widgets.scrolling import RowList, matches

# Below this much load and memory, a device counts as having no work.
_QUIET_PERCENT = 10
_FIGURES_CELLS = 10
_BLOCKS_CELLS = 2
_MOST_USERS = 12


class HostRow(NamedTuple):
    watch: Watch
    # Those that pass the filters.
    devices: tuple[Device, ...]
    free_ids: set[str]
    # For each user, once for each device that the user is on.
    users: list[str]


def host_row(watch: Watch, filtered: Snapshot | None) -> HostRow:
    if watch.latest is None or filtered is None:
        return HostRow(watch, (), set(), [])
    # A desktop's own drawing does not take a GPU. A process that a filter hides does.
    held = {each.device for each in watch.latest.processes if each.type != "G"}
    free_ids = {each.id for each in filtered.devices if each.id not in held and _is_quiet(each)}
    places = {(each.user or "?", each.device) for each in filtered.processes if each.type != "G"}
    return HostRow(watch, filtered.devices, free_ids, sorted(user for user, _ in places))


def _is_quiet(device: Device) -> bool:
    """Whether it is seen to have no work. What is unknown is no evidence of that."""
    if notes.has_failed(device) or device.hidden_processes:
        return False
    if device.is_dormant:
        return True
    load, memory = device.utilization_percent, device.memory_percent
    if load is None or memory is None:
        return False
    return load < _QUIET_PERCENT and (memory < _QUIET_PERCENT or bool(device.memory_shared))


def users_text(users: list[str]) -> str:
    counts = Counter(users).most_common(_MOST_USERS)
    return clean("  ".join(f"{user} ({count})" for user, count in counts))


def why_no_devices(watch: Watch) -> Line:
    latest = watch.latest
    if latest is None:
        return span("no data", DIM)
    if latest.host.state == "starting":
        return span("connecting…", DIM)
    if latest.devices:
        return span("no device matches --device", DIM)
    if latest.host.state == "ok":
        return span(" ".join(phrases.host_notes(latest)) or "no accelerator", WARN)
    age = notes.age_of_readings(watch)
    seen = span(f"last data {age} ago" if age else "no data yet")
    return lines.apart((seen, span(clean(latest.host.detail or latest.host.state), BAD)))


def _searched_text(row: HostRow) -> str:
    names = {device.name for device in row.devices}
    return " ".join((row.watch.host, *names, *row.users, "free" if row.free_ids else ""))


def _device_cell(device: Device, is_free: bool, with_figures: bool) -> Line:
    """Its load and its memory."""
    if notes.has_failed(device):
        return span(fit(clean(device.state), _FIGURES_CELLS) if with_figures else "!!", BAD)
    if is_free:
        return span("free".ljust(_FIGURES_CELLS), GOOD) if with_figures else span("··", DIM)
    values = device.utilization_percent, device.memory_percent
    load, memory = (DASH if value is None else units.block(value) for value in values)
    parts = [span(load, GOOD), span(memory, lines.MEMORY)]
    if with_figures:
        figures = "/".join(map(units.number, values))
        parts.append(span(fit(f" {figures}", _FIGURES_CELLS - _BLOCKS_CELLS)))
    return lines.join(*parts)


class _Widths(NamedTuple):
    name: int
    model: int
    devices: int
    with_figures: bool


class HostList(RowList[HostRow]):
    _longest_name = 0
    _most_devices = 0

    def show_hosts(self, rows: list[HostRow], search: str) -> None:
        # The columns keep their places while a search is typed.
        self._longest_name = max(len(row.watch.host) for row in rows)
        self._most_devices = max(len(row.devices) for row in rows)
        if search:
            rows = [row for row in rows if matches(search, _searched_text(row))]
        self.set_rows(rows)

    def identify(self, row: HostRow) -> Hashable:
        return row.watch.host

    def _widths(self, width: int) -> _Widths:
        name = max(min(self._longest_name, width // 5, 28) + 1, 5)
        model = 20 if width >= 100 else 13
        # The rest of the width goes to FREE and USERS: 28 cells if it can, and at least 16.
        room = width - name - model
        with_figures = self._most_devices * (_FIGURES_CELLS + 1) <= room - 28
        wanted = self._most_devices * ((_FIGURES_CELLS if with_figures else _BLOCKS_CELLS) + 1)
        return _Widths(name, model, max(min(wanted, room - 16), 14), with_figures)

    def draw(self, width: int, height: int) -> list[Line]:
        widths = self._widths(width)
        titles = (
            fit("HOST", widths.name),
            " FREE ",
            fit("DEVICES", widths.model),
            fit("LOAD/MEMORY %" if widths.with_figures else "LOAD, MEMORY", widths.devices),
        )
        drawn = [span(f" {' '.join(titles)} USERS", BOLD)]
        for position in self.scroll_into_view():
            row, style = self.rows[position], SELECTED if position == self.position else TITLE
            name = span(f" {fit(clean(row.watch.host), widths.name)}", style)
            drawn.append(lines.join(name, _summary(row, widths)))
        return drawn


def _summary(row: HostRow, widths: _Widths) -> Line:
    if not row.devices:
        return lines.join(span(f"{DASH:>6}  ", DIM), why_no_devices(row.watch))
    models = {short_name(device) for device in row.devices}
    model = f"{len(row.devices)}x {models.pop() if len(models) == 1 else 'mixed'}"
    cells = (
        _device_cell(each, each.id in row.free_ids, widths.with_figures) for each in row.devices
    )
    return lines.join(
        span(f"{len(row.free_ids)}/{len(row.devices)}".rjust(6), GOOD if row.free_ids else DIM),
        span(f"  {fit(model, widths.model)} "),
        lines.fit(lines.apart(cells, lines.SPACE), widths.devices),
        span(f" {users_text(row.users)}"),
    )
