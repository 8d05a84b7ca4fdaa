"""The sentences and number formats that a report's text and page share."""

from collections import Counter

from accmon.accounts.periods import length
from accmon.formatting import units
from accmon.formatting.text import DASH
from accmon.formatting.words import named, plural
from accmon.model.times import local
from accmon.output.wording import estimate
from accmon.report.contents import UsageReport
from accmon.report.notices import Absence, JobFinding, LikeEvents, what_happened
from accmon.report.summary import Group, Summary

_JOULES_PER_KWH = 3.6e6
# A finding's own summary is in the present tense, and ends in advice.
_PAST_FINDINGS = {
    "idle": "Held memory on {}, and did no work",
    "unused_device": "Held {} and did nothing there",
    "imbalance": "Worked far less on {} than on its other devices",
    "starved": "Worked in bursts on {}, and waited in between",
    "stalled": "Was likely stalled on {}",
    "memory_growth": "Its memory on {} grew steadily",
    "throttled": "Was slowed by heat or a brake on {}",
    "orphaned": "Its workers held {} after their launcher had gone",
}


def hours(seconds: float | None) -> str:
    return _figure(seconds and seconds / 3600)


def kwh(joules: float | None, is_estimate: bool = False) -> str:
    return estimate(_figure(joules and joules / _JOULES_PER_KWH), is_estimate)


def _figure(value: float | None) -> str:
    """With three digits, or fewer below 1."""
    if value is None:
        return DASH
    # Less than this is left over from rounding.
    if value < 1e-6:
        return "0"
    if value < 0.005:
        return "<0.01"
    return f"{value:.{0 if value >= 99.95 else 1 if value >= 9.995 else 2}f}"


def when(moment: float) -> str:
    return local(round(moment), "%a %d %b %H:%M")


def subject(report: UsageReport) -> str:
    """What the report is of: a host's name, "3 hosts", or "20 runs"."""
    hosts = [each.record.host for each in report.machines if each.record.host]
    if not hosts:
        return plural(len(report.jobs), "run")
    return hosts[0] if len(hosts) == 1 else plural(len(hosts), "host")


def place(report: UsageReport, host: str, devices: str) -> str:
    """Such as "GPU 0-3", after its host where there are several."""
    return f"{host} {devices}".strip() if len(report.machines) > 1 else devices


def owners_title(summary: Summary) -> str:
    return " or ".join(sorted({each.kind for each in summary.owners}, reverse=True))


def failures(summary: Summary) -> str | None:
    """How many jobs failed. None where no status is known, as for most users' jobs."""
    kinds = Counter(job.outcome.kind for job in summary.total.jobs if job.current is False)
    unknown, known = kinds.pop("unknown", 0), kinds.total()
    if not known:
        # A volunteer's tasks do have a status, and one may well run all night.
        has_tasks = any(each.kind == "project" for each in summary.owners)
        if has_tasks and unknown:
            return f"{plural(unknown, 'job')} ended with an unknown status."
        return "No job was seen to finish or fail." if has_tasks else None
    failed = summary.total.failed
    text = f"{failed or 'None'} of {plural(known, 'finished job')} failed."
    if cancelled := kinds["cancelled"]:
        text += f" {cancelled} {'was' if cancelled == 1 else 'were'} cancelled."
    return f"{text} {unknown} more ended with an unknown status." if unknown else text


def failure_facts(group: Group) -> str:
    """Whose they were, how many, and when the last one ended."""
    count, ended = len(group.use.jobs), when(group.last.account.last_seen)
    return (
        f"{group.owner}, {count} jobs, the last {ended}" if count > 1 else f"{group.owner}, {ended}"
    )


def missing_time(report: UsageReport, summary: Summary) -> list[str]:
    lines = [_absence(report, each) for each in summary.absences]
    if report.ends_early:
        lines.insert(0, f"Nothing was recorded after {when(report.until)}.")
    if report.begins_late:
        lines.insert(0, f"Nothing was recorded before {when(report.since)}.")
    return lines


def _absence(report: UsageReport, absence: Absence) -> str:
    name, periods = f"{absence.host} {named(absence.devices)}".strip(), absence.periods
    missing, (start, end) = units.duration(length(periods)), periods[-1]
    cause = f": {absence.cause.rstrip('.')}." if absence.cause else "."
    if end >= report.until - report.notable_seconds / 2:
        if start <= report.since:
            return f"{name} gave no readings at all{cause}"
        return f"{name} has given no readings since {when(start)} ({missing} missing){cause}"
    start, end = max(periods, key=lambda each: each[1] - each[0])
    longest = f"in {len(periods)} gaps, the longest " if len(periods) > 1 else ""
    return f"{name} gave no readings for {missing}, {longest}from {when(start)} until {when(end)}."


def caveats(summary: Summary) -> list[str]:
    total, lines = summary.total, []
    if total.unknown > 0.01 * total.held:
        lines.append(
            f"Utilisation is unknown for {hours(total.unknown)} of the held hours, "
            "which count as neither used nor unused."
        )
    if waiting := sum(
        1 for job in total.jobs if job.current and job.account.job.state == "waiting"
    ):
        lines.append(f"At the end, {plural(waiting, 'job')} waited for a {summary.noun}.")
    return lines


def left_out(summary: Summary) -> str:
    """The note under "Most wasted". Empty if that list has all the unused hours."""
    rest = summary.not_worst
    if not rest.unused:
        return ""
    jobs = plural(len(rest.jobs), "other job")
    return f"The list leaves out {hours(rest.unused)} unused hours, of {jobs}."


def finding_text(each: JobFinding) -> str:
    """A current finding with its advice, or a past one in the past tense."""
    since, until = each.period
    if each.stands:
        return f"Since {when(since)}. {each.finding.summary}"
    known = each.job.accounts.devices
    devices = named(known[id] for id in each.finding.devices if id in known) or "its devices"
    what = _PAST_FINDINGS.get(each.finding.kind, "Was flagged on {}").format(devices)
    is_open = each.job.current is None and not each.finding.until
    return f"{what}, from {when(since)} until {'at least ' if is_open else ''}{when(until)}."


def events_text(report: UsageReport, like: LikeEvents) -> str:
    last, count = like.events[-1], len(like.events)
    what = what_happened(last)
    if count > 1:
        what += f" (the last of {count}, from {when(like.events[0].time)})"
    where = place(report, last.host, named(like.devices))
    return f"{where}: {what}" if where else what
