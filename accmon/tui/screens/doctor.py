"""The Doctor tab: whether a job can start, and then what each check found."""

from typing import ClassVar

from textual import events
from textual.binding import BindingType

from accmon.doctor import layout
from accmon.doctor.report import DoctorReport, Entry
from accmon.model.text import clean
from accmon.model.times import local
from accmon.tui.drawing import lines
from accmon.tui.drawing.lines import BAD, BOLD, DIM, EMPTY, GOOD, PLAIN, TITLE, WARN, Line, span
from accmon.tui.screens.base import bind
from accmon.tui.screens.documents import WIDEST_PROSE, DocumentPage
from accmon.tui.state import State

_STATUS_STYLES = {
    "fail": lines.ALERT,
    "warn": WARN,
    "note": lines.ACCENT,
    "skip": DIM,
    "pass": GOOD,
}
_ANSWER_STYLES = {True: GOOD, False: BAD, None: BOLD}
_POLL_SECONDS = 0.2


class DoctorScreen(DocumentPage):
    BINDINGS: ClassVar[list[BindingType]] = [
        bind("t", "try_start", "t try CUDA"),
        bind("enter", "toggle_passes", "Enter passes"),
    ]

    def __init__(self, state: State) -> None:
        super().__init__(state)
        self._shows_passes = False

    def on_mount(self) -> None:
        self.set_interval(_POLL_SECONDS, self._follow_checks)

    def on_screen_resume(self, event: events.ScreenResume) -> None:
        self.state.reports.is_in_view = self.state.is_local

    def on_screen_suspend(self) -> None:
        self.state.reports.is_in_view = False

    def _follow_checks(self) -> None:
        """The next snapshot may be an hour off."""
        if self.is_current and self.state.reports.is_busy and self.state.host_state:
            self.state.reports.update(self.state.host_state)
            self.reload()

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        if action == "try_start":
            return self.state.is_local
        if action == "toggle_passes":
            return self.state.host_state is not None
        return super().check_action(action, parameters)

    def action_try_start(self) -> None:
        if self.state.paused:
            self.say("Resume first: while paused, accmon keeps away from the driver.")
        elif self.state.host_state:
            self.state.reports.start_trying(self.state.host_state)
            self.reload()

    def action_toggle_passes(self) -> None:
        self._shows_passes = not self._shows_passes
        self.reload()

    def content(self, width: int, height: int) -> list[Line]:
        width, host_state = min(width - 2, WIDEST_PROSE), self.state.host_state
        if host_state is None:
            drawn = self._alarms_of_all_hosts(width)
        elif report := self.state.reports.of(host_state):
            drawn = self._whole(report, width)
        else:
            drawn = [span("Nothing has been checked yet.", DIM)]
        if not self.state.is_local:
            note = "CUDA, the bus and the kernel log are checked only by `accmon doctor`."
            drawn += [EMPTY, *lines.wrapped(note, width, DIM)]
        return [EMPTY, *lines.indented(drawn)]

    def _whole(self, report: DoctorReport, width: int) -> list[Line]:
        answer, reports = report.answer, self.state.reports
        # A machine that is well, and only in use, is nothing to be alarmed by.
        is_only_busy = answer.can_start is False and not report.alarms
        style = _ANSWER_STYLES[None if is_only_busy else answer.can_start]
        drawn = lines.wrapped(layout.answer_text(answer), width, style)
        if reports.is_trying:
            drawn.append(span("Trying…", DIM))
        elif reports.tried_at is not None:
            drawn.append(span(f"Tried at {local(reports.tried_at)}.", DIM))
        elif self.state.is_local:
            drawn += lines.wrapped("Press t to try. That wakes a GPU that is asleep.", width, DIM)
        entries = list(report.checks)
        if not self._shows_passes:
            entries = layout.folded(entries, (), "Enter shows them")
        return [*drawn, EMPTY, *(line for entry in entries for line in _entry(entry, width))]

    def _alarms_of_all_hosts(self, width: int) -> list[Line]:
        drawn: list[Line] = []
        for host_state in self.state.shown_watches:
            report = self.state.reports.of(host_state)
            if report and report.alarms:
                drawn.append(span(clean(host_state.host), TITLE))
                drawn += [line for e in report.checks if e.is_alarm for line in _entry(e, width)]
        has_data = any(host_state.last_good for host_state in self.state.shown_watches)
        text = "Nothing has been found wrong." if has_data else "Nothing has been checked yet."
        return drawn or [span(text, DIM)]


def _entry(entry: Entry, width: int) -> list[Line]:
    label_style = _STATUS_STYLES[entry.status]
    style = DIM if entry.status == "skip" else PLAIN
    drawn = [
        lines.join(span(text[: layout.INDENT], label_style), span(text[layout.INDENT :], style))
        for text in layout.lines_of(entry, width, cut_words=True)
    ]
    return [*drawn, EMPTY] if entry.is_alarm else drawn
