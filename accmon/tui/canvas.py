"""The one widget: it shows a list of lines through Textual's Line API."""

from collections.abc import Callable

from rich.segment import Segment
from rich.style import Style
from textual.geometry import Region
from textual.strip import Strip
from textual.widget import Widget

from accmon.tui.lines import EMPTY, STYLES, Line
from accmon.tui.patch import RUNS, Patcher


class Canvas(Widget):
    """Textual paints it whole: at first, on a resize, after a suspend. Ticks go out as patches."""

    ALLOW_SELECT = False

    def __init__(self, color: bool, write: Callable[[str], None] | None) -> None:
        super().__init__()
        self.lines: list[Line] = []
        self._write = write
        self._patcher = Patcher(color)
        self._palette = {
            letter: Style.parse(f"{attribute} {colour if color else ''}".strip() or "none")
            for letter, (attribute, colour) in STYLES.items()
        }
        self._painted_width: int | None = None

    def show(self, lines: list[Line], whole: bool = False) -> None:
        before, self.lines = self.lines, lines
        if whole or len(before) != len(lines) or self._painted_width != self.size.width:
            self._painted_width = None
            self.refresh()
        elif self._write is None:
            self.refresh()
        elif patch := self._patcher.patch(before, lines):
            self._write(patch)

    def render_lines(self, crop: Region) -> list[Strip]:
        # Textual's cache of lines would not know of the patches.
        self._painted_width = self.size.width
        return [self.render_line(y).crop(crop.x, crop.right) for y in crop.line_range]

    def render_line(self, y: int) -> Strip:
        text, styles = self.lines[y] if y < len(self.lines) else EMPTY
        runs = RUNS.finditer(styles)
        strip = Strip(
            [Segment(text[run.start() : run.end()], self._palette[run[1]]) for run in runs]
        )
        return strip.adjust_cell_length(self.size.width, self._palette[" "])
