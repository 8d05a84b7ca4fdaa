"""Devices without boxes: in the compact form of a few rows each, or as a line each."""

from collections.abc import Sequence
from typing import NamedTuple

from accmon import vendors
from accmon.formatting.text import fit, shorten
from accmon.model.snapshot import Device
from accmon.model.text import clean
from accmon.tui.drawing import cards, figures, lines, notes, plots
from accmon.tui.drawing.cards import Card
from accmon.tui.drawing.graphs import Graphs, bar, time_axis
from accmon.tui.drawing.lines import BOLD, DIM, EMPTY, SPACE, Line, span

_LEAST_OWNER, _AMPLE_OWNER, _MOST_OWNER = 16, 24, 44
# A user, a job's number and name, and a finding.
_WHOLE_OWNER = 28
_LEAST_GRAPH = 8
_LEAST_TEXT, _MOST_TEXT = 50, 66


class Widths(NamedTuple):
    """In cells, the same for every device, so that they line up. 0 leaves a part out."""

    label: int
    state: int
    load: int
    name: int = 0
    owner: int = 0
    heat: int = 0
    power: int = 0
    graph: int = 0
    bar: int = 0
    has_mixed_kinds: bool = False


def widths_of(devices: Sequence[Device], width: int) -> Widths:
    """Parts grow, or appear, in the order of their worth."""
    mixed_kinds = len({each.kind for each in devices}) > 1
    names = {figures.model_name(each) for each in devices}
    label = max(len(str(each.index)) for each in devices) + 1 + int(mixed_kinds)
    state = min(max(len(figures.availability(each)[0]) for each in devices), 12)
    heat = 5 if any(each.can_report("temperature_celsius") for each in devices) else 0
    has_power, longest = (
        any(each.can_report("power_watts") for each in devices),
        max(map(len, names)),
    )
    watts = 5 if all(0 < (each.power_limit_watts or 0) < 800 for each in devices) else 6
    sizes = dict.fromkeys(("name", "owner", "heat", "power", "graph", "bar"), 0)
    load = 5 if any(each.estimated for each in devices) else 4
    # The memory used and free take 4 cells each, and each of these five parts has a blank.
    left = width - label - state - load - 13
    for part, cells in (
        ("heat", heat),
        ("owner", _LEAST_OWNER // 2),
        ("graph", _LEAST_GRAPH // 2),
        ("bar", 6),
        ("owner", _LEAST_OWNER),
        ("graph", _LEAST_GRAPH),
        ("name", min(longest, 12) if len(names) > 1 else 0),
        ("owner", _AMPLE_OWNER),
        ("power", watts if has_power else 0),
        ("owner", _WHOLE_OWNER),
        ("graph", width // 7),
        ("bar", width // 9),
        ("power", 11 if has_power and width >= 100 else 0),
        ("name", min(longest, 24) if len(names) > 1 else 0),
        ("owner", min(width // 4, _MOST_OWNER)),
    ):
        if 0 < (cost := cells - sizes[part] + int(not sizes[part])) <= left and cells:
            sizes[part], left = cells, left - cost
    sizes["graph"] += max(left, 0) if sizes["graph"] else 0
    return Widths(label, state, load, has_mixed_kinds=mixed_kinds, **sizes)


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
    unit = f"{labels.short_memory.upper()}, GiB" if widths.bar >= 12 else "GiB"
    memory = fit(unit.center(widths.bar), widths.bar)
    parts = (
        fit(f" {len(devices)}x {name}" if name else "", lead - 1),
        fit("TEMP", widths.heat, right=True),
        fit("POWER", widths.power, right=True),
        fit(labels.short_load.upper(), widths.load, right=True),
        time_axis(window, widths.graph)[0] if widths.graph >= _LEAST_GRAPH else " " * widths.graph,
        "USED",
        memory,
        "FREE",
    )
    return span(" ".join(filter(None, parts)) + " ", lines.HEADING)


def line(card: Card, graphs: Graphs, widths: Widths, selected: bool) -> Line:
    device = card.device
    parts = [_lead(device, widths, selected), span(fit(figures.model_name(device), widths.name))]
    if figures.has_nothing_to_draw(device) and (remarks := notes.of_device(device)):
        owners = cards.owners_and_flag(card, widths.owner) if card.owners else EMPTY
        return lines.apart((*parts, owners, span(*remarks[0])), SPACE)
    heat, power = span(" " * widths.heat), span(" " * widths.power)
    if widths.heat and device.can_report("temperature_celsius"):
        heat = figures.temperature(device.temperature_celsius, widths.heat)
    if widths.power and device.can_report("power_watts"):
        text = figures.power(device, with_limit=widths.power > 6)[0]
        power = span(text.rjust(widths.power))
    parts += [
        cards.owners_and_flag(card, widths.owner),
        heat,
        power,
        span(plots.load_text(device).rjust(widths.load), BOLD),
        graphs.sparkline(("load", device.id), widths.graph, lines.LOAD),
        span(figures.gibibytes(device.memory_used_bytes).rjust(4)),
        bar(device.memory_percent, widths.bar, lines.MEMORY),
        span(figures.gibibytes(figures.free_memory(device)).rjust(4), figures.memory_style(device)),
    ]
    return lines.apart(parts, SPACE)


def _text_cells(width: int) -> int:
    return min(max(width * 3 // 5, _LEAST_TEXT), _MOST_TEXT, width)


def compact_axis(window: int, width: int) -> Line:
    cells = _text_cells(width)
    return lines.fit(
        lines.indented([time_axis(window, max(width - cells - 1, 0))], cells)[0], width
    )


def compact(
    card: Card, graphs: Graphs, widths: Widths, width: int, height: int, selected: bool
) -> list[Line]:
    """Text at the left, and beside it a graph of the load as high as the text."""
    device, margin = card.device, widths.label + 1
    lead, name = _lead(device, widths, selected), figures.short_name(device)
    if figures.has_nothing_to_draw(device) and (remarks := notes.of_device(device)):
        text, style = remarks[0]
        first = lines.apart((lead, span(name, DIM), cards.owners_text(card, width // 2)), SPACE)
        drawn = [first, *lines.indented(lines.wrapped(text, width - margin, style), margin)]
        return [lines.fit(each, width) for each in (drawn + [EMPTY] * height)[:height]]
    cells = _text_cells(width)
    load = span(f"{plots.load_text(device):>5} ", BOLD)
    sensors = figures.sensors(device, with_limit=cells >= 56)
    right = lines.join(sensors, load) if height == 2 else load
    owners = cards.owners_and_flag(card, max(cells - lines.width(lead) - lines.width(right) - 2, 0))
    inner = cells - margin - 1
    if height == 2:
        name = name if len(name) <= inner - 38 else figures.model_name(device)
        named = span(shorten(name, inner - 32) + " ", DIM) if inner >= 40 else EMPTY
        rest = [lines.join(named, figures.memory_row(device, inner - lines.width(named), False))]
    else:
        rest = [lines.spread(span(name, DIM), sensors, inner), figures.memory_row(device, inner)]
    if height > 3:
        extremes = plots.range_text(plots.load_plot(device), graphs, inner)
        facts = lines.as_many_as_fit(figures.facts(device), inner - lines.width(extremes) - 2)
        rest.append(lines.spread(facts, extremes, inner))
    text_rows = [lines.spread(lines.join(lead, SPACE, owners), right, cells)]
    text_rows += [lines.fit(each, cells) for each in lines.indented(rest, margin)]
    graph = graphs.draw(("load", device.id), width - cells - 1, height, lines.LOAD)
    return [lines.fit(each, width) for each in lines.side_by_side([text_rows, graph])]
