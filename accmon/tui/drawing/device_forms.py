"""A device in each of its three forms: a panel, the compact form of a few rows, and a line."""

import math
import re
from collections.abc import Sequence
from itertools import chain
from typing import NamedTuple

from accmon import vendors
from accmon.formatting import units
from accmon.formatting.text import fit, shorten
from accmon.model.device import Device
from accmon.model.text import clean
from accmon.output import lines, wording
from accmon.output.lines import ACCENT, BAD, BOLD, DIM, EMPTY, GOOD, SPACE, Line, span
from accmon.output.table import fit_columns
from accmon.output.wording import Note
from accmon.tui.drawing import device_text
from accmon.tui.drawing.device_text import MEMORY_CELLS, UTIL_CAPTION_CELLS, DeviceCard
from accmon.tui.drawing.graphs import Graphs, time_axis

_MEMORY_CAPTION_CELLS = len(" 12.9 GiB 27.1 free")

_LOWEST_PANEL = 6
# Its owners, the captions, and two rows of graph.
_LEAST_PANEL_BODY = _LOWEST_PANEL - 2
# The two graphs are side by side, or one above the other where they have this many rows. A panel
# is narrow if half of it cannot hold the memory's whole caption.
_ROWS_TO_STACK_NARROW, _ROWS_TO_STACK_WIDE = 7, 15
_NARROW_CELLS = 56
# The sensors' graphs get a share of the rows, and only where those two keep enough.
_LOWEST_SENSORS, _SENSORS_PERCENT = 4, 30
_LEAST_ROWS_NARROW, _LEAST_ROWS_WIDE = 9, 6
_ROWS_FOR_OWNER_LINES, _MOST_OWNER_LINES = 9, 3
_WHOLE_PARTITION_CELLS = len("0:0 3g.40gb 19.0/40.0 GiB comp 52%  bw 41% ")
_AXIS_BLANKS = re.compile(r"(?<!\S) (?!\S)")

# In the compact form: the text, and the two plots together.
_LEAST_TEXT, _MOST_TEXT = 36, 56
_LEAST_PAIR = 36

# In a line. A whole owner is a user, a job's number and name, and a finding.
_LEAST_OWNER, _AMPLE_OWNER, _WHOLE_OWNER, _MOST_OWNER = 16, 24, 28, 44
# For the two graphs together.
_LEAST_GRAPHS, _USUAL_GRAPHS = 6, 15
_USE_TITLES = "COMP   BW"


class Widths(NamedTuple):
    """Of a line's parts. They are the same for every device, so that the lines line up."""

    has_mixed_kinds: bool
    memory_title: int
    label: int
    state: int
    utilization: int
    # 0 leaves one of these out.
    name: int = 0
    owner: int = 0
    heat: int = 0
    power: int = 0
    use: int = 0
    graphs: int = 0


# A panel


def lowest_panel(device: Device) -> int:
    return _LOWEST_PANEL + math.ceil(len(device.partitions) / 2)


def panel(card: DeviceCard, graphs: Graphs, width: int, height: int, selected: bool) -> list[Line]:
    """Who is on it, and the graphs of its utilisation and its memory, in a box."""
    device, cells, rows = card.device, width - 4, height - 2
    notes, sensors, axis = wording.device_notes(device), EMPTY, ""
    if _note_in_place_of_graphs(device, graphs):
        text, style = notes.pop(0)
        body = lines.wrapped(text, cells, style, most=rows)
        if len(body) < rows and card.owners:
            body.insert(0, device_text.owners_text(card, cells))
    else:
        sensors = device_text.sensors(device)
        owners, others = _owners_apart(card, cells, rows)
        partitions = _partitions(device, cells, rows - len(owners) - _LEAST_PANEL_BODY)
        plots, util_cells = _panel_plots(device, graphs, cells, rows - len(owners + partitions))
        *drawn, (axis, _) = plots
        body = [*owners, _owners_and_facts(others, cells, util_cells), *partitions, *drawn]
    flags = [device_text.finding_flag(card), *(span(*each) for each in notes)]
    state = device_text.availability_and_user(card)
    room = cells - lines.width(state) - lines.width(sensors) - 5
    name = shorten(f"{device.index} {wording.short_name(device)}", max(room, 6))
    title = lines.apart((span(name, device_text.title_style(device, selected)), state))
    border = _border_style(device, selected)
    footer = _with_axis(lines.apart(flags, span("; ", DIM)), axis, border)
    return [
        _edge("╭╮", title, sensors, width, border),
        *(
            (f"│ {text} │", f"{border} {styles} {border}")
            for text, styles in lines.block(body, cells, rows)
        ),
        _edge("╰╯", footer, EMPTY, width, border),
    ]


