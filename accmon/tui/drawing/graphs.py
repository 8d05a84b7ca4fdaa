"""Graphs and bars on a fixed scale of 0 to 100%, and plots: graphs with what explains them.

In a graph a blank is unknown, and 0 is the lowest block. Solid blocks are a column's mean, and
lighter glyphs reach up to its peak. Memory is drawn at its peak alone: a job fails on the most that
it asks for, and a mean would hide that.
"""

from functools import lru_cache
from typing import NamedTuple

from accmon.accounts.history import History, Key
from accmon.formatting import units
from accmon.output import lines
from accmon.output.lines import BOLD, DIM, EMPTY, MEMORY, WARN, Line, span

NEARLY_FULL_PERCENT = 95
# History's cells are 0 for unknown, and otherwise the percentage plus 1.
_UNKNOWN, _ZERO = 0, 1
_PEAK = "░"
# A single row has no room above its mean, so it marks only a peak that the mean all but hides.
_SPIKE = "┊"
_SPIKE_MEAN_PERCENT, _SPIKE_PEAK_PERCENT = 5, 30
# In one row a block stands for a sixth of the memory, and a leak could hide within it. So the
# highest columns are drawn above all that are this much lower, by one block if need be.
_VISIBLE_RISE_PERCENT = 3
_CELLS_A_TICK = 14
_SCALE_CELLS = 4
_ROWS_FOR_SCALE, _CELLS_FOR_SCALE = 3, 30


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


class Graphs(NamedTuple):
    """A host's history, over the `window` seconds that end at `now`."""

    history: History
    now: float
    window: int

    def draw(self, key: Key, width: int, height: int, style: str) -> list[Line]:
        if width <= 0:
            return [EMPTY] * height
        means, peaks = self.history.columns(key, self.now, self.window, width)
        if style == MEMORY:
            return list(_memory_rows(peaks, height))
        columns = "".join(map(_column, means, peaks, [height] * width))
        return [(columns[row::height], style * width) for row in range(height)]

    def sparkline(self, key: Key, width: int, style: str) -> Line:
        return self.draw(key, width, 1, style)[0]

    def has_any(self, key: Key) -> bool:
        return any(self.history.columns(key, self.now, self.window, _CELLS_A_TICK).peaks)

    def plot(self, plot: Plot, width: int, height: int, has_axis: bool = True) -> list[Line]:
        """Exactly that size, with the caption on top, and the time axis as the last line."""
        rows = max(height - 1 - int(has_axis), 1)
        if plot.why_blank and not self.has_any(plot.key):
            why = lines.wrapped(plot.why_blank, width, DIM, most=rows)
            return lines.block([plot.caption, *why], width, height)
        has_scale = rows >= _ROWS_FOR_SCALE and width >= _CELLS_FOR_SCALE and plot.full > 0
        cells = width - _SCALE_CELLS if has_scale else width
        drawn = self.draw(plot.key, cells, rows, plot.style)
        if has_axis:
            drawn.append(time_axis(self.window, cells))
        if has_scale:
            drawn = list(map(lines.join, _scale(plot.full, plot.style, rows), drawn))
        return [lines.fit(plot.caption, width), *drawn][:height]

    def plots(self, wanted: list[Plot], width: int, height: int) -> list[Line]:
        """Side by side, and equally wide."""
        widths = lines.shares(width - lines.width(lines.GAP) * (len(wanted) - 1), len(wanted))
        blocks = [self.plot(*each, height) for each in zip(wanted, widths, strict=True)]
        return lines.side_by_side(blocks, lines.GAP)


def glyph(percent: float) -> str:
    """One cell of a sparkline."""
    cell = min(round(percent), 100) + 1
    return _column(cell, cell, 1)


def bar(percent: float | None, width: int, style: str) -> Line:
    """Empty for next to nothing, and full only for next to all. Blank where it is unknown."""
    if percent is None or width <= 0:
        return span(" " * width)
    most = 2 * width if percent >= 99 else 2 * width - 1
    whole, half = divmod(min(max(round(percent * width / 50), 0), most), 2)
    rest = width - whole - half
    return "━" * whole + "╸" * half + "─" * rest, style * (whole + half) + DIM * rest


@lru_cache(maxsize=16)
def time_axis(window: int, width: int) -> Line:
    """How long ago, with each label starting at its time."""
    parts = next((each for each in (6, 2) if width >= each * _CELLS_A_TICK), 1)
    if parts == 6 and window == 600:
        parts = 5
    text = ""
    for part in range(parts):
        ago = units.duration(window - window * part // parts)
        text = text.ljust(width * part // parts) + f"-{ago}"
    return span(text.ljust(width - 3)[: max(width - 3, 0)] + "now"[: max(width, 0)], DIM)


@lru_cache(maxsize=32)
def _scale(full: float, style: str, rows: int) -> list[Line]:
    """For a graph of that many rows, and a blank for its time axis."""

    def number(value: float) -> str:
        return f"{value:.{1 if style == MEMORY and value < 9.95 else 0}f}"

    marks = {0: number(full), rows - 1: "0"}
    if rows >= 2 * _ROWS_FOR_SCALE + 1:
        marks[rows // 2] = number(full / 2)
    return [span(f"{marks.get(row, ''):>3} "[:_SCALE_CELLS], DIM) for row in range(rows + 1)]


def _eighths(cell: int, height: int) -> int:
    """The highest block is left out, so that stacked graphs do not merge."""
    return cell if cell <= _ZERO else max(1 + round((cell - 1) * (height * 8 - 2) / 100), 2)


@lru_cache(maxsize=4096)
def _column(mean: int, peak: int, height: int) -> str:
    if height == 1 and peak != _UNKNOWN:
        is_spike = mean - 1 < _SPIKE_MEAN_PERCENT and peak - 1 >= _SPIKE_PEAK_PERCENT
        if is_spike or mean == _UNKNOWN:
            return _SPIKE
    return _glyphs(_eighths(mean, height), _eighths(peak, height), height)


@lru_cache(maxsize=1024)
def _glyphs(solid: int, light: int, height: int) -> str:
    """From the top, for heights in eighths of a row."""
    glyphs = []
    for floor in range(0, height * 8, 8):
        if solid > floor:
            glyphs.append(units.BLOCKS[min(solid - floor, 8) - 1])
        else:
            is_marked = light - floor >= 4 or (floor == 0 and light > 0)
            glyphs.append(_PEAK if is_marked else " ")
    return "".join(reversed(glyphs))


@lru_cache(maxsize=64)
def _memory_rows(peaks: bytes, height: int) -> tuple[Line, ...]:
    """No column is drawn lower than it was. Those that were nearly full are tipped in yellow."""
    eighths = {cell: _eighths(cell, height) for cell in set(peaks) - {_UNKNOWN}}
    highest, nearly_full = max(peaks), NEARLY_FULL_PERCENT + 1
    if under := [cell for cell in eighths if cell <= highest - _VISIBLE_RISE_PERCENT]:
        least = eighths[max(under)] + 1
        for cell in eighths.keys() - under:
            # A near miss gets one block more, which shows it without colour too.
            is_near_miss = cell >= nearly_full > min(under)
            eighths[cell] = max(eighths[cell] + int(is_near_miss), least)
    columns = "".join([_glyphs(eighths.get(cell, 0), 0, height) for cell in peaks])
    tips = "".join([WARN if cell >= nearly_full else MEMORY for cell in peaks])
    tip_rows = height - (_eighths(nearly_full, height) - 1) // 8
    return tuple(
        (columns[row::height], tips if row < tip_rows else MEMORY * len(peaks))
        for row in range(height)
    )
