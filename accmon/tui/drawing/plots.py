"""A graph with what explains it: a caption, its range, a scale and a time axis, as room allows."""

import math
from typing import NamedTuple

from accmon import vendors
from accmon.accounts.history import Key
from accmon.formatting import units
from accmon.model.snapshot import Device
from accmon.tui.drawing import lines
from accmon.tui.drawing.graphs import Graphs, time_axis
from accmon.tui.drawing.lines import BOLD, DIM, EMPTY, Line, span

GAP = span("   ")
_GIB = 1 << 30
SCALE_CELLS = 4
ROWS_FOR_AXIS = 5
_ROWS_FOR_SCALE = 3
_CELLS_FOR_SCALE = 26


class Plot(NamedTuple):
    title: str
    figure: str
    key: Key
    style: str
    # What the top of the graph stands for, in the figure's unit.
    full: float = 100
    # The figure as a number, in that unit.
    now: float | None = None

    def number(self, percent: float) -> str:
        value = percent * self.full / 100
        if self.style == lines.MEMORY and 0 < value < 0.05:
            return "<0.1"
        return f"{value:.{1 if self.style == lines.MEMORY and 0 < value < 9.95 else 0}f}"


def load_text(device: Device) -> str:
    mark = "~" if "utilization_percent" in device.estimated else ""
    return mark + units.percent(device.utilization_percent)


def load_plot(device: Device) -> Plot:
    title, now = vendors.labels_of(device).short_load, device.utilization_percent
    return Plot(title, load_text(device), ("load", device.id), lines.LOAD, 100, now)


def memory_plot(title: str, used: int | None, device: Device, key: Key) -> Plot:
    full, now = (device.memory_total_bytes or 0) / _GIB, None if used is None else used / _GIB
    return Plot(title, units.size(used), key, lines.MEMORY, full, now)


def other_plots(device: Device) -> list[Plot]:
    """Those that the device has readings for, the most wanted first."""
    id, found = device.id, []
    if device.temperature_celsius is not None:
        heat = units.celsius(device.temperature_celsius)
        found.append(Plot("Temp", heat, ("temperature", id), lines.HEAT))
    if device.power_watts is not None and (limit := device.power_limit_watts):
        power = units.watts(device.power_watts)
        found.append(
            Plot(
                "Package" if device.integrated else "Power",
                power,
                ("power", id),
                lines.POWER,
                limit,
                device.power_watts,
            )
        )
    title = "Shared" if device.memory_shared else vendors.labels_of(device).short_memory
    memory = [memory_plot(title, device.memory_used_bytes, device, ("memory", id))]
    memory = memory if device.memory_total_bytes else []
    if device.fan_percent is None:
        return memory + found
    return [
        *found,
        Plot("Fan", units.percent(device.fan_percent), ("fan", id), lines.HOST),
        *memory,
    ]


def range_text(plot: Plot, graphs: Graphs, width: int) -> Line:
    """The whole of it, or only the highest, or nothing."""
    if width < len("max 100") or not plot.full or not (found := graphs.range_of(plot.key)):
        return EMPTY
    percents: tuple[float, ...] = found
    if plot.now is not None:
        # The history is rounded to 1%, and the range must not contradict the figure beside it.
        now = 100 * plot.now / plot.full
        low, middle, high = (now if each == round(now) else each for each in found)
        percents = (min(low, now), middle, max(high, now))
    least, mean, most = map(plot.number, percents)
    whole = f"min {least}  mean {mean}  max {most}"
    return span(whole if width >= len("min 100  mean 100  max 100") else f"max {most}", DIM)


def draw(plot: Plot, graphs: Graphs, width: int, height: int) -> list[Line]:
    """Exactly that size, with the caption on top."""
    caption = lines.labelled(plot.title, plot.figure, BOLD)
    extremes = range_text(plot, graphs, width - lines.width(caption) - 2)
    has_axis = height >= ROWS_FOR_AXIS
    rows = max(height - 1 - int(has_axis), 1)
    has_scale = rows >= _ROWS_FOR_SCALE and width >= _CELLS_FOR_SCALE and plot.full > 0
    cells = width - SCALE_CELLS if has_scale else width
    drawn = graphs.draw(plot.key, cells, rows, plot.style)
    if has_axis:
        drawn.append(time_axis(graphs.window, max(cells, 0)))
    if has_scale:
        marks = {0: plot.number(100), rows - 1: "0"}
        if rows >= 2 * _ROWS_FOR_SCALE + 1:
            marks[rows // 2] = plot.number(50)
        scale = [span(f"{marks.get(row, ''):>3} "[:4], DIM) for row in range(len(drawn))]
        drawn = lines.side_by_side([scale, drawn])
    return [lines.spread(caption, extremes, width), *drawn][:height]


def grid(wanted: list[Plot], graphs: Graphs, width: int, across: int, height: int) -> list[Line]:
    """Rows of `across` plots, which are each `height` high."""
    drawn = []
    for row in range(math.ceil(len(wanted) / across)):
        own = wanted[row * across : (row + 1) * across]
        widths = lines.shares(width - len(GAP[0]) * (len(own) - 1), len(own))
        blocks = [draw(each, graphs, n, height) for each, n in zip(own, widths, strict=True)]
        drawn += lines.side_by_side(blocks, GAP)
    return drawn
