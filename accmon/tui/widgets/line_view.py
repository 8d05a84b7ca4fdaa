"""The base of every widget whose content changes each second, on Textual's Line API."""

from collections.abc import Sequence
from functools import cache

from rich.segment import Segment
from rich.style import Style
from textual.color import Color
from textual.errors import NoWidget
from textual.filter import LineFilter, NoColor
from textual.geometry import Region, Size
from textual.strip import Strip
from textual.widget import Widget

from accmon.formatting.text import to_ascii
from accmon.tui import private
from accmon.tui.drawing import lines
from accmon.tui.drawing.lines import DIM, EMPTY, STYLES, Line
from accmon.tui.drawing.patch import patch
from accmon.tui.state import Preferences, State


class _AsciiOnly(LineFilter):
    def apply(self, segments: list[Segment], background: Color) -> list[Segment]:
        return [each._replace(text=to_ascii(each.text)) for each in segments]


@cache
def line_filters(preferences: Preferences) -> list[LineFilter]:
    """For Textual's own widgets. A LineView follows the preferences itself, as its patches must."""
    filters: list[LineFilter] = []
    if preferences.ascii:
        filters.append(_AsciiOnly())
    if not preferences.color:
        filters.append(NoColor())
    return filters


@cache
def _rich_style(letter: str, with_color: bool) -> Style:
    attribute, color = STYLES[letter]
    return Style.parse(f"{attribute} {color if with_color else ''} on default")


class LineView(Widget):
    """Shows what `draw` returns. It takes no border or padding from the stylesheet.

    Textual paints it whole when it appears or moves. After that, `redraw` sends only the cells
    that have changed.
    """

    def __init__(self, state: State) -> None:
        super().__init__()
        self.state = state
        self._frame: list[Line] = []
        # The size that the frame was drawn for. None where the frame is out of date.
        self._frame_size: Size | None = None
        # Where on the terminal the frame is. None until Textual has painted it.
        self._painted_region: Region | None = None

    def draw(self, width: int, height: int) -> list[Line]:
        """Whatever does not have exactly this size is padded or cut."""
        raise NotImplementedError

    def repaint(self) -> None:
        """Have Textual draw and paint it whole."""
        self._frame_size = self._painted_region = None
        self.refresh()

    def redraw(self) -> None:
        redraw_all([self])

    def changes(self) -> str:
        """Draws it anew. What Textual is not asked to paint is returned, for the terminal."""
        if self._painted_region is None or not self._is_uncovered_at(self._painted_region):
            self.repaint()
            return ""
        region, before = self._painted_region, self._frame
        self._draw_frame(region.size)
        if private.terminal_writer(self.app):
            return patch(before, self._frame, region.x, region.y, self.state.preferences.color)
        for y, (old, new) in enumerate(zip(before, self._frame, strict=True)):
            if old != new:
                self.refresh(Region(0, y, region.width, 1))
        return ""

    def _is_uncovered_at(self, region: Region) -> bool:
        screen = self.screen
        if not screen.is_active:
            return False
        try:
            place = screen.find_widget(self)
        except NoWidget:
            return False
        return place.region == region == place.visible_region

    def _draw_frame(self, size: Size) -> None:
        drawn = self.draw(*size)[: size.height]
        drawn += [EMPTY] * (size.height - len(drawn))
        self._frame = [lines.fit(line, size.width) for line in drawn]
        if self.state.preferences.ascii:
            self._frame = list(map(lines.in_ascii, self._frame))
        self._frame_size = size

    def render_lines(self, crop: Region) -> list[Strip]:
        # Textual's own version keeps a cache of lines, which would not know of the patches.
        region = self.region
        if self._frame_size != region.size:
            self._draw_frame(region.size)
        self._painted_region = region
        return [self.render_line(y).crop(crop.x, crop.right) for y in crop.line_range]

    def render_line(self, y: int) -> Strip:
        line = self._frame[y] if y < len(self._frame) else EMPTY
        if not self.screen.is_active:
            # It is behind a dialog.
            line = lines.span(line[0], DIM)
        color = self.state.preferences.color
        return Strip([Segment(text, _rich_style(style, color)) for text, style in lines.runs(line)])


def redraw_all(views: Sequence[LineView]) -> None:
    """In one write, so that the terminal never shows half of a tick."""
    changes = "".join([view.changes() for view in views])
    if changes and (write := private.terminal_writer(views[0].app)):
        write(changes)


class TextBlock(LineView):
    """Is as tall as the lines that it was last given."""

    _text: tuple[Line, ...] = ()

    def show(self, text: list[Line]) -> None:
        self._text = tuple(text)
        self.styles.height = len(text)

    def changes(self) -> str:
        # Textual never paints what has no height, and would be asked to on every tick.
        if self._text:
            return super().changes()
        self._painted_region = None
        return ""

    def draw(self, width: int, height: int) -> list[Line]:
        return list(self._text)
