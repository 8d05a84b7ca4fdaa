"""The pages that are only text: the doctor, events, the topology, findings and the help."""

from collections.abc import Iterator
from itertools import chain, zip_longest
from typing import ClassVar

from textual.binding import BindingType
from textual.events import ScreenResume

from accmon.accounts.hosts import HostState
from accmon.accounts.namesakes import job_differences
from accmon.doctor import layout
from accmon.doctor.report import DoctorReport, Entry
from accmon.formatting.text import fit
from accmon.model.snapshot import FINDING_KINDS
from accmon.model.text import clean
from accmon.model.times import local
from accmon.output import lines, topology, wording
from accmon.output.lines import BAD, BOLD, DIM, EMPTY, GOOD, PLAIN, TITLE, WARN, Line, span
from accmon.output.wording import Note
from accmon.tui.drawing import notes
from accmon.tui.screens.base import DocumentPage, bind
from accmon.tui.state import ViewState

_WIDEST_PROSE = 120

_STATUS_STYLES = {
    "fail": lines.ALERT,
    "warn": WARN,
    "note": lines.ACCENT,
    "skip": DIM,
    "pass": GOOD,
}
_ANSWER_STYLES = {True: GOOD, False: BAD, None: BOLD}
_POLL_SECONDS = 0.2

_EVENT_STYLES = {"xid": BAD, "state": BAD, "gap": DIM, "device_free": GOOD}
_EVENT_STYLES |= dict.fromkeys(("throttle", "hot", *FINDING_KINDS), WARN)
# By the first two letters of a word in the topology's matrix.
_LINK_STYLES = {"NV": GOOD, "GP": BOLD, "X": DIM, "SY": WARN}
_MOST_EVENTS = 500

_EVERYWHERE = (
    ("Tab, 1 to 5", "switch tabs"),
    ("w, W", "widen or narrow the graphs: 1m, 10m, 1h, 6h, 1d"),
    ("f", "read every finding and fault in full"),
    ("Esc", "clear the filter, the tags or the selection; go back"),
    ("q", "go back from a page or host, or quit; Ctrl-C quits"),
)
_PAUSE = ("p", "pause and release the driver, so a GPU can be reset")
_TABLES = (
    ("Up, Down", "select; PgUp, PgDn, Home and End go further"),
    ("Enter", "open the selected device, process, job or host"),
    ("y", "why is the selected job slow? Watches it for 10 s"),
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
    ("k", "signal the selection, or cancel a waiting run; asks first"),
    ("K", "signal the process's whole job; asks first"),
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
    ("busy, held", "a job is using it; a job holds its memory, but is idle"),
    ("reserved", "it is kept for a job that is not on it yet"),
    ("comp, bw", "how much of its compute and memory bandwidth is used"),
    ("unusable", "no job can start on it; the Doctor tab says why"),
    ("! starved", "a finding; f shows its evidence and advice"),
    ("▆ ░ ┊", "in a graph: the mean; the peak; a brief spike"),
    ("▆█▆", "memory is drawn at its peak, and yellow from 95% full"),
    ("– ~", "unknown, like a gap in a graph; an estimate"),
    ("(GPU 0)", "assigned to the job, which has not been seen on it"),
)
_KEY_CELLS, _SECTION_CELLS = 15, 72


class DoctorScreen(DocumentPage):
    """Whether a job can start, and then what each check found."""

    BINDINGS: ClassVar[list[BindingType]] = [
        bind("t", "try_start", "t try CUDA"),
        bind("enter", "toggle_passes", "Enter passes"),
    ]

    def __init__(self, state: ViewState) -> None:
        super().__init__(state)
        self._shows_passes = False

    def on_mount(self) -> None:
        self.set_interval(_POLL_SECONDS, self._follow_checks)

    def on_screen_resume(self, event: ScreenResume) -> None:
        self.state.doctor.is_in_view = self.state.is_local

    def on_screen_suspend(self) -> None:
        self.state.doctor.is_in_view = False

    def _follow_checks(self) -> None:
        """The next snapshot may be an hour off."""
        if self.is_current and self.state.doctor.is_busy and self.state.host_state:
            self.state.doctor.update(self.state.host_state)
            self.reload()

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        if action == "try_start":
            return self.state.is_local
        if action == "toggle_passes":
            return self.state.host_state is not None
        return super().check_action(action, parameters)

    def action_try_start(self) -> None:
        if self.state.paused:
            self.say("Resume first: while paused, accmon does not touch the driver.")
        elif self.state.host_state:
            self.state.doctor.start_trying(self.state.host_state)
            self.reload()

    def action_toggle_passes(self) -> None:
        self._shows_passes = not self._shows_passes
        self.reload()

    def content(self, width: int, height: int) -> list[Line]:
        width, host_state = min(width - 2, _WIDEST_PROSE), self.state.host_state
        if host_state is None:
            drawn = self._alarms_of_all_hosts(width)
        elif report := self.state.doctor.of(host_state):
            drawn = self._whole(report, width)
        else:
            drawn = [span("Nothing has been checked yet.", DIM)]
        if not self.state.is_local:
            note = "CUDA, the bus and the kernel log are checked only by `accmon doctor`."
            drawn += [EMPTY, *lines.wrapped(note, width, DIM)]
        return [EMPTY, *lines.indented(drawn)]

    def _whole(self, report: DoctorReport, width: int) -> list[Line]:
        answer, doctor = report.answer, self.state.doctor
        # A machine that is well, and only in use, is nothing to be alarmed by.
        is_only_busy = answer.can_start is False and not report.alarms
        style = _ANSWER_STYLES[None if is_only_busy else answer.can_start]
        drawn = lines.wrapped(layout.answer_text(answer), width, style)
        if doctor.is_trying:
            drawn.append(span("Trying…", DIM))
        elif doctor.tried_at is not None:
            drawn.append(span(f"Tried at {local(doctor.tried_at)}.", DIM))
        elif self.state.is_local:
            drawn += lines.wrapped("Press t to try. That wakes a GPU that is asleep.", width, DIM)
        entries = list(report.checks)
        if not self._shows_passes:
            entries = layout.folded(entries, (), "Enter shows them")
        return [*drawn, EMPTY, *(line for entry in entries for line in _entry(entry, width))]

    def _alarms_of_all_hosts(self, width: int) -> list[Line]:
        drawn: list[Line] = []
        for host_state in self.state.shown_hosts:
            report = self.state.doctor.of(host_state)
            if report and report.alarms:
                drawn.append(span(clean(host_state.host), TITLE))
                drawn += [line for e in report.checks if e.is_alarm for line in _entry(e, width)]
        has_data = any(host_state.last_good for host_state in self.state.shown_hosts)
        text = "No problems found." if has_data else "Nothing has been checked yet."
        return drawn or [span(text, DIM)]


