"""A host's devices, of which one may be selected."""

import math

from textual import events

from accmon.tui.drawing import grid
from accmon.tui.drawing.cards import Card
from accmon.tui.drawing.graphs import Graphs
from accmon.tui.drawing.layout import Layout
from accmon.tui.drawing.lines import Line
from accmon.tui.state import State
from accmon.tui.widgets.line_view import LineView
from accmon.tui.widgets.scrolling import Picked


class DeviceGrid(LineView):
    def __init__(self, state: State) -> None:
        super().__init__(state)
        self.cards: list[Card] = []
        self.arrangement = Layout()
        self.position: int | None = None
        self._graphs: Graphs | None = None
        self._first_row = 0

    def show(self, cards: list[Card], graphs: Graphs | None, arrangement: Layout) -> None:
        if selected := self.selected:
            found = (at for at, each in enumerate(cards) if each.device.id == selected.device.id)
            self.position = next(found, None)
        self.cards, self._graphs, self.arrangement = cards, graphs, arrangement
        self.styles.height = arrangement.height

    @property
    def selected(self) -> Card | None:
        return None if self.position is None else self.cards[self.position]

    @property
    def count_out_of_view(self) -> int:
        return max(len(self.cards) - self.arrangement.rows_in_view * self.arrangement.columns, 0)

    def draw(self, width: int, height: int) -> list[Line]:
        if self._graphs is None:
            return []
        columns, rows_in_view = self.arrangement.columns, self.arrangement.rows_in_view
        first = min(self._first_row, math.ceil(len(self.cards) / columns) - rows_in_view)
        if self.position is not None:
            row = self.position // columns
            first = max(min(first, row), row - rows_in_view + 1)
        self._first_row = first
        return grid.draw(self.cards, self._graphs, self.arrangement, width, first, self.position)

    def on_click(self, event: events.Click) -> None:
        columns, y = self.arrangement.columns, event.y - self.arrangement.title_height
        column = min(event.x // max(self.size.width // columns, 1), columns - 1)
        position = (self._first_row + y // self.arrangement.row_height) * columns + column
        if y >= 0 and position < len(self.cards):
            self.position = position
            self.post_message(Picked(self, event.chain > 1))
