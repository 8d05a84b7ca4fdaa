"""The Jobs tab: every job with its verdict, what is wrong around them, and totals by user."""

from collections.abc import Hashable
from functools import partial
from itertools import islice

from accmon.accounts.hosts import HostState
from accmon.accounts.limit.wording import HEALTHY_LIMITS
from accmon.accounts.totals import totals_by
from accmon.model.outcome import outcome_of
from accmon.model.snapshot import Process
from accmon.model.text import clean
from accmon.output import lines, wording
from accmon.output.columns import JobRow, job_columns, told_apart, total_columns
from accmon.output.lines import ACCENT, ALERT, BAD, DIM, EMPTY, PLAIN, WARN, Line
from accmon.output.table import Column
from accmon.tui.column_config import JOB_GRAPH_TITLE, chosen, key_of
from accmon.tui.drawing import notes
from accmon.tui.drawing.device_text import has_failed
from accmon.tui.drawing.readings import small_table
from accmon.tui.drawing.row_list import RowList, matches
from accmon.tui.screens.details import JobScreen
from accmon.tui.screens.signal import processes_of_job
from accmon.tui.screens.table_page import SELECT_FIRST, TablePage
from accmon.tui.screens.why import ask_why
from accmon.tui.state import ViewState

_TITLES = (
    "JOB,KIND,USER,PROJECT,ON,DONE,LEFT,TIME,WATCHED,MEAN,PEAK,ACTIVE,PEAK MEM,ENERGY,LIMIT,VERDICT"
)
# In a narrow window, columns go from the end of these.
_WORTH_IN_A_LAB = (
    "user,limit,peak mem,on,mean,use,time,project,done,peak,energy,kind,left,active,watched"
)
_WORTH_TO_A_VOLUNTEER = (
    "project,done,left,mean,on,use,time,limit,peak mem,energy,user,peak,kind,active,watched"
)
# The latest failures of a day lead the list. More of them would hide what runs now.
_MOST_LEADING_FAILURES, _FAILURE_SECONDS = 5, 24 * 3600
# The verdict may be cut to a share of the width, within these, before a column goes.
_LEAST_VERDICT, _MOST_VERDICT = 22, 31
# The totals by user need a blank line, their titles and a row.
_LEAST_TOTALS = 3
_LIMIT_STYLES: dict[str | None, str] = {None: DIM, "unknown": DIM}
_LIMIT_STYLES |= dict.fromkeys(HEALTHY_LIMITS, PLAIN)


