"""The main page: a host's devices, the host's own load, and the processes."""

from typing import ClassVar

from textual.app import ComposeResult
from textual.binding import BindingType
from textual.geometry import Size

from accmon.formatting.words import plural
from accmon.model.snapshot import Process
from accmon.output import phrases
from accmon.output.job_columns import JobRow
from accmon.output.process_columns import ProcessRow
from accmon.tui.drawing import grid, layout, lines, notes
from accmon.tui.drawing.host_strip import host_strip
from accmon.tui.drawing.layout import FORMS, Layout
from accmon.tui.drawing.lines import BAD, BOLD, DIM, EMPTY, WARN, Line, span
from accmon.tui.roster import Roster
from accmon.tui.screens.base import bind
from accmon.tui.screens.lists import SELECT_FIRST
from accmon.tui.screens.work import WorkPage
from accmon.tui.signals import ask_to_signal, processes_of_job
from accmon.tui.state import State
from accmon.tui.widgets.device_grid import DeviceGrid
from accmon.tui.widgets.line_view import TextBlock
from accmon.tui.widgets.process_groups import Group
from accmon.tui.widgets.process_table import ProcessTable
from accmon.tui.widgets.scrolling import Picked

# Notes, at a line each, may take this share of the table's rows even where processes need them.
_NOTES_PERCENT = 30
# The graphs take rows back only after this long, so that short jobs do not make them jump.
_KEEP_ROWS_SECONDS = 60
_SHIFT_CELLS = 12
_ALL_CELLS = 1 << 30


