"""Plain-text tables."""

from collections.abc import Callable, Iterable, Sequence

from accmon.formatting.colours import Style
from accmon.formatting.text import shorten, width
from accmon.output.columns import Column, Row
from accmon.output.screen import Screen

_WIDEST_CELL = 64
# Every row is padded to it, so one huge command must not set it.
_WIDEST_WHOLE_CELL = 1000
_GAP = "  "


def table(
    columns: Sequence[Column[Row]], rows: Iterable[Row], room: int | None = None
) -> list[str]:
    """Each column is as wide as its text, up to a limit that the last one is spared.

    Given the `room` of a terminal, spare columns go and text is cut until the lines fit.
    """
    return screen_table(columns, list(rows), Screen(room), widest=_WIDEST_CELL)


def natural_width(columns: Sequence[Column[Row]], rows: Sequence[Row]) -> int:
    widths = (max(map(width, [each.title, *map(each.text, rows)])) for each in columns)
    return sum(widths) + len(_GAP) * (len(columns) - 1)


def screen_table(
    columns: Sequence[Column[Row]],
    rows: Sequence[Row],
    screen: Screen,
    style: Callable[[str, Row], Style] = lambda title, row: "plain",
    widest: int = _WIDEST_WHOLE_CELL,
) -> list[str]:
    """A header, and a line for each row. `style` is given a column's title."""
    texts = {each: [each.title, *map(each.text, rows)] for each in columns}
    widths = {each: max(map(width, texts[each])) for each in columns}
    if screen.width:
        limited = {e: n if e is columns[-1] else min(n, _WIDEST_CELL) for e, n in widths.items()}
        widths = _narrowed(limited, screen.width)
    lines = []
    for position in range(len(rows) + 1):
        cells, left = [], screen.width
        for each, room in widths.items():
            text = texts[each][position]
            if each.numeric or each is not columns[-1]:
                text = each.cell(text, min(room, widest))
            if left is not None:
                text, left = shorten(text, left), left - width(text) - len(_GAP)
            if screen.colour:
                text = screen.paint(
                    text, style(each.title, rows[position - 1]) if position else "bold"
                )
            cells.append(text)
        lines.append(_GAP.join(cells).rstrip())
    return lines


def _narrowed(natural: dict[Column[Row], int], room: int) -> dict[Column[Row], int]:
    """Cut text to its least width, drop spare columns, and hand back the room that is left."""
    widths = {
        each: cells if each.numeric else min(cells, each.width or cells)
        for each, cells in natural.items()
    }
    while (left := room - sum(widths.values()) - len(_GAP) * (len(widths) - 1)) < 0:
        if not (spare := max(widths, key=lambda each: each.spare)).spare:
            return widths
        del widths[spare]
    for each in reversed(widths):
        extra = min(natural[each] - widths[each], left)
        widths[each], left = widths[each] + extra, left - extra
    return widths
