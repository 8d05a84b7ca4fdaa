"""A host's devices: as panels where they fit, and otherwise as a line each."""

import math
from typing import NamedTuple

from textual import events

from accmon.model.snapshot import Device
from accmon.tui.drawing import lines, panels
from accmon.tui.drawing.graphs import Graphs
from accmon.tui.drawing.lines import Line
from accmon.tui.state import State
from accmon.tui.widgets.line_view import LineView
from accmon.tui.widgets.scrolling import Picked

_NARROWEST_PANEL = 48
_NARROWEST_LINE = 76
_TALLEST_PANEL = 31


class Arrangement(NamedTuple):
    columns: int = 1
    rows_in_view: int = 0
    # 1 where each device is a line.
    row_height: int = 1

    @property
    def height(self) -> int:
        return self.rows_in_view * self.row_height


def arrange(devices: tuple[Device, ...], width: int, height: int) -> Arrangement:
    count, lowest = len(devices), max(map(panels.lowest_height, devices))

    def preference(columns: int) -> tuple[bool, int, int]:
        """Full rows look best, and two wide panels a row are the easiest to read."""
        return count % columns > 0, abs(columns - 2), columns

    for columns in sorted(range(1, min(width // _NARROWEST_PANEL, count) + 1), key=preference):
        rows = math.ceil(count / columns)
        if height // rows >= lowest:
            return Arrangement(columns, rows, min(height // rows, _TALLEST_PANEL))
    height = max(height, 1)
    columns = max(min(width // _NARROWEST_LINE, math.ceil(count / height)), 1)
    return Arrangement(columns, min(math.ceil(count / columns), height))


class DeviceGrid(LineView):
    def __init__(self, state: State) -> None:
        super().__init__(state)
        self.devices: tuple[Device, ...] = ()
        self.arrangement = Arrangement()
        self.position = 0
        self.shows_selection = False
        self._graphs: Graphs | None = None
        self._first_row = 0

    def show(self, devices: tuple[Device, ...], graphs: Graphs, width: int, room: int) -> None:
        """It takes as many of `room` rows as it can use."""
        self.devices, self._graphs = devices, graphs
        self.arrangement = arrange(devices, width, room)
        self.position = min(self.position, len(devices) - 1)
        self.styles.height = self.arrangement.height

    def clear(self) -> None:
        self.devices, self._graphs, self.arrangement = (), None, Arrangement()
        self.styles.height = 0

    @property
    def count_out_of_view(self) -> int:
        return max(len(self.devices) - self.arrangement.rows_in_view * self.arrangement.columns, 0)

    def draw(self, width: int, height: int) -> list[Line]:
        if self._graphs is None:
            return []
        columns, rows_in_view, row_height = self.arrangement
        selected_row, rows = self.position // columns, math.ceil(len(self.devices) / columns)
        self._first_row = min(self._first_row, selected_row, rows - rows_in_view)
        self._first_row = max(self._first_row, selected_row - rows_in_view + 1)
        cells, mixed_kinds = width // columns, len({each.kind for each in self.devices}) > 1
        first = self._first_row * columns
        blocks = []
        for at, device in enumerate(self.devices[first : first + rows_in_view * columns], first):
            selected = self.shows_selection and at == self.position
            if row_height == 1:
                blocks.append([panels.line(device, self._graphs, cells, selected, mixed_kinds)])
            else:
                blocks.append(panels.panel(device, self._graphs, cells, row_height, selected))
        groups = (blocks[at : at + columns] for at in range(0, len(blocks), columns))
        return [line for group in groups for line in lines.side_by_side(group)]

    def on_click(self, event: events.Click) -> None:
        columns, _, row_height = self.arrangement
        column = min(event.x // max(self.size.width // columns, 1), columns - 1)
        position = (self._first_row + event.y // row_height) * columns + column
        if position < len(self.devices):
            self.position = position
            self.post_message(Picked(self, event.chain > 1))
