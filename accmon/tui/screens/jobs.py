"""The jobs, what is wrong around them, and totals by user."""

from textual.app import ComposeResult
from textual.geometry import Size

from accmon.accounts.totals import totals_by
from accmon.model.snapshot import Process
from accmon.model.text import clean
from accmon.output import phrases
from accmon.output.job_columns import JobRow, total_columns
from accmon.output.tables import table
from accmon.tui.drawing import lines, notes
from accmon.tui.drawing.lines import BAD, BOLD, EMPTY, WARN, Line, span
from accmon.tui.screens.job import JobScreen
from accmon.tui.screens.lists import SELECT_FIRST
from accmon.tui.screens.work import WorkPage
from accmon.tui.signals import processes_of_job
from accmon.tui.state import State
from accmon.tui.widgets.job_table import JobTable
from accmon.tui.widgets.line_view import TextBlock

# The totals by user need a blank line, their titles and a row.
_LEAST_TOTALS = 3


class JobsScreen(WorkPage[JobRow]):
    def __init__(self, state: State) -> None:
        self._table = JobTable(state)
        super().__init__(state, self._table)
        self._below = TextBlock(state)

    def compose_body(self) -> ComposeResult:
        yield self._table
        yield self._below

    def load(self, body: Size) -> None:
        self._table.show_jobs(self.search, body.width)
        table_lines = 1 + max(len(self._table.rows), 1)
        below = self.filter_line(jobs=(self._table.matching_count, self._table.total_count))
        spare = body.height - table_lines - len(below) - 1 - _LEAST_TOTALS
        below += self._notes(body.width, max(spare, body.height // 5))
        below += self._totals(max(body.height // 3, body.height - len(below) - table_lines))
        self._table.styles.max_height = table_lines
        self._below.show(below)

    def _notes(self, width: int, room: int) -> list[Line]:
        """The gravest first, and each only once."""
        bad, warnings = [], []
        for host_state in self.state.shown_watches:
            if reason := notes.outage(host_state):
                bad.append(reason)
            if host_state.latest:
                host = "" if self.state.host_state else clean(f"{host_state.host}: ")
                bad += [host + text for text in notes.failures(host_state.latest.devices)]
                warnings += phrases.host_notes(host_state.latest)
        styles = dict.fromkeys(bad, BAD) | dict.fromkeys(warnings, WARN)
        for row in self._table.rows:
            job = row.account.job
            if row.current and job.detail and clean(job.detail) not in styles:
                styles[clean(f"{job.name}: {job.detail}")] = WARN
            for finding in row.account.findings and row.standing_findings:
                styles[clean(f"{row.title}: {finding.summary}")] = WARN
        drawn = notes.fitted(list(styles.items()), width, room)
        return [EMPTY, *drawn] if drawn else []

    def _totals(self, room: int) -> list[Line]:
        totals = totals_by("user", (row.account for row in self._table.rows))
        if not totals or room < _LEAST_TOTALS:
            return []
        titles, *rows = table(total_columns("user"), totals[: room - 2])
        return [EMPTY, *lines.indented([span(titles, BOLD), *map(span, rows)])]

    async def action_open(self) -> None:
        if row := self._table.selected:
            await self.app.push_screen(JobScreen(self.state, row))
        else:
            self.say(SELECT_FIRST)

    def processes_of(self, row: JobRow) -> list[Process]:
        return processes_of_job(self.state.host_states[row.host].latest, row.account.job.id)
