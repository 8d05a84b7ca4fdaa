"""A graph with what explains it: a caption, a scale and a time axis, as room allows."""

import math
from functools import lru_cache
from typing import NamedTuple

from accmon import vendors
from accmon.accounts.history import Key
from accmon.formatting import units
from accmon.formatting.text import DASH
from accmon.model.device import Device
from accmon.model.metrics import explain
from accmon.model.text import clean
from accmon.tui.drawing import figures, lines
from accmon.tui.drawing.graphs import Graphs, time_axis
from accmon.tui.drawing.lines import BOLD, DIM, EMPTY, Line, span

_GIB = 1 << 30
_SCALE_CELLS = 4
_ROWS_FOR_SCALE = 3
_CELLS_FOR_SCALE = 30
_LOAD_CAPTION_CELLS = len("Util 100%")
_BRIEF_MEMORY_CELLS = len(" 12.9 GiB 27.1 free")
_USUAL_MEMORY_CELLS = len(" 12.9/40.0 GiB 27.1 free")
_WHOLE_MEMORY_CELLS = len(" 12.9/40.0 GiB  27.1 GiB free")


class Plot(NamedTuple):
    title: str
    figure: str
    key: Key
    style: str
    # What the top of the graph stands for, in the figure's unit.
    full: float = 100
    # After the figure.
    aside: Line = EMPTY
    # Why nothing is added to the graph now. It takes the place of a graph that is empty.
    why_blank: str = ""

    @property
    def caption(self) -> Line:
        return lines.join(lines.labelled(self.title, self.figure, BOLD), self.aside)


def has_nothing_to_draw(device: Device, graphs: Graphs) -> bool:
    """A device that has just failed still has graphs, of what led up to it."""
    if device.utilization_percent is not None or device.memory_used_bytes is not None:
        return False
    return not (graphs.has_any(("load", device.id)) or graphs.has_any(("memory", device.id)))


def load_text(device: Device) -> str:
    mark = "~" if "utilization_percent" in device.estimated else ""
    return mark + units.percent(device.utilization_percent)


def _why_unknown(device: Device, key: str) -> str:
    return clean(explain(device.missing.get(key))) if getattr(device, key) is None else ""


def load_plot(device: Device) -> Plot:
    title, why = vendors.labels_of(device).short_load, _why_unknown(device, "utilization_percent")
    return Plot(title, load_text(device), ("load", device.id), lines.LOAD, why_blank=why)


def memory_plot(device: Device, width: int) -> Plot:
    used, total = device.memory_used_bytes, device.memory_total_bytes
    why = _why_unknown(device, "memory_used_bytes") or ("" if total else "its size is unknown")
    title = figures.memory_title(device)
    figure, free = _memory_figures(used, total, figures.free_memory(device), width - len(title))
    return Plot(title, figure, ("memory", device.id), lines.MEMORY, (total or 0) / _GIB, free, why)


@lru_cache(maxsize=64)
def _memory_figures(
    used: int | None, total: int | None, free: int | None, width: int
) -> tuple[str, Line]:
    """What is used, and what is free. A narrow caption loses the second unit, then the total."""
    figure = figures.gibibytes(used)
    if total and width >= _USUAL_MEMORY_CELLS:
        figure += f"/{figures.gibibytes(total)}"
    rest = lines.join(lines.SPACE, figures.free_figure(used, total, free))
    if width >= _WHOLE_MEMORY_CELLS:
        rest = lines.join(lines.SPACE, rest, span(" GiB"))
    rest = EMPTY if free is None else lines.join(rest, span(" free", DIM))
    return figure if figure == DASH else f"{figure} GiB", rest


def held_plot(title: str, held: int | None, total: int | None, key: Key) -> Plot:
    """Some of a device's memory, against the whole of it."""
    return Plot(title, units.size(held), key, lines.MEMORY, (total or 0) / _GIB)


def sensor_plots(device: Device) -> list[Plot]:
    """Those that the device has readings for."""
    id, found = device.id, []
    if device.temperature_celsius is not None:
        heat = units.celsius(device.temperature_celsius)
        found.append(Plot("Temp", heat, ("temperature", id), lines.HEAT))
    if device.power_watts is not None and (limit := device.power_limit_watts):
        title, power = "Package" if device.integrated else "Power", units.watts(device.power_watts)
        found.append(Plot(title, power, ("power", id), lines.POWER, limit))
    if device.fan_percent is not None:
        found.append(Plot("Fan", units.percent(device.fan_percent), ("fan", id), lines.HOST))
    return found


@lru_cache(maxsize=64)
def _scale(full: float, style: str, rows: int) -> list[Line]:
    """For a graph of that many rows, and a blank for its time axis."""

    def number(value: float) -> str:
        return f"{value:.{1 if style == lines.MEMORY and value < 9.95 else 0}f}"

    marks = {0: number(full), rows - 1: "0"}
    if rows >= 2 * _ROWS_FOR_SCALE + 1:
        marks[rows // 2] = number(full / 2)
    return [span(f"{marks.get(row, ''):>3} "[:_SCALE_CELLS], DIM) for row in range(rows + 1)]


def draw(plot: Plot, graphs: Graphs, width: int, height: int, has_axis: bool = True) -> list[Line]:
    """Exactly that size, with the caption on top, and the time axis as the last line."""
    rows = max(height - 1 - int(has_axis), 1)
    caption = lines.fit(plot.caption, width)
    if plot.why_blank and not graphs.has_any(plot.key):
        why = lines.wrapped(plot.why_blank, width, DIM, most=rows)
        return [lines.fit(each, width) for each in (caption, *why, *[EMPTY] * height)][:height]
    has_scale = rows >= _ROWS_FOR_SCALE and width >= _CELLS_FOR_SCALE and plot.full > 0
    cells = width - _SCALE_CELLS if has_scale else width
    drawn = graphs.draw(plot.key, cells, rows, plot.style)
    if has_axis:
        drawn.append(time_axis(graphs.window, max(cells, 0)))
    if has_scale:
        drawn = list(map(lines.join, _scale(plot.full, plot.style, rows), drawn))
    return [caption, *drawn][:height]


def pair_widths(width: int, longest_title: int) -> tuple[int, int]:
    """Of the load and the memory, side by side: equal, unless the memory's caption needs more."""
    both = width - len(lines.GAP[0])
    memory = max(both // 2, min(longest_title + _BRIEF_MEMORY_CELLS, both - _LOAD_CAPTION_CELLS))
    return both - memory, memory


def pair(
    device: Device, graphs: Graphs, widths: tuple[int, int], height: int, has_axis: bool = True
) -> list[Line]:
    """The load, and beside it the memory."""
    both = zip((load_plot(device), memory_plot(device, widths[1])), widths, strict=True)
    blocks = [draw(plot, graphs, cells, height, has_axis) for plot, cells in both]
    return lines.side_by_side(blocks, lines.GAP)


def grid(wanted: list[Plot], graphs: Graphs, width: int, across: int, height: int) -> list[Line]:
    """Rows of `across` plots, which are each `height` high."""
    drawn = []
    for row in range(math.ceil(len(wanted) / across)):
        own = wanted[row * across : (row + 1) * across]
        widths = lines.shares(width - len(lines.GAP[0]) * (len(own) - 1), len(own))
        blocks = [draw(each, graphs, n, height) for each, n in zip(own, widths, strict=True)]
        drawn += lines.side_by_side(blocks, lines.GAP)
    return drawn