def _owners_apart(card: DeviceCard, width: int, rows: int) -> tuple[list[Line], DeviceCard]:
    """Owners that need it get a line each in a tall panel. The card is left with the others."""
    if rows < _ROWS_FOR_OWNER_LINES or len(card.owners) < 2 or not _is_crowded(card, width):
        return [], card
    *apart, _ = card.owners[:_MOST_OWNER_LINES]
    drawn = [device_text.owner_text(each, width) for each in apart]
    return drawn, card._replace(owners=card.owners[len(apart) :])


def _owners_and_facts(card: DeviceCard, width: int, util_cells: int) -> Line:
    """The facts take what the owners leave."""
    use = _use_left_over(card.device, util_cells, width // 2)
    owners = device_text.owners_text(card, width - lines.width(use) - 2 if use[0] else width)
    facts = _facts_after(use, card.device, width - lines.width(owners) - 2)
    return lines.spread(owners, facts, width)


def _is_crowded(card: DeviceCard, width: int) -> bool:
    has_task = any(each.job and each.job.progress_percent is not None for each in card.owners)
    return has_task or sum(len(each.user) + len(each.name) + 3 for each in card.owners) > width


def _partitions(device: Device, width: int, spare_rows: int) -> list[Line]:
    """Two to a line, unless their use needs a line each, and the graphs can spare that."""
    has_use = any(each.compute_percent is not None for each in device.partitions)
    is_tight = has_use and width // 2 < _WHOLE_PARTITION_CELLS
    across = 1 if is_tight and len(device.partitions) <= spare_rows else 2
    cells, room = [], width // across
    for position, each in enumerate(device.partitions):
        parts = [span(f"{device.index}:{position}", ACCENT)]
        if is_tight and across == 2:
            parts.append(span(units.in_gibibytes(each.memory_used_bytes)))
        else:
            parts.append(span(clean(each.name).removeprefix("MIG "), DIM))
            parts.append(span(wording.device_memory(each)))
        if each.utilization_percent is not None:
            parts.append(span(units.percent(each.utilization_percent)))
        text = lines.apart(parts, SPACE)
        use = device_text.use(device, room - lines.width(text) - 1, each)
        cells.append(lines.fit(lines.apart((text, use), SPACE), room))
    return [lines.join(*cells[at : at + across]) for at in range(0, len(cells), across)]


def _panel_plots(device: Device, graphs: Graphs, width: int, height: int) -> tuple[list[Line], int]:
    """Their lines, of which the last is a time axis, and the width of the utilisation's."""
    is_narrow, below = width < _NARROW_CELLS, []
    rows = max(height * _SENSORS_PERCENT // 100, _LOWEST_SENSORS)
    has_room = height - rows >= (_LEAST_ROWS_NARROW if is_narrow else _LEAST_ROWS_WIDE)
    if has_room and (sensors := device_text.sensor_plots(device)):
        below, height = graphs.plots(sensors, width, rows), height - rows
    if height < (_ROWS_TO_STACK_NARROW if is_narrow else _ROWS_TO_STACK_WIDE):
        widths = _pair_widths(width, len(device_text.memory_title(device)))
        return _pair(device, graphs, widths, height, has_axis=True) + below, widths[0]
    utilization = graphs.plot(
        device_text.utilization_plot(device, width), width, height // 2, has_axis=False
    )
    memory = graphs.plot(device_text.memory_plot(device, width), width, height - len(utilization))
    return utilization + memory + below, width


def _border_style(device: Device, selected: bool) -> str:
    if selected:
        return ACCENT
    if device_text.has_failed(device):
        return BAD
    return GOOD if device.availability == "free" else DIM


def _with_axis(footer: Line, axis: str, border: str) -> Line:
    """The box's bottom edge: the footer, and those of the axis's labels that lie beyond it."""
    start = axis.find("  ", lines.width(footer)) if footer[0] else 0
    if start < 0 or not axis.strip():
        return footer
    text = _AXIS_BLANKS.sub("─", axis[start:].rjust(len(axis) - lines.width(footer)))
    text = f" {text[1:]}" if footer[0] else text
    return lines.join(footer, (text, "".join([border if each == "─" else DIM for each in text])))


def _edge(ends: str, left: Line, right: Line, width: int, style: str) -> Line:
    left = lines.join(SPACE, left, SPACE) if left[0] else left
    right = lines.join(SPACE, right, SPACE) if right[0] else right
    inside = lines.spread(left, right, width - 2, ("─", style))
    return ends[0] + inside[0] + ends[1], style + inside[1] + style


# The compact form


def compact(
    card: DeviceCard, graphs: Graphs, widths: Widths, width: int, height: int, selected: bool
) -> list[Line]:
    """Text, and beside it utilisation and memory, each a graph under its figures."""
    device, margin = card.device, widths.label + 1
    lead, name = _lead(device, widths, selected), wording.short_name(device)
    if note := _note_in_place_of_graphs(device, graphs):
        owners = device_text.owners_text(card, width // 2)
        first = lines.apart((lead, span(name, DIM), owners), SPACE)
        reason = lines.wrapped(note[0], width - margin, note[1], most=height - 1)
        return lines.block([first, *lines.indented(reason, margin)], width, height)
    cells, pair = _compact_cells(widths, width)
    inner = cells - margin
    owners = device_text.owners_and_flag(card, max(cells - lines.width(lead) - 1, 0))
    sensors = device_text.sensors(device, with_limit=cells >= _LEAST_TEXT)
    room = max(inner - lines.width(sensors) - 1, 0)
    name = name if len(name) <= room else wording.model_name(device)
    use, about = _use_left_over(device, pair[0], inner if height > 2 else room), span(name, DIM)
    if height <= 2 and use[0] and device.availability == "busy":
        about = use
    rest = [lines.join(lines.fit(about, room), SPACE, sensors)]
    if height > 2:
        rest.append(_facts_after(use, device, inner))
    texts = [lines.join(lead, SPACE, owners), *lines.indented(rest, margin)]
    blocks = [lines.block(texts, cells, height), _pair(device, graphs, pair, height, False)]
    return lines.block(lines.side_by_side(blocks, lines.GAP), width, height)


def compact_axis(widths: Widths, window: int, width: int) -> Line:
    text, pair = _compact_cells(widths, width)
    axes = (time_axis(window, cells) for cells in pair)
    return lines.fit(lines.apart((span(" " * text), *axes)), width)


def _compact_cells(widths: Widths, width: int) -> tuple[int, tuple[int, int]]:
    """Of the text, and of the two graphs. A gap follows the text, and a blank ends the line."""
    text = max(min(max(width * 2 // 5, _LEAST_TEXT), _MOST_TEXT, width - 3 - _LEAST_PAIR), 0)
    return text, _pair_widths(width - 3 - text, widths.memory_title)


# A line


def line(card: DeviceCard, graphs: Graphs, widths: Widths, selected: bool) -> Line:
    device = card.device
    parts = [_lead(device, widths, selected), span(fit(wording.model_name(device), widths.name))]
    if note := _note_in_place_of_graphs(device, graphs):
        owners = device_text.owners_and_flag(card, widths.owner) if card.owners else EMPTY
        return lines.apart((*parts, owners, span(*note)), SPACE)
    heat, power = span(" " * widths.heat), ""
    if widths.heat and device.can_report("temperature_celsius"):
        heat = device_text.temperature(device.temperature_celsius, widths.heat)
    if widths.power and device.can_report("power_watts"):
        power = device_text.power(device, with_limit=widths.power > 6)
    memory_cells, util_cells = lines.shares(widths.graphs, 2)
    parts += [
        device_text.owners_and_flag(card, widths.owner),
        heat,
        span(power.rjust(widths.power)),
        span(wording.reading(device, "utilization_percent").rjust(widths.utilization), BOLD),
        _use_figures(device) if widths.use else EMPTY,
        graphs.sparkline(("utilization", device.id), util_cells, lines.UTIL),
        span(units.gibibytes(device.memory_used_bytes, MEMORY_CELLS).rjust(MEMORY_CELLS), BOLD),
        graphs.sparkline(("memory", device.id), memory_cells, lines.MEMORY),
        device_text.free_memory(device),
    ]
    return lines.apart(parts, SPACE)


def _use_figures(device: Device) -> Line:
    compute, bandwidth = map(units.percent, (device.compute_percent, device.bandwidth_percent))
    return span(f"{compute:>4} {bandwidth:>4}", device_text.use_style(device))


def line_titles(devices: Sequence[Device], widths: Widths, window: int) -> Line:
    """Devices that are all alike are named here, once."""
    labels = vendors.labels_of(devices[0])
    name = "" if widths.name else "mixed"
    if len(set(map(wording.model_name, devices))) == 1:
        name = wording.short_name(devices[0])
    lead = sum(each + 1 for each in (widths.label, widths.state, widths.name, widths.owner) if each)
    memory_cells, util_cells = lines.shares(widths.graphs, 2)
    unit = f"{labels.short_memory.upper()} GiB"
    parts = (
        fit(f" {len(devices)}x {name}" if name else "", lead - 1),
        fit("TEMP", widths.heat, right=True),
        fit("POWER", widths.power, right=True),
        fit(labels.short_utilization.upper(), widths.utilization, right=True),
        _USE_TITLES if widths.use else "",
        time_axis(window, util_cells)[0],
        "USED",
        fit((unit if len(unit) <= memory_cells else "GiB").center(memory_cells), memory_cells),
        "FREE",
    )
    return span(" ".join(filter(None, parts)) + " ", lines.HEADING)


def widths_of(devices: Sequence[Device], width: int) -> Widths:
    """Parts grow, or appear, in the order of their worth."""
    mixed_kinds = len({each.kind for each in devices}) > 1
    names = set(map(wording.model_name, devices))
    name = max(map(len, names)) if len(names) > 1 else 0
    heats = (each.temperature_celsius for each in devices if each.can_report("temperature_celsius"))
    has_power = any(each.can_report("power_watts") for each in devices)
    watts = 5 if all(0 < (each.power_limit_watts or 0) < 800 for each in devices) else 6
    least = {
        "label": max(len(str(each.index)) for each in devices) + 1 + int(mixed_kinds),
        "state": min(max(len(device_text.availability(each)[0]) for each in devices), 12),
        "utilization": 5 if any(each.estimated for each in devices) else 4,
    }
    wishes = (
        ("graphs", _LEAST_GRAPHS),
        ("owner", _LEAST_OWNER // 2),
        ("heat", max((4 if round(each or 0) < 100 else 5 for each in heats), default=0)),
        ("owner", _LEAST_OWNER),
        ("use", len(_USE_TITLES) if wording.reports_use(devices) else 0),
        ("graphs", _USUAL_GRAPHS),
        ("name", min(name, 12)),
        ("owner", _AMPLE_OWNER),
        ("power", watts if has_power else 0),
        ("owner", _WHOLE_OWNER),
        ("graphs", width * 3 // 10),
        ("power", 11 if has_power and width >= 100 else 0),
        ("name", min(name, 24)),
        ("owner", min(width // 4, _MOST_OWNER)),
    )
    # The memory used and free each have a blank, and so have the second graph and the line's end.
    room = width - 2 * MEMORY_CELLS - 4
    cells = fit_columns(room, 1, least, {}, wishes, in_part=False)
    if "graphs" in cells:
        cells = fit_columns(room, 1, cells, {}, [("graphs", width)])
    return Widths(mixed_kinds, max(len(device_text.memory_title(d)) for d in devices), **cells)


# What the forms share


def _note_in_place_of_graphs(device: Device, graphs: Graphs) -> Note | None:
    """With nothing to draw, the room goes to the reason and the fix.

    A device that has just failed still has graphs, of what led up to it.
    """
    if device.utilization_percent is not None or device.memory_used_bytes is not None:
        return None
    if graphs.has_any(("utilization", device.id)) or graphs.has_any(("memory", device.id)):
        return None
    return next(iter(wording.device_notes(device)), None)


def _use_left_over(device: Device, util_cells: int, cells: int) -> Line:
    """Its use, where the utilisation's caption has no room for that."""
    if device_text.use_beside_utilization(device, util_cells)[0]:
        return EMPTY
    return device_text.use(device, cells)


def _facts_after(use: Line, device: Device, cells: int) -> Line:
    return lines.as_many_as_fit(chain([use] if use[0] else [], device_text.facts(device)), cells)


def _lead(device: Device, widths: Widths, selected: bool) -> Line:
    kind = clean(device.kind[:1].upper()) if widths.has_mixed_kinds else ""
    label = f"{kind}{device.index}".rjust(widths.label) + " "
    state = lines.fit(device_text.availability(device), widths.state)
    if selected:
        return span(label + state[0], lines.SELECTED)
    return lines.join(span(label, device_text.title_style(device)), state)


def _pair_widths(width: int, longest_title: int) -> tuple[int, int]:
    """Of the two graphs, side by side: equal, unless the memory's caption needs more."""
    both = width - lines.width(lines.GAP)
    memory = max(both // 2, min(longest_title + _MEMORY_CAPTION_CELLS, both - UTIL_CAPTION_CELLS))
    return both - memory, memory


def _pair(
    device: Device, graphs: Graphs, widths: tuple[int, int], height: int, has_axis: bool
) -> list[Line]:
    """The utilisation, and beside it the memory."""
    utilization = graphs.plot(
        device_text.utilization_plot(device, widths[0]), widths[0], height, has_axis
    )
    memory = graphs.plot(device_text.memory_plot(device, widths[1]), widths[1], height, has_axis)
    return lines.side_by_side([utilization, memory], lines.GAP)
