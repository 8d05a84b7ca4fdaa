"""One device as a panel: who is on it, its memory and its graphs, in a box."""

import math
from functools import lru_cache

from accmon.formatting import units
from accmon.formatting.text import shorten
from accmon.model.snapshot import Device
from accmon.model.text import clean
from accmon.outputs import phrases
from accmon.tui.drawing import cards, figures, lines, notes, plots
from accmon.tui.drawing.cards import Card
from accmon.tui.drawing.graphs import Graphs
from accmon.tui.drawing.lines import ACCENT, BAD, BOLD, DIM, EMPTY, GOOD, Line, span
from accmon.tui.drawing.plots import Plot

_LOWEST_PANEL = 6
_CAPTION_CELLS = 12
# Rows of graphs from which there is a caption above them, and from which there are more below.
_ROWS_FOR_CAPTION, _ROWS_FOR_OTHERS, _ROWS_FOR_TWO_TIERS = 4, 7, 11
_NARROWEST_PLOT = 17
_CELLS_FOR_TWO_PLOTS = 88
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


def _graphs(device: Device, load: Plot, graphs: Graphs, width: int, height: int) -> list[Line]:
    if height < _ROWS_FOR_CAPTION:
        figure = span(f"{load.figure:>5} ", BOLD)
        caption = lines.join(lines.fit(span(load.title, DIM), _CAPTION_CELLS - 6), figure)
        margin = [span(" " * _CAPTION_CELLS)] * (height - 1) + [caption]
        graph = graphs.draw(load.key, width - _CAPTION_CELLS, max(height, 1), load.style)
        return lines.side_by_side([margin, graph])
    others = plots.other_plots(device)
    if not others or (height < _ROWS_FOR_OTHERS and width < _CELLS_FOR_TWO_PLOTS):
        return plots.draw(load, graphs, width, height)
    if height < _ROWS_FOR_OTHERS:
        side = width // 3
        main = plots.draw(load, graphs, width - side - len(plots.GAP[0]), height)
        return lines.side_by_side([main, plots.draw(others[0], graphs, side, height)], plots.GAP)
    across, tiers = max(min(len(others), width // _NARROWEST_PLOT), 1), 1
    if across < len(others) and height >= _ROWS_FOR_TWO_TIERS:
        across, tiers = math.ceil(len(others) / 2), 2
    rows = max(height * 2 // (3 + 2 * tiers), 3)
    below = plots.grid(others[: across * tiers], graphs, width, across, rows)
    return plots.draw(load, graphs, width, height - len(below)) + below


@lru_cache(maxsize=64)
def _time_axis(extremes: Line, window: int, width: int, border: str) -> Line:
    start, end = span(f"-{units.duration(window)} ", DIM), span(" now", DIM)
    middle = lines.join(lines.SPACE, extremes, lines.SPACE) if extremes[0] else EMPTY
    if (spare := width - sum(map(lines.width, (start, middle, end)))) < 0:
        is_too_long = lines.width(start) + lines.width(middle) - 1 > width
        return extremes if is_too_long else lines.spread(start, extremes, width)
    before, after = (span("─" * each, border) for each in lines.shares(spare, 2))
    return lines.join(start, before, middle, after, end)


def panel(card: Card, graphs: Graphs, width: int, height: int, selected: bool) -> list[Line]:
    device, cells, rows = card.device, width - 4, height - 2
    remarks, sensors, extremes, graph_start = notes.of_device(device), EMPTY, EMPTY, 0
    if remarks and figures.has_nothing_to_draw(device):
        # The room goes to the reason and the fix.
        text, style = remarks.pop(0)
        body = lines.wrapped(text, cells, style)
        if len(body) > rows:
            body[rows - 1 :] = [lines.apart(body[rows - 1 :], lines.SPACE)]
        elif len(body) < rows and card.owners:
            body.insert(0, cards.owners_text(card, cells))
    else:
        sensors = figures.sensors(device)
        body = [*_owner_lines(card, cells, rows), figures.memory_row(device, cells)]
        body += _partitions(device, cells)
        graph_rows, load = rows - len(body), plots.load_plot(device)
        body += _graphs(device, load, graphs, cells, graph_rows)
        if graph_rows < _ROWS_FOR_CAPTION:
            extremes = plots.range_text(load, graphs, cells)
            graph_start = _CAPTION_CELLS
        elif graph_rows < plots.ROWS_FOR_AXIS and cells < _CELLS_FOR_TWO_PLOTS:
            graph_start = plots.SCALE_CELLS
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
    # A low graph's time axis is the box's bottom edge, unless a note is in its way.
    if graph_start and lines.width(footer) + 3 <= graph_start:
        extremes = _time_axis(extremes, graphs.window, cells - graph_start, border)
    return lines.box(body, width, title, sensors, footer, extremes, border)
