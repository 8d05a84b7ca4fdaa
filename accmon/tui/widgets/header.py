"""The two lines at the top of every page: which machine this is, the tabs, and the status."""

from collections.abc import Callable, Sequence

from textual.widgets import Tab, Tabs

from accmon.formatting.devices import named
from accmon.formatting.words import plural
from accmon.model.device import Device
from accmon.model.text import clean
from accmon.model.times import local
from accmon.output import phrases
from accmon.tui.drawing import lines
from accmon.tui.drawing.lines import ALERT, BADGE, BOLD, DIM, EMPTY, TITLE, WARN, Line, span
from accmon.tui.state import State
from accmon.tui.widgets.line_view import LineView


class Header(LineView):
    def _identity(self) -> list[Line]:
        state, host_states = self.state, self.state.shown_watches
        parts = [span(" accmon", TITLE)]
        if any(each.latest and each.latest.simulated for each in host_states):
            parts.append(span(f" {phrases.SIMULATED} ", BADGE))
        if state.paused:
            parts.append(span(" PAUSED ", BADGE))
        if any(state.preferences.filters) or state.only_user:
            parts.append(span(" FILTERED ", BADGE))
        if state.host_state:
            parts.append(span(clean(state.host_state.host), BOLD))
        elif state.has_many_hosts:
            parts.append(span(plural(len(host_states), "host"), BOLD))
        if problems := sum(map(state.reports.alarms_of, host_states)):
            parts.append(span(plural(problems, "problem"), ALERT))
        latest = (each.latest for each in host_states if each.latest)
        if findings := sum(len(job.findings) for each in latest for job in each.jobs):
            parts.append(span(plural(findings, "finding"), WARN))
        return parts

    def draw(self, width: int, height: int) -> list[Line]:
        identity, host_state, now = self._identity(), self.state.host_state, self.state.now
        pattern = "%Y-%m-%d %H:%M:%S " if self.state.playback else "%H:%M:%S "
        clock = EMPTY if now is None else span(local(now, pattern), DIM)
        versions, free = [], EMPTY
        if host_state and host_state.latest and host_state.latest.host.state == "ok":
            versions = [span(" ".join(pair), DIM) for pair in phrases.versions(host_state.latest)]
            free = _free_devices(host_state.latest.devices)
        while versions and lines.width(lines.apart([*identity, free, *versions, clock])) > width:
            versions.pop()
        return [
            lines.spread(lines.apart([*identity, free]), lines.apart([*versions, clock]), width)
        ]


def _free_devices(devices: Sequence[Device]) -> Line:
    if free := [each for each in devices if each.availability == "free"]:
        return span(f"{named(free)} free", lines.FREE)
    if any(each.availability == "unknown" for each in devices):
        return span("none seen free")
    return span("none free") if len(devices) > 1 else EMPTY


class TabBar(Tabs, can_focus=False):
    """Each tab has its own screens, so a click switches screens and leaves this bar as it is."""

    def __init__(self, state: State) -> None:
        labels = [f" {number} {title} " for number, title in enumerate(state.tabs, 1)]
        self._bar = [Tab(label, id=f"tab-{tab}") for tab, label in enumerate(labels)]
        super().__init__(*self._bar, active=f"tab-{state.tab}")
        self.styles.width = sum(map(len, labels))

    def on_tab_clicked(self, event: Tab.Clicked) -> None:
        event.prevent_default()
        self.app.simulate_key(str(self._bar.index(event.tab) + 1))


class Status(LineView):
    """As many of a page's remarks as fit beside the tabs."""

    def __init__(self, state: State, remarks: Callable[[], list[Line]]) -> None:
        super().__init__(state)
        self._remarks = remarks

    def draw(self, width: int, height: int) -> list[Line]:
        fitting = lines.as_many_as_fit(self._remarks(), width - 1)
        return lines.indented([fitting], width - 1 - lines.width(fitting))
