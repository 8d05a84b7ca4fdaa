"""One device as a panel or as a line, and how many devices share the room."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from accmon.accounts.history import History
from accmon.formatting import units
from accmon.formatting.text import fit
from accmon.model.snapshot import Device
from accmon.model.text import clean
from accmon.outputs import phrases
from accmon.tui import lines
from accmon.tui.graphs import graph, sparkline
from accmon.tui.lines import ACCENT, BAD, BOLD, DIM, EMPTY, PLAIN, SELECTED, WARN, Line, span

_NARROWEST_PANEL, _NARROWEST_LINE = 48, 76
_LOWEST_PANEL, _TALLEST_PANEL = 5, 31
_LABEL_CELLS = 19
# From this many rows on, a graph shows its scale.
_TALL_GRAPH = 4
_WARM_CELSIUS, _HOT_CELSIUS = 75, 85


class Graphs(NamedTuple):
    """A host's history, seen through the chosen window."""

    history: History
    now: float
    window: int

    def cells(self, what: str, id: str, count: int) -> bytes:
        return self.history.columns((what, id), self.now, self.window, count)


class Grid(NamedTuple):
    columns: int
    # 1 where each device is a line.
    cell_height: int
    rows: int


def arrange(devices: tuple[Device, ...], width: int, height: int) -> Grid:
    """Panels if they fit in `height`, and otherwise lines, of which not all may be in view."""
    count = len(devices)
    lowest = _LOWEST_PANEL + max(map(_instance_rows, devices))
    most = min(width // _NARROWEST_PANEL, count)
    # Two wide panels a row are the easiest to read, and full rows look best.
    for columns in sorted(range(1, most + 1), key=lambda n: (count % n > 0, abs(n - 2), n)):
        rows = math.ceil(count / columns)
        if height // rows >= lowest:
            return Grid(columns, min(height // rows, _TALLEST_PANEL), rows)
    columns = max(min(width // _NARROWEST_LINE, math.ceil(count / max(height, 1))), 1)
    return Grid(columns, 1, math.ceil(count / columns))


def _instance_rows(device: Device) -> int:
    return math.ceil(len(device.instances) / 2) if device.kind == "gpu" else 0


def heat_style(device: Device) -> str:
    celsius = device.temperature_celsius or 0
    return BAD if celsius >= _HOT_CELSIUS else WARN if celsius >= _WARM_CELSIUS else PLAIN


def _memory_style(device: Device) -> str:
    return WARN if (device.memory_percent or 0) >= 95 else PLAIN


def short_name(device: Device) -> str:
    return clean(device.name).removeprefix("NVIDIA ").removeprefix("GeForce ") or "?"


def _facts(device: Device) -> list[Line]:
    """The most wanted first, since a narrow panel cuts the rest."""
    if device.kind == "tpu":
        known: list[tuple[str, Any, Callable[[Any], str]]] = [
            ("HBM bandwidth", device.memory_bandwidth_percent, units.percent),
            ("HLO queue", device.hlo_queue_size, units.number),
            ("idle", device.idle_seconds or None, units.duration),
            ("runtime id", device.runtime_ids, units.text),
        ]
        facts = [lines.labelled(name, show(v)) for name, v, show in known if v is not None]
        cores = [c for c in device.instances if c.utilization_percent is not None]
        loads = " ".join(units.percent(core.utilization_percent) for core in cores)
        return [lines.labelled("cores", loads)] * bool(cores) + facts
    power = units.power_of(device.power_watts, device.power_limit_watts)
    limit_cells = len(units.number(device.power_limit_watts))
    facts = [
        span(units.celsius(device.temperature_celsius), heat_style(device)),
        span(units.text(device.performance_state)),
        span(
            power.rjust(2 * limit_cells + 3), WARN if "power limit" in device.slowdowns else PLAIN
        ),
    ]
    if device.sm_activity_percent is not None:
        facts.append(lines.labelled("SM", units.percent(device.sm_activity_percent)))
        facts.append(lines.labelled("tensor", units.percent(device.tensor_activity_percent)))
    errors = device.ecc_uncorrected_errors
    ecc = "off" if device.ecc_enabled is False else units.number(errors)
    facts += [
        lines.labelled("fan", units.percent(device.fan_percent)),
        span(units.hertz(device.sm_clock_hertz)),
        lines.labelled("ECC", ecc, BAD if errors else PLAIN),
    ]
    if device.compute_mode not in (None, "default"):
        facts.append(span(units.text(device.compute_mode), ACCENT))
    for name, value in (("enc", device.encoder_percent), ("dec", device.decoder_percent)):
        facts += [lines.labelled(name, units.percent(value))] if value else []
    for name, received, sent in (
        ("PCIe", device.pcie_rx_bytes_per_second, device.pcie_tx_bytes_per_second),
        ("NVLink", device.nvlink_rx_bytes_per_second, device.nvlink_tx_bytes_per_second),
    ):
        if received is not None and sent is not None:
            facts.append(lines.labelled(name, units.rate(received + sent)))
    return facts


def labelled_graph(label: str, value: Line, rows: list[Line]) -> list[Line]:
    """The label and the figure stand at the left of the graph's lowest row."""
    caption = lines.spread(span(label, DIM), value, _LABEL_CELLS - 1)
    margins = [span(" " * _LABEL_CELLS)] * (len(rows) - 1) + [lines.join(caption, lines.SPACE)]
    if len(rows) >= _TALL_GRAPH:
        margins[0] = span("100% ".rjust(_LABEL_CELLS), DIM)
    if len(rows) >= 2 * _TALL_GRAPH:
        margins[len(rows) // 2] = span("50% ".rjust(_LABEL_CELLS), DIM)
    return lines.side_by_side([margins, rows])


def _instances(device: Device, width: int) -> list[Line]:
    cells = [
        lines.fit(
            lines.apart(
                (
                    span(f"{device.index}:{position}", ACCENT),
                    span(clean(each.name).removeprefix("MIG "), DIM),
                    span(phrases.device_memory(each)),
                    EMPTY
                    if each.utilization_percent is None
                    else span(units.percent(each.utilization_percent)),
                ),
                lines.SPACE,
            ),
            width // 2,
        )
        for position, each in enumerate(device.instances if device.kind == "gpu" else ())
    ]
    return [lines.join(*cells[at : at + 2]) for at in range(0, len(cells), 2)]


def panel(device: Device, graphs: Graphs, width: int, height: int, selected: bool) -> list[Line]:
    inside, notes = width - 4, phrases.device_notes(device)
    silent = device.utilization_percent is None and device.memory_used_bytes is None
    if silent and notes:
        # With nothing to draw, the room goes to the reason and the fix.
        severity, text = notes.pop(0)
        body = lines.wrapped(text, inside, lines.TONES[severity])
        body = (
            body
            if len(body) <= height - 2
            else [*body[: height - 3], lines.apart(body[height - 3 :], lines.SPACE)]
        )
    else:
        body = [lines.as_many_as_fit(_facts(device), inside), *_instances(device, inside)]
        body += _two_graphs(device, graphs, inside - _LABEL_CELLS, height - 2 - len(body))
    title = lines.join(span(f"{device.index} ", lines.TITLE), span(clean(device.name), BOLD))
    if selected:
        title = span(title[0], SELECTED)
    footer = (
        span("; ".join(text for _, text in notes), lines.TONES[notes[0][0]]) if notes else EMPTY
    )
    border = ACCENT if selected else BAD if device.state not in ("ok", "asleep") else DIM
    body += [EMPTY] * (height - 2 - len(body))
    return lines.box(body, width, title, span(units.text(device.bus_id), DIM), footer, border)


def _two_graphs(device: Device, graphs: Graphs, width: int, height: int) -> list[Line]:
    lower = max(height // 3, 1) if height > 4 else height // 2
    load = graph(graphs.cells("load", device.id, width), height - lower, lines.LOAD)
    memory = graph(graphs.cells("memory", device.id, width), lower, lines.MEMORY)
    names = ("Duty", "HBM") if device.kind == "tpu" else ("Util", "Mem")
    return [
        *labelled_graph(names[0], span(units.percent(device.utilization_percent), BOLD), load),
        *labelled_graph(
            names[1], span(phrases.device_memory(device), _memory_style(device)), memory
        ),
    ]


def line(device: Device, graphs: Graphs, width: int, selected: bool, with_kind: bool) -> Line:
    index = f"{clean(device.kind[:1]).upper() * with_kind}{device.index}".rjust(2 + with_kind)
    name = fit(short_name(device), min(max(width // 5 - 2, 8), 24))
    start = lines.join(span(f"{index} ", lines.TITLE), span(name, BOLD))
    if selected:
        start = span(start[0], SELECTED)
    notes = phrases.device_notes(device)
    if notes and device.utilization_percent is None and device.memory_used_bytes is None:
        return lines.fit(lines.apart((start, span(notes[0][1], lines.TONES[notes[0][0]]))), width)
    parts = [start]
    if device.kind == "gpu":
        power = units.power_of(device.power_watts, device.power_limit_watts)
        parts.append(span(units.celsius(device.temperature_celsius).rjust(5), heat_style(device)))
        parts.append(span(power.rjust(9), WARN if device.slowdowns else PLAIN))
    else:
        parts += [span(" " * 15)] * with_kind
    memory = span(phrases.device_memory(device).rjust(13), _memory_style(device))
    parts.append(span(units.percent(device.utilization_percent).rjust(4), BOLD))
    room = width - sum(lines.width(part) + 1 for part in parts) - lines.width(memory) - 3
    lower = room // 3
    parts.append(sparkline(graphs.cells("load", device.id, room - lower), lines.LOAD))
    parts += [memory, sparkline(graphs.cells("memory", device.id, lower), lines.MEMORY)]
    return lines.fit(lines.apart(parts, lines.SPACE), width)
