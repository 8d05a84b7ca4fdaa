"""The lines around every page's body: which machine this is, the tabs, and a replay's timeline."""

from bisect import bisect_left
from collections.abc import Sequence
from itertools import accumulate

from accmon.formatting import units
from accmon.formatting.words import named, plural
from accmon.model.device import Device
from accmon.model.text import clean
from accmon.model.times import local
from accmon.output import lines, wording
from accmon.output.lines import ACCENT, ALERT, BADGE, BOLD, DIM, EMPTY, TITLE, WARN, Line, span
from accmon.sources.base import PlaybackControls
from accmon.tui.state import ViewState

# The rows of the tabs and of the body's start.
TABS_ROW, BODY_ROW = 1, 2
_MODE_CELLS = 21
_STAMP_CELLS = 12
_BAR_START = _MODE_CELLS + _STAMP_CELLS


def body_height(state: ViewState, height: int) -> int:
    """What the bars and the footer leave of a terminal's height."""
    return max(height - BODY_ROW - (2 if state.playback else 1), 0)


def frame(
    state: ViewState, body: list[Line], remarks: list[Line], width: int, height: int
) -> list[Line]:
    """Exactly what a terminal of that size shows above its footer. `remarks` go by the tabs."""
    tabs = lines.join(*_tabs(state))
    status = lines.as_many_as_fit(remarks, width - lines.width(tabs) - 1)
    margin = span(" " * (width - lines.width(tabs) - lines.width(status) - 1))
    drawn = [_header(state, width), lines.join(tabs, margin, status)]
    drawn += lines.padded(body, body_height(state, height))
    if state.playback:
        drawn.append(_timeline(state.playback, width))
    drawn = lines.block(drawn, width, max(height - 1, 0))
    return list(map(lines.in_ascii, drawn)) if state.preferences.ascii else drawn


def window_remark(state: ViewState) -> Line:
    return lines.labelled("graphs", units.duration(state.window))


def tab_at(state: ViewState, x: int) -> int | None:
    ends = accumulate(map(lines.width, _tabs(state)))
    return next((tab for tab, end in enumerate(ends) if x < end), None)


def click_timeline(playback: PlaybackControls, x: int, width: int) -> None:
    if x < _MODE_CELLS - 1:
        playback.toggle()
    else:
        share = (x - _BAR_START) / (_bar_cells(width) - 1)
        playback.seek(playback.start + share * (playback.end - playback.start))


def _header(state: ViewState, width: int) -> Line:
    identity, host_state, now = _identity(state), state.host_state, state.now
    pattern = "%Y-%m-%d %H:%M:%S " if state.playback else "%H:%M:%S "
    clock = EMPTY if now is None else span(local(now, pattern), DIM)
    versions = []
    if host_state and host_state.latest and host_state.latest.host.state == "ok":
        versions = [span(each, DIM) for each in wording.versions(host_state.latest)]
        identity.append(_free_devices(host_state.latest.devices))
    latest = (each.latest for each in state.shown_hosts if each.latest)
    identity.append(span(wording.waiting_words(latest), ACCENT))
    while versions and lines.width(lines.apart([*identity, *versions, clock])) > width:
        versions.pop()
    return lines.spread(lines.apart(identity), lines.apart([*versions, clock]), width)


def _identity(state: ViewState) -> list[Line]:
    host_states, parts = state.shown_hosts, [span(" accmon", TITLE)]
    latest = [each.latest for each in host_states if each.latest]
    if any(each.simulated for each in latest):
        parts.append(span(f" {wording.SIMULATED} ", BADGE))
    if state.paused:
        parts.append(span(" PAUSED ", BADGE))
    if any(state.preferences.filters) or state.only_user:
        parts.append(span(" FILTERED ", BADGE))
    if state.host_state:
        parts.append(span(clean(state.host_state.host), BOLD))
    elif state.has_many_hosts:
        parts.append(span(plural(len(host_states), "host"), BOLD))
    if problems := sum(map(state.doctor.alarms_of, host_states)):
        parts.append(span(plural(problems, "problem"), ALERT))
    if findings := sum(len(job.findings) for each in latest for job in each.jobs):
        parts.append(span(plural(findings, "finding"), WARN))
    return parts


def _free_devices(devices: Sequence[Device]) -> Line:
    if free := [each for each in devices if each.availability == "free"]:
        return span(f"{named(free)} free", lines.FREE)
    if any(each.availability == "unknown" for each in devices):
        return span("none seen free")
    return span("none free") if len(devices) > 1 else EMPTY


def _tabs(state: ViewState) -> list[Line]:
    return [
        span(f" {tab + 1} {title} ", lines.SELECTED if tab == state.tab else lines.PLAIN)
        for tab, title in enumerate(state.tabs)
    ]


def _timeline(playback: PlaybackControls, width: int) -> Line:
    mode = f"{'▶' if playback.playing else 'paused'} {playback.speed}x"
    if playback.position >= playback.end:
        mode = "end"
    return lines.join(
        lines.fit(lines.labelled(" replay", mode, TITLE), _MODE_CELLS),
        span(local(playback.start, "%m-%d %H:%M "), DIM),
        _bar(playback, _bar_cells(width)),
        span(local(playback.end, " %m-%d %H:%M"), DIM),
    )


def _bar_cells(width: int) -> int:
    return max(width - _BAR_START - _STAMP_CELLS - 1, 2)


def _bar(playback: PlaybackControls, cells: int) -> Line:
    marks, cell_seconds = playback.marks, (playback.end - playback.start) / (cells - 1) or 1.0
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
