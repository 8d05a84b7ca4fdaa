"""The top line: which machine this is, and how it is doing."""

from accmon.doctor.findings import alarms
from accmon.formatting.text import plural
from accmon.model.text import clean
from accmon.model.times import local
from accmon.outputs import phrases
from accmon.tui import lines
from accmon.tui.lines import ALERT, BADGE, BOLD, DIM, EMPTY, TITLE, Line, span
from accmon.tui.state import State


def header(state: State, width: int) -> Line:
    watch, watches, now = state.watch, state.shown_watches, state.now
    snapshot = watch.latest if watch else None
    simulated = any(each.latest and each.latest.simulated for each in watches)
    problems = sum(alarms(state.findings(each)) for each in watches)
    name = clean(watch.host) if watch else plural(len(watches), "host") * state.has_many_hosts
    left = [
        span(" accmon", TITLE),
        span(f" {phrases.SIMULATED} ", BADGE) if simulated else EMPTY,
        span(" PAUSED ", BADGE) if state.paused else EMPTY,
        span(name, BOLD),
        span(plural(problems, "problem"), ALERT) if problems else EMPTY,
    ]
    pattern = "%Y-%m-%d %H:%M:%S " if state.playback else "%H:%M:%S "
    clock = span(local(now, pattern), DIM) if now else EMPTY
    versions, loads = [], []
    if snapshot and snapshot.host.state == "ok":
        versions = [lines.labelled(*pair) for pair in phrases.versions(snapshot)]
        loads = [lines.labelled(*pair) for pair in phrases.host_load(snapshot.host)]
    # A narrow window loses the host's figures from the last, and then the versions.
    while lines.width(lines.apart([*left, *versions, *loads, clock])) > width and (
        loads or versions
    ):
        (loads if len(loads) > 1 or not versions else versions).pop()
    return lines.spread(lines.apart(left + versions), lines.apart([*loads, clock]), width)
