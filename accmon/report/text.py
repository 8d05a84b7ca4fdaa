"""A report as text: what failed, who wasted most, the findings, and then the tables."""

from collections.abc import Callable, Iterable, Sequence
from operator import attrgetter
from typing import TypeVar

from accmon.accounts.limit.wording import in_brief
from accmon.accounts.periods import length
from accmon.formatting import units
from accmon.formatting.text import DASH, shorten_middle
from accmon.formatting.words import plural
from accmon.model.text import clean
from accmon.model.times import local
from accmon.output import lines
from accmon.output.lines import BAD, BOLD, EMPTY, PLAIN, WARN, Line
from accmon.output.table import Column, column, table_lines
from accmon.output.wording import SIMULATED
from accmon.report import sentences
from accmon.report.contents import ReportedJob, UsageReport
from accmon.report.names import Owner
from accmon.report.sentences import hours, kwh, when
from accmon.report.summary import DeviceUse, Group, HostUse, Use, by_importance, summarize, use_of

Row = TypeVar("Row")

_PROSE_CELLS = 80
_WIDEST_CELL = 64
_SPARKLINE_CELLS = 32
_SWEEP_CELLS = 30
_FAILURES_PRINTED = 20
_FINDINGS_PRINTED = 10
_MINOR_EVENTS_PRINTED = 10
# Each thousand rows take 0.1 s, and a week's report has 1 s.
_JOBS_PRINTED = 1000
# More would push the summary far out of sight.
_JOBS_ON_A_TERMINAL = 30


def as_text(report: UsageReport, width: int | None, styled: bool = False) -> str:
    """With no `width`, the tables are whole."""
    sections = [each for each in _Sections(report, width).in_order() if each]
    return lines.as_text([line for each in sections for line in (EMPTY, *each)][1:], styled)


