"""The overview of many hosts, with their totals."""

from textual.app import ComposeResult
from textual.geometry import Size

from accmon.formatting import units
from accmon.formatting.text import plural
from accmon.model.text import clean
from accmon.tui.drawing import lines
from accmon.tui.drawing.lines import EMPTY, GOOD, PLAIN, WARN, Line, span
from accmon.tui.screens.lists import ListPage
from accmon.tui.state import State
from accmon.tui.widgets.host_list import HostList, HostRow, host_row, users_text, why_no_devices
from accmon.tui.widgets.line_view import TextBlock


class HostsScreen(ListPage[HostRow]):
    HAS_GRAPHS = False

    def __init__(self, state: State) -> None:
        self._hosts = HostList(state)
        super().__init__(state, self._hosts)
        self._totals = TextBlock(state)
        self._explanation = TextBlock(state)

    def compose_body(self) -> ComposeResult:
        yield self._hosts
        yield self._totals
        yield self._explanation

    def load(self, body: Size) -> None:
        snapshots = [(each, self.state.snapshot_of(each)) for each in self.state.watches.values()]
        rows = [host_row(watch, snapshot) for watch, snapshot in snapshots]
        up = [each for _, each in snapshots if each and each.host.state == "ok"]
        jobs = sum(1 for each in up for job in each.jobs if job.state != "finished")
        self._hosts.show_hosts(rows, self.search)
        self._hosts.styles.max_height = 1 + len(self._hosts.rows)
        self._totals.show([EMPTY, *_totals(rows, len(up), jobs)])
        self._explain_selection()

    def remarks(self) -> list[Line]:
        latest = (each.latest for each in self.state.watches.values() if each.latest)
        interval = max((each.interval_seconds for each in latest), default=0)
        pace = [lines.labelled("every", units.duration(interval))] if interval > 1 else []
        return pace + super().remarks()

    def move(self, rows: int) -> None:
        super().move(rows)
        self._explain_selection()

    def _explain_selection(self) -> None:
        """A host's line has no room for the whole cause and the fix."""
        row, drawn = self._hosts.selected, []
        if row and row.watch.latest and not row.devices:
            reason, _ = why_no_devices(row.watch)
            text = f"{clean(row.watch.host)}: {reason}"
            drawn = [EMPTY, *lines.paragraph(text, self.body_size.width, WARN)]
        self._explanation.show(drawn[: self.body_size.height // 2])

    async def action_open(self) -> None:
        if row := self._hosts.selected:
            await self.app.run_action(("", "open_host", (row.watch.host,)))


def _totals(rows: list[HostRow], hosts_up: int, jobs: int) -> list[Line]:
    free, devices = sum(len(row.free_ids) for row in rows), sum(len(row.devices) for row in rows)
    counts = (
        span(f" {free} of {plural(devices, 'device')} free", GOOD if free else PLAIN),
        span(
            f"{hosts_up} of {plural(len(rows), 'host')} up", WARN if hosts_up < len(rows) else PLAIN
        ),
        span(plural(jobs, "job")),
    )
    users = users_text([user for row in rows for user in row.users])
    return [lines.apart(counts), lines.labelled(" devices by user:", users or "none")]
