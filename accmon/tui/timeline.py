"""The bar and the keys of a source that can move through time."""

from bisect import bisect_left, bisect_right

from accmon.model.times import local
from accmon.sources.playback import PlaybackControls
from accmon.tui import lines
from accmon.tui.lines import ACCENT, DIM, TITLE, WARN, Line, span
from accmon.tui.page import Key

_LEAD_CELLS, _STAMP_CELLS = 20, 12


class Timeline:
    def __init__(self, transport: PlaybackControls) -> None:
        self._transport = transport
        self._start = self._cells = 0

    def keys(self) -> list[Key]:
        transport = self._transport

        def skip(seconds: float) -> None:
            transport.seek(transport.position + seconds)

        return [
            Key((" ", "p"), transport.toggle, "Space pause" if transport.playing else "Space play"),
            Key(("[",), lambda: skip(-60), "[] seek"),
            Key(("]",), lambda: skip(60)),
            Key(("{",), lambda: skip(-3600)),
            Key(("}",), lambda: skip(3600)),
            Key(("g",), lambda: transport.seek(transport.start)),
            Key(("G",), lambda: transport.seek(transport.end)),
            Key((",",), lambda: transport.step(-1), ",. step"),
            Key((".",), lambda: transport.step(1)),
            Key(("-", "_"), lambda: transport.change_speed(-1), "-+ speed"),
            Key(("+", "="), lambda: transport.change_speed(1)),
            Key(("n",), lambda: self._go_to_event(1), "n event"),
            Key(("N",), lambda: self._go_to_event(-1)),
        ]

    def _go_to_event(self, direction: int) -> None:
        transport, marks = self._transport, self._transport.marks
        after, before = (
            bisect_right(marks, transport.position),
            bisect_left(marks, transport.position),
        )
        if 0 <= (position := after if direction > 0 else before - 1) < len(marks):
            transport.playing = False
            transport.seek(marks[position])

    def draw(self, width: int) -> Line:
        transport = self._transport
        ended = transport.position >= transport.end
        mode = "end" if ended else f"{'▶' if transport.playing else 'paused'} {transport.speed}x"
        stamps = [local(each, "%m-%d %H:%M") for each in (transport.start, transport.end)]
        self._start = _LEAD_CELLS + _STAMP_CELLS + 1
        self._cells = cells = max(width - self._start - _STAMP_CELLS - 1, 2)
        step = (transport.end - transport.start) / (cells - 1) or 1.0
        here = min(round((transport.position - transport.start) / step), cells - 1)
        text, styles = (
            list("━" * here + "─" * (cells - here)),
            list(ACCENT * here + DIM * (cells - here)),
        )
        for cell in range(cells):
            low, high = (transport.start + (cell + side) * step for side in (-0.5, 0.5))
            if bisect_left(transport.marks, low) < bisect_left(transport.marks, high):
                text[cell], styles[cell] = "•", WARN
        text[here], styles[here] = "●", TITLE
        lead = lines.fit(lines.labelled(" replay", mode, TITLE), _LEAD_CELLS + 1)
        bar = "".join(text), "".join(styles)
        return lines.join(lead, span(f"{stamps[0]} ", DIM), bar, span(f" {stamps[1]}", DIM))

    def click(self, x: int) -> None:
        transport = self._transport
        if x < _LEAD_CELLS:
            transport.toggle()
        else:
            share = (x - self._start) / (self._cells - 1)
            transport.seek(transport.start + share * (transport.end - transport.start))