class _Sections:
    def __init__(self, report: UsageReport, width: int | None) -> None:
        self._report, self._summary, self._width = report, summarize(report), width
        self._cells = min(width or _PROSE_CELLS, _PROSE_CELLS)
        self._owner = sentences.owners_title(self._summary).upper()

    def in_order(self) -> list[list[Line]]:
        return [
            self._title(),
            self._failures(),
            self._prose(sentences.missing_time(self._report, self._summary), WARN),
            self._totals(),
            self._owners(),
            self._worst(),
            self._findings(),
            self._events(),
            self._hosts(),
            self._devices(),
            self._jobs(),
        ]

    def _prose(self, texts: Iterable[str], style: str = PLAIN, margin: int = 0) -> list[Line]:
        wrapped = (lines.wrapped(clean(each), self._cells - margin, style) for each in texts)
        return lines.indented((line for each in wrapped for line in each), margin)

    def _table(self, columns: Sequence[Column[Row]], rows: Sequence[Row]) -> list[Line]:
        """Without the columns that hold nothing but zeros or dashes."""
        filled = [each for each in columns if any(map(each.value, rows))]
        return table_lines(filled, rows, self._width, _WIDEST_CELL) if rows else []

    def _title(self) -> list[Line]:
        report = self._report
        title = ["accmon report", SIMULATED] if report.simulated else ["accmon report"]
        title += sentences.subject(report), f"{local(report.since)} to {local(report.until)}"
        narrowed = [f"Only {report.narrowed_to}."] if report.narrowed_to else []
        return self._prose(["  ".join(title), *narrowed])

    def _failures(self) -> list[Line]:
        groups = self._summary.failures
        if not (sentence := sentences.failures(self._summary)):
            return []
        printed = self._prose([sentence], BAD if groups else PLAIN)
        for group in groups[:_FAILURES_PRINTED]:
            last = group.last
            text = f"{shorten_middle(group.title, 40)} ({sentences.failure_facts(group)})"
            lead = lines.span(f"{last.outcome.words}  ", BAD)
            texts = (clean(each) for each in (text, last.account.job.detail) if each)
            wrapped = (lines.wrapped(each, self._cells - lines.width(lead)) for each in texts)
            printed += lines.hanging(lead, [line for each in wrapped for line in each])
        more = sum(len(each.use.jobs) for each in groups[_FAILURES_PRINTED:])
        return printed + self._prose([f"({more} earlier; --csv lists them all)"] if more else [])

    def _totals(self) -> list[Line]:
        summary, price, texts = self._summary, self._report.price, []
        total, capacity, unit = summary.total, summary.capacity, f"{summary.noun}-hours"
        if capacity and capacity.watched:
            texts.append(
                f"Held: {hours(capacity.held)} of all {hours(capacity.watched)} {unit} "
                f"({units.percent(capacity.held_percent)})."
            )
            if len(capacity.devices) > 1:
                whole = hours(self._report.until - self._report.since)
                taken = f"{hours(capacity.all_taken)} of {whole} hours"
                texts.append(
                    f"All {summary.noun}s taken: {taken if capacity.all_taken else 'never'}."
                )
        if total.unused_percent is not None:
            texts.append(
                f"Unused: {hours(total.unused)} of the {hours(total.held - total.unknown)} {unit} "
                f"that jobs held ({units.percent(total.unused_percent)})."
            )
        texts += sentences.caveats(summary)
        if summary.joules is not None:
            figures = summary.joules, summary.is_estimate
            cost = f" Cost: {price.cost_text(*figures)}, at {price}." if price else ""
            texts.append(f"Energy of {summary.energy_of}: {kwh(*figures)} kWh.{cost}")
        return self._prose(texts)

    def _owners(self) -> list[Line]:
        owners = self._summary.owners
        columns: list[Column[Owner]] = [
            column(self._owner, str, units.text, 12),
            column("JOBS", lambda row: len(owners[row].jobs), str),
            column("FAILED", lambda row: owners[row].failed, _count, style=lambda _: BAD),
            *self._use_columns(owners.__getitem__),
        ]
        return self._table(columns, [each for each, use in owners.items() if use.held])

    def _worst(self) -> list[Line]:
        if not self._summary.worst:
            return []
        name: Column[Group] = column("MOST WASTED", attrgetter("title"), units.text, 16)
        columns: list[Column[Group]] = [
            name._replace(cut_middle=True),
            column(self._owner.split()[0], lambda row: str(row.owner), units.text, 13),
            column("JOBS", lambda row: len(row.use.jobs), str),
            *self._use_columns(attrgetter("use")),
        ]
        note = sentences.left_out(self._summary)
        return self._table(columns, self._summary.worst) + self._prose([note] if note else [])

    def _findings(self) -> list[Line]:
        findings = self._summary.findings
        if not findings:
            return self._prose(["No findings."] if self._summary.total.jobs else [])
        printed = self._prose(["FINDINGS"], BOLD)
        for each in findings[:_FINDINGS_PRINTED]:
            job, kind = each.job, each.finding.kind.replace("_", " ")
            place = sentences.place(self._report, job.host, job.device_names)
            heading = f"{kind}: {shorten_middle(job.title, 40)} ({job.owner}, {place})"
            printed += self._prose([heading], WARN if each.stands else PLAIN)
            printed += self._prose([sentences.finding_text(each)], margin=2)
        more = len(findings) - _FINDINGS_PRINTED
        return printed + self._prose([f"({more} more; --json lists them all)"] if more > 0 else [])

    def _events(self) -> list[Line]:
        events = self._summary.events
        count = sum(1 for each in events if each.is_grave) + _MINOR_EVENTS_PRINTED
        printed = self._prose(["EVENTS"] if events else [], BOLD)
        for like in events[:count]:
            lead = lines.span(f"{when(like.events[-1].time)}  ")
            text = clean(sentences.events_text(self._report, like))
            printed += lines.hanging(lead, lines.wrapped(text, self._cells - lines.width(lead)))
        more = sum(len(each.events) for each in events[count:])
        note = f"({more} more, of heat or throttling; --json lists them all)"
        return printed + self._prose([note] if more else [])

    def _hosts(self) -> list[Line]:
        if not self._summary.capacity or len(self._summary.hosts) < 2:
            return []

        def hours_column(title: str, value: Callable[[HostUse], float | None]) -> Column[HostUse]:
            return column(title, lambda row: value(row) if row.capacity.watched else None, _hours)

        columns: list[Column[HostUse]] = [
            column("HOST", lambda row: row.name, units.text, 12)._replace(cut_middle=True),
            column(
                f"{self._summary.noun.upper()}S",
                lambda row: len(row.capacity.devices) or None,
                units.number,
            ),
            hours_column("HELD", lambda row: row.capacity.held),
            column("% HELD", lambda row: row.capacity.held_percent, units.percent),
            hours_column("ALL TAKEN", lambda row: row.capacity.all_taken),
            hours_column("UNUSED", lambda row: row.use.unused),
            *self._energy_columns(lambda row: (row.capacity.joules, False)),
        ]
        return self._table(columns, self._summary.hosts)

    def _devices(self) -> list[Line]:
        report = self._report
        # The graph gets what the other columns' 84 cells leave.
        cells = min(max((self._width or 200) - 84, _SPARKLINE_CELLS // 2), _SPARKLINE_CELLS)

        def graph(row: DeviceUse) -> str:
            return units.sparkline(row.account.profile.columns(report.since, report.until, cells))

        def label(row: DeviceUse) -> str:
            return sentences.place(report, row.host, row.account.label)

        columns: list[Column[DeviceUse]] = [
            column("DEVICE", label, units.text, 16)._replace(cut_middle=True),
            column("NAME", lambda row: row.account.name, units.text, spare=6),
            column("UTIL OVER TIME", graph, units.text),
            column("UTIL", lambda row: row.account.mean_percent, units.percent),
            column("HELD", lambda row: length(row.held), _hours),
        ]
        if self._summary.capacity:
            columns += self._energy_columns(lambda row: (row.account.joules, False))
        columns += [
            column("TEMP", lambda row: row.account.peak_celsius, units.celsius, spare=2),
            column("THROTTLED", lambda row: row.account.braked_seconds, _hours, spare=1),
        ]
        devices = [device for each in self._summary.hosts for device in each.capacity.devices]
        return self._table(columns, devices)

    def _jobs(self) -> list[Line]:
        report, jobs = self._report, self._summary.total.jobs
        if not jobs:
            return self._prose(["No job matches." if any(report.filters) else "No job was seen."])
        is_brief = self._width and not report.filters.by_owner
        rows = by_importance(jobs)[: _JOBS_ON_A_TERMINAL if is_brief else _JOBS_PRINTED]
        rows.sort(key=lambda job: (not job.has_failed, job.start))
        uses = {id(job): use_of([job]) for job in rows}
        # Other columns go before the arguments that tell a sweep's jobs apart are cut.
        needed = max((len(job.title) for job in rows if job.difference), default=0)

        def style(job: ReportedJob) -> str:
            return BAD if job.has_failed else PLAIN

        def place(job: ReportedJob) -> str:
            return sentences.place(report, job.host, job.device_names)

        def end(job: ReportedJob) -> str | None:
            return _day_and_time(job.account.last_seen) if job.current is False else None

        title: Column[ReportedJob] = column("JOB", attrgetter("title"), units.text, style=style)
        of_use: list[Column[ReportedJob]] = self._use_columns(lambda job: uses[id(job)])
        held, unused, *energy = of_use
        columns: list[Column[ReportedJob]] = [
            title._replace(width=min(max(needed, 16), _SWEEP_CELLS), cut_middle=True),
            column(self._owner.split()[0], lambda job: str(job.owner), units.text, 13, spare=2),
            column("ON", place, units.text, 13, spare=4)._replace(cut_middle=True),
            column("START", lambda job: _day_and_time(job.start), units.text, spare=1),
            column("END", end, units.text, spare=6),
            held._replace(spare=3),
            unused._replace(spare=7),
            column("UTIL", lambda job: job.account.mean_percent, units.percent, spare=1),
            column(
                "PEAK MEM", lambda job: job.account.peak_memory_bytes, units.in_gibibytes, spare=8
            ),
            *(each._replace(spare=each.spare + 5) for each in energy),
            column("LIMIT", _limit, units.text, spare=10),
            column("OUTCOME", lambda job: job.verdict, units.text, 20, style=style),
        ]
        notes = []
        if more := len(jobs) - len(rows):
            notes.append(f"({plural(more, 'smaller job')} not shown; try --user, or --csv for all)")
        if any(job.account.joules_estimated for job in rows):
            notes.append("~ marks an estimate: the job shared a device.")
        if any(not job.account.devices and job.places != DASH for job in rows):
            notes.append("(Brackets) mark a device that the job was given, and was not seen on.")
        return self._table(columns, rows) + self._prose(notes)

    def _use_columns(self, use: Callable[[Row], Use]) -> list[Column[Row]]:
        return [
            column("HELD", lambda row: use(row).held, _hours),
            column("UNUSED", lambda row: use(row).unused, _hours),
            *self._energy_columns(lambda row: (use(row).joules, use(row).is_estimate)),
        ]

    def _energy_columns(
        self, energy: Callable[[Row], tuple[float | None, bool]]
    ) -> list[Column[Row]]:
        """`energy` gives joules, and whether they are an estimate."""

        def showing(title: str, text: Callable[[float | None, bool], str]) -> Column[Row]:
            return Column(
                title, lambda row: energy(row)[0], lambda row: text(*energy(row)), 0, True
            )

        in_kwh, price = showing("KWH", kwh), self._report.price
        return [in_kwh._replace(spare=4), showing("COST", price.cost_text)] if price else [in_kwh]


def _limit(job: ReportedJob) -> str | None:
    return job.main_limit and in_brief(job.main_limit)


def _hours(seconds: float | None) -> str:
    return DASH if seconds is None else f"{hours(seconds)} h"


def _count(number: int) -> str:
    return str(number or "")


def _day_and_time(moment: float) -> str:
    return local(round(moment), "%d %b %H:%M")