def _entry(entry: Entry, width: int) -> list[Line]:
    label_style = _STATUS_STYLES[entry.status]
    style = DIM if entry.status == "skip" else PLAIN
    drawn = [
        lines.join(span(text[: layout.INDENT], label_style), span(text[layout.INDENT :], style))
        for text in layout.lines_of(entry, width, cut_words=True)
    ]
    return [*drawn, EMPTY] if entry.is_alarm else drawn


class EventsScreen(DocumentPage):
    def content(self, width: int, height: int) -> list[Line]:
        events = [e for each in self.state.shown_hosts for e in (*each.events, *each.job_ends)]
        events.sort(key=lambda event: event.time, reverse=True)
        drawn: list[Line] = []
        for event in events[:_MOST_EVENTS]:
            host = EMPTY if self.state.host_state else span(clean(event.host), TITLE)
            lead = lines.join(lines.apart((span(local(event.time), DIM), host)), lines.GAP)
            style = BAD if notes.is_failure(event) else _EVENT_STYLES.get(event.kind, PLAIN)
            text = lines.wrapped(clean(event.text), max(width - 2 - lines.width(lead), 20), style)
            drawn += lines.hanging(lead, text)
        quiet = "Nothing has happened since accmon started watching."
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
        drawn = lines.wrapped(topology.in_words(snapshot), min(width - 2, _WIDEST_PROSE), BOLD)
        if linked:
            titles, *rows = topology.matrix(linked)
            drawn += [EMPTY, span(titles, BOLD), *map(_matrix_row, rows), EMPTY]
            drawn += [span(each, DIM) for each in topology.legend(linked)]
        return [EMPTY, *troubles, *lines.indented(drawn)]


def _matrix_row(text: str) -> Line:
    styles = (_LINK_STYLES.get(word[:2], PLAIN) * len(word) for word in text.split(" "))
    return text, PLAIN.join(styles)


class FindingsScreen(DocumentPage):
    """Every finding and fault in full, for when a page has room only for their starts."""

    IS_TAB = False

    def content(self, width: int, height: int) -> list[Line]:
        drawn: list[Line] = []
        for host_state in self.state.shown_hosts:
            found = wording.gravest_first(_notes_of(host_state))
            if found and not self.state.host_state:
                drawn += [EMPTY, span(f" {clean(host_state.host)}", TITLE)]
            for text, style in found:
                drawn += [EMPTY, *lines.paragraph(text, min(width, _WIDEST_PROSE), style)]
        nothing = "No findings or faults. The Doctor tab checks the setup."
        return drawn or [EMPTY, *lines.paragraph(nothing, width, DIM)]


def _notes_of(host_state: HostState) -> Iterator[Note]:
    if reason := notes.outage(host_state):
        yield reason, BAD
    if (latest := host_state.latest) is None:
        return
    yield from wording.notes_of_all(latest.devices)
    yield from notes.of_failed_jobs(host_state, latest.timestamp)
    jobs = [job for job in latest.jobs if job.findings or wording.warning_of(job)]
    told = job_differences(latest) if jobs else {}
    for job in jobs:
        whose = (
            f"{job.user or ''} {wording.job_title_with_name(job, told.get(job.id, ''))}".lstrip()
        )
        for text in filter(None, (wording.warning_of(job), *(e.summary for e in job.findings))):
            yield clean(f"{whose}: {text}"), WARN
    yield from ((text, WARN) for text in wording.host_notes(latest))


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


def _section(title: str, keys: tuple[tuple[str, str], ...]) -> list[Line]:
    rows = (lines.join(span(fit(f"  {key}", _KEY_CELLS), TITLE), span(text)) for key, text in keys)
    return [EMPTY, span(title, BOLD), *rows]
