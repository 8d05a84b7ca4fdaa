"""A table's column, for the plain text and the live view alike."""

from collections.abc import Callable
from typing import Any, Generic

from typing_extensions import NamedTuple, TypeVar

from accmon.formatting import units
from accmon.formatting.text import fit, shorten_middle

Row = TypeVar("Row", default=Any)
Value = TypeVar("Value")


class Column(NamedTuple, Generic[Row]):
    title: str
    # What a row is sorted by. None is unknown, and sorts last.
    value: Callable[[Row], Any]
    text: Callable[[Row], str]
    width: int
    numeric: bool = False
    # In a narrow window, the column with the highest number is dropped first. 0 is never dropped.
    spare: int = 0
    cut_middle: bool = False

    def cell(self, text: str, cells: int) -> str:
        return fit(shorten_middle(text, cells) if self.cut_middle else text, cells, self.numeric)


def column(
    title: str,
    value: Callable[[Row], Value],
    show: Callable[[Value], str],
    width: int = 0,
    spare: int = 0,
) -> Column[Row]:
    """A column that shows the value it is sorted by. All but plain text is aligned right."""
    numeric = show is not units.text
    return Column(title, value, lambda row: show(value(row)), width, numeric, spare)


def device_noun(kinds: set[str]) -> str:
    return "DEV" if len(kinds) > 1 else next(iter(kinds), "gpu").upper()
