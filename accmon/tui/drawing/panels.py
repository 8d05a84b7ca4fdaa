"""One device, as a panel or as a single line."""

import math

from accmon import vendors
from accmon.formatting import units
from accmon.formatting.text import fit
from accmon.model.snapshot import Device
from accmon.model.text import clean
from accmon.outputs import phrases
from accmon.tui.drawing import lines
from accmon.tui.drawing.graphs import Graphs
from accmon.tui.drawing.lines import ACCENT, BAD, BOLD, DIM, EMPTY, PLAIN, WARN, Line, span
from accmon.tui.drawing.notes import has_failed

_LOWEST_PANEL = 5
_CAPTION_CELLS = 19
# From this many rows on, a graph shows its scale.
_TALL_GRAPH = 4
_WARM_CELSIUS, _HOT_CELSIUS = 75, 85
_NEARLY_FULL_PERCENT = 95


def lowest_height(device: Device) -> int:
    return _LOWEST_PANEL + math.ceil(len(device.partitions) / 2)


def short_name(device: Device) -> str:
    return clean(device.name).removeprefix("NVIDIA ").removeprefix("GeForce ") or "?"


def _title(device: Device, index: str, name: str, selected: bool) -> Line:
    if selected:
        return span(f"{index} {name}", lines.SELECTED)
    if has_failed(device):
        return span(f"{index} {name}", lines.ALERT)
    return lines.join(span(f"{index} ", lines.TITLE), span(name, BOLD))


def _has_nothing_to_draw(device: Device) -> bool:
    return device.utilization_percent is None and device.memory_used_bytes is None


def _temperature(device: Device, cells: int = 0) -> Line:
    celsius = device.temperature_celsius
    text = units.celsius(celsius).rjust(cells)
    if celsius is None or celsius < _WARM_CELSIUS:
        return span(text)
    return span(text, WARN if celsius < _HOT_CELSIUS else BAD)


def _memory(device: Device, cells: int = 0) -> Line:
    percent = device.memory_percent
    nearly_full = percent is not None and percent >= _NEARLY_FULL_PERCENT
    return span(phrases.device_memory(device).rjust(cells), WARN if nearly_full else PLAIN)


def _sensor_facts(device: Device) -> list[Line]:
    """The most wanted first, since a narrow panel cuts the rest."""
    facts = []
    if device.can_report("temperature_celsius"):
        facts.append(_temperature(device))
    if device.can_report("performance_state"):
        facts.append(span(units.text(device.performance_state)))
    if device.can_report("power_watts"):
        # As wide as it is at the limit, so that what follows stays in its place.
        cells = 2 * len(units.number(device.power_limit_watts)) + len("/ W")
        power = units.power_of(device.power_watts, device.power_limit_watts).rjust(cells)
        facts.append(span(power, WARN if "power limit" in device.slowdowns else PLAIN))
    if device.sm_activity_percent is not None:
        facts.append(lines.labelled("SM", units.percent(device.sm_activity_percent)))
        facts.append(lines.labelled("tensor", units.percent(device.tensor_activity_percent)))
    if device.can_report("fan_percent"):
        facts.append(lines.labelled("fan", units.percent(device.fan_percent)))
    if device.can_report("sm_clock_hertz"):
        facts.append(span(units.hertz(device.sm_clock_hertz)))
    if device.can_report("ecc_uncorrected_errors"):
        errors = device.ecc_uncorrected_errors
        count = "off" if device.ecc_enabled is False else units.number(errors)
        facts.append(lines.labelled("ECC", count, BAD if errors else PLAIN))
    if device.compute_mode not in (None, "default"):
        facts.append(span(units.text(device.compute_mode), ACCENT))
    for name, percent in (("enc", device.encoder_percent), ("dec", device.decoder_percent)):
        if percent:
            facts.append(lines.labelled(name, units.percent(percent)))
    for name, received, sent in (
        ("PCIe", device.pcie_rx_bytes_per_second, device.pcie_tx_bytes_per_second),
        ("NVLink", device.nvlink_rx_bytes_per_second, device.nvlink_tx_bytes_per_second),
    ):
        if received is not None and sent is not None:
            facts.append(lines.labelled(name, units.rate(received + sent)))
    return facts


def _runtime_facts(device: Device) -> list[Line]:
    """For a device that has no sensors."""
    facts = []
    loads = [each.utilization_percent for each in device.instances]
    if any(load is not None for load in loads):
        facts.append(lines.labelled("cores", " ".join(map(units.percent, loads))))
    if device.memory_bandwidth_percent is not None:
        label = f"{vendors.labels_of(device).short_memory} bandwidth"
        facts.append(lines.labelled(label, units.percent(device.memory_bandwidth_percent)))
    if device.hlo_queue_size is not None:
        facts.append(lines.labelled("HLO queue", units.number(device.hlo_queue_size)))
    if device.idle_seconds:
        facts.append(lines.labelled("idle", units.duration(device.idle_seconds)))
    if device.runtime_ids is not None:
        facts.append(lines.labelled("runtime id", units.text(device.runtime_ids)))
    return facts


