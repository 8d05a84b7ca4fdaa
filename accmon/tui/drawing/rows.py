"""Devices without boxes: in the compact form of a few rows each, or as a line each."""

from collections.abc import Sequence
from typing import NamedTuple

from accmon import vendors
from accmon.formatting.text import fit
from accmon.model.device import Device
from accmon.model.text import clean
from accmon.tui.drawing import cards, figures, lines, notes, plots
from accmon.tui.drawing.cards import Card
from accmon.tui.drawing.graphs import Graphs, time_axis
from accmon.tui.drawing.lines import BOLD, DIM, EMPTY, SPACE, Line, span

_LEAST_OWNER, _AMPLE_OWNER, _MOST_OWNER = 16, 24, 44
# A user, a job's number and name, and a finding.
_WHOLE_OWNER = 28
# For the two graphs together.
_LEAST_GRAPHS, _USUAL_GRAPHS = 6, 15
_LEAST_TEXT, _MOST_TEXT = 36, 56
_LEAST_PAIR = 36


class Widths(NamedTuple):
    """In cells, the same for every device, so that they line up. 0 leaves a part out."""

    label: int
    state: int
    load: int
    memory_title: int
    has_mixed_kinds: bool
    name: int
    owner: int
    heat: int
    power: int
    graphs: int


