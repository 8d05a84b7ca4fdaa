"""The escape sequences that turn one frame into the next, on a terminal that shows the first.

Textual resends a changed line from its left edge. On 8 busy GPUs that is 11.8 kB a second, and
the limit is 4. Sending only the changed cells takes 2.2.
"""

import re
from operator import ne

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
# Matches in a string that has a 1 for each changed cell, and a 0 for each other. Up to four
# unchanged cells are written again, since moving the cursor over them costs as much.
_CHANGED_CELLS = re.compile(rb"\x01+(?:\x00{1,4}\x01+)*")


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
        changed = bytes(map(ne, old[0], text))
        if styles != old[1]:
            changed = bytes(map(max, changed, map(ne, old[1], styles)))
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
        for text, style in runs(line):
            self._set_style(style)
            self._output.append(text)

    def _set_style(self, style: str) -> None:
        if style != self._style:
            self._style = style
            attribute, color = STYLES[style]
            color_code = _COLOR_CODES[color] if self._color else ""
            self._output.append(f"\x1b[0{_ATTRIBUTE_CODES[attribute]}{color_code}m")
