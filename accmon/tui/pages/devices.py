"""The main page: a host's devices, and the processes on them."""

from accmon.accounts.watch import Watch
from accmon.formatting import units
from accmon.formatting.devices import named
from accmon.model.snapshot import Device, Snapshot
from accmon.outputs import phrases
from accmon.outputs.columns import (
    Column,
    ProcessRow,
    command_of,
    job_title,
    process_columns,
    process_rows,
)
from accmon.tui import lines, panels
from accmon.tui.lines import BAD, DIM, EMPTY, GOOD, PLAIN, WARN, Line, span
from accmon.tui.page import Key, Navigator, Page, movement
from accmon.tui.pages.details import DevicePage, ProcessPage
from accmon.tui.pages.signal import signal_keys
from accmon.tui.table import Table

_FEWEST_TABLE_LINES = 6
_FEWEST_NOTE_LINES = 3


def _identify(row: ProcessRow) -> tuple[object, ...]:
    return row.process.pid, row.process.device, row.process.started


def _words(row: ProcessRow) -> str:
    process = row.process
    return f"{process.pid} {process.user or ''} {job_title(row.job)} {process.command or ''}"


def _brief_command(row: ProcessRow) -> str:
    """The way to a virtual environment's python would crowd out the script."""
    program, space, arguments = command_of(row.process).partition(" ")
    return (program.rpartition("/")[2] if program.startswith("/") else program) + space + arguments


def _style(row: ProcessRow, title: str) -> str:
    if title == "COMMAND":
        return DIM if row.process.command is None else PLAIN
    if title in ("GPU%", "TPU%", "DEV%"):
        return GOOD if row.process.utilization_percent else DIM
    return _COLUMN_STYLES.get(title, PLAIN)


_COLUMN_STYLES = {"JOB": lines.ACCENT, "TYPE": DIM, "TIME": DIM}