def widths_of(devices: Sequence[Device], width: int) -> Widths:
    """Parts grow, or appear, in the order of their worth."""
    mixed_kinds = len({each.kind for each in devices}) > 1
    names = {figures.model_name(each) for each in devices}
    label = max(len(str(each.index)) for each in devices) + 1 + int(mixed_kinds)
    state = min(max(len(figures.availability(each)[0]) for each in devices), 12)
    heats = (each.temperature_celsius for each in devices if each.can_report("temperature_celsius"))
    heat = max((4 if round(each or 0) < 100 else 5 for each in heats), default=0)
    has_power, longest = (
        any(each.can_report("power_watts") for each in devices),
        max(map(len, names)),
    )
    watts = 5 if all(0 < (each.power_limit_watts or 0) < 800 for each in devices) else 6
    sizes = dict.fromkeys(("name", "owner", "heat", "power", "graphs"), 0)
    load = 5 if any(each.estimated for each in devices) else 4
    title = max(len(figures.memory_title(each)) for each in devices)
    # The memory used and free take 4 cells each. Each of these five parts has a blank, and so has
    # the second graph.
    left = width - label - state - load - 14
    for part, cells in (
        ("graphs", _LEAST_GRAPHS),
        ("owner", _LEAST_OWNER // 2),
        ("heat", heat),
        ("owner", _LEAST_OWNER),
        ("graphs", _USUAL_GRAPHS),
        ("name", min(longest, 12) if len(names) > 1 else 0),
        ("owner", _AMPLE_OWNER),
        ("power", watts if has_power else 0),
        ("owner", _WHOLE_OWNER),
        ("graphs", width * 3 // 10),
        ("power", 11 if has_power and width >= 100 else 0),
        ("name", min(longest, 24) if len(names) > 1 else 0),
        ("owner", min(width // 4, _MOST_OWNER)),
    ):
        if 0 < (cost := cells - sizes[part] + int(not sizes[part])) <= left and cells:
            sizes[part], left = cells, left - cost
    sizes["graphs"] += max(left, 0) if sizes["graphs"] else 0
    return Widths(label, state, load, title, mixed_kinds, **sizes)


def _lead(device: Device, widths: Widths, selected: bool) -> Line:
    kind = clean(device.kind[:1].upper()) if widths.has_mixed_kinds else ""
    label = f"{kind}{device.index}".rjust(widths.label) + " "
    state = lines.fit(figures.availability(device), widths.state)
    if selected:
        return span(label + state[0], lines.SELECTED)
    return lines.join(span(label, figures.title_style(device, selected)), state)


def titles(devices: Sequence[Device], widths: Widths, window: int) -> Line:
    """For the lines. Devices that are all alike are named here, once."""
    labels = vendors.labels_of(devices[0])
    name = "" if widths.name else "mixed"
    if len({figures.model_name(each) for each in devices}) == 1:
        name = figures.short_name(devices[0])
    lead = sum(each + 1 for each in (widths.label, widths.state, widths.name, widths.owner) if each)
    memory_cells, load_cells = lines.shares(widths.graphs, 2)
    unit = f"{labels.short_memory.upper()} GiB"
    parts = (
        fit(f" {len(devices)}x {name}" if name else "", lead - 1),
        fit("TEMP", widths.heat, right=True),
        fit("POWER", widths.power, right=True),
        fit(labels.short_load.upper(), widths.load, right=True),
        time_axis(window, load_cells)[0],
        "USED",
        fit((unit if len(unit) <= memory_cells else "GiB").center(memory_cells), memory_cells),
        "FREE",
    )
    return span(" ".join(filter(None, parts)) + " ", lines.HEADING)


def line(card: Card, graphs: Graphs, widths: Widths, selected: bool) -> Line:
    device = card.device
    parts = [_lead(device, widths, selected), span(fit(figures.model_name(device), widths.name))]
    if plots.has_nothing_to_draw(device, graphs) and (remarks := notes.of_device(device)):
        owners = cards.owners_and_flag(card, widths.owner) if card.owners else EMPTY
        return lines.apart((*parts, owners, span(*remarks[0])), SPACE)
    heat, power = span(" " * widths.heat), span(" " * widths.power)
    if widths.heat and device.can_report("temperature_celsius"):
        heat = figures.temperature(device.temperature_celsius, widths.heat)
    if widths.power and device.can_report("power_watts"):
        text = figures.power(device, with_limit=widths.power > 6)[0]
        power = span(text.rjust(widths.power))
    memory_cells, load_cells = lines.shares(widths.graphs, 2)
    used, total = device.memory_used_bytes, device.memory_total_bytes
    parts += [
        cards.owners_and_flag(card, widths.owner),
        heat,
        power,
        span(plots.load_text(device).rjust(widths.load), BOLD),
        graphs.sparkline(("load", device.id), load_cells, lines.LOAD),
        span(figures.gibibytes(used).rjust(4), BOLD),
        graphs.sparkline(("memory", device.id), memory_cells, lines.MEMORY),
        figures.free_figure(used, total, figures.free_memory(device)),
    ]
    return lines.apart(parts, SPACE)


def _compact_cells(widths: Widths, width: int) -> tuple[int, tuple[int, int]]:
    """Of the text, and of the two graphs. A gap follows the text, and a blank ends the line."""
    text = max(min(max(width * 2 // 5, _LEAST_TEXT), _MOST_TEXT, width - 3 - _LEAST_PAIR), 0)
    return text, plots.pair_widths(width - 3 - text, widths.memory_title)


def compact_axis(widths: Widths, window: int, width: int) -> Line:
    text, pair = _compact_cells(widths, width)
    axes = (time_axis(window, max(cells, 0)) for cells in pair)
    return lines.fit(lines.apart((span(" " * text), *axes)), width)


def compact(
    card: Card, graphs: Graphs, widths: Widths, width: int, height: int, selected: bool
) -> list[Line]:
    """Text, and beside it the load and the memory, each a graph under its figures."""
    device, margin = card.device, widths.label + 1
    lead, name = _lead(device, widths, selected), figures.short_name(device)

    def block(drawn: list[Line], cells: int) -> list[Line]:
        return [lines.fit(each, cells) for each in (drawn + [EMPTY] * height)[:height]]

    if plots.has_nothing_to_draw(device, graphs) and (remarks := notes.of_device(device)):
        text, style = remarks[0]
        first = lines.apart((lead, span(name, DIM), cards.owners_text(card, width // 2)), SPACE)
        reason = lines.wrapped(text, width - margin, style, most=height - 1)
        return block([first, *lines.indented(reason, margin)], width)
    cells, pair = _compact_cells(widths, width)
    inner = cells - margin
    owners = cards.owners_and_flag(card, max(cells - lines.width(lead) - 1, 0))
    sensors = figures.sensors(device, with_limit=cells >= _LEAST_TEXT)
    room = max(inner - lines.width(sensors) - 1, 0)
    name = name if len(name) <= room else figures.model_name(device)
    rest = [lines.join(span(fit(name, room), DIM), SPACE, sensors)]
    if height > 2:
        rest.append(lines.as_many_as_fit(figures.facts(device), inner))
    texts = block([lines.join(lead, SPACE, owners), *lines.indented(rest, margin)], cells)
    drawn = plots.pair(device, graphs, pair, height, has_axis=False)
    return block(lines.side_by_side([texts, drawn], lines.GAP), width)
