"""Every job, running or finished, with its verdict."""

from collections.abc import Hashable

from accmon.accounts.watch import Watch
from accmon.outputs.columns import Column, JobRow, job_columns
from accmon.tui.drawing import lines
from accmon.tui.drawing.graphs import Graphs
from accmon.tui.drawing.lines import ACCENT, ALERT, BADGE, DIM, PLAIN
from accmon.tui.drawing.notes import has_failed
from accmon.tui.widgets.scrolling import matches
from accmon.tui.widgets.table import Table

_TITLES = "JOB,KIND,USER,PROJECT,ON,DONE,LEFT,TIME,WATCHED,MEAN,PEAK,ACTIVE,PEAK MEM,ENERGY,VERDICT"
_GRAPH_TITLE = "USE"


def _searched_text(row: JobRow) -> str:
    job = row.account.job
    words = row.host, job.name, job.application, job.kind, job.user, job.project, row.verdict
    return " ".join(filter(None, words))


class JobTable(Table[JobRow]):
    def _rows_of(self, watch: Watch) -> list[JobRow]:
        filters, ledger = self.state.preferences.filters, watch.ledger
        accounts = list(ledger.jobs.values())
        if any(filters):
            wanted = ledger.wanted_devices(filters)
            accounts = [account for account in accounts if account.passes(filters, wanted)]
        return [JobRow(each, watch.is_current(each), watch.host, ledger) for each in accounts]

    def show_jobs(self, search: str, width: int) -> None:
        rows = [row for watch in self.state.shown_watches for row in self._rows_of(watch)]
        self.text_when_empty = "No job matches." if rows else "No job has been seen yet."
        *columns, verdict = job_columns(_TITLES, rows, several_hosts=self.state.watch is None)
        cells = min(max(width // 8, 10), 40)
        graph: Column[JobRow] = Column(
            _GRAPH_TITLE,
            lambda row: row.account.mean_percent,
            lambda row: self._graph(row, cells),
            cells,
        )
        if search:
            rows = [row for row in rows if matches(search, _searched_text(row))]
        # Until a column is chosen: running jobs in the order met, and then the last to finish.
        running = [row for row in rows if row.current]
        others = [row for row in rows if not row.current]
        others.sort(key=lambda row: row.account.last_seen, reverse=True)
        self.show([*columns, graph, verdict], running + others)

    def _graph(self, row: JobRow, cells: int) -> str:
        watch = self.state.watches[row.host]
        # A finished job's graph stops where the job did, instead of scrolling away.
        end = watch.latest.timestamp if row.current and watch.latest else row.account.last_seen
        graphs = Graphs(watch.history, end, self.state.window)
        text, _ = graphs.sparkline(("job", row.account.job.id), cells, PLAIN)
        return text

    def _is_on_failed_device(self, row: JobRow) -> bool:
        latest = self.state.watches[row.host].latest
        devices = latest.devices if latest else ()
        return any(has_failed(each) for each in devices if each.id in row.account.devices)

    def identify(self, row: JobRow) -> Hashable:
        return row.host, row.account.job.id

    def style_of(self, row: JobRow, column: Column[JobRow]) -> str:
        if column.title == _GRAPH_TITLE:
            return lines.LOAD if row.current else lines.FADED
        if not row.current:
            return DIM
        if column.title == "VERDICT":
            return lines.TONES[row.tone]
        if column.title == "JOB":
            return BADGE if row.tone == "warn" else ACCENT
        if column.title == "ON" and self._is_on_failed_device(row):
            return ALERT
        return PLAIN
