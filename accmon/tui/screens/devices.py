"""The main page: a host's devices, and the processes on them."""

from typing import ClassVar

from textual.app import ComposeResult
from textual.binding import BindingType
from textual.geometry import Size

from accmon.formatting.devices import named
from accmon.model.snapshot import Device
from accmon.outputs import phrases
from accmon.outputs.columns import ProcessRow
from accmon.tui.drawing import lines, notes
from accmon.tui.drawing.lines import BAD, BOLD, DIM, EMPTY, WARN, Line, span
from accmon.tui.screens.base import bind
from accmon.tui.screens.details import DeviceScreen, ProcessScreen
from accmon.tui.screens.lists import TablePage
from accmon.tui.screens.signal import SIGNAL_KEY, ask_to_signal
from accmon.tui.state import State
from accmon.tui.widgets.device_grid import DeviceGrid
from accmon.tui.widgets.line_view import TextBlock
from accmon.tui.widgets.process_table import ProcessTable
from accmon.tui.widgets.scrolling import Picked

_FEWEST_TABLE_LINES = 6
_LARGEST_TABLE_PERCENT = 45
_FEWEST_NOTE_LINES = 3
_MOST_LINES_A_NOTE = 3


class DevicesScreen(TablePage[ProcessRow]):
    BINDINGS: ClassVar[list[BindingType]] = [
        bind("left", "next_device(-1)"),
        bind("right", "next_device(1)"),
        SIGNAL_KEY,
    ]

    def __init__(self, state: State) -> None:
        self._table = ProcessTable(state)
        super().__init__(state, self._table)
        self._grid = DeviceGrid(state)
        self._notes = TextBlock(state)
        # Whether the user has moved the selection from the table to the devices.
        self._prefers_devices = False

    def compose_body(self) -> ComposeResult:
        yield self._grid
        yield self._notes
        yield self._table

    def load(self, body: Size) -> None:
        watch = self.state.watch
        snapshot = self.state.snapshot_of(watch)
        if watch is None or snapshot is None or not snapshot.devices:
            self._grid.clear()
            self._table.show((), [])
            self._notes.show(lines.indented([EMPTY, *self._why_no_devices(body.width - 4)], 2))
            return
        host_notes = []
        for note in phrases.host_notes(snapshot):
            host_notes += lines.paragraph(note, body.width, WARN)[:_MOST_LINES_A_NOTE]
        table_lines = max(len(snapshot.processes) + 2, _FEWEST_TABLE_LINES)
        table_lines = min(table_lines, body.height * _LARGEST_TABLE_PERCENT // 100)
        room = body.height - table_lines - len(host_notes)
        self._grid.show(snapshot.devices, self.state.graphs_of(watch, snapshot), body.width, room)
        self._notes.show(self._device_notes(body.width, room) + host_notes)
        self._table.show_processes(snapshot, self.search)
        self._select_devices(self._prefers_devices)

    def _why_no_devices(self, width: int) -> list[Line]:
        watch = self.state.watch
        if watch is None or (latest := watch.latest) is None:
            return [span("Nothing to show yet.", DIM)]
        if latest.devices:
            selectors = self.state.preferences.filters.devices
            return lines.wrapped(phrases.why_no_match(latest, selectors), width, WARN)
        headline, *details = phrases.why_no_device(latest)
        if age := notes.age_of_readings(watch):
            details.append(f"Its last readings came {age} ago. accmon keeps trying.")
        states = {latest.host.state, *(each.state for each in latest.backends)}
        drawn = lines.wrapped(headline, width, BAD if states & {"failed", "unreachable"} else BOLD)
        for text in details:
            drawn += [EMPTY, *lines.wrapped(text.strip(), width)]
        return drawn

    def _device_notes(self, width: int, room: int) -> list[Line]:
        """A line has no footer, so what its panel would say there goes below the devices."""
        grid = self._grid
        if grid.arrangement.row_height > 1:
            return []
        devices_by_note: dict[tuple[phrases.Severity, str], list[Device]] = {}
        for device in grid.devices:
            for note in phrases.device_notes(device):
                devices_by_note.setdefault(note, []).append(device)
        drawn = []
        for severity, text in sorted(devices_by_note, key=lambda note: note[0] != "bad"):
            subject = named(devices_by_note[severity, text])
            drawn += lines.paragraph(f"{subject}: {text}", width, lines.TONES[severity])
        drawn = drawn[: max(room - grid.arrangement.height, _FEWEST_NOTE_LINES)]
        if count := grid.count_out_of_view:
            drawn.insert(0, span(f" {count} more devices: ← and → reach them", DIM))
        # The table keeps its place when a note comes and goes.
        return drawn or [EMPTY]

    def hints(self) -> dict[str, str]:
        hints = super().hints()
        if not self._grid.devices:
            hints |= {"open": "", "sort(1)": "", "signal": ""}
        if not self.state.may_signal:
            hints["signal"] = ""
        return hints

    def _select_devices(self, preferred: bool) -> None:
        self._prefers_devices = preferred
        self._grid.shows_selection = preferred or not self._table.rows
        self._table.shows_selection = not self._grid.shows_selection

    def move(self, rows: int) -> None:
        """A single step crosses between the devices and the table. A longer one is the table's."""
        grid, table = self._grid, self._table
        if not grid.devices:
            return
        if abs(rows) > 1:
            self._select_devices(False)
        if table.shows_selection:
            if rows == -1 and table.position == 0:
                grid.position = len(grid.devices) - 1
                self._select_devices(True)
            table.move(rows)
            return
        target = grid.position + rows * grid.arrangement.columns
        if 0 <= target < len(grid.devices):
            grid.position = target
        elif target > 0 and table.rows:
            table.position = 0
            self._select_devices(False)

    def action_next_device(self, direction: int) -> None:
        """From the table, the first press only brings the selection to the devices."""
        grid = self._grid
        if grid.devices and grid.shows_selection:
            grid.position = (grid.position + direction) % len(grid.devices)
        self._select_devices(True)
        self.redraw()

    def on_picked(self, event: Picked) -> None:
        self._select_devices(event.widget is self._grid)

    @property
    def _selected_row(self) -> ProcessRow | None:
        return self._table.selected if self._table.shows_selection else None

    async def action_open(self) -> None:
        if row := self._selected_row:
            await self.app.push_screen(ProcessScreen(self.state, row))
        elif self._grid.devices:
            device = self._grid.devices[self._grid.position]
            await self.app.push_screen(DeviceScreen(self.state, device.id))

    async def action_signal(self) -> None:
        row = self._selected_row
        await ask_to_signal(self, row.process if row else None)