def _partitions(device: Device, width: int) -> list[Line]:
    """Two to a line."""
    cells = []
    for position, each in enumerate(device.partitions):
        parts = [
            span(f"{device.index}:{position}", ACCENT),
            span(clean(each.name).removeprefix("MIG "), DIM),
            span(phrases.device_memory(each)),
        ]
        if each.utilization_percent is not None:
            parts.append(span(units.percent(each.utilization_percent)))
        cells.append(lines.fit(lines.apart(parts, lines.SPACE), width // 2))
    return [lines.join(*cells[at : at + 2]) for at in range(0, len(cells), 2)]


def _captioned(label: str, value: Line, graph: list[Line]) -> list[Line]:
    """The label and the figure stand at the left of the graph's lowest row."""
    caption = lines.join(lines.spread(span(label, DIM), value, _CAPTION_CELLS - 1), lines.SPACE)
    margins = [span(" " * _CAPTION_CELLS)] * (len(graph) - 1) + [caption]
    if len(graph) >= _TALL_GRAPH:
        margins[0] = span("100% ".rjust(_CAPTION_CELLS), DIM)
    if len(graph) >= 2 * _TALL_GRAPH:
        margins[len(graph) // 2] = span("50% ".rjust(_CAPTION_CELLS), DIM)
    return lines.side_by_side([margins, graph])


def _load_and_memory(device: Device, graphs: Graphs, width: int, height: int) -> list[Line]:
    labels, cells = vendors.labels_of(device), width - _CAPTION_CELLS
    memory_rows = height // 3 if height > 4 else height // 2
    load = graphs.draw(("load", device.id), cells, height - memory_rows, lines.LOAD)
    memory = graphs.draw(("memory", device.id), cells, memory_rows, lines.MEMORY)
    return [
        *_captioned(labels.short_load, span(units.percent(device.utilization_percent), BOLD), load),
        *_captioned(labels.short_memory, _memory(device), memory),
    ]


def panel(device: Device, graphs: Graphs, width: int, height: int, selected: bool) -> list[Line]:
    cells, rows, notes = width - 4, height - 2, phrases.device_notes(device)
    if notes and _has_nothing_to_draw(device):
        # The room goes to the reason and the fix.
        severity, text = notes.pop(0)
        body = lines.wrapped(text, cells, lines.TONES[severity])
        if len(body) > rows:
            body[rows - 1 :] = [lines.apart(body[rows - 1 :], lines.SPACE)]
    else:
        facts = _sensor_facts(device) or _runtime_facts(device)
        body = [lines.as_many_as_fit(facts, cells), *_partitions(device, cells)]
        body += _load_and_memory(device, graphs, cells, rows - len(body))
    body += [EMPTY] * (rows - len(body))
    footer = EMPTY
    if notes:
        gravest, _ = notes[0]
        footer = span("; ".join(text for _, text in notes), lines.TONES[gravest])
    border = BAD if has_failed(device) else DIM
    title = _title(device, str(device.index), clean(device.name), selected)
    corner = span(units.text(device.bus_id), DIM)
    return lines.box(body, width, title, corner, footer, ACCENT if selected else border)


def line(device: Device, graphs: Graphs, width: int, selected: bool, mixed_kinds: bool) -> Line:
    index = f"{device.index:2}"
    if mixed_kinds:
        index = clean(f"{device.kind[:1].upper()}{device.index}").rjust(3)
    name = fit(short_name(device), min(max(width // 5 - 2, 8), 24))
    parts = [_title(device, index, name, selected)]
    notes = phrases.device_notes(device)
    if notes and _has_nothing_to_draw(device):
        severity, text = notes[0]
        return lines.fit(lines.apart((*parts, span(text, lines.TONES[severity]))), width)
    if has_failed(device):
        parts.append(span(fit(clean(device.state), 15), lines.ALERT))
    elif device.can_report("temperature_celsius") or device.can_report("power_watts"):
        power = units.power_of(device.power_watts, device.power_limit_watts).rjust(9)
        parts += [_temperature(device, 5), span(power, WARN if device.slowdowns else PLAIN)]
    elif mixed_kinds:
        parts.append(span(" " * 15))
    parts.append(span(units.percent(device.utilization_percent).rjust(4), BOLD))
    memory = _memory(device, 13)
    room = width - sum(lines.width(part) + 1 for part in (*parts, memory)) - 2
    parts += [
        graphs.sparkline(("load", device.id), room - room // 3, lines.LOAD),
        memory,
        graphs.sparkline(("memory", device.id), room // 3, lines.MEMORY),
    ]
    return lines.fit(lines.apart(parts, lines.SPACE), width)
