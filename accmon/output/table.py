"""Tables: a column, how columns share a width, and a table as lines."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Generic

from typing_extensions import NamedTuple, TypeVar

from accmon.formatting import units
from accmon.formatting.text import fit, shorten, shorten_middle, width
from accmon.output.lines import BOLD, PLAIN, Line

Row = TypeVar("Row", default=Any)
_Value = TypeVar("_Value")
_Key = TypeVar("_Key")

GAP_CELLS = 2
_WIDEST_CELL = 64
# Every row is padded to it, so one huge command must not set it.
_WIDEST_WHOLE_CELL = 1000


class Column(NamedTuple, Generic[Row]):
    title: str
    # What a row is sorted by. None is unknown, and sorts last.
    value: Callable[[Row], Any]
    text: Callable[[Row], str]
    # Text is cut down to this before a column is dropped.
    width: int
    numeric: bool = False
    # In a narrow window, the column with the highest number is dropped first. 0 is never dropped.
    spare: int = 0
    cut_middle: bool = False
    style: Callable[[Row], str] = lambda row: PLAIN

    def cell(self, text: str, cells: int) -> str:
        return fit(shorten_middle(text, cells) if self.cut_middle else text, cells, self.numeric)


def column(
    title: str,
    value: Callable[[Row], _Value],
    show: Callable[[_Value], str],
    width: int = 0,
    spare: int = 0,
    style: Callable[[Row], str] = lambda row: PLAIN,
) -> Column[Row]:
    """A column that shows the value it is sorted by. All but plain text is aligned right."""
    numeric = show is not units.text
    return Column(title, value, lambda row: show(value(row)), width, numeric, spare, style=style)


def fit_columns(
    room: int,
    gap: int,
    least: Mapping[_Key, int],
    spare: Mapping[_Key, int],
    wishes: Iterable[tuple[_Key, int]] = (),
    in_part: bool = True,
) -> dict[_Key, int]:
    """The width of each column that has a place in `room` cells.

    Columns start at their `least` width, and go by their `spare` until the others fit. Each wish
    then widens a column, or brings in one that `least` lacks, as far as there is room. Unless
    `in_part`, it is granted wholly or not at all.
    """
    widths = dict(least)
    left = room + gap - sum(cells + gap for cells in widths.values())
    for key in sorted(spare, key=lambda key: -spare[key]):
        if left < 0 and spare[key]:
            left += widths.pop(key) + gap
    for key, cells in wishes:
        # A column that is not there yet also needs its gap.
        now = widths.get(key, -gap)
        granted = min(cells, now + left)
        was_dropped = key in least and key not in widths
        if granted > max(now, 0) and (in_part or granted == cells) and not was_dropped:
            widths[key], left = granted, left - (granted - now)
    return widths


def table(
    columns: Sequence[Column[Row]], rows: Iterable[Row], room: int | None = None
) -> list[str]:
    """As plain text. Even with no limit to its room, only the last column may be very wide."""
    return [text.rstrip() for text, _ in table_lines(columns, list(rows), room, _WIDEST_CELL)]


def table_lines(
    columns: Sequence[Column[Row]],
    rows: Sequence[Row],
    room: int | None,
    widest: int = _WIDEST_WHOLE_CELL,
) -> list[Line]:
    """A header, and a line for each row. Each column is as wide as its text.

    Given the `room` of a terminal, text is cut and spare columns go until the lines fit.
    """
    texts = [[each.title, *map(each.text, rows)] for each in columns]
    widths = {at: max(map(width, own)) for at, own in enumerate(texts)}
    if room:
        widths = _narrowed(columns, widths, room)
    lines = []
    for position in range(len(rows) + 1):
        cells, styles, left = [], [], room
        for at, count in widths.items():
            each, text = columns[at], texts[at][position]
            if each.numeric or each is not columns[-1]:
                text = each.cell(text, min(count, widest))
            if left is not None:
                text, left = shorten(text, left), left - width(text) - GAP_CELLS
            cells.append(text)
            styles.append((each.style(rows[position - 1]) if position else BOLD) * len(text))
        lines.append(((" " * GAP_CELLS).join(cells), (PLAIN * GAP_CELLS).join(styles)))
    return lines


def natural_width(column: Column[Row], rows: Sequence[Row]) -> int:
    return max(map(width, [column.title, *map(column.text, rows)]))


def fits_whole(columns: Sequence[Column[Row]], rows: Sequence[Row], room: int | None) -> bool:
    widths = (natural_width(each, rows) + GAP_CELLS for each in columns)
    return not room or sum(widths) - GAP_CELLS <= room


def _narrowed(columns: Sequence[Column[Row]], widths: dict[int, int], room: int) -> dict[int, int]:
    """By position. Text that is cut gets what room is left, from the right."""
    least, spare, wishes = {}, {}, []
    for at, each in enumerate(columns):
        most = widths[at] if each is columns[-1] else min(widths[at], _WIDEST_CELL)
        least[at] = most if each.numeric else min(most, each.width or most)
        spare[at] = each.spare
        wishes.append((at, most))
    return fit_columns(room, GAP_CELLS, least, spare, reversed(wishes))
