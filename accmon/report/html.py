"""A report as one HTML page, with no script and nothing to fetch."""

import re
from collections import Counter
from collections.abc import Sequence
from copy import copy

from jinja2 import Environment, PackageLoader, StrictUndefined
from msgspec import Struct
from msgspec.structs import replace

from accmon import __version__
from accmon.accounts.host_accounts import HostAccounts
from accmon.accounts.job import JobAccount
from accmon.formatting import units
from accmon.formatting.words import plural
from accmon.model.events import Event
from accmon.model.snapshot import Job
from accmon.model.text import clean
from accmon.model.times import epoch, local
from accmon.output.columns import JobRow
from accmon.output.wording import energy_of
from accmon.report.contents import ReportedDevice, UsageReport
from accmon.report.graphs import Axis, Graph, MachineGraphs, bands
from accmon.report.merge import HostRecord
from accmon.report.summary import by_importance, hours, summarize, unused_seconds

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
_MOST_LANES = 4
_NARROWEST_BAR_PERCENT = 0.8
# A program, and perhaps the script that it launches.
_PROGRAM = r"[\w.+:-]*( [\w.+-]+\.py\Z)?"


class _JobCard(Struct, frozen=True):
    row: JobRow
    load: Graph | None
    memory: Graph | None


class _Bar(Struct, frozen=True):
    row: JobRow
    # In percent of the axis.
    left: float
    width: float


class _Mark(Struct, frozen=True):
    left: float
    event: Event


class _DeviceTimeline(Struct, frozen=True):
    device: ReportedDevice
    load: Graph
    lanes: list[list[_Bar]]
    # The jobs that are too short or too many for a bar each: how many, and a path over them.
    others: int
    others_path: str
    marks: list[_Mark]
    # A device at its power limit has hundreds of these events, so they are a path too.
    throttled_path: str


def as_html(report: UsageReport, records: Sequence[HostRecord], with_arguments: bool) -> str:
    """`records` are those that were added to the report."""
    if not with_arguments:
        report = copy(report)
        report.jobs = _without_arguments(report.jobs)
    axis = Axis(report.since, report.until, _TIMELINE_COLUMNS)
    summary, ranked = summarize(report), by_importance(report.jobs)
    short = _short_jobs(ranked[:_MOST_CARDS])
    graphs = {each.accounts: _graphs_of(each, axis, short) for each in records}
    cards = [_card(row, graphs[row.accounts]) for row in ranked[:_MOST_CARDS]]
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
            machines=_machines(report, records, graphs, axis),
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


def _without_arguments(rows: list[JobRow]) -> list[JobRow]:
    """A page gets passed around. So a user's jobs of one name are numbered, as they began."""
    rows = [
        replace(row, account=replace(row.account, job=_plain(row.account)), difference="")
        for row in rows
    ]
    names = [(row.title, row.account.job.user) for row in rows]
    counts, numbered = Counter(names), Counter[tuple[str, str | None]]()
    for at in sorted(range(len(rows)), key=lambda at: rows[at].account.first_seen):
        if counts[names[at]] > 1:
            numbered[names[at]] += 1
            rows[at] = replace(rows[at], difference=f"#{numbered[names[at]]}")
    return rows


def _plain(account: JobAccount) -> Job:
    """A process's name may hold a server's model, a title, or the script of `bash -lc`."""
    job = account.job
    is_notebook = job.name.endswith(".ipynb") and "kernel" in (account.command or "")
    if job.kind == "process" and not is_notebook:
        return replace(job, name=_program(job.name))
    if job.kind == "lsf" and job.application:
        # Without `bsub -J`, the name is the whole command.
        return replace(job, application=_program(job.application.split(" ")[0].split("/")[-1]))
    return job


def _program(name: str) -> str:
    found = re.match(_PROGRAM, name)
    return (found and found[0]) or "job"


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


def _graphs_of(record: HostRecord, axis: Axis, short_jobs: list[JobRow]) -> MachineGraphs:
    jobs = [row.account for row in short_jobs if row.accounts is record.accounts]

    def needs_detail(first: float, last: float) -> bool:
        is_long = last - first > (axis.until - axis.since) / _FEWEST_PIECES
        return is_long or any(job.first_seen <= last and first <= job.last_seen for job in jobs)

    return MachineGraphs(record.pieces(needs_detail))


def _card(row: JobRow, graphs: MachineGraphs) -> _JobCard:
    axis = Axis(row.account.first_seen, row.account.last_seen, _JOB_COLUMNS)
    return _JobCard(row, *graphs.job_graphs(row.account, axis))


def _machines(
    report: UsageReport,
    records: Sequence[HostRecord],
    graphs: dict[HostAccounts, MachineGraphs],
    axis: Axis,
) -> list[tuple[str, list[_DeviceTimeline]]]:
    jobs: dict[HostAccounts, list[JobRow]] = {each.accounts: [] for each in records}
    for job in report.jobs:
        jobs[job.accounts].append(job)
    timelines: dict[HostAccounts, list[_DeviceTimeline]] = {each.accounts: [] for each in records}
    events = {each.accounts: each.events for each in records}
    for device in report.devices:
        of = device.accounts
        timelines[of].append(_timeline(device, jobs[of], events[of], graphs[of], axis))
    return [(each.host, timelines[each.accounts]) for each in records if timelines[each.accounts]]


def _timeline(
    device: ReportedDevice,
    jobs: list[JobRow],
    events: list[Event],
    graphs: MachineGraphs,
    axis: Axis,
) -> _DeviceTimeline:
    """`jobs` and `events` are those of the device's machine, in order of time."""
    id = device.account.id
    lanes: list[list[_Bar]] = []
    others, covered = 0, set[int]()
    for row in jobs:
        account = row.account
        if id not in account.devices and id not in (account.job.assigned_devices or ()):
            continue
        left = axis.percent(account.first_seen)
        bar = _Bar(row, left, round(axis.percent(account.last_seen) - left, 2))
        if bar.width < _NARROWEST_BAR_PERCENT or not _place(bar, lanes):
            others += 1
            first, last = axis.column(account.first_seen), axis.column(account.last_seen)
            covered.update(range(first, last + 1))
    own = [each for each in events if each.device in (id, None) and each.kind != "gap"]
    throttled = {axis.column(each.time) for each in own if each.kind == "throttle"}
    by_column = {axis.column(each.time): each for each in own if each.kind != "throttle"}
    marks = [_Mark(axis.percent(each.time), each) for each in by_column.values()]
    load = graphs.device_load(id, axis)
    return _DeviceTimeline(device, load, lanes, others, bands(covered), marks, bands(throttled))


def _place(bar: _Bar, lanes: list[list[_Bar]]) -> bool:
    for lane in lanes:
        if lane[-1].row.account.last_seen <= bar.row.account.first_seen:
            lane.append(bar)
            return True
    if len(lanes) == _MOST_LANES:
        return False
    lanes.append([bar])
    return True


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
