"""The fewest bytes that turn one frame into the next, on a terminal that shows the first.

Textual resends a changed line from its left edge. Over a slow link that is several times too
much for a screen of numbers that mostly stay put, and graphs that move by one cell.
"""

import re
from operator import ne

from accmon.formatting.text import is_narrow
from accmon.tui.lines import PLAIN, STYLES, Line

_ATTRIBUTES = {"": "", "bold": ";1", "dim": ";2", "reverse": ";7"}
_COLOURS = {"": ""} | {
    name: f";{31 + n}"
    for n, name in enumerate(("red", "green", "yellow", "blue", "magenta", "cyan"))
}
# Moving the cursor costs about as much as writing four cells again.
_CHANGES = re.compile(rb"\x01+(?:\x00{1,4}\x01+)*")
_GRAPH = re.compile(r"([1-9])\1{11,}")
RUNS = re.compile(r"(.)\1*")
# Scrolling a graph costs about as much as writing this many of its cells.
_SCROLL_CELLS = 7


class Patcher:
    def __init__(self, color: bool) -> None:
        self._codes = {
            letter: f"\x1b[0{_ATTRIBUTES[attribute]}{_COLOURS[colour] if color else ''}m"
            for letter, (attribute, colour) in STYLES.items()
        }

    def patch(self, before: list[Line], after: list[Line]) -> str:
        out: list[str] = []
        self._code = self._codes[PLAIN]
        for row, (old, new) in enumerate(zip(before, after, strict=True), 1):
            if old != new:
                self._patch_line(out, row, old, new)
        self._set_style(out, PLAIN)
        return "".join(out)

    def _patch_line(self, out: list[str], row: int, old: Line, new: Line) -> None:
        text, styles = new
        if not (is_narrow(text) and is_narrow(old[0])):
            # Where characters and cells do not go one to one, only the whole line is safe.
            out.append(f"\x1b[{row}H\x1b[K")
            self._write(out, text, styles)
            return
        shown = self._scroll_graphs(out, row, old, new)
        changed = bytes(map(ne, shown, text))
        if styles != old[1]:
            changed = bytes(map(max, changed, map(ne, old[1], styles)))
        column = None
        for match in _CHANGES.finditer(changed):
            start, end = match.span()
            out.append(f"\x1b[{row};{start + 1}H" if column is None else f"\x1b[{start - column}C")
            self._write(out, text[start:end], styles[start:end])
            column = end

    def _scroll_graphs(self, out: list[str], row: int, old: Line, new: Line) -> str:
        """Delete cells at a graph's left and insert as many at its right. Returns the result."""
        shown = old[0]
        for match in _GRAPH.finditer(new[1]):
            start, end = match.span()
            was, wanted = shown[start:end], new[0][start:end]
            if was == wanted or old[1][start:end] != match[0]:
                continue
            # The newest cells may have been revised, so they are left out of the comparison.
            by = next((n for n in (1, 2, 3, 4) if wanted.startswith(was[n:-3])), 0)
            if by and sum(map(ne, was, wanted)) > _SCROLL_CELLS + by:
                self._set_style(out, PLAIN)
                out.append(f"\x1b[{row};{start + 1}H\x1b[{by}P\x1b[{end - by + 1}G\x1b[{by}@")
                shown = shown[:start] + was[by:] + "\0" * by + shown[end:]
        return shown

    def _write(self, out: list[str], text: str, styles: str) -> None:
        for run in RUNS.finditer(styles):
            self._set_style(out, run[1])
            out.append(text[run.start() : run.end()])

    def _set_style(self, out: list[str], letter: str) -> None:
        if (code := self._codes[letter]) != self._code:
            self._code = code
            out.append(code)