class DevicesPage(Page):
    search = ""

    def __init__(self, navigator: Navigator) -> None:
        super().__init__(navigator)
        self._table = Table(_identify, "GPU MEM|TPU MEM|DEV MEM", _style, _words)
        self._columns: tuple[set[str], list[Column]] = (set(), [])
        self._devices: tuple[Device, ...] = ()
        self._grid = panels.Grid(1, 1, 0)
        # The selection is on a device, or else in the table.
        self._on_devices = False
        self._device = self._first_row = 0
        self._devices_end = self._table_start = self._width = 0

    def draw(self, width: int, height: int) -> list[Line]:
        watch = self.state.watch
        snapshot = self.state.snapshot_of(watch)
        self._devices, self._width = snapshot.devices if snapshot else (), width
        if watch is None or snapshot is None or not snapshot.devices:
            self._table.update((), [], "")
            return lines.indented([EMPTY, *self._absence(watch, width - 4)], 2)
        kinds = {device.kind for device in snapshot.devices}
        if kinds != self._columns[0]:
            *others, command = process_columns(set(kinds))
            self._columns = set(kinds), [*others, command._replace(text=_brief_command)]
        self._table.update(self._columns[1], process_rows(snapshot), self.search or "")
        self._device = min(self._device, len(self._devices) - 1)
        notes = [
            line
            for note in phrases.host_notes(snapshot)
            for line in lines.wrapped(note, width - 2, WARN)[:3]
        ]
        for_table = min(max(len(snapshot.processes) + 2, _FEWEST_TABLE_LINES), height * 9 // 20)
        graphs = panels.Graphs(watch.history, snapshot.timestamp, self.state.window)
        drawn = self._draw_devices(graphs, width, height - for_table - len(notes))
        self._devices_end = len(drawn)
        if self._grid.cell_height == 1:
            drawn += self._notes_of_lines(snapshot, height - for_table - len(notes) - len(drawn))
        drawn += lines.indented(notes)
        self._table_start = len(drawn)
        drawn += self._table.draw(width, height - len(drawn), not self._selects_device)
        if not self._table.rows:
            drawn.append(span(" " + self._why_no_rows(snapshot), DIM))
        return drawn

    def _absence(self, watch: Watch | None, width: int) -> list[Line]:
        whole = watch.latest if watch else None
        if watch is None or whole is None:
            return [span("Nothing to show yet.", DIM)]
        if whole.devices:
            return lines.wrapped(
                phrases.why_no_match(whole, self.state.preferences.filters.devices), width, WARN
            )
        texts = phrases.why_no_device(whole)
        if watch.last_good and whole.host.state != "ok":
            age = units.duration(max(whole.timestamp - watch.last_good.timestamp, 1))
            texts.append(f"Its last readings came {age} ago. accmon keeps trying.")
        failed = "failed" in (whole.host.state, *(each.state for each in whole.backends))
        styles = [BAD if failed or whole.host.state == "unreachable" else lines.BOLD]
        styles += [PLAIN] * len(texts)
        pairs = zip(texts, styles, strict=False)
        return [
            line for text, s in pairs for line in (*lines.wrapped(text.strip(), width, s), EMPTY)
        ]

    def _why_no_rows(self, snapshot: Snapshot) -> str:
        filtered = bool(snapshot.processes) or self.state.preferences.filters.by_owner
        return phrases.no_processes(snapshot, filtered)

    def _draw_devices(self, graphs: panels.Graphs, width: int, height: int) -> list[Line]:
        grid = self._grid = panels.arrange(self._devices, width, height)
        in_view = max(min(grid.rows, height // grid.cell_height), 1)
        chosen_row = self._device // grid.columns
        self._first_row = max(
            min(self._first_row, chosen_row, grid.rows - in_view), chosen_row - in_view + 1
        )
        cells, mixed = width // grid.columns, len(self._columns[0]) > 1
        drawn: list[Line] = []
        for row in range(self._first_row, self._first_row + in_view):
            blocks = []
            for position in range(
                row * grid.columns, min((row + 1) * grid.columns, len(self._devices))
            ):
                device, chosen = (
                    self._devices[position],
                    self._selects_device and position == self._device,
                )
                if grid.cell_height == 1:
                    blocks.append([panels.line(device, graphs, cells, chosen, mixed)])
                else:
                    blocks.append(panels.panel(device, graphs, cells, grid.cell_height, chosen))
            drawn += lines.side_by_side(blocks)
        return drawn

    def _notes_of_lines(self, snapshot: Snapshot, room: int) -> list[Line]:
        """A line has no footer, so what its panel would say there goes below the devices."""
        about: dict[tuple[phrases.Severity, str], list[Device]] = {}
        for device in snapshot.devices:
            for note in phrases.device_notes(device):
                about.setdefault(note, []).append(device)
        notes = [
            line
            for (severity, text), devices in sorted(about.items(), key=lambda n: n[0][0] != "bad")
            for line in lines.wrapped(
                f"{named(devices)}: {text}", self._width - 2, lines.TONES[severity]
            )
        ]
        notes = lines.indented(notes[: max(room, _FEWEST_NOTE_LINES)])
        if (hidden := len(self._devices) - self._devices_end * self._grid.columns) > 0:
            notes.insert(0, span(f" {hidden} more devices: ← and → reach them", DIM))
        # The table keeps its place when a note comes and goes.
        return notes or [EMPTY]

    @property
    def _selects_device(self) -> bool:
        return self._on_devices or not self._table.rows

    def position_text(self) -> str:
        return self._table.position_text()

    def keys(self) -> list[Key]:
        if not self._devices:
            return []
        row = None if self._selects_device else self._table.selected
        return [
            *movement(self._move, self._table.height),
            Key(("left",), lambda: self._move_device(-1)),
            Key(("right",), lambda: self._move_device(1)),
            Key(("enter",), self._open, "Enter open"),
            *self._table.keys(),
            *signal_keys(self.navigator, row and row.process),
        ]

    def _move_device(self, by: int) -> None:
        self._device = (self._device + by * self._selects_device) % len(self._devices)
        self._on_devices = True

    def _move(self, by: int) -> None:
        if abs(by) > 1:
            self._on_devices = False
        if not self._selects_device:
            self._on_devices = by == -1 and self._table.at_top
            self._device = len(self._devices) - 1 if self._on_devices else self._device
            self._table.move(by)
        elif (target := self._device + by * self._grid.columns) < len(self._devices):
            self._device = target if target >= 0 else self._device
        elif self._table.rows:
            self._on_devices = False
            self._table.move(-len(self._table.rows))

    def _open(self) -> None:
        if self._selects_device:
            self.navigator.open(DevicePage(self.navigator, self._devices[self._device].id))
        elif row := self._table.selected:
            self.navigator.open(ProcessPage(self.navigator, row))

    def click(self, x: int, y: int, double: bool) -> None:
        grid, hit = self._grid, False
        if not self._devices:
            return
        if y < self._devices_end:
            column = min(x // max(self._width // grid.columns, 1), grid.columns - 1)
            position = (self._first_row + y // grid.cell_height) * grid.columns + column
            if hit := position < len(self._devices):
                self._device, self._on_devices = position, True
        elif hit := self._table.click(x, y - self._table_start):
            self._on_devices = False
        if hit and double:
            self._open()
