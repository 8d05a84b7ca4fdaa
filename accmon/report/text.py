"""A report as text: the waste and the findings, and then the tables."""

from collections.abc import Callable
from typing import TypeVar

from accmon.accounts.totals import Total
from accmon.formatting import units
from accmon.formatting.text import shorten_middle, wrap
from accmon.formatting.words import plural
from accmon.model.text import clean
from accmon.model.times import epoch, local
from accmon.output.columns import JOB_COLUMNS, JobRow, job_columns, total_columns
from accmon.output.table import Column, column, table
from accmon.output.wording import SIMULATED
from accmon.report.contents import ReportedDevice, UsageReport
from accmon.report.summary import Summary, by_importance, hours, summarize, unused_seconds

Row = TypeVar("Row")

_PROSE_CELLS = 80
_SPARKLINE_CELLS = 32
_SWEEP_CELLS = 36
_EVENTS_PRINTED = 20
_FINDINGS_PRINTED = 10
# Each thousand rows take 0.1 s, and a week's report has 1 s.
_JOBS_PRINTED = 1000


def as_text(report: UsageReport, width: int | None) -> str:
    """With no `width`, the tables are whole."""
    summary, cells = summarize(report), min(width or _PROSE_CELLS, _PROSE_CELLS)
    sections = [
        _wrapped(_title(report), cells),
        _wrapped(_totals(report, summary), cells),
        _worst(report, summary, cells),
        _findings(report, summary, cells),
        *(
            table(_total_columns(report, key), totals, width)
            for key, totals in report.totals().items()
            if totals
        ),
        table(_device_columns(report, width), report.devices, width),
        _jobs(report, width),
        _wrapped(_events(report), cells),
    ]
    return "\n\n".join("\n".join(lines) for lines in sections if lines) + "\n"


def _wrapped(sentences: list[str], cells: int) -> list[str]:
    return [line for each in sentences for line in wrap(clean(each), cells)]


def _title(report: UsageReport) -> list[str]:
    title = ["accmon report", SIMULATED] if report.simulated else ["accmon report"]
    title.append(plural(len(report.hosts), "host") if len(report.hosts) > 1 else report.hosts[0])
    title.append(f"{local(report.since)} to {local(report.until)}")
    return ["  ".join(title), *([f"Only {report.narrowed_to}."] if report.narrowed_to else [])]


def _totals(report: UsageReport, summary: Summary) -> list[str]:
    lines = []
    if summary.unused_percent is not None:
        lines.append(
            f"Unused: {hours(summary.unused)} of the {hours(summary.held)} {summary.unit} that "
            f"jobs held ({units.percent(summary.unused_percent)}). Busy: {hours(summary.busy)}."
        )
    if summary.caveat:
        lines.append(summary.caveat)
    cost = f" Cost: {summary.cost}, at {report.price}." if report.price else ""
    return [*lines, f"Energy of {summary.energy_of}: {summary.energy}.{cost}"]


def _job_column(rows: list[JobRow], least: int) -> Column[JobRow]:
    """Other columns go before the arguments that tell a sweep's jobs apart are cut."""
    needed = max((len(row.title) for row in rows if row.difference), default=0)
    return JOB_COLUMNS["JOB"]._replace(width=max(least, min(needed, _SWEEP_CELLS)))


def _worst(report: UsageReport, summary: Summary, cells: int) -> list[str]:
    if not summary.worst:
        return []
    columns: list[Column[JobRow]] = [
        _job_column(summary.worst, 16)._replace(title="MOST LEFT UNUSED"),
        *job_columns("USER,ON", summary.worst, len(report.hosts) > 1),
        column("HELD", lambda row: row.account.device_seconds_held, _device_hours),
        column("UNUSED", lambda row: unused_seconds(row.account), _device_hours),
        JOB_COLUMNS["MEAN"],
    ]
    return table(columns, summary.worst, cells)


def _findings(report: UsageReport, summary: Summary, cells: int) -> list[str]:
    if not summary.findings:
        return ["No findings."] if report.jobs else []
    lines = ["FINDINGS"]
    for row, finding in summary.findings[:_FINDINGS_PRINTED]:
        job = row.account.job
        place = f"{row.host} {row.places}" if len(report.hosts) > 1 else row.places
        heading = (
            f"{finding.kind.replace('_', ' ')}: {shorten_middle(row.title, 40)} "
            f"({job.user or 'unknown user'}, {place}), "
            f"since {local(epoch(finding.since), '%Y-%m-%d %H:%M')}"
        )
        lines += _wrapped([heading], cells)
        lines += [f"  {line}" for line in _wrapped([finding.summary], cells - 2)]
    if (more := len(summary.findings) - _FINDINGS_PRINTED) > 0:
        lines += _wrapped([f"({more} more, of smaller jobs; --json lists them all)"], cells)
    return lines


