"""A table that sorts, fits its columns to the width, and keeps tags on its rows."""

from collections.abc import Container, Hashable, Sequence
from functools import cache
from operator import itemgetter

from textual import events

from accmon.formatting.text import scroll
from accmon.formatting.text import width as cells_of
from accmon.output.columns import Column
from accmon.tui.drawing import lines
from accmon.tui.drawing.lines import (
    DIM,
    GRAPH_STYLES,
    HEADING,
    PLAIN,
    SELECTED,
    SORTED,
    STYLES,
    TAGGED,
    Line,
    span,
)
from accmon.tui.state import State
from accmon.tui.widgets.scrolling import Row, RowList

# The last column gets this much before any other grows.
_AMPLE_CELLS = 40
_TAG = "●"


class Table(RowList[Row]):
    """Textual's DataTable draws every cell again when one changes: 130 ms a tick for 40 rows."""

    def __init__(self, state: State) -> None:
        super().__init__(state)
        self.text_when_empty = ""
        self._columns: Sequence[Column[Row]] = ()
        self._unsorted: list[Row] = []
        # The title of the column that the user has chosen to sort by.
        self._sort_title: str | None = None
        self._descending = False
        # The columns that fit, each with its width.
        self._shown: list[tuple[Column[Row], int]] = []
        # The longest text that each column has shown. It never falls, so columns do not jitter.
        self._longest: dict[str, int] = {}
        # By `identify`. A row stays tagged while a filter hides it.
        self.tagged: dict[Hashable, Row] = {}
        # How many cells of the last column are scrolled out of sight, and how many could be.
        self.shift = self.most_shift = 0
        self.changing_titles: Container[str] = ()
        # By `steady_key`, the cells of the rows in view, and the values in those that change.
        self._kept: dict[Hashable, tuple[list[Line], dict[int, object]]] = {}
        self._kept_for: object = None

    def text_of(self, row: Row, column: Column[Row]) -> str:
        return column.text(row)

    def steady_key(self, row: Row) -> Hashable:
        """What its cells depend on, but for those of `changing_titles`. None keeps no cells."""
        return None

    def members_of(self, row: Row) -> Sequence[Row]:
        """The rows that this one stands for."""
        return (row,)

    def arranged(self, rows: list[Row]) -> list[Row]:
        """The last step after sorting."""
        return rows

    def style_of(self, row: Row, column: Column[Row]) -> str:
        return PLAIN

    def is_given_order(self, column: Column[Row]) -> bool:
        """Whether the rows come sorted by it."""
        return False

    def starts_descending(self, column: Column[Row]) -> bool:
        return column.numeric

    def show(self, columns: Sequence[Column[Row]], rows: list[Row], unfiltered: list[Row]) -> None:
        self._columns, self._unsorted = columns, rows
        if self.tagged:
            present = {self.identify(row): row for row in unfiltered}
            self.tagged = {key: present[key] for key in self.tagged if key in present}
        self._sort()

    @property
    def matching_count(self) -> int:
        return len(self._unsorted)

    def is_tagged(self, row: Row) -> bool:
        return all(self.identify(each) in self.tagged for each in self.members_of(row))

    def toggle_tag(self, row: Row) -> None:
        members = {self.identify(each): each for each in self.members_of(row)}
        if self.is_tagged(row):
            self.tagged = {key: each for key, each in self.tagged.items() if key not in members}
        else:
            self.tagged |= members

    def _sort_column(self) -> Column[Row] | None:
        if self._sort_title is None:
            return next(filter(self.is_given_order, self._columns), None)
        return next((each for each in self._columns if each.title == self._sort_title), None)

    def _sort(self) -> None:
        """Unknown values go last, in either direction."""
        rows = self._unsorted
        if (column := self._sort_column()) and not self.is_given_order(column):
            pairs = list(zip(map(column.value, rows), rows, strict=True))
            known = [pair for pair in pairs if pair[0] is not None]
            known.sort(key=itemgetter(0), reverse=self._descending)
            rows = [row for _, row in known] + [row for value, row in pairs if value is None]
        elif self._descending:
            rows = rows[::-1]
        self.set_rows(self.arranged(rows))

    def reverse(self) -> None:
        self._descending = not self._descending
        self._sort()

    def sort_by(self, column: Column[Row]) -> None:
        current = self._sort_column()
        if current and current.title == column.title:
            self.reverse()
        else:
            self._sort_title, self._descending = column.title, self.starts_descending(column)
            self._sort()

    def sort_by_next(self, direction: int) -> None:
        columns = [column for column, _ in self._shown] or list(self._columns)
        titles, current = [column.title for column in columns], self._sort_column()
        if current and current.title in titles:
            self.sort_by(columns[(titles.index(current.title) + direction) % len(columns)])
        elif columns:
            self.sort_by(columns[0 if direction > 0 else -1])

    def on_click(self, event: events.Click) -> None:
        if event.y > 0:
            return
        right_edge = 0
        for column, cells in self._shown:
            right_edge += cells + 1
            if event.x < right_edge:
                self.sort_by(column)
                self.redraw()
                return

    def _least_cells(self, column: Column[Row]) -> int:
        # A title has room for the arrow after it.
        title_cells = len(column.title) + 1
        if column.numeric:
            return max(column.width, title_cells)
        # One more blank sets text off from the number before it.
        return max(min(column.width, self._longest[column.title]), title_cells) + 1

    def _lay_out(self, width: int, rows: list[Row]) -> list[tuple[Column[Row], int]]:
        """Spare columns go until the rest fit. Text that is cut then shares what is left."""
        columns, longest = list(self._columns), self._longest
        for each in columns:
            lengths = [] if each.numeric else [cells_of(self.text_of(row, each)) for row in rows]
            longest[each.title] = max([longest.get(each.title, 0), *lengths])
        least = {each.title: self._least_cells(each) for each in columns}
        while (left := width + 1 - sum(least[each.title] + 1 for each in columns)) < 0:
            first_to_go = max(columns, key=lambda each: each.spare)
            if not first_to_go.spare:
                break
            columns.remove(first_to_go)
        *others, last = columns
        kept_for_last = max(min(longest[last.title], _AMPLE_CELLS) - last.width, 0)
        layout = []
        for column in others:
            cut = longest[column.title] + 1 - least[column.title]
            extra = max(min(cut, left - kept_for_last), 0)
            left -= extra
            layout.append((column, least[column.title] + extra))
        return [
            *layout,
            (last, least[last.title] if last.numeric else max(least[last.title] + left, 1)),
        ]

    def draw(self, width: int, height: int) -> list[Line]:
        if not self._columns:
            return []
        in_view = self.scroll_into_view()
        rows = self.rows[in_view.start : in_view.stop]
        keys = list(map(self.steady_key, rows))
        new_rows = [row for row, key in zip(rows, keys, strict=True) if key not in self._kept]
        self._shown = self._lay_out(width, new_rows)
        last, cells = self._shown[-1]
        self.most_shift = max(self._longest[last.title] - cells + 1, 0)
        self.shift = min(self.shift, self.most_shift)
        layout = self.shift, [(column.title, cells) for column, cells in self._shown]
        kept = self._kept if layout == self._kept_for else {}
        self._kept, self._kept_for = {}, layout
        changing = [
            (at, column, cells)
            for at, (column, cells) in enumerate(self._shown)
            if column.title in self.changing_titles
        ]
        body = []
        for position, row, key in zip(in_view, rows, keys, strict=True):
            parts, values = kept.get(key) or (self._draw_cells(row), {})
            for at, column, cells in changing:
                if values.setdefault(at, value := column.value(row)) != value:
                    values[at], parts[at] = value, self.draw_cell(row, column, cells)
            if key is not None:
                self._kept[key] = parts, values
            body.append(self.join_cells(row, parts, position == self.position))
        return [self._draw_titles(), *(body or [span(f" {self.text_when_empty}", DIM)])]

    def _draw_titles(self) -> Line:
        sort_column, arrow = self._sort_column(), "▼" if self._descending else "▲"
        titles = (
            span(_cell(column.title + arrow, column, cells), SORTED)
            if column is sort_column
            else span(_cell(column.title, column, cells), HEADING)
            for column, cells in self._shown
        )
        return lines.apart(titles, span(" ", HEADING))

    def _draw_cells(self, row: Row) -> list[Line]:
        return [self.draw_cell(row, column, cells) for column, cells in self._shown]

    def draw_cell(self, row: Row, column: Column[Row], cells: int) -> Line:
        text = self.text_of(row, column)
        if self.shift and column is self._shown[-1][0]:
            text = scroll(text, self.shift, cells - 1)
        text = _cell(text, column, cells)
        return text, self.style_of(row, column) * len(text)

    def join_cells(self, row: Row, parts: list[Line], is_selected: bool) -> Line:
        text, styles = lines.apart(parts, lines.SPACE)
        if self.tagged and self.is_tagged(row):
            text, styles = _TAG + text[1:], styles.translate(_restyled(TAGGED))
        if is_selected:
            styles = styles.translate(_restyled(SELECTED))
        return text, styles


@cache
def _restyled(style: str) -> dict[int, str]:
    """Graphs keep their own style: in reverse they would read upside down."""
    return {ord(each): style for each in STYLES if each not in GRAPH_STYLES}


def _cell(text: str, column: Column[Row], cells: int) -> str:
    if len(text) < cells and text.isascii():
        return text.rjust(cells) if column.numeric else " " + text.ljust(cells - 1)
    return column.cell(text, cells) if column.numeric else " " + column.cell(text, cells - 1)