class JobsScreen(TablePage[JobRow]):
    def __init__(self, state: ViewState) -> None:
        self._table = _JobList(state)
        super().__init__(state, self._table)
        self._below: list[Line] = []

    def load(self, width: int, height: int) -> None:
        state, table = self.state, self._table
        table.load(self.search, width)
        counts = table.matching_count, table.total_count
        below = notes.filter_line(
            state.preferences.filters, self.search, state.only_user, jobs=counts
        )
        spare = height - table.whole_height - len(below) - 1 - _LEAST_TOTALS
        below += self._notes(width, max(spare, height // 5))
        below += self._totals(max(height // 3, height - len(below) - table.whole_height))
        table.height, self._below = max(min(table.whole_height, height - len(below)), 1), below

    def draw(self, width: int, height: int) -> list[Line]:
        return self._table.draw(width) + self._below

    def hints(self) -> dict[str, str]:
        row, hints = self._table.selected, super().hints()
        if row and row.account.job.state == "waiting":
            hints.setdefault("signal", "cancel")
        return hints

    async def open(self, row: JobRow) -> None:
        page = JobScreen(self.state, row.host, row.account.job.id, row.difference)
        await self.app.push_screen(page)

    async def action_why(self) -> None:
        if row := self._table.selected:
            await ask_why(self, row.host, row.account.job.id)
        else:
            self.say(SELECT_FIRST)

    def processes_of(self, row: JobRow) -> list[Process]:
        return processes_of_job(self.state.host_states[row.host].latest, row.account.job.id)

    def _notes(self, width: int, room: int) -> list[Line]:
        """The gravest first, and each only once."""
        bad, warnings = [], []
        for host_state in self.state.shown_hosts:
            if reason := notes.outage(host_state):
                bad.append(reason)
            if host_state.latest:
                host = "" if self.state.host_state else clean(f"{host_state.host}: ")
                bad += [host + text for text in notes.failures(host_state.latest.devices)]
                warnings += wording.host_notes(host_state.latest)
        styles = dict.fromkeys(bad, BAD) | dict.fromkeys(warnings, WARN)
        for row in self._table.leading_failures:
            if cause := row.account.job.detail:
                styles[clean(f"{row.title}: {outcome_of(row.account.job).words}: {cause}")] = BAD
        for row in self._table.rows:
            job = row.account.job
            if row.current and (text := wording.warning_of(job)) and clean(text) not in styles:
                styles[clean(f"{job.name}: {text}")] = WARN
            for finding in row.account.findings and row.standing_findings:
                styles[clean(f"{row.title}: {finding.summary}")] = WARN
        drawn = notes.fitted(wording.gravest_first(styles.items()), width, room)
        return [EMPTY, *drawn] if drawn else []

    def _totals(self, room: int) -> list[Line]:
        accounts = (row.account for row in self._table.rows)
        totals = totals_by("user", (each for each in accounts if each.job.state != "waiting"))
        if not totals or room < _LEAST_TOTALS:
            return []
        return small_table(total_columns("user"), totals[: room - 2])


class _JobList(RowList[JobRow]):
    def __init__(self, state: ViewState) -> None:
        super().__init__()
        self._state = state
        self.total_count = 0
        self.leading_failures: list[JobRow] = []

    def load(self, search: str, width: int) -> None:
        state = self._state
        rows = everything = [row for each in state.shown_hosts for row in self._rows_of(each)]
        self.total_count = sum(len(each.accounts.jobs) for each in state.shown_hosts)
        self.text_when_empty = (
            "No job matches." if self.total_count else "No job has been seen yet."
        )
        if user := state.only_user:
            rows = [row for row in rows if row.account.job.user == user]
        if search:
            rows = [row for row in rows if matches(search, _searched_text(row))]
        columns = chosen(self._columns_for(everything, width), state.preferences.view.job_columns)
        self.show(columns, self._in_usual_order(rows), everything)

    def _in_usual_order(self, rows: list[JobRow]) -> list[JobRow]:
        """Failures, jobs with findings, those that run, those that wait, and the last to end."""
        current = [row for row in rows if row.current]
        current.sort(key=lambda row: wording.queue_order(row.account.job))
        current.sort(key=lambda row: not (row.account.findings and row.standing_findings))
        ended = [row for row in rows if not row.current]
        ended.sort(key=lambda row: row.account.last_seen, reverse=True)
        since = (self._state.now or 0) - _FAILURE_SECONDS
        failures = (row for row in ended if row.has_failed and row.account.last_seen > since)
        self.leading_failures = list(islice(failures, _MOST_LEADING_FAILURES))
        leading = set(map(id, self.leading_failures))
        return self.leading_failures + current + [row for row in ended if id(row) not in leading]

    def identify(self, row: JobRow) -> Hashable:
        return row.host, row.account.job.id

    def _rows_of(self, host_state: HostState) -> list[JobRow]:
        filters, accounts = self._state.preferences.filters, host_state.accounts
        jobs = list(accounts.jobs.values())
        if any(filters):
            wanted = accounts.wanted_devices(filters)
            jobs = [account for account in jobs if account.passes(filters, wanted)]
        host, is_current = host_state.host, host_state.is_current
        limits = {job.id: job.limit for job in host_state.latest.jobs} if host_state.latest else {}
        return told_apart(
            [JobRow(e, is_current(e), host, accounts, limit_now=limits.get(e.job.id)) for e in jobs]
        )

    def _columns_for(self, rows: list[JobRow], width: int) -> dict[str, Column[JobRow]]:
        *others, verdict = job_columns(_TITLES, rows, several_hosts=self._state.host_state is None)
        cells = min(max(width // 8, 10), 40)
        graph: Column[JobRow] = Column(
            JOB_GRAPH_TITLE,
            lambda row: row.account.mean_percent,
            partial(self._graph, cells),
            cells,
        )
        verdict = verdict._replace(width=min(max(width // 4, _LEAST_VERDICT), _MOST_VERDICT))
        columns = {key_of(each.title): each for each in (*others, graph, verdict)}
        spare = _spare_by_key(rows)
        return {
            key: each._replace(spare=spare.get(key, 0), style=partial(self._style, key))
            for key, each in columns.items()
        }

    def _graph(self, cells: int, row: JobRow) -> str:
        graphs = self._state.graphs_of_job(row)
        return graphs.sparkline(("job", row.account.job.id), cells, PLAIN)[0]

    def _style(self, key: str, row: JobRow) -> str:
        if key == "use":
            return lines.UTIL if row.current else lines.FADED
        if not row.current:
            return BAD if key in ("job", "verdict") and row.has_failed else DIM
        if key == "limit":
            return _LIMIT_STYLES.get(row.limit, WARN)
        if key == "verdict":
            return lines.TONES[row.tone]
        if key == "job":
            return WARN if row.tone == "warn" else ACCENT
        return ALERT if key == "on" and self._is_on_failed_device(row) else PLAIN

    def _is_on_failed_device(self, row: JobRow) -> bool:
        latest = self._state.host_states[row.host].latest
        devices = latest.devices if latest else ()
        return any(has_failed(each) for each in devices if each.id in row.account.devices)


def _searched_text(row: JobRow) -> str:
    job = row.account.job
    words = row.host, job.name, job.application, job.kind, job.user, job.project, job.state
    return " ".join(filter(None, (*words, row.verdict, job.command, row.account.command)))


def _spare_by_key(rows: list[JobRow]) -> dict[str, int]:
    """What tells these jobs apart stays longest."""
    jobs = [row.account.job for row in rows]
    tasks = sum(job.progress_percent is not None for job in jobs if job.project is not None)
    is_volunteer = tasks > 0 and 2 * tasks >= sum(bool(row.account.peak_percent) for row in rows)
    order = (_WORTH_TO_A_VOLUNTEER if is_volunteer else _WORTH_IN_A_LAB).split(",")
    if len({job.user for job in jobs}) < 2:
        order.append(order.pop(order.index("user")))
    return {key: position for position, key in enumerate(order, 1)}
