"""A table of the view. It scrolls, sorts, fits its columns, and keeps a selection and tags.

Textual's DataTable draws every cell again when one changes: 130 ms a tick for 40 rows.
"""

from collections.abc import Hashable, Sequence
from operator import itemgetter
from typing import ClassVar, Generic

from accmon.formatting import text as cells
from accmon.output import lines
from accmon.output.lines import DIM, HEADING, SELECTED, SORTED, TAGGED, Line, span
from accmon.output.table import Column, Row, fit_columns

# The last column gets this much before any other grows.
_AMPLE_CELLS = 40
_TAG = "●"
# Graphs keep their own style: in reverse they would read upside down.
_RESTYLED = {
    style: {ord(each): style for each in lines.STYLES if each not in lines.GRAPH_STYLES}
    for style in (TAGGED, SELECTED)
}


class RowList(Generic[Row]):
    """Rows under a line of titles. The selection stays on its row as the rows move.

    It ends with its row. Were it to pass to a neighbour, a key could act on somebody else's work.
    """

    # The key of the column that the rows come sorted by.
    GIVEN_ORDER: ClassVar[str | None] = None
    # Numbers start with the highest, but for those of these keys.
    ASCENDING: ClassVar[tuple[str, ...]] = ()

    def __init__(self) -> None:
        self.rows: list[Row] = []
        self.position: int | None = None
        # With the titles.
        self.height = 0
        self.text_when_empty = ""
        # By `identify`. A row stays tagged while a filter hides it.
        self.tagged: dict[Hashable, Row] = {}
        # How many cells of the last column are scrolled out of sight, and how many could be.
        self.shift = self.most_shift = 0
        self._unsorted: list[Row] = []
        self._top = 0
        self._sort_key, self._descending = self.GIVEN_ORDER, False
        self._columns: dict[str, Column[Row]] = {}
        # Of the columns that fit.
        self._widths: dict[str, int] = {}
        # The longest text that each column has shown. It never falls, so columns do not jitter.
        self._longest: dict[str, int] = {}

    # What a subclass provides

    def identify(self, row: Row) -> Hashable:
        raise NotImplementedError

    def members_of(self, row: Row) -> Sequence[Row]:
        """The rows that this one stands for."""
        return (row,)

    def arranged(self, rows: list[Row]) -> list[Row]:
        """The last step after sorting."""
        return rows

    # Rows

    def show(self, columns: dict[str, Column[Row]], rows: list[Row], unfiltered: list[Row]) -> None:
        self._columns, self._unsorted = columns, rows
        if self.tagged:
            present = {self.identify(row): row for row in unfiltered}
            self.tagged = {key: present[key] for key in self.tagged if key in present}
        self._sort()

    @property
    def matching_count(self) -> int:
        return len(self._unsorted)

    @property
    def whole_height(self) -> int:
        return 1 + max(len(self.rows), 1)

    @property
    def page_rows(self) -> int:
        return max(self.height - 1, 1)

    def remarks(self) -> list[Line]:
        """How many rows are tagged, and which are in view if not all are."""
        remarks = [span(f"{len(self.tagged)} tagged", TAGGED)] if self.tagged else []
        if len(in_view := self._scroll_into_view()) < len(self.rows):
            remarks.append(span(f"{in_view.start + 1}-{in_view.stop} of {len(self.rows)}", DIM))
        return remarks

    def _scroll_into_view(self) -> range:
        """Returns the positions of the rows that are then in view."""
        room = self.page_rows
        self._top = max(min(self._top, len(self.rows) - room), 0)
        if self.position is not None:
            self._top = max(min(self._top, self.position), self.position - room + 1)
        return range(self._top, min(self._top + room, len(self.rows)))

    # The selection and the tags

    @property
    def selected(self) -> Row | None:
        return None if self.position is None else self.rows[self.position]

    @property
    def targets(self) -> Sequence[Row]:
        """What a key acts on: the tagged rows, or else the selected one's members."""
        if self.tagged or self.selected is None:
            return list(self.tagged.values())
        return self.members_of(self.selected)

    def move(self, by: int) -> None:
        """With nothing selected, it comes in from the top of the view, or from the bottom."""
        if self.rows and by:
            in_view = self._scroll_into_view()
            edge = in_view.start - 1 if by > 0 else in_view.stop
            start = edge if self.position is None else self.position
            self.position = max(min(start + by, len(self.rows) - 1), 0)

    def click(self, x: int, y: int) -> bool:
        """Whether it has selected a row. On a title, it sorts."""
        if y == 0:
            for key, count in self._widths.items():
                if (x := x - count - 1) < 0:
                    self._sort_by(key)
                    break
        elif 0 < y < self.height and self._top + y <= len(self.rows):
            self.position = self._top + y - 1
            return True
        return False

    def toggle_tag(self, row: Row) -> None:
        members = {self.identify(each): each for each in self.members_of(row)}
        if self._is_tagged(row):
            self.tagged = {key: each for key, each in self.tagged.items() if key not in members}
        else:
            self.tagged |= members

    def _is_tagged(self, row: Row) -> bool:
        return all(self.identify(each) in self.tagged for each in self.members_of(row))

    # Sorting

    def reverse(self) -> None:
        self._descending = not self._descending
        self._sort()

    def sort_by_next(self, direction: int) -> None:
        keys = list(self._widths or self._columns)
        if self._sort_key in keys:
            self._sort_by(keys[(keys.index(self._sort_key) + direction) % len(keys)])
        elif keys:
            self._sort_by(keys[0 if direction > 0 else -1])

    def _sort_by(self, key: str) -> None:
        if key == self._sort_key:
            self.reverse()
        else:
            self._sort_key = key
            self._descending = self._columns[key].numeric and key not in self.ASCENDING
            self._sort()

    def _sort(self) -> None:
        """Unknown values go last, in either direction."""
        rows, selected = self._unsorted, self.selected
        if self._sort_key in self._columns and self._sort_key != self.GIVEN_ORDER:
            pairs = list(zip(map(self._columns[self._sort_key].value, rows), rows, strict=True))
            known = [pair for pair in pairs if pair[0] is not None]
            known.sort(key=itemgetter(0), reverse=self._descending)
            rows = [row for _, row in known] + [row for value, row in pairs if value is None]
        elif self._descending:
            rows = rows[::-1]
        self.rows = self.arranged(rows)
        if selected is not None:
            wanted = self.identify(selected)
            found = (at for at, row in enumerate(self.rows) if self.identify(row) == wanted)
            self.position = next(found, None)

    # Drawing

    def draw(self, width: int) -> list[Line]:
        """Exactly `height` lines."""
        if not self._columns:
            self._widths = {}
            return lines.padded([], self.height)
        in_view = self._scroll_into_view()
        rows = self.rows[in_view.start : in_view.stop]
        texts = {key: list(map(each.text, rows)) for key, each in self._columns.items()}
        self._lay_out(width, texts)
        *_, last = self._widths
        if self.shift:
            count = self._widths[last] - 1
            texts[last] = [cells.scroll(each, self.shift, count) for each in texts[last]]
        columns = [self.draw_column(key, rows, texts[key], n) for key, n in self._widths.items()]
        body = [
            self.join_cells(self.rows[at], parts, at == self.position)
            for at, *parts in zip(in_view, *columns, strict=True)
        ]
        body = body or [span(f" {self.text_when_empty}", DIM)]
        return lines.padded([self._titles(), *body], self.height)

    def draw_column(self, key: str, rows: list[Row], texts: list[str], count: int) -> list[Line]:
        """A cell for each of the rows in view."""
        column = self._columns[key]
        pairs = zip(rows, texts, strict=True)
        return [span(_cell(text, column, count), column.style(row)) for row, text in pairs]

    def join_cells(self, row: Row, parts: list[Line], is_selected: bool) -> Line:
        text, styles = lines.apart(parts, lines.SPACE)
        if self.tagged and self._is_tagged(row):
            text, styles = _TAG + text[1:], styles.translate(_RESTYLED[TAGGED])
        return text, styles.translate(_RESTYLED[SELECTED]) if is_selected else styles

    def _lay_out(self, width: int, texts: dict[str, list[str]]) -> None:
        """Spare columns go until the rest fit. Text that is cut then shares what is left."""
        longest, least = self._longest, {}
        for key, column in self._columns.items():
            # A title has room for the arrow after it.
            title_cells = len(column.title) + 1
            if column.numeric:
                longest[key], least[key] = 0, max(column.width, title_cells)
            else:
                longest[key] = max([longest.get(key, 0), *map(cells.width, texts[key])])
                # One more blank sets text off from the number before it.
                least[key] = max(min(column.width, longest[key]), title_cells) + 1
        spare = {key: column.spare for key, column in self._columns.items()}
        *others, last = kept = fit_columns(width, 1, least, spare)
        ample = least[last] + min(longest[last], _AMPLE_CELLS) - self._columns[last].width
        wishes = [(last, ample), *((key, longest[key] + 1) for key in others)]
        self._widths = fit_columns(width, 1, kept, {}, wishes)
        if not self._columns[last].numeric:
            self._widths[last] = max(width - sum(self._widths[key] + 1 for key in others), 1)
        self.most_shift = max(longest[last] - self._widths[last] + 1, 0)
        self.shift = min(self.shift, self.most_shift)

    def _titles(self) -> Line:
        arrow, titles = "▼" if self._descending else "▲", []
        for key, count in self._widths.items():
            column = self._columns[key]
            if key == self._sort_key:
                titles.append(span(_cell(column.title + arrow, column, count), SORTED))
            else:
                titles.append(span(_cell(column.title, column, count), HEADING))
        return lines.apart(titles, span(" ", HEADING))


def _cell(text: str, column: Column[Row], count: int) -> str:
    """Exactly `count` cells. Text starts with a blank."""
    if len(text) < count and text.isascii():
        return text.rjust(count) if column.numeric else " " + text.ljust(count - 1)
    return column.cell(text, count) if column.numeric else " " + column.cell(text, count - 1)


def matches(search: str, text: str) -> bool:
    text = text.lower()
    return all(word in text for word in search.lower().split())
