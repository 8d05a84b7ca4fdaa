"""The parts of a page of details: large graphs, and lists of names and values."""

import math
from collections.abc import Iterable
from typing import NamedTuple

from accmon.accounts.history import Key
from accmon.formatting import units
from accmon.formatting.text import fit
from accmon.model.metrics import explain, metrics_of
from accmon.model.snapshot import Device, Process
from accmon.model.text import clean
from accmon.tui.drawing import lines
from accmon.tui.drawing.graphs import Graphs
from accmon.tui.drawing.lines import BOLD, DIM, EMPTY, Line, span

_NAME_CELLS = 23
_PAIR_CELLS = 48
_NARROWEST_PLOT = 36
_LOWEST_PLOT, _TALLEST_PLOT = 2, 12


class Plot(NamedTuple):
    title: str
    figure: str
    key: Key
    style: str
    unit: str = "%"


def plots(wanted: list[Plot], graphs: Graphs, width: int, height: int) -> list[Line]:
    """In boxes, which take about half of `height`."""
    across = 2 if len(wanted) > 1 and width >= 2 * _NARROWEST_PLOT else 1
    cells, down = width // across, math.ceil(len(wanted) / across)
    rows = min(max(height // 2 // down - 2, _LOWEST_PLOT), _TALLEST_PLOT)
    boxes = [
        lines.box(
            graphs.draw(plot.key, cells - 4, rows, plot.style),
            cells,
            title=lines.labelled(plot.title, plot.figure, BOLD),
            corner=span(f"0-100{plot.unit}, {units.duration(graphs.window)}", DIM),
        )
        for plot in wanted
    ]
    groups = (boxes[at : at + across] for at in range(0, len(boxes), across))
    return [line for group in groups for line in lines.side_by_side(group)]


def pairs(values: dict[str, str], width: int) -> list[Line]:
    """Names and values, in as many columns as fit. A long value has lines to itself."""
    width -= 2
    across = max(width // _PAIR_CELLS, 1)
    cells = width // across
    short, long = [], []
    for name, value in values.items():
        label = fit(name, _NAME_CELLS)
        if lines.width(pair := lines.labelled(label, value)) < cells:
            short.append(lines.fit(pair, cells))
        else:
            (first, _), *rest = lines.wrapped(value, width - _NAME_CELLS - 1)
            long += [lines.labelled(label, first), *lines.indented(rest, _NAME_CELLS + 1)]
    rows = math.ceil(len(short) / across)
    return lines.indented([*(lines.join(*short[row::rows]) for row in range(rows)), *long])


def readings(record: Device | Process, keys: Iterable[str], width: int) -> list[Line]:
    """Those of the readings that are known, and then why each of the others is not."""
    metrics = metrics_of(type(record))
    known: dict[str, str] = {}
    unknown: dict[str | None, list[str]] = {}
    for key in keys:
        metric, value = metrics[key], getattr(record, key)
        if value is None:
            unknown.setdefault(record.missing.get(key), []).append(metric.title)
        else:
            known[metric.title] = units.formatter(metric)(value)
    drawn = pairs(known, width)
    for reason, titles in unknown.items():
        listed = lines.wrapped(", ".join(titles), width - 2, DIM)
        drawn += section(f"Unknown: {clean(explain(reason))}", listed)
    return drawn


def section(title: str, body: Iterable[Line]) -> list[Line]:
    """Nothing, where the body is empty."""
    indented = lines.indented(body)
    return [EMPTY, span(f" {title}", BOLD), *indented] if indented else []
