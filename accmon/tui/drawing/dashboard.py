"""The body of the first screen: a host's devices, its CPU and RAM, its processes, and notes."""

from accmon.accounts.hosts import HOST, HostState, device_totals, percent_of
from accmon.formatting import units
from accmon.formatting.words import plural
from accmon.model.snapshot import Host, Snapshot
from accmon.model.text import clean
from accmon.output import lines, wording
from accmon.output.lines import BAD, BOLD, DIM, EMPTY, PLAIN, WARN, Line, span
from accmon.tui.drawing import device_grid, notes
from accmon.tui.drawing.device_grid import DeviceGrid, Layout
from accmon.tui.drawing.device_text import cards_of, has_failed
from accmon.tui.drawing.graphs import Graphs, Plot
from accmon.tui.drawing.process_list import ProcessList
from accmon.tui.state import ViewState

# Notes, at a line each, may take this share of the table's rows even where processes need them.
_NOTES_PERCENT = 30
# The graphs take rows back only after this long, so that short jobs do not make them jump.
_KEEP_ROWS_SECONDS = 60
_LEAST_GRAPH = 4
_RAM_NEARLY_FULL_PERCENT = 90


class Dashboard:
    def __init__(self, state: ViewState) -> None:
        self._state = state
        self.grid = DeviceGrid()
        self.table = ProcessList(state)
        # The most rows that the table and the notes have lately needed, and when they last did.
        self.table_wants, self._wanted_at = 0, 0.0
        self._strip: list[Line] = []
        self._notes: list[Line] = []

    def load(self, width: int, height: int, search: str = "") -> None:
        state, host_state = self._state, self._state.host_state
        snapshot = state.snapshot_of(host_state)
        if not (host_state and host_state.latest and snapshot and snapshot.devices):
            self.grid.show([], None, Layout())
            self.table.show({}, [], [])
            self._strip = lines.indented([EMPTY, *self._why_no_devices(host_state, width - 4)], 2)
            self._notes = []
            return
        whole, graphs = host_state.latest, state.graphs_of(host_state)
        self.table.load(whole, snapshot, search, width)
        cards = cards_of(whole, snapshot.devices)
        findings = len({each for card in cards for each in card.findings})
        wants = 1 + len(self.table.rows) + findings + sum(map(has_failed, snapshot.devices))
        if wants >= self.table_wants or abs(whole.timestamp - self._wanted_at) > _KEEP_ROWS_SECONDS:
            self.table_wants, self._wanted_at = wants, whole.timestamp
        layout = device_grid.arrange(snapshot.devices, width, height, state.form, self.table_wants)
        self.grid.show(cards, graphs, layout)
        self._strip = _host_strip(whole, graphs, width, layout.strip_height)

        self._notes = notes.filter_line(
            state.preferences.filters,
            search,
            state.only_user,
            processes=(self.table.matching_count, len(whole.processes)),
            devices=(len(cards), len(whole.devices)),
        )
        found = notes.under_devices(cards, layout.form)
        found += [(each, WARN) for each in wording.host_notes(snapshot)]
        found = wording.gravest_first(found + notes.of_failed_jobs(host_state, whole.timestamp))
        rest = height - self._table_top - len(self._notes)
        claimed = min(len(found), rest * _NOTES_PERCENT // 100)
        self._notes += notes.fitted(found, width, max(rest - self.table.whole_height, claimed))
        self.table.height = max(height - self._table_top - len(self._notes), 1)

    def draw(self, width: int) -> list[Line]:
        return self.grid.draw(width) + self._strip + self.table.draw(width) + self._notes

    def remarks(self) -> list[Line]:
        count = self.grid.count_out_of_view
        more = [span(plural(count, "more device"), WARN)] if count else []
        return more + self.table.remarks()

    def move(self, rows: int) -> None:
        """A single step crosses between the devices and the table. A longer one is the table's."""
        grid, table = self.grid, self.table
        if grid.position is not None and (abs(rows) == 1 or not table.rows):
            target = grid.position + rows * grid.layout.columns
            if target >= len(grid.cards) and table.rows:
                grid.position, table.position = None, 0
            else:
                grid.position = max(min(target, len(grid.cards) - 1), 0)
        elif not table.rows or (rows == -1 and not table.position):
            grid.position, table.position = 0 if rows > 0 else len(grid.cards) - 1, None
        else:
            grid.position = None
            table.move(rows)

    def click(self, x: int, y: int, width: int) -> bool:
        """Whether it has selected a device or a process."""
        if y < self.grid.layout.height and self.grid.click(x, y, width):
            self.table.position = None
        elif self.table.click(x, y - self._table_top):
            self.grid.position = None
        else:
            return False
        return True

    @property
    def _table_top(self) -> int:
        return self.grid.layout.height + len(self._strip)

    def _why_no_devices(self, host_state: HostState | None, width: int) -> list[Line]:
        if host_state is None or (latest := host_state.latest) is None:
            return [span("Nothing to show yet.", DIM)]
        if latest.devices:
            filters = self._state.preferences.filters
            return lines.wrapped(wording.why_none_listed(latest, filters), width, WARN)
        headline, *details = wording.why_no_device(latest)
        if age := notes.age_of_readings(host_state):
            details.append(f"Its last readings came {age} ago. accmon keeps trying.")
        states = {latest.host.state, *(each.state for each in latest.backends)}
        drawn = lines.wrapped(headline, width, BAD if states & {"failed", "unreachable"} else BOLD)
        for text in details:
            drawn += [EMPTY, *lines.wrapped(text.strip(), width)]
        return drawn


def _host_strip(snapshot: Snapshot, graphs: Graphs, width: int, height: int) -> list[Line]:
    """The total over the devices, and the host's own CPU and RAM, with their history.

    In one row each graph follows its figure. In more, it lies under it.
    """
    if height <= 0:
        return []
    host, width = snapshot.host, width - 2
    beside = _LEAST_GRAPH + 1 if height == 1 else 0

    def needed(plots: list[Plot]) -> list[int]:
        # A figure may gain a digit without moving its neighbours.
        return [(len(each.title) + len(each.figure) + 2) // 2 * 2 + beside for each in plots]

    def spare_cells(plots: list[Plot]) -> int:
        return width - sum(needed(plots)) - 2 * len(plots) + 2

    plots, last = _host_plots(snapshot, is_brief=False), [_load_and_swap(host, height)]
    last_cells = lines.width(last[0][0]) + 2
    if spare_cells(plots) < last_cells:
        plots = _host_plots(snapshot, is_brief=True)
    if spare_cells(plots) < last_cells:
        last, last_cells = [], 0
    while len(plots) > 1 and spare_cells(plots) < 0:
        plots.pop()
    room, least = width - last_cells - 2 * len(plots) + 2, needed(plots)
    widths = lines.shares(room, len(plots))
    if max(least) > widths[0]:
        spare = lines.shares(room - sum(least), len(plots))
        widths = [cells + more for cells, more in zip(least, spare, strict=True)]
    blocks = []
    for plot, cells, text_cells in zip(plots, widths, least, strict=True):
        if height == 1:
            caption = lines.fit(_caption(plot, host), text_cells - _LEAST_GRAPH)
            graph = graphs.sparkline(plot.key, cells - lines.width(caption), plot.style)
            blocks.append([lines.join(caption, graph)])
        else:
            # Over a low graph, an axis ties the caption to it, and shows how high 100% is.
            graph_rows = graphs.draw(plot.key, cells - 1, height - 1, plot.style)
            graph_rows = [lines.join(span("│", DIM), each) for each in graph_rows]
            blocks.append([lines.fit(_caption(plot, host), cells), *graph_rows])
    return lines.indented(lines.side_by_side(blocks + last, lines.GAP))


def _caption(plot: Plot, host: Host) -> Line:
    ram = percent_of(host.memory_used_bytes, host.memory_total_bytes) or 0
    style = WARN if plot.key == ("ram", HOST) and ram >= _RAM_NEARLY_FULL_PERCENT else PLAIN
    title = span(f"{plot.title} ", BOLD if plot.key == ("utilization", HOST) else DIM)
    return lines.join(title, span(plot.figure, style))


def _host_plots(snapshot: Snapshot, is_brief: bool) -> list[Plot]:
    """The most wanted first."""
    host, devices = snapshot.host, snapshot.devices
    ram = units.used_of(host.memory_used_bytes, host.memory_total_bytes)
    found = [
        Plot("CPU", units.percent(host.cpu_percent).rjust(3), ("cpu", HOST), lines.HOST),
        Plot("RAM", ram, ("ram", HOST), lines.MEMORY),
    ]
    if len(devices) < 2:
        return found
    kinds, totals = {each.kind for each in devices}, device_totals(devices)
    noun = clean(f"{kinds.pop().upper()}s") if len(kinds) == 1 else "devices"
    figures = [units.percent(totals.utilization_percent).rjust(3)]
    if totals.watts is not None and not is_brief:
        figures.append(units.watts(totals.watts))
    whole = [Plot(noun, " ".join(figures), ("utilization", HOST), lines.UTIL)]
    if not is_brief:
        memory = units.used_of(totals.used_bytes, totals.total_bytes)
        whole.append(Plot("mem", memory, ("memory", HOST), lines.MEMORY))
    return whole + found


def _load_and_swap(host: Host, height: int) -> list[Line]:
    """They get no graphs. Their width is rounded up, so that a new digit seldom moves the rest."""
    load = units.number(None) if host.load_average is None else f"{host.load_average:.1f}"
    if host.cpu_count:
        load += f"/{host.cpu_count}"
    swap = units.percent(percent_of(host.swap_used_bytes, host.swap_total_bytes))
    swap = "none" if host.swap_total_bytes == 0 else swap
    texts = [lines.labelled("load", load), lines.labelled("swap", swap)]
    texts = [lines.apart(texts)] if height == 1 else texts + [EMPTY] * (height - 2)
    cells = (max(map(lines.width, texts)) + 1) // 2 * 2
    return [lines.fit(each, cells) for each in texts]
