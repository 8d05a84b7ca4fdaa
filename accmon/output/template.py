"""--format. Unlike str.format, a template reaches a row's keys and nothing behind them."""

import re
from string import Formatter
from typing import NamedTuple

from accmon.errors import UsageError
from accmon.formatting import units
from accmon.formatting.text import DASH, width
from accmon.model.metrics import unit_of
from accmon.model.snapshot import Snapshot
from accmon.output.rows import Table
from accmon.output.spreadsheet import plain

# The part of Python's format specification that suits any value, and `h` for people's units.
_SPECIFICATION = re.compile(
    r"(?P<align>[<>]?)(?P<cells>[1-9][0-9]{0,2})?(?:\.(?P<digits>[0-9])f|(?P<human>h))?"
)
_ESCAPES = {r"\t": "\t", r"\n": "\n", "\\\\": "\\"}


class _Field(NamedTuple):
    key: str
    align: str
    cells: int
    digits: str | None
    human: bool

    def text(self, value: object) -> str:
        is_number = isinstance(value, int | float) and not isinstance(value, bool)
        if value is None:
            text = DASH
        elif self.human:
            text = units.by_key(self.key)(value)
        else:
            text = (
                format(value, f".{self.digits}f")
                if self.digits and is_number
                else str(plain(value))
            )
        padding = " " * (self.cells - width(text))
        is_right = self.align == ">" if self.align else is_number or unit_of(self.key)
        return padding + text if is_right else text + padding


class Template:
    def __init__(self, text: str, table: Table) -> None:
        try:
            pieces = list(Formatter().parse(text))
        except ValueError:
            raise UsageError("--format: a brace has no partner; write {{ or }} for one") from None
        self._table = table
        self._parts: list[str | _Field] = []
        for literal, key, specification, conversion in pieces:
            self._parts.append(re.sub(r"\\[tn\\]", lambda found: _ESCAPES[found[0]], literal))
            if key is not None:
                table.require([key], "--format")
                self._parts.append(_field(key, specification or "", conversion))
        self._keys = [part.key for part in self._parts if isinstance(part, _Field)]
        if not self._keys:
            raise UsageError(
                "--format names no key, as '{index} {name}' does. "
                "For CSV, give --csv, with --fields and --no-header."
            )

    def lines(self, snapshot: Snapshot) -> str:
        return "".join(
            part if isinstance(part, str) else part.text(row[part.key])
            for row in self._table.rows(snapshot, self._keys)
            for part in (*self._parts, "\n")
        )


def _field(key: str, specification: str, conversion: str | None) -> _Field:
    if conversion or not (found := _SPECIFICATION.fullmatch(specification)):
        raise UsageError(
            f"--format: after {key} may come a width up to 999 (:8, :<8 or :>8), "
            "and then decimals (:.1f) or h for units (:h)"
        )
    return _Field(
        key, found["align"], int(found["cells"] or 0), found["digits"], bool(found["human"])
    )
