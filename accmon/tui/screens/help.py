"""The list of keys."""

from accmon.formatting.text import fit
from accmon.tui.drawing import lines
from accmon.tui.drawing.lines import BOLD, DIM, EMPTY, TITLE, Line, span
from accmon.tui.screens.documents import DocumentPage

_EVERYWHERE = (
    ("Tab, digits", "switch tabs"),
    ("w, W", "widen or narrow the graphs' window: 1m, 10m, 1h, 6h, 1d"),
    ("Esc", "go back, or clear the filter"),
    ("q, Ctrl-C", "quit"),
)
_PAUSE = ("p, Space", "pause, which lets go of the driver so that a GPU can be reset")
_TABLES = (
    ("Up, Down", "select; PgUp, PgDn, Home and End go further"),
    ("Left, Right", "select a device"),
    ("Enter", "open the selected device, process, job or host"),
    ("/", "filter by words"),
    ("s, S", "sort by the next or the previous column; r reverses"),
    ("mouse", "click to select, sort or switch tabs; double-click to open"),
)
_SIGNAL = ("k", "send a signal to the process, after asking")
_PASSES = ("Enter", "show or fold the checks that passed")
_TRY = ("t", "try whether CUDA starts, which wakes a GPU that is asleep")
_REPLAY = (
    ("Space", "pause or play"),
    (", .", "step one snapshot back or ahead"),
    ("[ ]", "a minute back or ahead; { and } go an hour"),
    ("g, G", "the start or the end; a click on the timeline goes there"),
    ("- +", "slower or faster"),
    ("n, N", "the next or the previous event"),
)
_MARKS = (
    "– is unknown, never 0, and so is a gap in a graph. ~ marks an estimate. "
    "(GPU 0) is a device that a job was given, and has not been seen on."
)


class HelpScreen(DocumentPage):
    IS_TAB = False

    def content(self, width: int, height: int) -> list[Line]:
        sections: dict[str, tuple[tuple[str, str], ...]]
        if self.state.playback:
            sections = {"Replay": _REPLAY, "Everywhere": _EVERYWHERE}
        else:
            sections = {"Everywhere": (*_EVERYWHERE, _PAUSE)}
        sections["Tables"] = (*_TABLES, _SIGNAL) if self.state.may_signal else _TABLES
        sections["Doctor"] = (_TRY, _PASSES) if self.state.is_local else (_PASSES,)
        drawn: list[Line] = []
        for title, keys in sections.items():
            drawn += [EMPTY, span(title, BOLD)]
            for key, text in keys:
                drawn.append(lines.join(span(fit(f"  {key}", 15), TITLE), span(text)))
        return lines.indented([*drawn, EMPTY, *lines.wrapped(_MARKS, width - 2, DIM)])
