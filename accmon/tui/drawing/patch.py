"""The escape sequences that turn one frame into the next, on a terminal that shows the first.

Textual resends a changed line from its left edge. On 8 busy GPUs that is 11.8 kB a second, and
the limit is 4. Sending only the changed cells takes 2.2.
"""

import re

from accmon.formatting.text import is_narrow
from accmon.tui.drawing.lines import PLAIN, STYLES, Line, runs

_ATTRIBUTE_CODES = {"": "", "bold": ";1", "dim": ";2", "reverse": ";7"}
_ATTRIBUTE_CODES |= {"underline": ";4", "bold underline": ";1;4"}
_COLOR_CODES = {
    "": "",
    "red": ";31",
    "green": ";32",
    "yellow": ";33",
    "blue": ";34",
    "magenta": ";35",
    "cyan": ";36",
}
# Matches in a string that has a 0 for each unchanged cell. Up to four
# unchanged cells are written again, since moving the cursor over them costs as much.
_CHANGED_CELLS = re.compile(rb"[^\0]+(?:\0{1,4}[^\0]+)*")


def _differences(old: Line, new: Line) -> bytes:
    """A byte for each cell. As whole numbers, lines compare four times as fast as cell by cell."""
    before, after = old[0].encode("utf-16-le"), new[0].encode("utf-16-le")
    pairs = (
        (before[::2], after[::2]),
        (before[1::2], after[1::2]),
        (old[1].encode(), new[1].encode()),
    )
    bits = 0
    for one, other in pairs:
        if one != other:
            bits |= int.from_bytes(one, "big") ^ int.from_bytes(other, "big")
    return bits.to_bytes(len(new[0]), "big")


class Patch:
    """For frames of one size, whose top left corner is at `left` and `top`, counted from 0."""

    def __init__(self, left: int, top: int, color: bool) -> None:
        self._left, self._top, self._color = left, top, color
        self._output: list[str] = []
        self._style = PLAIN

    def between(self, before: list[Line], after: list[Line]) -> str:
        for y, (old, new) in enumerate(zip(before, after, strict=True)):
            if old == new:
                continue
            if is_narrow(old[0]) and is_narrow(new[0]):
                self._write_changes(y, old, new)
            else:
                # Where characters and cells do not go one to one, only the whole line is safe.
                self._move_to(0, y)
                self._write(new)
        self._set_style(PLAIN)
        return "".join(self._output)

    def _write_changes(self, y: int, old: Line, new: Line) -> None:
        text, styles = new
        changed = _differences(old, new)
        cursor = None
        for match in _CHANGED_CELLS.finditer(changed):
            start, end = match.span()
            if cursor is None:
                self._move_to(start, y)
            else:
                self._output.append(f"\x1b[{start - cursor}C")
            self._write((text[start:end], styles[start:end]))
            cursor = end

    def _move_to(self, x: int, y: int) -> None:
        self._output.append(f"\x1b[{self._top + y + 1};{self._left + x + 1}H")

    def _write(self, line: Line) -> None:
        text, styles = line
        is_one_run = styles.count(styles[:1]) == len(styles)
        for part, style in ((text, styles[0]),) if is_one_run else runs(line):
            self._set_style(style)
            self._output.append(part)

    def _set_style(self, style: str) -> None:
        if style != self._style:
            self._style = style
            attribute, color = STYLES[style]
            color_code = _COLOR_CODES[color] if self._color else ""
            self._output.append(f"\x1b[0{_ATTRIBUTE_CODES[attribute]}{color_code}m")