class DevicesScreen(WorkPage[ProcessRow]):
    BINDINGS: ClassVar[list[BindingType]] = [
        bind("left", "sideways(-1)", "←→ devices"),
        bind("v", "next_form", "v layout"),
        bind("t,f5", "tree", "t tree"),
        bind("d", "fold_desktop"),
        bind("e", "open"),
        bind("J", "open_job"),
        bind("K", "signal_job"),
        bind("right", "sideways(1)"),
        bind("circumflex_accent,ctrl+a", f"shift({-_ALL_CELLS})"),
        bind("dollar_sign,ctrl+e", f"shift({_ALL_CELLS})"),
    ]

    def __init__(self, state: State) -> None:
        self._table = ProcessTable(state)
        super().__init__(state, self._table)
        self._roster = Roster()
        self._grid = DeviceGrid(state)
        self._strip = TextBlock(state)
        self._notes = TextBlock(state)
        # The most rows that the table and the notes have lately needed, and when they last did.
        self._table_wants, self._wanted_at = 0, 0.0

    def compose_body(self) -> ComposeResult:
        yield self._grid
        yield self._strip
        yield self._table
        yield self._notes

    def load(self, body: Size) -> None:
        host_state = self.state.host_state
        snapshot = self.state.snapshot_of(host_state)
        if (
            host_state is None
            or host_state.latest is None
            or snapshot is None
            or not snapshot.devices
        ):
            self._grid.show([], None, Layout())
            self._table.show((), [], [])
            self._strip.show(lines.indented([EMPTY, *self._why_no_devices(body.width - 4)], 2))
            self._notes.show([])
            return
        whole, graphs = host_state.latest, self.state.graphs_of(host_state, snapshot)
        self._roster.follow(whole)
        self._table.show_processes(self._roster, snapshot, self.search, body.width)
        shown = {device.id for device in snapshot.devices}
        cards = [card for card in self._roster.cards() if card.device.id in shown]
        filter_line = self.filter_line(
            processes=(self._table.matching_count, len(whole.processes)),
            devices=(len(cards), len(whole.devices)),
        )
        findings = len({each for card in cards for each in card.findings})
        failures = sum(map(notes.has_failed, snapshot.devices))
        wants = 1 + len(self._table.rows) + findings + failures
        if (
            wants >= self._table_wants
            or abs(whole.timestamp - self._wanted_at) > _KEEP_ROWS_SECONDS
        ):
            self._table_wants, self._wanted_at = wants, whole.timestamp
        arranged = layout.arrange(snapshot.devices, *body, self.state.form, self._table_wants)
        self._grid.show(cards, graphs, arranged)
        self._strip.show(host_strip(whole, graphs, body.width, arranged.strip_height))
        remarks = grid.notes_under(cards, arranged)
        remarks += [(each, WARN) for each in phrases.host_notes(snapshot)]
        rest = body.height - arranged.height - arranged.strip_height - len(filter_line)
        claimed = min(len(remarks), rest * _NOTES_PERCENT // 100)
        room = max(rest - 1 - max(len(self._table.rows), 1), claimed)
        self._notes.show(filter_line + notes.fitted(remarks, body.width, room))

    def _why_no_devices(self, width: int) -> list[Line]:
        host_state = self.state.host_state
        if host_state is None or (latest := host_state.latest) is None:
            return [span("Nothing to show yet.", DIM)]
        if latest.devices:
            filters = self.state.preferences.filters
            return lines.wrapped(phrases.why_none_listed(latest, filters), width, WARN)
        headline, *details = phrases.why_no_device(latest)
        if age := notes.age_of_readings(host_state):
            details.append(f"Its last readings came {age} ago. accmon keeps trying.")
        states = {latest.host.state, *(each.state for each in latest.backends)}
        drawn = lines.wrapped(headline, width, BAD if states & {"failed", "unreachable"} else BOLD)
        for text in details:
            drawn += [EMPTY, *lines.wrapped(text.strip(), width)]
        return drawn

    def remarks(self) -> list[Line]:
        count = self._grid.count_out_of_view
        more = [span(plural(count, "more device"), WARN)] if count else []
        return more + super().remarks()

    def hints(self) -> dict[str, str]:
        hints = super().hints()
        if not self._grid.count_out_of_view:
            hints["sideways(-1)"] = ""
        if not self._grid.cards:
            keys = "open", "sort(1)", "signal", "tag", "only_mine", "next_form", "tree"
            hints |= dict.fromkeys(keys, "")
        return hints

    def move(self, rows: int) -> None:
        """A single step crosses between the devices and the table. A longer one is the table's."""
        devices, table = self._grid, self._table
        if not devices.cards or not rows:
            super().move(rows)
        elif devices.position is not None and (abs(rows) == 1 or not table.rows):
            target = devices.position + rows * devices.arrangement.columns
            if target >= len(devices.cards) and table.rows:
                devices.position, table.position = None, 0
            else:
                devices.position = max(min(target, len(devices.cards) - 1), 0)
        elif not table.rows or (rows == -1 and not table.position):
            devices.position, table.position = 0 if rows > 0 else len(devices.cards) - 1, None
        else:
            devices.position = None
            table.move(rows)

    @property
    def place(self) -> object:
        return self._grid.position, self._table.position

    def action_sideways(self, direction: int) -> None:
        """In the table it scrolls the commands. Left from their start goes to the devices."""
        devices, row = self._grid, self._table.selected
        if not devices.cards:
            self.say("There is nothing to select.")
        elif row is None:
            at = 0 if devices.position is None else devices.position + direction
            devices.position = at % len(devices.cards)
        elif direction > 0 or self._table.shift:
            self.action_shift(direction * _SHIFT_CELLS)
        else:
            devices.position = [card.device.id for card in devices.cards].index(row.device.id)
            self._table.position = None
        self.redraw()

    def action_shift(self, cells: int) -> None:
        table = self._table
        shift = max(min(table.shift + cells, table.most_shift), 0)
        if shift == table.shift:
            self.say(
                f"The commands are in view {'to their end' if cells > 0 else 'from their start'}."
            )
        table.shift = shift
        self.redraw()

    def on_picked(self, event: Picked) -> None:
        (self._table if event.widget is self._grid else self._grid).position = None

    async def action_back(self) -> None:
        if self._grid.selected and not (self.search or self._table.tagged or self.state.open_host):
            self._grid.position = None
            self.redraw()
        else:
            await super().action_back()

    def action_next_form(self) -> None:
        """Through each form, starting after the one in view, and back to choosing by itself."""
        state, size, devices = self.state, self.body_size, [c.device for c in self._grid.cards]
        best = FORMS.index(layout.arrange(devices, *size, "auto", 0).form) if devices else 0
        cycle = ["auto", *FORMS[best + 1 :], *FORMS[:best]]
        state.form = cycle[(cycle.index(state.form) + 1 if state.form in cycle else 1) % len(cycle)]
        self._table_wants = 0
        own_choice = f"{FORMS[best]}, to suit the window"
        self.say(f"Layout: {own_choice if state.form == 'auto' else state.form}.")
        self.reload()

    def action_tree(self) -> None:
        self._table.is_tree = not self._table.is_tree
        self.say(
            "Each process is under its parents." if self._table.is_tree else "The tree is off."
        )
        self.reload()

    def action_fold_desktop(self) -> None:
        if not self._table.has_desktop:
            self.say("There are no desktop programs to fold or unfold.")
            return
        self._table.folds_desktop = not self._table.folds_desktop
        self.reload()

    def processes_of(self, row: ProcessRow) -> list[Process]:
        return [row.process]

    def _selected_jobs(self) -> list[str]:
        """Of the tagged processes, or else of the selected one."""
        rows, selected = list(self._table.tagged.values()), self._table.selected
        if not rows and selected:
            rows = list(self._table.members_of(selected))
        return list(dict.fromkeys(row.job.id for row in rows if row.job))

    async def action_signal(self) -> None:
        if self._grid.selected and not self._table.tagged:
            await ask_to_signal(self, (), "A device takes no signal. Select a process.")
        else:
            await super().action_signal()

    async def action_signal_job(self) -> None:
        whole = self.state.host_state.latest if self.state.host_state else None
        processes = [each for id in self._selected_jobs() for each in processes_of_job(whole, id)]
        await ask_to_signal(self, processes, "Select a process of the job first.")

    # The pages are imported when they are first opened, so that the start is quick.

    async def action_open_job(self) -> None:
        from accmon.tui.screens.job import JobScreen

        card, selected = self._grid.selected, self._table.selected
        job = selected.job if selected else card.owners[0].job if card and card.owners else None
        if (host_state := self.state.host_state) and job:
            difference = selected.difference if selected else ""
            row = JobRow(
                host_state.accounts.jobs[job.id],
                True,
                host_state.host,
                host_state.accounts,
                difference,
            )
            await self.app.push_screen(JobScreen(self.state, row))
        else:
            self.say("Select a process of the job first.")

    async def action_open(self) -> None:
        from accmon.tui.screens.device import DeviceScreen
        from accmon.tui.screens.process import ProcessScreen

        row = self._table.selected
        if isinstance(row, Group) and row.is_desktop:
            self.action_fold_desktop()
            self.say("d folds them again.")
        elif isinstance(row, Group):
            self.say("This parent is on no device. Its processes are below it.")
        elif row:
            await self.app.push_screen(ProcessScreen(self.state, row))
        elif card := self._grid.selected:
            await self.app.push_screen(DeviceScreen(self.state, card.device.id))
        else:
            self.say(SELECT_FIRST)
