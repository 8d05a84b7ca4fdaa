"""The pages that are read rather than worked in: doctor, topology, events and the keys."""

from accmon.doctor import checks, layout
from accmon.formatting.text import fit
from accmon.model.text import clean
from accmon.model.times import local
from accmon.outputs import topology
from accmon.tui import lines
from accmon.tui.lines import ALERT, BAD, BOLD, DIM, EMPTY, GOOD, PLAIN, TITLE, WARN, Line, span
from accmon.tui.page import Document

_STATUS_STYLES = {"fail": ALERT, "warn": WARN, "note": lines.ACCENT, "skip": DIM, "pass": GOOD}
_EVENT_STYLES = {"xid": BAD, "state": BAD, "throttle": WARN, "gap": DIM}
_WIDEST_PROSE = 120


class _Prose(Document):
    has_graphs = False


class DoctorPage(_Prose):
    def content(self, width: int, height: int) -> list[Line]:
        drawn: list[Line] = []
        for watch in self.state.shown_watches:
            findings = checks.gravest_first(self.state.findings(watch))
            if self.state.watch is None:
                # Across hosts, only what needs somebody.
                findings = [each for each in findings if each.status in ("fail", "warn")]
                drawn += [span(clean(watch.host), TITLE)] * bool(findings)
            for finding in findings:
                for text in layout.lines_of(finding, min(width - 2, _WIDEST_PROSE), cut_words=True):
                    label, rest = text[: layout.INDENT], text[layout.INDENT :]
                    style = DIM if finding.status == "skip" else PLAIN
                    drawn.append(
                        lines.join(span(label, _STATUS_STYLES[finding.status]), span(rest, style))
                    )
                drawn += [EMPTY] * (finding.status in ("fail", "warn"))
        if not drawn:
            drawn.append(span("Nothing has been found wrong.", DIM))
        if not self.state.is_local:
            note = (
                "CUDA, the bus and the kernel log are checked only by `accmon doctor` on the host."
            )
            drawn += [EMPTY, *lines.wrapped(note, width - 2, DIM)]
        return [EMPTY, *lines.indented(drawn)]


class TopologyPage(_Prose):
    def content(self, width: int, height: int) -> list[Line]:
        snapshot = self.state.snapshot_of(self.state.watch)
        if snapshot is None or not snapshot.devices or not topology.is_mapped(snapshot):
            return [EMPTY, span(" No topology is known yet.", DIM)]
        gpus = snapshot.gpus
        drawn = lines.wrapped(topology.in_words(snapshot), min(width - 2, _WIDEST_PROSE), BOLD)
        if gpus:
            header, *rows = topology.matrix(gpus)
            drawn += [EMPTY, span(header, BOLD), *map(_matrix_row, rows), EMPTY]
        return [EMPTY, *lines.indented(drawn + [span(each, DIM) for each in topology.legend(gpus)])]


def _matrix_row(text: str) -> Line:
    styles = {"NV": GOOD, "GP": BOLD, "X": DIM, "SY": WARN}
    return text, " ".join(styles.get(word[:2], PLAIN) * len(word) for word in text.split(" "))


class EventsPage(_Prose):
    def content(self, width: int, height: int) -> list[Line]:
        events = [event for watch in self.state.shown_watches for event in watch.events]
        drawn: list[Line] = []
        for event in sorted(events, key=lambda event: -event.time)[:500]:
            host = EMPTY if self.state.watch else span(clean(event.host), TITLE)
            lead = lines.join(lines.apart((span(local(event.time), DIM), host)), lines.GAP)
            style, margin = _EVENT_STYLES.get(event.kind, PLAIN), lines.width(lead)
            first, *rest = lines.wrapped(clean(event.text), max(width - 2 - margin, 20), style)
            drawn += [lines.join(lead, first), *lines.indented(rest, margin)]
        quiet = "No Xid, slowdown, lost device or gap has been seen since the watching began."
        return [EMPTY, *lines.indented(drawn or lines.wrapped(quiet, width - 2, DIM))]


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


class HelpPage(_Prose):
    def content(self, width: int, height: int) -> list[Line]:
        replaying = self.state.playback is not None
        sections = {
            "Replay": [*_REPLAY] * replaying,
            "Everywhere": [*_EVERYWHERE, *[_PAUSE] * (not replaying)],
            "Tables": [*_TABLES, *[_SIGNAL] * self.state.may_signal],
        }
        drawn: list[Line] = []
        for title, keys in sections.items():
            drawn += [EMPTY, span(title, BOLD)] * bool(keys)
            drawn += [
                lines.join(span(fit(f"  {key}", 15), TITLE), span(text)) for key, text in keys
            ]
        return lines.indented([*drawn, EMPTY, *lines.wrapped(_MARKS, width - 2, DIM)])
