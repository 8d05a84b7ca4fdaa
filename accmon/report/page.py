"""A report as one HTML page, with no script and nothing to fetch."""

from collections.abc import Sequence
from copy import copy

from jinja2 import Environment, PackageLoader, StrictUndefined
from msgspec import Struct

from accmon import __version__
from accmon.accounts.host_accounts import HostAccounts
from accmon.formatting import units
from accmon.formatting.words import plural
from accmon.model.text import clean
from accmon.model.times import epoch, local
from accmon.output.columns import JobRow
from accmon.output.wording import energy_of
from accmon.report.contents import Report
from accmon.report.graphs import Axis, Graph, Series
from accmon.report.names import without_arguments
from accmon.report.summary import by_importance, hours, summarize, unused_seconds
from accmon.report.timeline import Timeline, timeline
from accmon.sources.combined import HostRecord

_TIMELINE_COLUMNS = 336
_JOB_COLUMNS = 96
# A stored account has 12 points of each device, so this many of them give a point to a column.
_FEWEST_PIECES = _TIMELINE_COLUMNS // 12
_SHORT_JOB_HOURS = 3
# An hour's 60 chunks take about 60 ms to read.
_MOST_DETAILED_HOURS = 12
# These keep the page under 3 MB, however many jobs and events there were.
_MOST_CARDS = 200
_MOST_LISTED = 3000
_MOST_EVENTS = 200
_USER_COLOURS = 8


class Card(Struct, frozen=True):
    row: JobRow
    load: Graph | None
    memory: Graph | None


def as_html(report: Report, records: Sequence[HostRecord], with_arguments: bool) -> str:
    """`records` are those that were added to the report."""
    if not with_arguments:
        report = copy(report)
        report.jobs = without_arguments(report.jobs)
    axis = Axis(report.since, report.until, _TIMELINE_COLUMNS)
    summary, ranked = summarize(report), by_importance(report.jobs)
    short = _short_jobs(ranked[:_MOST_CARDS])
    series = {each.accounts: _series(each, axis, short) for each in records}
    cards = [_card(row, series[row.accounts]) for row in ranked[:_MOST_CARDS]]
    # A job's account cannot be hashed, so the anchors go by the machine and the job's id.
    anchors = {(each.row.accounts, each.row.account.job.id): n for n, each in enumerate(cards, 1)}
    totals = report.totals()
    for group in totals.values():
        group.sort(key=lambda total: -(total.device_seconds_held or 0))
    colours = {total.name: n for n, total in enumerate(totals["user"][:_USER_COLOURS])}
    events = report.notable_events()
    return (
        _environment()
        .get_template("page.html")
        .render(
            report=report,
            summary=summary,
            totals=totals,
            machines=_machines(report, records, series, axis),
            ticks=axis.ticks(),
            cards=cards,
            listed=ranked[_MOST_CARDS : _MOST_CARDS + _MOST_LISTED],
            events=events[-_MOST_EVENTS:],
            event_count=len(events),
            anchors=anchors,
            colours=colours,
            version=__version__,
        )
    )


def _short_jobs(rows: list[JobRow]) -> list[JobRow]:
    """The first of those that hourly accounts cannot draw, for as many as there is time."""
    chosen, hours_read = [], set[tuple[str, int]]()
    for row in rows:
        first, last = (
            int(each // 3600) for each in (row.account.first_seen, row.account.last_seen)
        )
        if last - first <= _SHORT_JOB_HOURS:
            needed = hours_read | {(row.host, hour) for hour in range(first, last + 1)}
            if len(needed) <= _MOST_DETAILED_HOURS:
                chosen.append(row)
                hours_read = needed
    return chosen


def _series(record: HostRecord, axis: Axis, short_jobs: list[JobRow]) -> Series:
    jobs = [row.account for row in short_jobs if row.accounts is record.accounts]

    def needs_detail(first: float, last: float) -> bool:
        is_long = last - first > (axis.until - axis.since) / _FEWEST_PIECES
        return is_long or any(job.first_seen <= last and first <= job.last_seen for job in jobs)

    return Series(record.pieces(needs_detail))


def _card(row: JobRow, series: Series) -> Card:
    axis = Axis(row.account.first_seen, row.account.last_seen, _JOB_COLUMNS)
    return Card(row, *series.job_graphs(row.account, axis))


def _machines(
    report: Report, records: Sequence[HostRecord], series: dict[HostAccounts, Series], axis: Axis
) -> list[tuple[str, list[Timeline]]]:
    jobs: dict[HostAccounts, list[JobRow]] = {each.accounts: [] for each in records}
    for job in report.jobs:
        jobs[job.accounts].append(job)
    timelines: dict[HostAccounts, list[Timeline]] = {each.accounts: [] for each in records}
    events = {each.accounts: each.events for each in records}
    for device in report.devices:
        of = device.accounts
        timelines[of].append(timeline(device, jobs[of], events[of], series[of], axis))
    return [(each.host, timelines[each.accounts]) for each in records if timelines[each.accounts]]


def _environment() -> Environment:
    environment = Environment(
        loader=PackageLoader("accmon.report"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        # Escaping leaves control characters and lone surrogates. Markup is not a plain str.
        finalize=lambda value: clean(value) if type(value) is str else value,
    )
    environment.globals.update(
        units=units,
        plural=plural,
        epoch=epoch,
        local=local,
        hours=hours,
        energy_of=energy_of,
        unused_seconds=unused_seconds,
    )
    return environment
