"""The list of keys."""

from itertools import chain, zip_longest

from accmon.formatting.text import fit
from accmon.tui.drawing import lines
from accmon.tui.drawing.lines import BOLD, EMPTY, TITLE, Line, span
from accmon.tui.screens.documents import DocumentPage

_EVERYWHERE = (
    ("Tab, 1 to 5", "switch tabs"),
    ("w, W", "widen or narrow the graphs: 1m, 10m, 1h, 6h, 1d"),
    ("f", "read every finding and fault in full"),
    ("Esc", "clear the filter, the tags or the selection; go back"),
    ("q", "go back from a page or host, or quit; Ctrl-C quits"),
)
_PAUSE = ("p", "pause, which lets go of the driver for a GPU's reset")
_TABLES = (
    ("Up, Down", "select; PgUp, PgDn, Home and End go further"),
    ("Enter", "open the selected device, process, job or host"),
    ("/", "filter by words"),
    ("u", "list only my processes and jobs, or everybody's"),
    ("s, S, r", "sort by the next or the previous column; reverse"),
    ("mouse", "click to select, sort or switch tabs; twice to open"),
)
_DEVICES = (
    ("v", "switch the layout: panels, compact or lines"),
    ("Left, Right", "select a device; on a process, scroll the commands"),
    ("^, $", "scroll the commands to their start or their end"),
    ("t", "show the processes as a tree"),
    ("d", "unfold or fold the desktop's programs"),
    ("J", "open the job of the selected process or device"),
)
_SIGNALS = (
    ("Space, U", "tag the selected process or job; clear the tags"),
    ("k", "signal what is tagged, or else selected, after asking"),
    ("K", "signal the whole job of a process, after asking"),
)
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
    ("free", "nothing but a desktop is on it"),
    ("busy, held", "a job works on it; a job holds it and does no work"),
    ("allocated", "it has been given out, and not yet opened"),
    ("unusable", "no job can start on it; the Doctor tab says why"),
    ("! starved", "a finding; f shows its evidence and advice"),
    ("▆ ░ ┊", "a column's mean; up to its peak; a spike in one row"),
    ("▆█▆", "memory is drawn at its peak, and yellow from 95% full"),
    ("– ~", "unknown, never 0, as is a gap in a graph; an estimate"),
    ("(GPU 0)", "a job was given it, and has not been seen on it"),
)
_KEY_CELLS, _SECTION_CELLS = 15, 72


def _section(title: str, keys: tuple[tuple[str, str], ...]) -> list[Line]:
    rows = (lines.join(span(fit(f"  {key}", _KEY_CELLS), TITLE), span(text)) for key, text in keys)
    return [EMPTY, span(title, BOLD), *rows]


class HelpScreen(DocumentPage):
    IS_TAB = False

    def content(self, width: int, height: int) -> list[Line]:
        sections: dict[str, tuple[tuple[str, str], ...]]
        if self.state.playback:
            sections = {"Replay": _REPLAY, "Everywhere": _EVERYWHERE}
        else:
            sections = {"Everywhere": (*_EVERYWHERE, _PAUSE)}
        sections |= {"Tables": _TABLES, "Devices": _DEVICES}
        if self.state.may_signal:
            sections["Signals"] = _SIGNALS
        sections["Doctor"] = (_TRY, _PASSES) if self.state.is_local else (_PASSES,)
        drawn = [_section(*each) for each in (sections | {"Marks": _MARKS}).items()]
        if width < 2 * _SECTION_CELLS:
            return lines.indented(chain(*drawn))
        half = (len(drawn) + 1) // 2
        pairs = zip_longest(chain(*drawn[:half]), chain(*drawn[half:]), fillvalue=EMPTY)
        return lines.indented(lines.join(lines.fit(a, _SECTION_CELLS), b) for a, b in pairs)
