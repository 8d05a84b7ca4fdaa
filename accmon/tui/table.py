"""A table that sorts, filters and scrolls, and whose selection stays on its row as rows move."""

from collections.abc import Callable, Hashable, Sequence
from operator import mul
from typing import Generic, TypeVar

from accmon.outputs.columns import Column
from accmon.tui.lines import BOLD, PLAIN, SELECTED, TITLE, Line
from accmon.tui.page import Key

Row = TypeVar("Row")

# The last column gets this much before any other grows.
_AMPLE_CELLS = 40


class Table(Generic[Row]):
    def __init__(
        self,
        identify: Callable[[Row], Hashable],
        sort_by: str,
        style: Callable[[Row, str], str],
        words: Callable[[Row], str],
    ) -> None:
        """`sort_by` is a column's title, or several joined by |. A search looks through `words`."""
        self._identify, self._style, self._words = identify, style, words
        self._sort_by, self._descending = sort_by, True
        self._selected: Hashable | None = None
        self._position = self._top = 0
        self._shown: list[tuple[Column, int]] = []
        self._columns: Sequence[Column] = ()
        # The longest text that each column has shown. It never falls, so columns do not jitter.
        self._longest: dict[str, int] = {}
        self.rows: list[Row] = []
        self.height = 1

    def update(self, columns: Sequence[Column], rows: list[Row], search: str) -> None:
        if words := search.lower().split():
            rows = [row for row in rows if all(w in self._words(row).lower() for w in words)]
        self._columns, self.rows = columns, rows
        self._sort()

    def _sorting(self) -> Column | None:
        titles = self._sort_by.split("|")
        return next((each for each in self._columns if each.title in titles), None)

    def _sort(self) -> None:
        if column := self._sorting():
            values = list(map(column.value, self.rows))
            known = [n for n, value in enumerate(values) if value is not None]
            known.sort(key=values.__getitem__, reverse=self._descending)
            unknown = [row for row, value in zip(self.rows, values, strict=True) if value is None]
            self.rows = [self.rows[n] for n in known] + unknown
        ids = list(map(self._identify, self.rows))
        if self._selected in ids:
            self._position = ids.index(self._selected)
        self._select(self._position)

    def _select(self, position: int) -> None:
        self._position = max(min(position, len(self.rows) - 1), 0)
        if self.rows:
            self._selected = self._identify(self.rows[self._position])

    @property
    def selected(self) -> Row | None:
        return self.rows[self._position] if self.rows else None

    @property
    def at_top(self) -> bool:
        return self._position == 0

    def move(self, by: int) -> None:
        self._select(self._position + by)

    def keys(self) -> list[Key]:
        return [
            Key(("s", ">", "f6"), lambda: self._sort_by_next(1), "s sort"),
            Key(("S", "<"), lambda: self._sort_by_next(-1)),
            Key(("r", "I"), self._reverse),
        ]

    def _reverse(self) -> None:
        self._descending = not self._descending

    def _sort_by_next(self, direction: int) -> None:
        if columns := [column for column, _ in self._shown]:
            current = self._sorting()
            position = columns.index(current) if current in columns else -(direction > 0)
            self._choose(columns[(position + direction) % len(columns)])

    def _choose(self, column: Column) -> None:
        if column is self._sorting():
            self._reverse()
        else:
            counts = column.numeric and column.title not in ("GPU", "TPU", "DEV", "PID")
            self._sort_by, self._descending = column.title, counts

    def click(self, x: int, y: int) -> bool:
        """`y` counts from the header. Whether a row was hit."""
        if y == 0:
            for column, cells in self._shown:
                if (x := x - cells - 1) < 0:
                    self._choose(column)
                    break
        elif 0 <= self._top + y - 1 < len(self.rows) and y > 0:
            self.move(self._top + y - 1 - self._position)
            return True
        return False

    def _lay_out(self, width: int, rows: list[Row]) -> None:
        """Spare columns go until the rest fit. Text that is cut then shares what is left."""
        columns, longest = list(self._columns), self._longest
        for each in columns:
            if not each.numeric:
                seen = map(len, map(each.text, rows))
                longest[each.title] = max(longest.get(each.title, len(each.title) + 1), *seen, 0)

        def cells_of(column: Column) -> int:
            wanted = min(column.width, longest.get(column.title, column.width))
            # A text column is set off from the number before it by one more blank.
            return max(wanted, len(column.title) + 1) + (not column.numeric)

        while (left := width + 1 - sum(cells_of(each) + 1 for each in columns)) < 0:
            if not (spare := max(columns, key=lambda each: each.spare)).spare:
                break
            columns.remove(spare)
        self._shown = []
        for column in columns[:-1]:
            cut = longest.get(column.title, 0) + 1 - cells_of(column)
            last_needs = min(longest.get(columns[-1].title, 0), _AMPLE_CELLS) - columns[-1].width
            extra = max(min(cut, left - max(last_needs, 0)), 0)
            left -= extra
            self._shown.append((column, cells_of(column) + extra))
        self._shown += [(last, max(cells_of(last) + left, 1)) for last in columns[-1:]]

    def draw(self, width: int, height: int, focused: bool = True) -> list[Line]:
        self.height = room = max(height - 1, 1)
        self._top = max(min(self._top, len(self.rows) - room), 0)
        if focused:
            self._top = max(min(self._top, self._position), self._position - room + 1)
        in_view = self.rows[self._top : self._top + room]
        self._lay_out(width, in_view)
        lines = [self._header()]
        for position, row in enumerate(in_view, self._top):
            texts = [_cell(column.text(row), column, cells) for column, cells in self._shown]
            text = " ".join(texts)
            styles = [self._style(row, column.title) for column, _ in self._shown]
            if focused and position == self._position:
                # A graph in reverse would read upside down.
                styles = [style if style.isdigit() else SELECTED for style in styles]
            paints = map(mul, styles, map(len, texts))
            lines.append((text, (SELECTED if SELECTED in styles else PLAIN).join(paints)))
        return lines

    def _header(self) -> Line:
        sorting, arrow = self._sorting(), "▼" if self._descending else "▲"
        cells = [
            (_cell(column.title + arrow * (column is sorting), column, count), column is sorting)
            for column, count in self._shown
        ]
        return (
            " ".join(text for text, _ in cells),
            PLAIN.join((TITLE if active else BOLD) * len(text) for text, active in cells),
        )

    def position_text(self) -> str:
        """Such as 1-20 of 320, where not all rows are in view."""
        last = min(self._top + self.height, len(self.rows))
        return f"{self._top + 1}-{last} of {len(self.rows)}" if len(self.rows) > self.height else ""


def _cell(text: str, column: Column, cells: int) -> str:
    return column.cell(text, cells) if column.numeric else " " + column.cell(text, cells - 1)
