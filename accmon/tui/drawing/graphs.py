"""Graphs on a fixed scale of 0 to 100%. A blank is unknown; 0 is the lowest block."""

from functools import cache
from typing import NamedTuple

from accmon.accounts.history import History, Key
from accmon.formatting import units
from accmon.tui.drawing.lines import Line

# History's cells are 0 for unknown, and otherwise the percentage plus 1.
_UNKNOWN, _ZERO, _FULL = 0, 1, 101


class Graphs(NamedTuple):
    """A host's history, over the `window` seconds that end at `now`."""

    history: History
    now: float
    window: int

    def draw(self, key: Key, width: int, height: int, style: str) -> list[Line]:
        cells = self.history.columns(key, self.now, self.window, width).decode("latin-1")
        return [(cells.translate(row), style * len(cells)) for row in _glyphs(max(height, 1))]

    def sparkline(self, key: Key, width: int, style: str) -> Line:
        return self.draw(key, width, 1, style)[0]


@cache
def _glyphs(height: int) -> list[dict[int, str]]:
    """For each row from the top, the character that stands for each of History's cells."""
    if height == 1:
        return [{_UNKNOWN: " "} | {cell: units.block(cell - 1) for cell in range(_ZERO, _FULL + 1)}]
    eighths = {_UNKNOWN: 0, _ZERO: 1}
    for cell in range(_ZERO + 1, _FULL + 1):
        eighths[cell] = max(round((cell - 1) * (height * 8 - 1) / 100), 2)
    blocks = " " + units.BLOCKS
    return [
        {cell: blocks[min(max(level - 8 * row, 0), 8)] for cell, level in eighths.items()}
        for row in reversed(range(height))
    ]
