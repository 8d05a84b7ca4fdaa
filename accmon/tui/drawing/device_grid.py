"""A host's devices in rows and columns: which form they take, and which one is selected.

The form follows from the size and the devices, never from the processes, so that it does not flip
as they come and go.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from accmon.model.device import Device
from accmon.output import lines
from accmon.output.lines import Line
from accmon.tui.drawing import device_forms
from accmon.tui.drawing.device_text import DeviceCard
from accmon.tui.drawing.graphs import Graphs

FORMS = ("panels", "compact", "lines")

_NARROWEST = {"panels": 46, "compact": 60, "lines": 0}
_NARROWEST_COLUMN = {"panels": 46, "compact": 80, "lines": 80}
_TALLEST = {"panels": 44, "compact": 4, "lines": 1}
_TALLEST_STRIP = 4
# Rows for the table and the notes under it: when every device would not fit otherwise, and usually.
_LEAST_TABLE, _USUAL_TABLE = 3, 5
_USUAL_TABLE_PERCENT, _LARGEST_TABLE_PERCENT = 30, 45


class Layout(NamedTuple):
    form: str = "lines"
    columns: int = 1
    rows_in_view: int = 0
    row_height: int = 1
    strip_height: int = 0
    # The compact form's time axis, which gets a row only where the table can spare one.
    has_axis_row: bool = False

    @property
    def title_height(self) -> int:
        return 1 if self.has_axis_row or (self.form == "lines" and self.rows_in_view) else 0

    @property
    def height(self) -> int:
        """Of the devices."""
        return self.title_height + self.rows_in_view * self.row_height


class DeviceGrid:
    def __init__(self) -> None:
        self.cards: list[DeviceCard] = []
        self.layout = Layout()
        self.position: int | None = None
        self._graphs: Graphs | None = None
        self._first_row = 0

    def show(self, cards: list[DeviceCard], graphs: Graphs | None, layout: Layout) -> None:
        """The selection stays on its device."""
        if selected := self.selected:
            found = (at for at, each in enumerate(cards) if each.device.id == selected.device.id)
            self.position = next(found, None)
        self.cards, self._graphs, self.layout = cards, graphs, layout

    @property
    def selected(self) -> DeviceCard | None:
        return None if self.position is None else self.cards[self.position]

    @property
    def count_out_of_view(self) -> int:
        return max(len(self.cards) - self.layout.rows_in_view * self.layout.columns, 0)

    def click(self, x: int, y: int, width: int) -> bool:
        """Whether it has selected a device."""
        columns, y = self.layout.columns, y - self.layout.title_height
        column = min(x // max(width // columns, 1), columns - 1)
        position = (self._first_row + y // self.layout.row_height) * columns + column
        if is_on_device := y >= 0 and position < len(self.cards):
            self.position = position
        return is_on_device

    def draw(self, width: int) -> list[Line]:
        if self._graphs is None:
            return []
        columns = self.layout.columns
        blocks = self._blocks(self._graphs, width // columns)
        rows = (blocks[at : at + columns] for at in range(0, len(blocks), columns))
        return [line for row in rows for line in lines.side_by_side(row)]

    def _blocks(self, graphs: Graphs, width: int) -> list[list[Line]]:
        """The titles of each column, if the form has any, and then each device in view."""
        layout, height = self.layout, self.layout.row_height
        in_view = [(self.cards[at], at == self.position) for at in self._scroll_into_view()]
        if layout.form == "panels":
            return [device_forms.panel(card, graphs, width, height, on) for card, on in in_view]
        devices = [card.device for card in self.cards]
        widths = device_forms.widths_of(devices, width)
        if layout.form == "compact":
            axis = device_forms.compact_axis(widths, graphs.window, width)
            titles = [[axis]] * layout.columns if layout.has_axis_row else []
            return titles + [
                device_forms.compact(card, graphs, widths, width, height, on)
                for card, on in in_view
            ]
        drawn = [device_forms.line_titles(devices, widths, graphs.window)] * layout.columns
        drawn += [device_forms.line(card, graphs, widths, on) for card, on in in_view]
        return [[lines.fit(each, width)] for each in drawn]

    def _scroll_into_view(self) -> range:
        """Returns the positions of the devices that are then in view."""
        columns, rows = self.layout.columns, self.layout.rows_in_view
        first = min(self._first_row, math.ceil(len(self.cards) / columns) - rows)
        if self.position is not None:
            row = self.position // columns
            first = max(min(first, row), row - rows + 1)
        self._first_row = first
        return range(first * columns, min((first + rows) * columns, len(self.cards)))


def arrange(
    devices: Sequence[Device], width: int, height: int, form: str, table_wants: int
) -> Layout:
    """Shares out the first screen. `form` may be "auto".

    A table that wants more rows gets them from the graphs' heights.
    """
    strip = 0 if height < 12 else 1 if height < 44 else 3
    table = max(min(height * _USUAL_TABLE_PERCENT // 100, len(devices) + 5), _USUAL_TABLE)
    forms = FORMS if form == "auto" else (form,)
    room = height - min(strip, 1) - table
    fitting = (_fitting(each, devices, width, room) for each in forms)
    if (layout := next(filter(None, fitting), None)) is None:
        strip = min(strip, 1)
        room = height - strip - _LEAST_TABLE
        layout = _fitting(forms[-1], devices, width, room)
        layout = layout or _scrolling(forms[-1], devices, width, room)
    table = max(table, min(table_wants, height * _LARGEST_TABLE_PERCENT // 100))
    room = height - strip - table
    layout = _grown(layout, room)
    spare = height - layout.height - max(_USUAL_TABLE + 1, table_wants)
    if layout.form == "compact" and spare > 1:
        layout, spare = layout._replace(has_axis_row=True), spare - 1
    return layout._replace(strip_height=min(max(spare, 1), _TALLEST_STRIP) if strip else 0)


def within(devices: Sequence[Device], width: int, room: int) -> Layout:
    """For devices that have `room` rows to themselves."""
    fitting = filter(None, (_fitting(each, devices, width, room) for each in FORMS))
    return _grown(next(fitting, None) or _scrolling("lines", devices, width, room), room)


def _lowest(form: str, devices: Sequence[Device]) -> int:
    if form == "panels":
        return max(map(device_forms.lowest_panel, devices))
    return 2 if form == "compact" else 1


def _column_choices(form: str, count: int, width: int) -> list[int]:
    """The best first. Full rows look best, and two wide panels a row are the easiest to read."""
    choices = range(1, max(min(width // _NARROWEST_COLUMN[form], count), 1) + 1)
    best = 2 if form == "panels" else 1
    return sorted(choices, key=lambda each: (count % each > 0, abs(each - best), each))


def _fitting(form: str, devices: Sequence[Device], width: int, room: int) -> Layout | None:
    if width < _NARROWEST[form]:
        return None
    for columns in _column_choices(form, len(devices), width):
        rows = math.ceil(len(devices) / columns)
        layout = Layout(form, columns, rows, _lowest(form, devices))
        if layout.height <= room:
            return layout
    return None


def _scrolling(form: str, devices: Sequence[Device], width: int, room: int) -> Layout:
    columns = max(_column_choices(form, len(devices), width))
    layout = Layout(form, columns, 1, _lowest(form, devices))
    rows = (room - layout.title_height) // layout.row_height
    return layout._replace(rows_in_view=min(max(rows, 1), math.ceil(len(devices) / columns)))


def _grown(layout: Layout, room: int) -> Layout:
    grown = min((room - layout.title_height) // layout.rows_in_view, _TALLEST[layout.form])
    return layout._replace(row_height=max(grown, layout.row_height))
