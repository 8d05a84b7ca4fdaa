"""CSV. An unknown value is an empty cell, and text stays text in a spreadsheet."""

import csv
import io
from collections.abc import Iterable

from accmon.model.text import clean


def plain(value: object) -> object:
    """A value of the JSON as a number, or as text that is safe to show."""
    if isinstance(value, bool):
        return "true" if value else "false"
    if isinstance(value, tuple):
        value = "|".join(value) or "none"
    return clean(value) if isinstance(value, str) else value


def _cell(value: object) -> object:
    value = plain(value)
    # A spreadsheet would run a cell that starts like a formula.
    if isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@")):
        return "'" + value
    return value


def rows(table: Iterable[Iterable[object]]) -> str:
    buffer = io.StringIO()
    csv.writer(buffer, lineterminator="\n").writerows(map(_cell, row) for row in table)
    return buffer.getvalue()
