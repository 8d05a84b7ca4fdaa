"""Shares out the first screen. The form follows from the size and the devices, never from the
processes, so that it does not flip as they come and go."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from accmon.model.device import Device
from accmon.tui.drawing import panels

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


def _lowest(form: str, devices: Sequence[Device]) -> int:
    if form == "panels":
        return max(map(panels.lowest_height, devices))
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


def within(devices: Sequence[Device], width: int, room: int) -> Layout:
    """For devices that have `room` rows to themselves."""
    fitting = filter(None, (_fitting(each, devices, width, room) for each in FORMS))
    return _grown(next(fitting, None) or _scrolling("lines", devices, width, room), room)


def arrange(
    devices: Sequence[Device], width: int, height: int, form: str, table_wants: int
) -> Layout:
    """`form` may be "auto". A table that wants more rows gets them from the graphs' heights."""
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
