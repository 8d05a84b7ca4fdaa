"""One device as a panel: who is on it, and the graphs of its load and its memory, in a box."""

import math
import re
from functools import lru_cache

from accmon.formatting import units
from accmon.formatting.text import shorten
from accmon.model.device import Device
from accmon.model.text import clean
from accmon.output import phrases
from accmon.tui.drawing import cards, figures, lines, notes, plots
from accmon.tui.drawing.cards import Card
from accmon.tui.drawing.graphs import Graphs
from accmon.tui.drawing.lines import ACCENT, BAD, DIM, EMPTY, GOOD, Line, span

_LOWEST_PANEL = 6
# Load and memory are side by side, or one above the other where they have this many rows. A panel
# is narrow if half of it cannot hold the memory's whole caption.
_ROWS_TO_STACK_NARROW, _ROWS_TO_STACK_WIDE = 7, 15
_NARROW_CELLS = 56
# The sensors' graphs get a share of the rows, and only where load and memory keep enough.
_LOWEST_SENSORS, _SENSORS_PERCENT = 4, 30
_LEAST_ROWS_NARROW, _LEAST_ROWS_WIDE = 9, 6
_AXIS_BLANKS = re.compile(r"(?<!\S) (?!\S)")
_ROWS_FOR_OWNER_LINES, _MOST_OWNER_LINES = 9, 3


def lowest_height(device: Device) -> int:
    return _LOWEST_PANEL + math.ceil(len(device.partitions) / 2)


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


def _is_crowded(card: Card, width: int) -> bool:
    has_task = any(each.job and each.job.progress_percent is not None for each in card.owners)
    return has_task or sum(len(each.user) + len(each.name) + 3 for each in card.owners) > width


def _owner_lines(card: Card, width: int, rows: int) -> list[Line]:
    """Owners that need it get a line each in a tall panel. Other facts take what is left."""
    drawn: list[Line] = []
    if rows >= _ROWS_FOR_OWNER_LINES and len(card.owners) > 1 and _is_crowded(card, width):
        *apart, _ = card.owners[:_MOST_OWNER_LINES]
        drawn = [cards.owner_text(each, width) for each in apart]
        card = card._replace(owners=card.owners[len(apart) :])
    last = cards.owners_text(card, width)
    facts = lines.as_many_as_fit(figures.facts(card.device), width - lines.width(last) - 2)
    return [*drawn, lines.spread(last, facts, width)]


def _graphs(device: Device, graphs: Graphs, width: int, height: int) -> list[Line]:
    """The last of the lines is a time axis."""
    is_narrow, below = width < _NARROW_CELLS, []
    rows = max(height * _SENSORS_PERCENT // 100, _LOWEST_SENSORS)
    has_room = height - rows >= (_LEAST_ROWS_NARROW if is_narrow else _LEAST_ROWS_WIDE)
    if has_room and (sensors := plots.sensor_plots(device)):
        below, height = plots.grid(sensors, graphs, width, len(sensors), rows), height - rows
    if height < (_ROWS_TO_STACK_NARROW if is_narrow else _ROWS_TO_STACK_WIDE):
        widths = plots.pair_widths(width, len(figures.memory_title(device)))
        return plots.pair(device, graphs, widths, height) + below
    load, memory = plots.load_plot(device), plots.memory_plot(device, width)
    above = plots.draw(load, graphs, width, height // 2, has_axis=False)
    return above + plots.draw(memory, graphs, width, height - len(above)) + below


@lru_cache(maxsize=64)
def _with_axis(footer: Line, axis: str, border: str) -> Line:
    """The box's bottom edge: the footer, and those of the axis's labels that lie beyond it."""
    start = axis.find("  ", lines.width(footer)) if footer[0] else 0
    if start < 0 or not axis.strip():
        return footer
    text = _AXIS_BLANKS.sub("─", axis[start:].rjust(len(axis) - lines.width(footer)))
    text = f" {text[1:]}" if footer[0] else text
    return lines.join(footer, (text, "".join(border if each == "─" else DIM for each in text)))


def panel(card: Card, graphs: Graphs, width: int, height: int, selected: bool) -> list[Line]:
    device, cells, rows = card.device, width - 4, height - 2
    remarks, sensors, axis = notes.of_device(device), EMPTY, ""
    if remarks and plots.has_nothing_to_draw(device, graphs):
        # The room goes to the reason and the fix.
        text, style = remarks.pop(0)
        body = lines.wrapped(text, cells, style, most=rows)
        if len(body) < rows and card.owners:
            body.insert(0, cards.owners_text(card, cells))
    else:
        sensors = figures.sensors(device)
        body = _owner_lines(card, cells, rows) + _partitions(device, cells)
        *drawn, (axis, _) = _graphs(device, graphs, cells, rows - len(body) + 1)
        body += drawn
    body = (body + [EMPTY] * rows)[:rows]
    footer = EMPTY
    if card.findings or remarks:
        parts = [cards.finding_flag(card.findings), *(span(*each) for each in remarks)]
        footer = lines.apart(parts, span("; ", DIM))
    state = figures.availability(device)
    room = cells - lines.width(state) - lines.width(sensors) - 5
    name = shorten(f"{device.index} {figures.short_name(device)}", max(room, 6))
    title = lines.apart((span(name, figures.title_style(device, selected)), state))
    border = BAD if notes.has_failed(device) else GOOD if device.availability == "free" else DIM
    border = ACCENT if selected else border
    return lines.box(body, width, title, sensors, _with_axis(footer, axis, border), border)
