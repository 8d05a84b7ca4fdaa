"""The total over a host's devices, and its own CPU and RAM, with their history."""

from accmon.accounts.hosts import HOST, device_totals, percent_of
from accmon.formatting import units
from accmon.model.snapshot import Host, Snapshot
from accmon.model.text import clean
from accmon.tui.drawing import lines
from accmon.tui.drawing.graphs import Graphs
from accmon.tui.drawing.lines import BOLD, DIM, EMPTY, PLAIN, WARN, Line, span
from accmon.tui.drawing.plots import Plot

_LEAST_GRAPH = 4
_NEARLY_FULL_PERCENT = 90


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


def _plots(snapshot: Snapshot, is_brief: bool) -> list[Plot]:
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
    figures = [units.percent(totals.load_percent).rjust(3)]
    if totals.watts is not None and not is_brief:
        figures.append(units.watts(totals.watts))
    whole = [Plot(noun, " ".join(figures), ("load", HOST), lines.LOAD)]
    if not is_brief:
        memory = units.used_of(totals.used_bytes, totals.total_bytes)
        whole.append(Plot("mem", memory, ("memory", HOST), lines.MEMORY))
    return whole + found


def host_strip(snapshot: Snapshot, graphs: Graphs, width: int, height: int) -> list[Line]:
    """In one row each graph follows its figure. In more, it lies under it."""
    if height <= 0:
        return []
    host, width = snapshot.host, width - 2
    ram = percent_of(host.memory_used_bytes, host.memory_total_bytes) or 0
    beside = _LEAST_GRAPH + 1 if height == 1 else 0

    def needed(plots: list[Plot]) -> list[int]:
        # A figure may gain a digit without moving its neighbours.
        return [(len(each.title) + len(each.figure) + 2) // 2 * 2 + beside for each in plots]

    def spare_cells(plots: list[Plot]) -> int:
        return width - sum(needed(plots)) - 2 * len(plots) + 2

    plots, last = _plots(snapshot, is_brief=False), [_load_and_swap(host, height)]
    last_cells = lines.width(last[0][0]) + 2
    if spare_cells(plots) < last_cells:
        plots = _plots(snapshot, is_brief=True)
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
        style = WARN if plot.title == "RAM" and ram >= _NEARLY_FULL_PERCENT else PLAIN
        title = span(f"{plot.title} ", BOLD if plot.key == ("load", HOST) else DIM)
        caption = lines.join(title, span(plot.figure, style))
        if height == 1:
            caption = lines.fit(caption, text_cells - _LEAST_GRAPH)
            graph = graphs.sparkline(plot.key, cells - lines.width(caption), plot.style)
            blocks.append([lines.join(caption, graph)])
        else:
            # Over a low graph, an axis ties the caption to it, and shows how high 100% is.
            axis = span("│", DIM)
            graph_rows = graphs.draw(plot.key, cells - len(axis[0]), height - 1, plot.style)
            graph_rows = [lines.join(axis, each) for each in graph_rows]
            blocks.append([lines.fit(caption, cells), *graph_rows])
    return lines.indented(lines.side_by_side(blocks + last, lines.GAP))
