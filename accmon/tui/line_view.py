"""The widget that shows a page's lines, on Textual's Line API.

Textual's ordinary widgets cost 0.49 to 0.66 of nvitop's CPU, where this one took 0.31.
"""

from collections.abc import Callable
from functools import cache

from rich.segment import Segment
from rich.style import Style
from textual.app import App
from textual.geometry import Region, Size
from textual.strip import Strip
from textual.widget import Widget

from accmon.output import lines
from accmon.output.lines import DIM, EMPTY, STYLES, Line
from accmon.tui.patch import patch


class LineView(Widget):
    """Lies at the top left of the terminal.

    Textual paints it whole when it appears or its size changes. After that, `show` sends only the
    cells that have changed.
    """

    def __init__(self, color: bool) -> None:
        super().__init__()
        self._color = color
        self._frame: list[Line] = []
        self._frame_size = Size()
        self._is_on_terminal = False

    def show(self, frame: list[Line], size: Size) -> None:
        """`frame` has exactly that size."""
        before, is_resized = self._frame, size != self._frame_size
        self._frame, self._frame_size = frame, size
        if is_resized or not (self._is_on_terminal and self.screen.is_active):
            self.repaint()
        elif write := terminal_writer(self.app):
            # In one write, so that the terminal never shows half of a tick.
            if changes := patch(before, frame, self._color):
                write(changes)
        else:
            for y, (old, new) in enumerate(zip(before, frame, strict=True)):
                if old != new:
                    self.refresh(Region(0, y, size.width, 1))

    def repaint(self) -> None:
        """Have Textual paint it whole."""
        self._is_on_terminal = False
        self.refresh()

    def render_lines(self, crop: Region) -> list[Strip]:
        # Textual's own version keeps a cache of lines, which would not know of the patches.
        self._is_on_terminal = self.size == self._frame_size
        return [self.render_line(y).crop_extend(crop.x, crop.right, None) for y in crop.line_range]

    def render_line(self, y: int) -> Strip:
        line = self._frame[y] if y < len(self._frame) else EMPTY
        if not self.screen.is_active:
            # It is behind a dialog.
            line = lines.span(line[0], DIM)
        runs = lines.runs(line)
        return Strip([Segment(text, _rich_style(style, self._color)) for text, style in runs])


def terminal_writer(app: App[None]) -> Callable[[str], None] | None:
    """What writes to the terminal in order with Textual's own output. It is private to Textual.

    Without it Textual repaints each changed line, with the same result in five times the bytes.
    """
    write: Callable[[str], None] | None = getattr(getattr(app, "_driver", None), "write", None)
    return None if app.is_headless else write


@cache
def _rich_style(letter: str, with_color: bool) -> Style:
    attributes, color = STYLES[letter]
    return Style.parse(f"{attributes} {color if with_color else ''} on default")
