"""Plain-text tables."""

from collections.abc import Iterable, Sequence

from accmon.formatting.text import shorten, width
from accmon.outputs.columns import Column, Row

_WIDEST_CELL = 64
_GAP = "  "


def table(
    columns: Sequence[Column[Row]], rows: Iterable[Row], room: int | None = None
) -> list[str]:
    """Each column is as wide as its text, up to a limit that the last one is spared.

    Given the `room` of a terminal, spare columns go and text is cut until the lines fit.
    """
    rows = list(rows)
    texts = {each: [each.title, *map(each.text, rows)] for each in columns}
    widths = {each: min(max(map(width, texts[each])), _WIDEST_CELL) for each in columns}
    if room:
        widths = _narrowed(widths, room)
    for each, cells in widths.items():
        if each.numeric or each is not columns[-1]:
            texts[each] = [each.cell(text, cells) for text in texts[each]]
    lines = [_GAP.join(row).rstrip() for row in zip(*(texts[each] for each in widths), strict=True)]
    return [shorten(line, room) for line in lines] if room else lines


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
