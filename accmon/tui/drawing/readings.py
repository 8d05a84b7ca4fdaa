"""The parts of a page of details: large graphs, tables, and lists of names and values."""

import math
from collections.abc import Container, Iterable, Sequence

from accmon.formatting import units
from accmon.formatting.text import fit
from accmon.model.device import Device
from accmon.model.metrics import explain, metrics_of
from accmon.model.snapshot import Finding, Process
from accmon.model.text import clean
from accmon.model.times import epoch, local
from accmon.output import lines, wording
from accmon.output.columns import ProcessRow, process_columns
from accmon.output.lines import BOLD, DIM, EMPTY, WARN, Line, span
from accmon.output.table import Column, Row, table
from accmon.tui.drawing.graphs import Graphs, Plot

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
    drawn = []
    for at in range(0, len(wanted), across):
        drawn += graphs.plots(wanted[at : at + across], width - 2, rows)
    return [EMPTY, *lines.indented(drawn), EMPTY]


def pairs(values: dict[str, str], width: int) -> list[Line]:
    """Names and values, in as many columns as fit. A long value has lines to itself."""
    width -= 2
    across = max(width // _PAIR_CELLS, 1)
    cells = width // across
    short, long = [], []
    for name, value in values.items():
        if lines.width(pair := lines.labelled(fit(name, _NAME_CELLS), value)) < cells:
            short.append(lines.fit(pair, cells))
        else:
            long += _long_pair(name, value, _NAME_CELLS, width)
    rows = math.ceil(len(short) / across)
    return lines.indented([*(lines.join(*short[row::rows]) for row in range(rows)), *long])


def long_pairs(values: dict[str, str], width: int) -> list[Line]:
    """Names and long values, each on lines of its own."""
    name_cells = max(map(len, values)) + 1
    drawn = (_long_pair(name, value, name_cells, width - 2) for name, value in values.items())
    return lines.indented(line for each in drawn for line in each)


def small_table(
    columns: Sequence[Column[Row]], rows: Iterable[Row], width: int | None = None
) -> list[Line]:
    """One that is only read, and follows a blank line."""
    titles, *listed = table(columns, rows, width and max(width - 2, 1))
    return [EMPTY, *lines.indented([span(titles, BOLD), *map(span, listed)])]


def process_table(rows: list[ProcessRow], width: int, with_job: bool) -> list[Line]:
    columns = process_columns({row.device.kind for row in rows})
    return small_table([c for key, c in columns.items() if with_job or key != "job"], rows, width)


def findings_of(found: Iterable[Finding], standing: Container[Finding], width: int) -> list[Line]:
    drawn = []
    for finding in found:
        since = local(epoch(finding.since), "%b %d %H:%M")
        when = f"since {since}" if finding in standing else f"earlier, from {since}"
        text = clean(f"{finding.kind}, {when}. {finding.summary}")
        drawn += lines.paragraph(text, width, WARN if finding in standing else DIM)
    return drawn


def of_record(record: Device | Process, keys: Iterable[str], width: int) -> list[Line]:
    """Those of the readings that are known, and then why each of the others is not."""
    metrics = metrics_of(type(record))
    known: dict[str, str] = {}
    unknown: dict[str | None, list[str]] = {}
    for key in keys:
        if (value := getattr(record, key)) is None:
            unknown.setdefault(record.missing.get(key), []).append(metrics[key].title)
        else:
            is_estimate = isinstance(record, Device) and key in record.estimated
            known[metrics[key].title] = wording.estimate(units.by_key(key)(value), is_estimate)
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


def _long_pair(name: str, value: str, name_cells: int, width: int) -> list[Line]:
    label = span(f"{fit(name, name_cells)} ", DIM)
    return lines.hanging(label, lines.wrapped(value, width - name_cells - 1))
