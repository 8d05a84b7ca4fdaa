"""A report's gaps in the readings, findings and events."""

from collections.abc import Iterable, Iterator
from operator import attrgetter
from typing import NamedTuple

from accmon.accounts.device import DeviceAccount
from accmon.accounts.periods import Period, length, union, without
from accmon.model.events import Event
from accmon.model.snapshot import Finding
from accmon.model.times import epoch
from accmon.report.contents import ReportedJob, ReportedMachine, UsageReport

# The machines in the report, each with its devices that pass the filters.
Shown = Iterable[tuple[ReportedMachine, list[DeviceAccount]]]

# A busy week has hundreds of these, and they harm no job.
MINOR_KINDS = "hot", "throttle"


class Absence(NamedTuple):
    """The times in which a host gave no readings, or in which only some `devices` gave none."""

    host: str
    devices: list[DeviceAccount]
    periods: list[Period]
    # What the recording says of the last of them.
    cause: str | None


class JobFinding(NamedTuple):
    job: ReportedJob
    finding: Finding

    @property
    def stands(self) -> bool:
        return bool(self.job.current) and not self.finding.until

    @property
    def period(self) -> Period:
        until = self.finding.until
        return epoch(self.finding.since), epoch(until) if until else self.job.account.last_seen


class LikeEvents(NamedTuple):
    """One host's events that say the same, in order of time."""

    events: list[Event]
    devices: list[DeviceAccount]

    @property
    def is_grave(self) -> bool:
        return self.events[0].kind not in MINOR_KINDS


def absences(report: UsageReport, shown: Shown) -> list[Absence]:
    found = (absence for each in shown for absence in _absences(report, *each))
    return [each for each in found if length(each.periods) > report.notable_seconds]


def _absences(
    report: UsageReport, machine: ReportedMachine, devices: list[DeviceAccount]
) -> Iterator[Absence]:
    host, watched = machine.record.host, machine.holdings.watched
    seen = union(period for each in watched.values() for period in each)
    if missing := without([(report.since, report.until)], seen):
        failures = (each for each in machine.events if each.kind == "state" and not each.device)
        causes = [each.text for each in failures if each.time >= missing[-1][0]]
        yield Absence(host, [], missing, causes[-1] if causes else None)
    alike: dict[tuple[Period, ...], list[DeviceAccount]] = {}
    for device in devices:
        alike.setdefault(tuple(without(seen, watched[device.id])), []).append(device)
    yield from (Absence(host, each, list(periods), None) for periods, each in alike.items())


def findings(jobs: Iterable[ReportedJob]) -> list[JobFinding]:
    """Current findings in the order of their jobs, and then past ones, the longest first."""

    def order(each: JobFinding) -> tuple[bool, float]:
        since, until = each.period
        return not each.stands, 0 if each.stands else since - until

    return sorted(
        (JobFinding(job, each) for job in jobs for each in job.account.findings), key=order
    )


def like_events(shown: Shown) -> list[LikeEvents]:
    """Grouped events: faults and gaps, and then heat and throttling, each in order of time."""
    rows = []
    for machine, devices in shown:
        by_id = {each.id: each for each in devices}
        alike: dict[tuple[str, bool, str], list[Event]] = {}
        for event in sorted(machine.events, key=attrgetter("time")):
            if not event.is_routine and (event.device is None or event.device in by_id):
                # The others' texts hold a temperature, a length of time or a connection's error.
                is_told_apart = event.device and event.kind != "hot"
                key = event.kind, bool(event.device), what_happened(event) if is_told_apart else ""
                alike.setdefault(key, []).append(event)
        for events in alike.values():
            ids = dict.fromkeys(each.device for each in events if each.device)
            rows.append(LikeEvents(events, [by_id[id] for id in ids]))
    return sorted(rows, key=lambda each: (not each.is_grave, each.events[-1].time))


def what_happened(event: Event) -> str:
    """Its text, without the device's label."""
    return event.text.split(": ", 1)[-1] if event.device else event.text
