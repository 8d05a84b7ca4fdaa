"""Plain-text tables."""

from collections.abc import Iterable, Sequence
from typing import Any

from accmon.formatting.text import shorten, width
from accmon.outputs.columns import Column

_WIDEST_CELL = 64
_GAP = "  "


def table(columns: Sequence[Column], rows: Iterable[Any], room: int | None = None) -> list[str]:
    """Each column is as wide as its text, up to a limit that the last one is spared.

    Given the `room` of a terminal, spare columns go and text is cut until the lines fit.
    """
    rows = list(rows)
    texts = {each: [each.title, *map(each.text, rows)] for each in columns}
    widths = {each: min(max(map(width, texts[each])), _WIDEST_CELL) for each in columns}
    widths = _narrowed(widths, room) if room else widths
    last = columns[-1]
    cells = [
        texts[each] if each is last and not each.numeric else [each.cell(t, n) for t in texts[each]]
        for each, n in widths.items()
    ]
    lines = [_GAP.join(row).rstrip() for row in zip(*cells, strict=True)]
    return [shorten(line, room) for line in lines] if room else lines


def _narrowed(natural: dict[Column, int], room: int) -> dict[Column, int]:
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