def _cost_column(
    report: UsageReport,
    joules: Callable[[Row], float | None],
    estimated: Callable[[Row], bool],
    spare: int = 0,
) -> list[Column[Row]]:
    if not (price := report.price):
        return []

    def text(row: Row) -> str:
        return price.cost_text(joules(row), estimated(row))

    return [Column("COST", joules, text, 0, numeric=True, spare=spare)]


def _total_columns(report: UsageReport, key: str) -> list[Column[Total]]:
    name, jobs, used, watched, active, energy = total_columns(key)
    return [
        name,
        jobs,
        used._replace(spare=2),
        watched._replace(spare=3),
        active._replace(spare=1),
        column("HELD", lambda total: total.device_seconds_held, _device_hours),
        column("BUSY", lambda total: total.device_seconds_busy, _device_hours),
        energy,
        *_cost_column(report, energy.value, lambda total: total.energy_estimated),
    ]


def _jobs(report: UsageReport, width: int | None) -> list[str]:
    printed = {id(row) for row in by_importance(report.jobs)[:_JOBS_PRINTED]}
    rows = [row for row in report.jobs if id(row) in printed]
    if not rows:
        return ["No job matches." if any(report.filters) else "No job was seen."]
    titles = "USER,PROJECT,ON,TIME,WATCHED,MEAN,PEAK,PEAK MEM"
    columns: list[Column[JobRow]] = [
        *([JOB_COLUMNS["HOST"]] if len(report.hosts) > 1 else []),
        _job_column(rows, JOB_COLUMNS["JOB"].width),
        *job_columns(titles, rows),
        column("TEMP", lambda row: row.account.peak_celsius, units.celsius, spare=8),
        column("HELD", lambda row: row.account.device_seconds_held, _device_hours, spare=2),
        column("BUSY", lambda row: row.account.device_seconds_busy, _device_hours, spare=4),
        JOB_COLUMNS["ENERGY"],
        *_cost_column(
            report, JOB_COLUMNS["ENERGY"].value, lambda row: row.account.joules_estimated, spare=1
        ),
        JOB_COLUMNS["VERDICT"]._replace(width=20),
    ]
    notes = []
    if more := len(report.jobs) - len(rows):
        notes.append(f"({plural(more, 'smaller job')} not shown; --csv lists them all)")
    if any(row.account.joules_estimated for row in rows):
        notes.append("~ marks an estimate: the job shared a device.")
    if any(not row.account.devices and row.places.startswith("(") for row in rows):
        notes.append("(Brackets) mark a device that the job was given, and was not seen on.")
    return table(columns, rows, width) + _wrapped(notes, width or _PROSE_CELLS)


def _device_columns(report: UsageReport, width: int | None) -> list[Column[ReportedDevice]]:
    # The graph gets what the other columns' 92 cells leave.
    cells = min(max((width or 200) - 92, _SPARKLINE_CELLS // 2), _SPARKLINE_CELLS)

    def graph(row: ReportedDevice) -> str:
        return units.sparkline(row.account.profile.columns(report.since, report.until, cells))

    energy: Column[ReportedDevice] = column("ENERGY", lambda row: row.account.joules, units.energy)
    columns: list[Column[ReportedDevice]] = [
        column("HOST", lambda row: row.host, units.text, 10),
        column("DEVICE", lambda row: row.account.label, units.text),
        column("NAME", lambda row: row.account.name, units.text, spare=5),
        column("USE OVER TIME", graph, units.text),
        column("MEAN", lambda row: row.account.mean_percent, units.percent),
        column("WATCHED", lambda row: row.account.watched_seconds, _hours, spare=4),
        column("IDLE", lambda row: row.account.idle_seconds, _hours),
        energy,
        *_cost_column(report, energy.value, lambda _: False),
        column("TEMP", lambda row: row.account.peak_celsius, units.celsius, spare=1),
        column("THROTTLED", lambda row: row.account.braked_seconds, units.duration, spare=2),
        column("EVENTS", lambda row: row.events, str, spare=3),
    ]
    return columns if len(report.hosts) > 1 else columns[1:]


def _events(report: UsageReport) -> list[str]:
    events, lines = report.notable_events(), []
    for event in events[-_EVENTS_PRINTED:]:
        text = f"{event.host}  {event.text}" if len(report.hosts) > 1 else event.text
        lines.append(f"{local(event.time)}  {text}")
    if (earlier := len(events) - _EVENTS_PRINTED) > 0:
        lines.insert(0, f"({plural(earlier, 'earlier event')}; --json lists them all)")
    return lines


def _device_hours(seconds: float | None) -> str:
    return hours(seconds) if seconds is None else f"{hours(seconds)} h"


def _hours(seconds: float | None) -> str:
    if seconds is None or seconds < 3600:
        return units.duration(seconds)
    return f"{seconds / 3600:.1f} h"
