"""Graphs on a fixed scale of 0 to 100%. A blank is unknown; 0 is the lowest block."""

from functools import cache

from accmon.formatting import units
from accmon.tui.lines import Line


@cache
def _glyphs(height: int) -> list[dict[int, str]]:
    """For each row from the top, the character that stands for each of History's cells."""
    if height == 1:
        return [{0: " "} | {cell: units.block(cell - 1) for cell in range(1, 102)}]
    eighths = {cell: max(round((cell - 1) * (height * 8 - 1) / 100), 2) for cell in range(2, 102)}
    blocks = " " + units.BLOCKS
    return [
        {
            cell: blocks[min(max(level - 8 * row, 0), 8)]
            for cell, level in ({0: 0, 1: 1} | eighths).items()
        }
        for row in reversed(range(height))
    ]


def graph(cells: bytes, height: int, style: str) -> list[Line]:
    text, styles = cells.decode("latin-1"), style * len(cells)
    return [(text.translate(glyphs), styles) for glyphs in _glyphs(max(height, 1))]


def sparkline(cells: bytes, style: str) -> Line:
    return graph(cells, 1, style)[0]
