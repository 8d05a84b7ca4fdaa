"""The bar that shows where a replay is."""

from bisect import bisect_left

from textual import events

from accmon.model.times import local
from accmon.sources.base import PlaybackControls
from accmon.tui.drawing import lines
from accmon.tui.drawing.lines import ACCENT, DIM, TITLE, WARN, Line, span
from accmon.tui.state import State
from accmon.tui.widgets.line_view import LineView

_MODE_CELLS = 21
_STAMP_CELLS = 12
_BAR_START = _MODE_CELLS + _STAMP_CELLS


def _bar_cells(width: int) -> int:
    return max(width - _BAR_START - _STAMP_CELLS - 1, 2)


class Timeline(LineView):
    def __init__(self, state: State, playback: PlaybackControls) -> None:
        super().__init__(state)
        self._playback = playback

    def draw(self, width: int, height: int) -> list[Line]:
        playback = self._playback
        mode = f"{'▶' if playback.playing else 'paused'} {playback.speed}x"
        if playback.position >= playback.end:
            mode = "end"
        return [
            lines.join(
                lines.fit(lines.labelled(" replay", mode, TITLE), _MODE_CELLS),
                span(local(playback.start, "%m-%d %H:%M "), DIM),
                self._bar(_bar_cells(width)),
                span(local(playback.end, " %m-%d %H:%M"), DIM),
            )
        ]

    def _bar(self, cells: int) -> Line:
        playback, marks = self._playback, self._playback.marks
        cell_seconds = (playback.end - playback.start) / (cells - 1) or 1.0
        here = min(round((playback.position - playback.start) / cell_seconds), cells - 1)
        bar = []
        for cell in range(cells):
            begins = playback.start + (cell - 0.5) * cell_seconds
            if cell == here:
                bar.append(span("●", TITLE))
            elif bisect_left(marks, begins) < bisect_left(marks, begins + cell_seconds):
                bar.append(span("•", WARN))
            else:
                bar.append(span("━", ACCENT) if cell < here else span("─", DIM))
        return lines.join(*bar)

    def on_click(self, event: events.Click) -> None:
        playback = self._playback
        if event.x < _MODE_CELLS - 1:
            playback.toggle()
        else:
            share = (event.x - _BAR_START) / (_bar_cells(self.size.width) - 1)
            playback.seek(playback.start + share * (playback.end - playback.start))
