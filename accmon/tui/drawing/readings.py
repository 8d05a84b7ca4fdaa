"""The parts of a page of details: large graphs, and lists of names and values."""

import math
from collections.abc import Container, Iterable

from accmon.formatting import units
from accmon.formatting.text import fit
from accmon.model.device import Device
from accmon.model.metrics import explain, metrics_of
from accmon.model.snapshot import Finding, Process
from accmon.model.text import clean
from accmon.model.times import epoch, local
from accmon.output.process_columns import ProcessRow, process_columns
from accmon.output.tables import table
from accmon.tui.drawing import lines
from accmon.tui.drawing.graphs import Graphs
from accmon.tui.drawing.lines import BOLD, DIM, EMPTY, WARN, Line, span
from accmon.tui.drawing.plots import Plot, grid

_NAME_CELLS = 23
_PAIR_CELLS = 48
_NARROWEST_PLOT = 36
_LOWEST_PLOT, _TALLEST_PLOT = 5, 12


def large_plots(wanted: list[Plot], graphs: Graphs, width: int, height: int) -> list[Line]:
    """They take about half of `height`."""
    across = max(min(len(wanted), width // _NARROWEST_PLOT, 3), 1)
    if len(wanted) == 4 and across == 3:
        across = 2
    rows = min(max(height // 2 // math.ceil(len(wanted) / across), _LOWEST_PLOT), _TALLEST_PLOT)
    return [EMPTY, *lines.indented(grid(wanted, graphs, width - 2, across, rows)), EMPTY]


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


def headed(values: dict[str, str], width: int) -> list[Line]:
    """Names and long values, each on lines of its own."""
    margin, drawn = max(map(len, values)) + 1, []
    for name, value in values.items():
        (first, _), *rest = lines.wrapped(value, width - margin - 3)
        drawn += [lines.labelled(fit(name, margin), first), *lines.indented(rest, margin + 1)]
    return lines.indented(drawn)


def process_lines(rows: list[ProcessRow], width: int, without: str = "") -> list[Line]:
    columns = process_columns({row.device.kind for row in rows})
    titles, *listed = table(
        [each for each in columns if each.title != without], rows, max(width, 1)
    )
    return [span(titles, BOLD), *map(span, listed)]


def findings_of(found: Iterable[Finding], standing: Container[Finding], width: int) -> list[Line]:
    drawn = []
    for finding in found:
        since = local(epoch(finding.since), "%b %d %H:%M")
        when = f"since {since}" if finding in standing else f"earlier, from {since}"
        text = clean(f"{finding.kind}, {when}. {finding.summary}")
        drawn += lines.paragraph(text, width, WARN if finding in standing else DIM)
    return drawn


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
            is_estimate = isinstance(record, Device) and key in record.estimated
            known[metric.title] = ("~" if is_estimate else "") + units.formatter(metric)(value)
    drawn = pairs(known, width)
    # What a device never has comes last, since nothing can be done about it.
    for reason, titles in sorted(unknown.items(), key=lambda pair: pair[0] == "unsupported"):
        listed = lines.wrapped(", ".join(titles), width - 2, DIM)
        drawn += section(f"Unknown: {clean(explain(reason))}", listed)
    return drawn


def section(title: str, body: Iterable[Line]) -> list[Line]:
    """Nothing, where the body is empty."""
    indented = lines.indented(body)
    return [EMPTY, span(f" {title}", BOLD), *indented] if indented else []
