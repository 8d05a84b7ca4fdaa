"""One device, one process or one job, in full."""

import math

from accmon.accounts import verdicts
from accmon.accounts.watch import process_key
from accmon.formatting import units
from accmon.formatting.text import DASH, fit
from accmon.model.metrics import explain, metrics_of
from accmon.model.snapshot import Device, Process, Timing
from accmon.model.text import clean
from accmon.model.times import epoch, local
from accmon.outputs import phrases
from accmon.outputs.columns import (
    Column,
    JobRow,
    ProcessRow,
    column,
    command_of,
    energy_of,
    job_title,
)
from accmon.outputs.tables import table
from accmon.tui import lines
from accmon.tui.graphs import graph
from accmon.tui.lines import BOLD, DIM, EMPTY, TITLE, WARN, Line, span
from accmon.tui.page import Document, Key, Navigator
from accmon.tui.pages.signal import signal_keys
from accmon.tui.panels import Graphs

_NAME_CELLS, _PAIR_CELLS = 23, 48

# A title, the figure now, the key of its history, and its style.
Plot = tuple[str, str, tuple[str, str], str]


def _plots(plots: list[Plot], graphs: Graphs, width: int, height: int) -> list[Line]:
    across = 2 if width >= 72 and len(plots) > 1 else 1
    cells, rows = width // across, math.ceil(len(plots) / across)
    tall = min(max(height // 2 // rows - 2, 2), 12)
    boxes = [
        lines.box(
            graph(graphs.cells(*key, cells - 4), tall, style),
            cells,
            lines.apart((span(title, DIM), span(figure, BOLD)), lines.SPACE),
            span(
                f"0-100{'°C' if style == lines.HEAT else '%'}, {units.duration(graphs.window)}", DIM
            ),
        )
        for title, figure, key, style in plots
    ]
    return [
        line
        for at in range(0, len(boxes), across)
        for line in lines.side_by_side(boxes[at : at + across])
    ]


def _pairs(pairs: list[tuple[str, str]], width: int) -> list[Line]:
    """Names and values, in as many columns as fit. A long value has a line to itself."""
    across = max(width // _PAIR_CELLS, 1)
    cells = width // across
    cell = {name: lines.labelled(fit(name, _NAME_CELLS), value) for name, value in pairs}
    short = [each for each in cell.values() if lines.width(each) < cells]
    rows = math.ceil(len(short) / across)
    drawn = [
        lines.join(*(lines.fit(each, cells) for each in short[row::rows])) for row in range(rows)
    ]
    for name, value in pairs:
        if lines.width(cell[name]) >= cells:
            first, *rest = lines.wrapped(value, width - _NAME_CELLS - 1)
            drawn += [
                lines.labelled(fit(name, _NAME_CELLS), first[0]),
                *lines.indented(rest, _NAME_CELLS + 1),
            ]
    return lines.indented(drawn)


def _readings(
    record: Device | Process, kind: str, width: int, skip: tuple[str, ...] = ()
) -> list[Line]:
    """Every reading that is known, and then why each of the others is not."""
    known, unknown = [], {}  # type: ignore[var-annotated]
    for metric in metrics_of(type(record)).values():
        if metric.applies_to(kind) and metric.key not in skip:
            if (value := getattr(record, metric.key)) is None:
                unknown.setdefault(record.missing.get(metric.key), []).append(metric.title)
            else:
                known.append((metric.title, units.formatter(metric)(value)))
    drawn = _pairs(known, width - 2)
    for reason, titles in unknown.items():
        drawn += [EMPTY, span(f" Unknown: {clean(explain(reason))}", BOLD)]
        drawn += lines.indented(lines.wrapped(", ".join(titles), width - 2, DIM))
    return drawn


def _section(title: str, body: list[Line]) -> list[Line]:
    return [EMPTY, span(f" {title}", BOLD), *lines.indented(body)] if body else []


def _timing_columns() -> list[Column]:
    keys = {"MEAN": "mean", "P50": "p50", "P90": "p90", "P95": "p95", "P99.9": "p999"}

    def seconds(key: str) -> Column:
        def value(timing: Timing) -> float | None:
            return getattr(timing, f"{keys[key]}_seconds")  # type: ignore[no-any-return]

        return column(key, value, lambda s: DASH if s is None else f"{s * 1e3:.4g} ms", 0)

    name = column("", lambda timing: timing.name, units.text, 0)
    return [name, column("COUNT", lambda timing: timing.count, str, 0), *map(seconds, keys)]


class DevicePage(Document):
    def __init__(self, navigator: Navigator, id: str) -> None:
        super().__init__(navigator)
        self._id = id

    def _devices(self) -> tuple[Device, ...]:
        snapshot = self.state.snapshot_of(self.state.watch)
        return snapshot.devices if snapshot else ()

    def keys(self) -> list[Key]:
        turns = (
            Key(("left",), lambda: self._turn(-1), "←→ device"),
            Key(("right",), lambda: self._turn(1)),
        )
        return [*super().keys(), *(turns if len(self._devices()) > 1 else ())]

    def _turn(self, by: int) -> None:
        ids = [device.id for device in self._devices()]
        self._id = ids[(ids.index(self._id) + by) % len(ids) if self._id in ids else 0]

    def content(self, width: int, height: int) -> list[Line]:
        watch = self.state.watch
        device = next((each for each in self._devices() if each.id == self._id), None)
        if watch is None or watch.latest is None or device is None:
            return [EMPTY, span("  This device is not listed now.", WARN)]
        tpu = device.kind == "tpu"
        plots: list[Plot] = [
            (
                "Duty cycle" if tpu else "Utilisation",
                units.percent(device.utilization_percent),
                ("load", device.id),
                lines.LOAD,
            ),
            (
                "HBM" if tpu else "Memory",
                phrases.device_memory(device),
                ("memory", device.id),
                lines.MEMORY,
            ),
        ]
        if not tpu:
            power = units.power_of(device.power_watts, device.power_limit_watts)
            heat = units.celsius(device.temperature_celsius)
            plots.append(("Power", power, ("power", device.id), lines.POWER))
            plots.append(("Temperature", heat, ("temperature", device.id), lines.HEAT))
        names = span(clean(f" {device.label}"), TITLE), span(clean(device.name), BOLD)
        drawn = [
            lines.apart((*names, span(units.text(device.bus_id), DIM), span(clean(device.id), DIM)))
        ]
        for severity, text in phrases.device_notes(device):
            drawn += lines.indented(lines.wrapped(text, width - 2, lines.TONES[severity]))
        drawn += _plots(
            plots, Graphs(watch.history, watch.latest.timestamp, self.state.window), width, height
        )
        drawn += _readings(device, device.kind, width)
        drawn += _section(
            "Cores" if tpu else "MIG instances",
            [span(each) for each in phrases.instance_lines(device)],
        )
        drawn += _section(
            "Timings",
            [span(each) for each in table(_timing_columns(), device.timings)]
            * bool(device.timings),
        )
        errors = [
            span(clean(f"{local(epoch(x.time))}  Xid {x.code}, {x.meaning}")) for x in device.xids
        ]
        return drawn + _section("Xid errors", errors)


class ProcessPage(Document):
    def __init__(self, navigator: Navigator, row: ProcessRow) -> None:
        super().__init__(navigator)
        self._row = row
        self._alive = True

    def keys(self) -> list[Key]:
        return [
            *super().keys(),
            *signal_keys(self.navigator, self._row.process if self._alive else None),
        ]

    def content(self, width: int, height: int) -> list[Line]:
        watch, key = self.state.watch, process_key("share", self._row.process)
        if watch is None or watch.latest is None:
            return []
        process = next((p for p in watch.latest.processes if process_key("share", p) == key), None)
        self._alive = process is not None
        self._row = row = self._row._replace(process=process or self._row.process)
        shown, job = row.process, row.job
        drawn = [
            lines.apart(
                (
                    span(f" PID {shown.pid}", TITLE),
                    span(clean(f"on {row.device.label}, type {shown.type}")),
                )
            )
        ]
        if process is None:
            drawn.append(span(" It is no longer listed on this device.", WARN))
        share = units.percent(process.utilization_percent if process else None)
        held = units.used_of(
            process.device_memory_bytes if process else None, row.device.memory_total_bytes
        )
        plots: list[Plot] = [
            ("Device share", share, key, lines.LOAD),
            ("Device memory", held, process_key("held", shown), lines.MEMORY),
        ]
        drawn += _plots(
            plots, Graphs(watch.history, watch.latest.timestamp, self.state.window), width, height
        )
        facts = [("Job", job_title(job) + (clean(f" ({job.kind})") if job else ""))]
        if shown.started:
            facts.append(("Started", local(epoch(shown.started))))
        if process:
            facts.append(("Running for", units.duration(watch.latest.age_of(process))))
        drawn += _pairs(facts, width - 2)
        drawn += _readings(process, "", width, skip=("command", "started")) if process else []
        drawn += _section("Command", lines.wrapped(command_of(shown), width - 2))
        return drawn + _section("Parents", [span(clean(each)) for each in shown.parents])


class JobPage(Document):
    def __init__(self, navigator: Navigator, row: JobRow) -> None:
        super().__init__(navigator)
        self._host, self._id = row.host, row.account.job.id

    def content(self, width: int, height: int) -> list[Line]:
        watch = self.state.watches[self._host]
        account = watch.ledger.jobs.get(self._id)
        if account is None or watch.latest is None:
            return [EMPTY, span("  This job is not known at this time.", WARN)]
        row, job = (
            JobRow(account, watch.is_current(account), self._host, watch.ledger),
            account.job,
        )
        usage = watch.ledger.usages.get(self._id) if row.current else None
        drawn = [
            lines.apart(
                (span(f" {job_title(job)}", TITLE), span(row.verdict, lines.TONES[row.tone]))
            )
        ]
        for text in filter(None, (job.detail, verdicts.why_unknown(account))):
            drawn += lines.indented(lines.wrapped(clean(text), width - 2, WARN))
        plot: Plot = (
            "Utilisation",
            units.percent(usage.known_percent if usage else None),
            ("job", self._id),
            lines.LOAD,
        )
        drawn += _plots(
            [plot], Graphs(watch.history, watch.latest.timestamp, self.state.window), width, height
        )
        first_use = account.first_used and local(account.first_used)
        labels = {id: each.label for id, each in watch.ledger.devices.items()}
        facts = {
            "Kind": job.kind,
            "Host": self._host,
            "User": job.user,
            "Project": job.project,
            "Application": job.application,
            "Given": job.assigned_devices
            and ", ".join(labels.get(id, id) for id in job.assigned_devices),
            "Ran on": row.places if account.devices else None,
            "Progress": job.progress_percent is not None and units.percent(job.progress_percent),
            "Remaining": job.remaining_seconds is not None
            and units.duration(job.remaining_seconds),
            "Running for": units.duration(account.duration_seconds),
            "Watched for": units.duration(account.watched_seconds),
            "First seen working": first_use or DASH,
            "Mean utilisation": units.percent(account.mean_percent),
            "Peak utilisation": units.percent(account.known_peak_percent),
            "Share of time active": units.percent(account.active_percent),
            "Peak memory": units.size(account.peak_memory_bytes),
            "Energy": energy_of(account.joules, account.joules_estimated),
            "Throttled for": units.duration(account.throttled_seconds),
            "Pids": " ".join(map(str, account.pids)),
            "Id": job.id,
        }
        return drawn + _pairs(
            [(name, clean(str(value))) for name, value in facts.items() if value], width - 2
        )
