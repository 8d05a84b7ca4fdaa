"""Where text is printed: how wide it may be, and whether it has colour."""

from collections.abc import Iterable
from typing import NamedTuple

from accmon.formatting.colours import Style, painted
from accmon.formatting.text import width, wrap

_PROSE_WIDTH = 120


class Screen(NamedTuple):
    # None for a file or a pipe, which gets everything, whole.
    width: int | None = None
    colour: bool = False

    def paint(self, text: str, style: Style) -> str:
        return painted(text, style) if self.colour else text

    def prose(self, text: str, style: Style = "plain", indent: str = "") -> list[str]:
        cells = max((self.width or _PROSE_WIDTH) - len(indent), 1)
        return [indent + self.paint(line, style) for line in wrap(text, cells)]

    def facts(self, facts: Iterable[tuple[str, Style]]) -> list[str]:
        """Side by side, on as many lines as they need."""
        lines: list[str] = []
        left = 0
        for text, style in facts:
            if lines and (not self.width or width(text) + 2 <= left):
                lines[-1] += f"  {self.paint(text, style)}"
                left -= width(text) + 2
            else:
                pieces = wrap(text, self.width) if self.width else [text]
                lines += [self.paint(each, style) for each in pieces]
                left = (self.width or 0) - width(pieces[-1])
        return lines
