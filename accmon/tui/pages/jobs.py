"""Every job, running or finished, with its verdict, and totals by user."""

from accmon.accounts.totals import totals_by
from accmon.accounts.watch import Watch
from accmon.model.text import clean
from accmon.outputs import phrases
from accmon.outputs.columns import Column, JobRow, job_columns, total_columns
from accmon.outputs.tables import table
from accmon.tui import lines
from accmon.tui.graphs import sparkline
from accmon.tui.lines import BOLD, DIM, EMPTY, PLAIN, WARN, Line, span
from accmon.tui.page import Key, Navigator, Page, movement
from accmon.tui.pages.details import JobPage
from accmon.tui.table import Table

_TITLES = "JOB,KIND,USER,PROJECT,ON,DONE,LEFT,TIME,WATCHED,MEAN,PEAK,ACTIVE,PEAK MEM,ENERGY,VERDICT"
_GRAPH = "USE"
_MOST_NOTES = 3


def _identify(row: JobRow) -> tuple[str, str]:
    return row.host, row.account.job.id


def _words(row: JobRow) -> str:
    job = row.account.job
    return f"{row.host} {job.name} {job.kind} {job.user or ''} {job.project or ''} {row.verdict}"


def _style(row: JobRow, title: str) -> str:
    if not row.current:
        return lines.FADED if title == _GRAPH else DIM
    if title == _GRAPH:
        return lines.LOAD
    if title == "VERDICT":
        return lines.TONES[row.tone]
    if title == "JOB":
        return lines.BADGE if row.tone == "warn" else lines.ACCENT
    return PLAIN


class JobsPage(Page):
    search = ""

    def __init__(self, navigator: Navigator) -> None:
        super().__init__(navigator)
        self._table = Table(_identify, "", _style, _words)

    def _rows_of(self, watch: Watch) -> list[JobRow]:
        filters, ledger = self.state.preferences.filters, watch.ledger
        accounts = list(ledger.jobs.values())
        if any(filters):
            wanted = ledger.wanted_devices(filters)
            accounts = [account for account in accounts if account.passes(filters, wanted)]
        return [JobRow(each, watch.is_current(each), watch.host, ledger) for each in accounts]

    def draw(self, width: int, height: int) -> list[Line]:
        watches = self.state.shown_watches
        rows = [row for watch in watches for row in self._rows_of(watch)]
        # Until a column is chosen: running jobs in the order met, and then the last to finish.
        rows.sort(key=lambda row: 0 if row.current else 1e12 - row.account.last_seen)
        *columns, verdict = job_columns(_TITLES, rows, several_hosts=self.state.watch is None)
        cells = min(max(width // 8, 10), 40)
        graph = Column(
            _GRAPH, lambda row: row.account.mean_percent, lambda row: self._graph(row, cells), cells
        )
        self._table.update([*columns, graph, verdict], rows, self.search or "")
        below = self._notes(watches, width)
        below += self._totals(max(height // 3, height - len(below) - len(self._table.rows) - 1))
        drawn = self._table.draw(width, min(len(self._table.rows) + 1, height - len(below)))
        if not self._table.rows:
            drawn.append(span(" No job matches." if rows else " No job has been seen yet.", DIM))
        return drawn + below

    def _graph(self, row: JobRow, cells: int) -> str:
        watch = self.state.watches[row.host]
        # A finished job's graph stops where the job did, instead of scrolling away.
        end = watch.latest.timestamp if row.current and watch.latest else row.account.last_seen
        return sparkline(
            watch.history.columns(("job", row.account.job.id), end, self.state.window, cells), PLAIN
        )[0]

    def _notes(self, watches: list[Watch], width: int) -> list[Line]:
        snapshots = [watch.latest for watch in watches if watch.latest]
        texts = dict.fromkeys(
            note for snapshot in snapshots for note in phrases.host_notes(snapshot)
        )
        for row in self._table.rows:
            if row.current and (job := row.account.job).detail and clean(job.detail) not in texts:
                texts[clean(f"{job.name}: {job.detail}")] = None
        for watch in watches:
            if watch.latest and watch.latest.host.state != "ok":
                texts[clean(f"{watch.host}: {watch.latest.host.detail}")] = None
        shown = list(texts)[:_MOST_NOTES]
        notes = [line for text in shown for line in lines.wrapped(text, width - 2, WARN)[:3]]
        return [EMPTY, *lines.indented(notes)] if notes else []

    def _totals(self, room: int) -> list[Line]:
        totals = totals_by("user", (row.account for row in self._table.rows))
        if not totals or room < 3:
            return []
        header, *body = table(total_columns("user"), totals[: room - 2])
        return [EMPTY, *lines.indented([span(header, BOLD), *map(span, body)])]

    def position_text(self) -> str:
        return self._table.position_text()

    def keys(self) -> list[Key]:
        opening = Key(("enter",), self._open, "Enter open")
        return [*movement(self._table.move, self._table.height), opening, *self._table.keys()]

    def _open(self) -> None:
        if row := self._table.selected:
            self.navigator.open(JobPage(self.navigator, row))

    def click(self, x: int, y: int, double: bool) -> None:
        if y <= self._table.height and self._table.click(x, y) and double:
            self._open()
