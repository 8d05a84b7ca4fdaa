"""Plain-text tables."""

from collections.abc import Iterable, Sequence
from typing import Any

from accmon.model.text import fit, width
from accmon.outputs.columns import Column

_WIDEST_CELL = 64


def table(columns: Sequence[Column], rows: Iterable[Any]) -> list[str]:
    """Each column is as wide as its text, up to a limit that the last one is spared."""
    cells = [[each.title for each in columns]]
    cells += [[each.text(row) for each in columns] for row in rows]
    widths = [min(max(map(width, texts)), _WIDEST_CELL) for texts in zip(*cells, strict=True)]
    last = len(columns) - 1
    return [
        "  ".join(
            text if position == last and not each.numeric else fit(text, cells_wide, each.numeric)
            for position, (text, cells_wide, each) in enumerate(
                zip(row, widths, columns, strict=True)
            )
        ).rstrip()
        for row in cells
    ]
