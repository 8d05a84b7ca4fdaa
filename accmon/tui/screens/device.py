"""One device in full: who is on it and what is free, then its graphs and every reading."""

from typing import ClassVar

from textual.binding import BindingType
from textual.geometry import Size

from accmon import vendors
from accmon.formatting import units
from accmon.formatting.text import DASH
from accmon.model.device import Device, Timing
from accmon.model.metrics import metrics_of
from accmon.model.text import clean
from accmon.model.times import epoch, local
from accmon.output import phrases
from accmon.output.columns import Column, column
from accmon.output.process_columns import process_rows
from accmon.output.tables import table
from accmon.tui.drawing import cards, figures, grid, lines, notes, plots
from accmon.tui.drawing.lines import BOLD, DIM, EMPTY, WARN, Line, span
from accmon.tui.drawing.readings import large_plots, process_lines, readings, section
from accmon.tui.screens.base import bind
from accmon.tui.screens.documents import DetailsPage
from accmon.tui.state import State


def _milliseconds(seconds: float | None) -> str:
    return DASH if seconds is None else f"{seconds * 1e3:.4g} ms"


_TIMING_COLUMNS: list[Column[Timing]] = [
    column("", lambda timing: timing.name, units.text),
    column("COUNT", lambda timing: timing.count, str),
    column("MEAN", lambda timing: timing.mean_seconds, _milliseconds),
    column("P50", lambda timing: timing.p50_seconds, _milliseconds),
    column("P90", lambda timing: timing.p90_seconds, _milliseconds),
    column("P95", lambda timing: timing.p95_seconds, _milliseconds),
    column("P99.9", lambda timing: timing.p999_seconds, _milliseconds),
]


class DeviceScreen(DetailsPage):
    BINDINGS: ClassVar[list[BindingType]] = [
        bind("left", "next_device(-1)", "←→ device"),
        bind("right", "next_device(1)"),
    ]

    def __init__(self, state: State, device_id: str) -> None:
        super().__init__(state)
        self._device_id = device_id
        self._devices: dict[str, Device] = {}

    def load(self, body: Size) -> None:
        snapshot = self.state.snapshot_of(self.state.host_state)
        self._devices = {device.id: device for device in snapshot.devices} if snapshot else {}

    def hints(self) -> dict[str, str]:
        return super().hints() | {"next_device(-1)": "device" if len(self._devices) > 1 else ""}

    def action_next_device(self, direction: int) -> None:
        ids = list(self._devices)
        if ids in ([], [self._device_id]):
            self.say("There is no other device.")
        else:
            at = ids.index(self._device_id) + direction if self._device_id in ids else 0
            self._device_id = ids[at % len(ids)]
            self.redraw()

    def content(self, width: int, height: int) -> list[Line]:
        host_state, device = self.state.host_state, self._devices.get(self._device_id)
        if host_state is None or host_state.latest is None or device is None:
            outage = notes.troubles(host_state, (), width) if host_state else []
            return [EMPTY, span(" This device is not listed now.", WARN), *outage]
        whole = host_state.latest
        (card,) = cards.cards_of(whole, [device])
        names = (
            span(clean(f" {device.label}"), figures.title_style(device, False)),
            span(clean(device.name), BOLD),
            figures.availability(device),
            span(units.text(device.bus_id), DIM),
            span(clean(device.id), DIM),
        )
        load, memory = plots.load_plot(device), plots.memory_plot(device, width - 2)
        now = lines.apart((load.caption, memory.caption))
        drawn = [lines.apart(names), *lines.indented([now])]
        for text, style in notes.of_device(device) + grid.finding_notes([card]):
            drawn += lines.paragraph(text, width, style)
        rows = [row for row in process_rows(whole) if row.device.id == device.id]
        if rows:
            drawn += [EMPTY, *lines.indented(process_lines(rows, width - 2))]
        else:
            words = (
                "No process is visible on it."
                if device.hidden_processes or not device.is_read
                else "No process is on it."
            )
            given = cards.owners_text(card, width - len(words) - 4)
            drawn += [EMPTY, lines.apart((span(f" {words}", DIM), given))]
        wanted = [load, memory, *plots.sensor_plots(device)]
        drawn += large_plots(wanted, self.state.graphs_of(host_state, whole), width, height)
        drawn += readings(device, filter(device.can_report, metrics_of(Device)), width)
        instances = map(span, phrases.instance_lines(device))
        drawn += section(vendors.labels_of(device).instances, instances)
        if device.timings:
            drawn += section("Timings", map(span, table(_TIMING_COLUMNS, device.timings)))
        xids = (f"{local(epoch(xid.time))}  Xid {xid.code}, {xid.meaning}" for xid in device.xids)
        return drawn + section("Xid errors", (span(clean(text)) for text in xids))
