"""Widgets that may hold more than they can show."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Generic, TypeVar

from textual import events
from textual.message import Message

from accmon.tui.drawing.lines import Line
from accmon.tui.state import State
from accmon.tui.widgets.line_view import LineView

Row = TypeVar("Row")


class Document(LineView):
    """Text that scrolls."""

    def __init__(self, state: State, content: Callable[[int, int], list[Line]]) -> None:
        super().__init__(state)
        self._content = content
        self.top = self._last_top = 0

    @property
    def overflows(self) -> bool:
        return self._last_top > 0

    def move(self, by: int) -> None:
        self.top = max(min(self.top + by, self._last_top), 0)

    def draw(self, width: int, height: int) -> list[Line]:
        text = self._content(width, height)
        self._last_top = max(len(text) - height, 0)
        self.top = min(self.top, self._last_top)
        return text[self.top :]


@dataclass
class Picked(Message):
    """A click has selected something in a widget."""

    widget: LineView
    is_double_click: bool


class RowList(LineView, Generic[Row]):
    """Rows under a line of titles. The selection stays on its row as the rows move.

    It ends with its row. Were it to pass to a neighbour, a key could act on somebody else's work.
    """

    def __init__(self, state: State) -> None:
        super().__init__(state)
        self.rows: list[Row] = []
        self.position: int | None = None
        self._top = 0

    def identify(self, row: Row) -> Hashable:
        raise NotImplementedError

    def set_rows(self, rows: list[Row]) -> None:
        selected, self.rows = self.selected, rows
        if selected is not None:
            wanted = self.identify(selected)
            found = (at for at, row in enumerate(rows) if self.identify(row) == wanted)
            self.position = next(found, None)

    @property
    def selected(self) -> Row | None:
        return None if self.position is None else self.rows[self.position]

    def move(self, by: int) -> None:
        """With nothing selected, it comes in from the top of the view, or from the bottom."""
        if self.rows and by:
            in_view = self.scroll_into_view()
            edge = in_view.start - 1 if by > 0 else in_view.stop
            start = edge if self.position is None else self.position
            self.position = max(min(start + by, len(self.rows) - 1), 0)

    @property
    def page_rows(self) -> int:
        return max(self.size.height - 1, 1)

    def scroll_into_view(self) -> range:
        """Returns the positions of the rows that are then in view."""
        room = self.page_rows
        self._top = max(min(self._top, len(self.rows) - room), 0)
        if self.position is not None:
            self._top = max(min(self._top, self.position), self.position - room + 1)
        return range(self._top, min(self._top + room, len(self.rows)))

    def position_text(self) -> str:
        """Such as 1-20 of 320, where not all rows are in view."""
        in_view = self.scroll_into_view()
        if len(in_view) == len(self.rows):
            return ""
        return f"{in_view.start + 1}-{in_view.stop} of {len(self.rows)}"

    def on_click(self, event: events.Click) -> None:
        position = self._top + event.y - 1
        if event.y > 0 and position < len(self.rows):
            self.position = position
            self.post_message(Picked(self, event.chain > 1))


def matches(search: str, text: str) -> bool:
    text = text.lower()
    return all(word in text for word in search.lower().split())
