"""The jobs, what is wrong around them, and totals by user."""

from textual.app import ComposeResult
from textual.geometry import Size

from accmon.accounts.totals import totals_by
from accmon.model.text import clean
from accmon.outputs import phrases
from accmon.outputs.columns import JobRow, job_title, total_columns
from accmon.outputs.tables import table
from accmon.tui.drawing import lines, notes
from accmon.tui.drawing.lines import BAD, BOLD, EMPTY, WARN, Line, span
from accmon.tui.screens.details import JobScreen
from accmon.tui.screens.lists import TablePage
from accmon.tui.state import State
from accmon.tui.widgets.job_table import JobTable
from accmon.tui.widgets.line_view import TextBlock

_MOST_NOTES = 3
_MOST_LINES_A_NOTE = 3


class JobsScreen(TablePage[JobRow]):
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
        below = self._notes(body.width)
        below += self._totals(max(body.height // 3, body.height - len(below) - table_lines))
        self._table.styles.max_height = table_lines
        self._below.show(below)

    def _notes(self, width: int) -> list[Line]:
        """The gravest first, and each only once."""
        bad, warnings = [], []
        for watch in self.state.shown_watches:
            if reason := notes.outage(watch):
                bad.append(reason)
            if watch.latest:
                host = "" if self.state.watch else clean(f"{watch.host}: ")
                bad += [host + text for text in notes.failures(watch.latest.devices)]
                warnings += phrases.host_notes(watch.latest)
        styles = dict.fromkeys(bad, BAD) | dict.fromkeys(warnings, WARN)
        for row in self._table.rows:
            job = row.account.job
            if row.current and job.detail and clean(job.detail) not in styles:
                styles[clean(f"{job.name}: {job.detail}")] = WARN
            for finding in row.standing_findings:
                styles[clean(f"{job_title(job)}: {finding.summary}")] = WARN
        drawn = []
        for text, style in list(styles.items())[:_MOST_NOTES]:
            drawn += lines.paragraph(text, width, style)[:_MOST_LINES_A_NOTE]
        return [EMPTY, *drawn] if drawn else []

    def _totals(self, room: int) -> list[Line]:
        totals = totals_by("user", (row.account for row in self._table.rows))
        if not totals or room < 3:
            return []
        titles, *rows = table(total_columns("user"), totals[: room - 2])
        return [EMPTY, *lines.indented([span(titles, BOLD), *map(span, rows)])]

    async def action_open(self) -> None:
        if row := self._table.selected:
            await self.app.push_screen(JobScreen(self.state, row))
