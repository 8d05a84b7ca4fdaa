"""A report as one HTML page, with no script and nothing to fetch."""

from collections import Counter
from collections.abc import Sequence
from copy import copy
from functools import cache
from itertools import chain, zip_longest

from jinja2 import Environment, PackageLoader, StrictUndefined
from msgspec.structs import replace

from accmon import __version__
from accmon.accounts.limit import wording as limits
from accmon.accounts.periods import length
from accmon.formatting import units
from accmon.formatting.text import shorten_middle
from accmon.formatting.words import plural
from accmon.model.text import clean
from accmon.model.times import local
from accmon.report import sentences
from accmon.report.contents import ReportedJob, UsageReport
from accmon.report.graphs import Axis, MachineGraphs
from accmon.report.merge import HostRecord
from accmon.report.names import Owner, natural_order, without_arguments
from accmon.report.notices import JobFinding
from accmon.report.summary import Group, Summary, by_importance, summarize, use_of
from accmon.report.timelines import timelines_of

_TIMELINE_COLUMNS = 336
_JOB_COLUMNS = 96
# A stored account has 12 points of each device, so this many of them give a point to a column.
_FEWEST_PIECES = _TIMELINE_COLUMNS // 12
_SHORT_JOB_HOURS = 3
# An hour's 60 chunks take about 60 ms to read.
_MOST_DETAILED_HOURS = 12
# These keep the page under 3 MB, however many jobs and events there were.
_MOST_DRAWN = 200
_MOST_LISTED = 2500
_MOST_FAILURES = 20
_MOST_FINDINGS = 10
_MOST_MINOR_EVENTS = 50
_COLOURS = 20


def as_html(report: UsageReport, with_arguments: bool) -> str:
    if not with_arguments:
        report = copy(report)
        report.jobs = _without_arguments(report.jobs)
    summary, axis = summarize(report), Axis(report.since, report.until, _TIMELINE_COLUMNS)
    listed = _ranked(summary)[:_MOST_LISTED]
    drawn = listed[:_MOST_DRAWN]
    short = _short_jobs(drawn)
    records = (each.record for each in report.machines)
    graphs = {each.accounts: _graphs_of(each, axis, short) for each in records}
    template = _environment().get_template("page.html")
    return template.render(
        report=report,
        summary=summary,
        failures=summary.failures[:_MOST_FAILURES],
        findings=summary.findings[:_MOST_FINDINGS],
        events=summary.events[: sum(each.is_grave for each in summary.events) + _MOST_MINOR_EVENTS],
        timelines=[
            timelines_of(each, graphs[each.machine.record.accounts], axis) for each in summary.hosts
        ],
        ticks=axis.ticks(),
        groups_of=_groups_by_owner(summary),
        owner_numbers={owner: number for number, owner in enumerate(summary.owners)},
        # By `id`, as neither a job nor a group can be hashed.
        job_numbers={id(job): number for number, job in enumerate(listed)},
        group_numbers={id(group): number for number, group in enumerate(summary.groups)},
        job_graphs={
            id(job): graphs[job.accounts].job_graphs(job.account, job.holding.periods, _JOB_COLUMNS)
            for job in drawn
        },
    )


def _without_arguments(jobs: list[ReportedJob]) -> list[ReportedJob]:
    """Number a user's jobs of one name by their start, as arguments may hold secrets."""
    jobs = [
        replace(
            job, account=replace(job.account, job=without_arguments(job.account)), difference=""
        )
        for job in jobs
    ]
    names = [(job.title, job.owner) for job in jobs]
    counts, numbered = Counter(names), Counter[tuple[str, Owner]]()
    for at in sorted(
        range(len(jobs)), key=lambda at: (jobs[at].start, jobs[at].account.first_seen)
    ):
        if counts[names[at]] > 1:
            numbered[names[at]] += 1
            jobs[at] = replace(jobs[at], difference=f"#{numbered[names[at]]}")
    return jobs


def _ranked(summary: Summary) -> list[ReportedJob]:
    """The jobs that the summary names, then each owner's in turn, so that all owners get some."""
    named = [
        *(max(each.use.jobs, key=lambda job: job.holding.unused or 0) for each in summary.worst),
        *(each.last for each in summary.failures[:_MOST_FAILURES]),
        *(each.job for each in summary.findings[:_MOST_FINDINGS]),
    ]
    turns = zip_longest(*(by_importance(use.jobs) for use in summary.owners.values()))
    return list({id(job): job for job in filter(None, chain(named, *turns))}.values())


def _groups_by_owner(summary: Summary) -> dict[Owner, list[Group]]:
    """The owners go by name. Groups with a failure come first, and then the latest."""
    owners = sorted(summary.owners, key=lambda each: natural_order(str(each)))
    groups: dict[Owner, list[Group]] = {owner: [] for owner in owners}
    for group in sorted(
        summary.groups, key=lambda each: (not each.use.failed, -each.use.jobs[-1].start)
    ):
        groups[group.owner].append(group)
    return groups


def _short_jobs(jobs: Sequence[ReportedJob]) -> list[ReportedJob]:
    """The jobs too short to draw from hourly accounts, up to a limit on the hours to be read."""
    chosen, hours_read = [], set[tuple[str, int]]()
    for job in jobs:
        first, last = int(job.account.first_seen // 3600), int(job.account.last_seen // 3600)
        if last - first <= _SHORT_JOB_HOURS:
            needed = hours_read | {(job.host, hour) for hour in range(first, last + 1)}
            if len(needed) <= _MOST_DETAILED_HOURS:
                chosen.append(job)
                hours_read = needed
    return chosen


def _graphs_of(record: HostRecord, axis: Axis, short_jobs: list[ReportedJob]) -> MachineGraphs:
    jobs = [job.account for job in short_jobs if job.accounts is record.accounts]

    def needs_detail(first: float, last: float) -> bool:
        is_long = last - first > (axis.until - axis.since) / _FEWEST_PIECES
        return is_long or any(job.first_seen <= last and first <= job.last_seen for job in jobs)

    return MachineGraphs(record.pieces(needs_detail))


@cache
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
    environment.filters["short"] = shorten_middle
    environment.globals.update(
        id=id,
        length=length,
        limits=limits,
        local=local,
        plural=plural,
        sentences=sentences,
        hours=sentences.hours,
        kwh=sentences.kwh,
        when=sentences.when,
        units=units,
        use_of=use_of,
        JobFinding=JobFinding,
        colours=_COLOURS,
        version=__version__,
    )
    return environment
