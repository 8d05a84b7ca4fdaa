"""Every job, running or finished, with its verdict."""

from collections.abc import Hashable
from operator import attrgetter

from accmon.accounts.hosts import HostState
from accmon.output.columns import Column
from accmon.output.job_columns import JobRow, job_columns, told_apart
from accmon.tui.choices import JOB_GRAPH_TITLE, chosen
from accmon.tui.drawing import lines
from accmon.tui.drawing.graphs import Graphs
from accmon.tui.drawing.lines import ACCENT, ALERT, DIM, PLAIN, WARN
from accmon.tui.drawing.notes import has_failed
from accmon.tui.state import State
from accmon.tui.widgets.scrolling import matches
from accmon.tui.widgets.table import Table

_TITLES = "JOB,KIND,USER,PROJECT,ON,DONE,LEFT,TIME,WATCHED,MEAN,PEAK,ACTIVE,PEAK MEM,ENERGY,VERDICT"
# In a narrow window, columns go from the end of these.
_WORTH_IN_A_LAB = "USER,PEAK MEM,ON,MEAN,USE,TIME,PROJECT,DONE,PEAK,ENERGY,KIND,LEFT,ACTIVE,WATCHED"
_WORTH_TO_A_VOLUNTEER = (
    "PROJECT,DONE,LEFT,MEAN,ON,USE,TIME,PEAK MEM,ENERGY,USER,PEAK,KIND,ACTIVE,WATCHED"
)
# The verdict may be cut to a share of the width, within these, before a column goes.
_VERDICT_CELLS = 22, 31
_naming = attrgetter("job.kind", "job.name", "job.user", "command")


def _searched_text(row: JobRow) -> str:
    job = row.account.job
    words = row.host, job.name, job.application, job.kind, job.user, job.project, row.verdict
    return " ".join(filter(None, (*words, row.account.command)))


def _by_worth(columns: list[Column[JobRow]], rows: list[JobRow]) -> list[Column[JobRow]]:
    """With `spare` set so that what tells these jobs apart stays longest."""
    jobs = [row.account.job for row in rows]
    tasks = sum(job.progress_percent is not None for job in jobs if job.project is not None)
    is_volunteer = tasks > 0 and 2 * tasks >= sum(bool(row.account.peak_percent) for row in rows)
    order = (_WORTH_TO_A_VOLUNTEER if is_volunteer else _WORTH_IN_A_LAB).split(",")
    if len({job.user for job in jobs}) < 2:
        order.append(order.pop(order.index("USER")))
    return [
        each._replace(spare=order.index(each.title) + 1) if each.title in order else each
        for each in columns
    ]


class JobTable(Table[JobRow]):
    def __init__(self, state: State) -> None:
        super().__init__(state)
        # By host: its rows, and what they were made from. Making a cluster's 8,000 anew each time
        # sets off the garbage collector's full pass, which holds a key up for 130 ms.
        self._rows_by_host: dict[str, tuple[object, list[JobRow]]] = {}

    def _rows_of(self, host_state: HostState) -> list[JobRow]:
        filters, accounts = self.state.preferences.filters, host_state.accounts
        jobs = list(accounts.jobs.values())
        if any(filters):
            wanted = accounts.wanted_devices(filters)
            jobs = [account for account in jobs if account.passes(filters, wanted)]
        current = list(map(host_state.is_current, jobs))
        facts = accounts, list(map(id, jobs)), current, list(map(_naming, jobs))
        made_from, rows = self._rows_by_host.get(host_state.host, (None, []))
        if facts != made_from:
            pairs = zip(jobs, current, strict=True)
            rows = told_apart([JobRow(*each, host_state.host, accounts) for each in pairs])
            self._rows_by_host[host_state.host] = facts, rows
        return rows

    def show_jobs(self, search: str, width: int) -> None:
        rows = everything = [
            row for host_state in self.state.shown_watches for row in self._rows_of(host_state)
        ]
        self.text_when_empty = (
            "No job matches." if self.total_count else "No job has been seen yet."
        )
        *columns, verdict = job_columns(_TITLES, rows, several_hosts=self.state.host_state is None)
        cells = min(max(width // 8, 10), 40)
        graph: Column[JobRow] = Column(
            JOB_GRAPH_TITLE,
            lambda row: row.account.mean_percent,
            lambda row: self._graph(row, cells),
            cells,
        )
        least, most = _VERDICT_CELLS
        verdict = verdict._replace(width=min(max(width // 4, least), most))
        columns = _by_worth([*columns, graph, verdict], rows)
        if user := self.state.only_user:
            rows = [row for row in rows if row.account.job.user == user]
        if search:
            rows = [row for row in rows if matches(search, _searched_text(row))]
        # Until a column is chosen: jobs with findings, the other running ones in the order met,
        # and then the last to finish.
        running = [row for row in rows if row.current]
        running.sort(key=lambda row: not (row.account.findings and row.standing_findings))
        others = [row for row in rows if not row.current]
        others.sort(key=lambda row: row.account.last_seen, reverse=True)
        titles = self.state.preferences.view.job_columns
        self.show(chosen(columns, titles), running + others, everything)

    @property
    def total_count(self) -> int:
        return sum(len(host_state.accounts.jobs) for host_state in self.state.shown_watches)

    def _graph(self, row: JobRow, cells: int) -> str:
        host_state = self.state.host_states[row.host]
        # A finished job's graph stops where the job did, instead of scrolling away.
        end = (
            host_state.latest.timestamp
            if row.current and host_state.latest
            else row.account.last_seen
        )
        graphs = Graphs(host_state.history, end, self.state.window)
        text, _ = graphs.sparkline(("job", row.account.job.id), cells, PLAIN)
        return text

    def _is_on_failed_device(self, row: JobRow) -> bool:
        latest = self.state.host_states[row.host].latest
        devices = latest.devices if latest else ()
        return any(has_failed(each) for each in devices if each.id in row.account.devices)

    def identify(self, row: JobRow) -> Hashable:
        return row.host, row.account.job.id

    def style_of(self, row: JobRow, column: Column[JobRow]) -> str:
        if column.title == JOB_GRAPH_TITLE:
            return lines.LOAD if row.current else lines.FADED
        if not row.current:
            return DIM
        if column.title == "VERDICT":
            return lines.TONES[row.tone]
        if column.title == "JOB":
            return WARN if row.tone == "warn" else ACCENT
        if column.title == "ON" and self._is_on_failed_device(row):
            return ALERT
        return PLAIN
