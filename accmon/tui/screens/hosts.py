"""The overview of many hosts: a line each, their totals, and the selected one's devices."""

from textual.app import ComposeResult
from textual.geometry import Size

from accmon.formatting import units
from accmon.formatting.words import plural
from accmon.model.text import clean
from accmon.tui.drawing import grid, layout, lines, notes
from accmon.tui.drawing.cards import cards_of
from accmon.tui.drawing.lines import BAD, DIM, EMPTY, FREE, PLAIN, TITLE, WARN, Line, span
from accmon.tui.screens.lists import SELECT_FIRST, TablePage
from accmon.tui.state import State
from accmon.tui.widgets.host_list import HostList, HostRow, users_text, why_no_devices
from accmon.tui.widgets.line_view import TextBlock

# In a window of at least this many rows, a long list leaves up to a third to the selected host.
_ROWS_TO_SHARE = 18
_MOST_RESERVED = 11
_MOST_NOTE_LINES = 3


class HostsScreen(TablePage[HostRow]):
    def __init__(self, state: State) -> None:
        self._hosts = HostList(state)
        super().__init__(state, self._hosts)
        self._totals = TextBlock(state)
        self._selected_host = TextBlock(state)
        self._spare_rows = 0

    def compose_body(self) -> ComposeResult:
        yield self._hosts
        yield self._totals
        yield self._selected_host

    def load(self, body: Size) -> None:
        hosts = self._hosts
        hosts.show_hosts(self.search, body.width)
        rows = list(hosts.all_rows.values())
        existing = sum(len(row.latest.devices) for row in rows if row.latest)
        below = self.filter_line(
            hosts=(len(hosts.rows), len(rows)),
            devices=(sum(len(row.devices) for row in rows), existing),
        )
        below += [hosts.legend(body.width), _totals(rows, body.width)]
        reserved = min(body.height // 3, _MOST_RESERVED) if body.height >= _ROWS_TO_SHARE else 0
        listed = min(1 + max(len(hosts.rows), 1), max(body.height - len(below) - reserved, 2))
        hosts.styles.max_height = listed
        self._totals.show(below)
        self._spare_rows = max(body.height - listed - len(below), 0)
        self._show_selection()

    def remarks(self) -> list[Line]:
        latest = (each.latest for each in self.state.host_states.values() if each.latest)
        interval = max((each.interval_seconds for each in latest), default=0)
        pace = [lines.labelled("every", units.duration(interval))] if interval > 1 else []
        return pace + super().remarks()

    def move(self, rows: int) -> None:
        super().move(rows)
        self._show_selection()

    def _show_selection(self) -> None:
        """Always as high as the spare rows, so that moving the selection needs no new layout."""
        row, room = self._hosts.selected, self._spare_rows
        drawn = self._details(row, self.body_size.width, room) if row and room else []
        self._selected_host.show((drawn + [EMPTY] * room)[:room])

    def _details(self, row: HostRow, width: int, room: int) -> list[Line]:
        if row.latest is None:
            return []
        name = clean(row.host_state.host)
        if not row.devices:
            # A host's line has no room for the whole cause and the fix.
            reason = lines.paragraph(f"{name}: {why_no_devices(row.host_state)[0]}", width, WARN)
            return [EMPTY, *reason] if len(reason) < room else reason
        if room < 3:
            return []
        cards = cards_of(row.latest, row.devices)
        arranged = layout.within(row.devices, width, room - 1)
        remarks = grid.notes_under(cards, arranged)
        if alarms := self.state.reports.alarms_of(row.host_state):
            remarks.append((f"The Doctor tab lists {plural(alarms, 'problem')}.", BAD))
        roomier = layout.within(row.devices, width, room - 1 - min(len(remarks), _MOST_NOTE_LINES))
        if roomier.rows_in_view * roomier.columns >= len(cards) and roomier.form == arranged.form:
            arranged = roomier
        hidden = len(cards) - arranged.rows_in_view * arranged.columns
        more = span(f" {hidden} more: Enter ─", DIM) if hidden > 0 else EMPTY
        title = lines.join(span("─", DIM), span(f" {name} ", TITLE))
        drawn = [lines.spread(title, more, width, ("─", DIM))]
        drawn += grid.draw(cards, self.state.graphs_of(row.host_state, row.latest), arranged, width)
        return drawn + notes.fitted(remarks, width, room - len(drawn))

    async def action_open(self) -> None:
        if row := self._hosts.selected:
            await self.app.run_action(("", "open_host", (row.host_state.host,)))
        else:
            self.say(SELECT_FIRST)


def _totals(rows: list[HostRow], width: int) -> Line:
    free, devices = sum(row.free_count for row in rows), sum(len(row.devices) for row in rows)
    up = sum(1 for row in rows if row.latest and row.latest.host.state == "ok")
    counts = (
        span(f" {free} of {plural(devices, 'device')} free", FREE if free else PLAIN),
        span(f"{up} of {plural(len(rows), 'host')} up", WARN if up < len(rows) else PLAIN),
        span(plural(sum(row.jobs for row in rows), "job")),
        span(users_text([user for row in rows for user in row.users]), DIM),
    )
    return lines.fit(lines.apart(counts), width)
