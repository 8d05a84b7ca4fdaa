"""Pages of text that scroll, and the tabs that are such: events and topology."""

from textual.app import ComposeResult

from accmon.model.snapshot import FINDING_KINDS
from accmon.model.text import clean
from accmon.model.times import local
from accmon.output import topology
from accmon.tui.drawing import lines, notes
from accmon.tui.drawing.lines import BAD, BOLD, DIM, EMPTY, GOOD, PLAIN, TITLE, WARN, Line, span
from accmon.tui.screens.base import Page
from accmon.tui.state import State
from accmon.tui.widgets.scrolling import Document

_EVENT_STYLES = {"xid": BAD, "state": BAD, "gap": DIM, "device_free": GOOD}
_EVENT_STYLES |= dict.fromkeys(("throttle", "hot", *FINDING_KINDS), WARN)
# By the first two letters of a word in the topology's matrix.
_LINK_STYLES = {"NV": GOOD, "GP": BOLD, "X": DIM, "SY": WARN}
WIDEST_PROSE = 120
_MOST_EVENTS = 500


class DocumentPage(Page):
    HAS_GRAPHS = False

    def __init__(self, state: State) -> None:
        super().__init__(state)
        self._document = Document(state, self.content)

    def content(self, width: int, height: int) -> list[Line]:
        """All of it, however much fits in `height`."""
        raise NotImplementedError

    def compose_body(self) -> ComposeResult:
        yield self._document

    def move(self, rows: int) -> None:
        if not self._document.overflows:
            self.say("All of this page is in view.")
        self._document.move(rows)

    @property
    def place(self) -> object:
        return self._document.top

    def hints(self) -> dict[str, str]:
        return super().hints() | {"move(1)": "scroll" if self._document.overflows else ""}


class DetailsPage(DocumentPage):
    """One device, one process or one job, in full."""

    HAS_GRAPHS = True
    IS_TAB = False


class EventsScreen(DocumentPage):
    def content(self, width: int, height: int) -> list[Line]:
        events = [event for host_state in self.state.shown_watches for event in host_state.events]
        events.sort(key=lambda event: event.time, reverse=True)
        drawn: list[Line] = []
        for event in events[:_MOST_EVENTS]:
            host = EMPTY if self.state.host_state else span(clean(event.host), TITLE)
            lead = lines.join(lines.apart((span(local(event.time), DIM), host)), lines.GAP)
            style, margin = _EVENT_STYLES.get(event.kind, PLAIN), lines.width(lead)
            first, *rest = lines.wrapped(clean(event.text), max(width - 2 - margin, 20), style)
            drawn += [lines.join(lead, first), *lines.indented(rest, margin)]
        quiet = "Nothing has happened since the watching began."
        return [EMPTY, *lines.indented(drawn or lines.wrapped(quiet, width - 2, DIM))]


class TopologyScreen(DocumentPage):
    def content(self, width: int, height: int) -> list[Line]:
        host_state = self.state.host_state
        snapshot = self.state.snapshot_of(host_state)
        troubles = (
            notes.troubles(host_state, snapshot.devices, width) if host_state and snapshot else []
        )
        if snapshot is None or not snapshot.devices or not topology.is_mapped(snapshot):
            return [EMPTY, *troubles, span(" No topology is known yet.", DIM)]
        linked = topology.linked_devices(snapshot)
        drawn = lines.wrapped(topology.in_words(snapshot), min(width - 2, WIDEST_PROSE), BOLD)
        if linked:
            titles, *rows = topology.matrix(linked)
            drawn += [EMPTY, span(titles, BOLD), *map(_matrix_row, rows), EMPTY]
            drawn += [span(each, DIM) for each in topology.legend(linked)]
        return [EMPTY, *troubles, *lines.indented(drawn)]


def _matrix_row(text: str) -> Line:
    styles = (_LINK_STYLES.get(word[:2], PLAIN) * len(word) for word in text.split(" "))
    return text, PLAIN.join(styles)
