"""What each job and device did over a stretch of a recording, as text, JSON or CSV."""

from collections import Counter
from collections.abc import Collection
from operator import attrgetter
from typing import NamedTuple

from msgspec import Struct
from msgspec.structs import asdict

from accmon.accounts.device import DeviceAccount
from accmon.accounts.events import Event
from accmon.accounts.job import JobAccount
from accmon.accounts.ledger import Ledger
from accmon.accounts.totals import Total, totals_by
from accmon.formatting import units
from accmon.formatting.text import plural
from accmon.model.filters import Filters
from accmon.model.snapshot import SCHEMA, Job
from accmon.model.text import clean
from accmon.model.times import instant, local
from accmon.outputs import spreadsheet
from accmon.outputs.columns import (
    Column,
    JobRow,
    column,
    job_columns,
    total_columns,
)
from accmon.outputs.phrases import SIMULATED
from accmon.outputs.tables import table

_SPARKLINE_CELLS = 32
_EVENTS_PRINTED = 20
# The CSV columns that follow `simulated`, in order. A new one goes at the end.
_LATER_COLUMNS = (
    "device_seconds_held",
    "device_seconds_busy",
    "temperature_peak_celsius",
    "findings",
)


class DeviceRow(NamedTuple):
    account: DeviceAccount
    host: str
    events: int


class DeviceSummary(Struct):
    """A device in `report --json`, and a row of `--table devices`. The field names are public."""

    host: str
    id: str
    kind: str
    index: int
    name: str
    bus_id: str | None
    watched_seconds: float | None
    idle_seconds: float | None
    utilization_mean_percent: float | None
    utilization_peak_percent: float | None
    memory_peak_bytes: int | None
    energy_joules: float | None
    throttled_seconds: float | None
    events: int
    temperature_peak_celsius: float | None


class Report:
    def __init__(self, since: float, until: float, filters: Filters) -> None:
        self._since, self._until, self._filters = since, until, filters
        self._hosts: list[str] = []
        self._simulated = False
        self.jobs: list[JobRow] = []
        self.devices: list[DeviceRow] = []
        self._events: list[Event] = []

    def add(self, host: str, ledger: Ledger, events: list[Event]) -> None:
        self._hosts.append(host)
        self._simulated = self._simulated or ledger.simulated
        ledger.join_sleepers()
        wanted = ledger.wanted_devices(self._filters)
        self._events += [each for each in events if each.device is None or each.device in wanted]
        event_counts = Counter(event.device for event in events)
        for id, each in sorted(wanted.items(), key=lambda item: (item[1].kind, item[1].index)):
            self.devices.append(DeviceRow(each, host, event_counts[id]))
        for account in sorted(ledger.jobs.values(), key=attrgetter("first_seen")):
            if account.passes(self._filters, wanted):
                # Stored times are rounded to the millisecond.
                running = account.last_seen >= ledger.until - 0.01
                current = running and account.job.state != "finished"
                self.jobs.append(JobRow(account, current, host, ledger))

    def _totals(self) -> dict[str, list[Total]]:
        accounts = [row.account for row in self.jobs]
        tasks = [each for each in accounts if each.job.kind in ("boinc", "fah")]
        return {"user": totals_by("user", accounts), "project": totals_by("project", tasks)}

    def _job_objects(self) -> list[dict[str, object]]:
        return [_job_object(row.host, row.account, bool(row.current)) for row in self.jobs]

    def as_json(self) -> dict[str, object]:
        totals, covered = self._totals(), bool(self.devices or self.jobs)
        return {
            "schema": SCHEMA,
            "simulated": self._simulated,
            "since": instant(self._since) if covered else None,
            "until": instant(self._until) if covered else None,
            "jobs": self._job_objects(),
            "devices": list(map(_device_summary, self.devices)),
            "users": list(map(_rounded, map(asdict, totals["user"]))),
            "projects": list(map(_rounded, map(asdict, totals["project"]))),
            "events": [
                each._asdict() | {"time": instant(each.time)}
                for each in sorted(self._events, key=attrgetter("time"))
            ],
        }

    def as_csv(self, which: str) -> str:
        keys: Collection[str]
        if which == "jobs":
            keys = _job_object("", JobAccount(Job("", "process", ""), 0, 0), True).keys()
            rows = [
                each | {"findings": tuple(dict.fromkeys(f.kind for f in row.account.findings))}
                for row, each in zip(self.jobs, self._job_objects(), strict=True)
            ]
        else:
            keys = DeviceSummary.__struct_fields__
            rows = [asdict(_device_summary(row)) for row in self.devices]
        header = [key for key in keys if key not in _LATER_COLUMNS]
        header += ["simulated", *(key for key in _LATER_COLUMNS if key in keys)]
        rows = [row | {"simulated": self._simulated} for row in rows]
        return spreadsheet.rows([header, *([row[key] for key in header] for row in rows)])

    def as_text(self, width: int | None) -> str:
        several = len(self._hosts) > 1
        title = ["accmon report", SIMULATED] if self._simulated else ["accmon report"]
        title.append(plural(len(self._hosts), "host") if several else clean(self._hosts[0]))
        title.append(f"{local(self._since)} to {local(self._until)}")
        sections = [
            ["  ".join(title)],
            self._job_lines(several, width),
            table(self._device_columns(several, width), self.devices, width),
        ]
        for key, totals in self._totals().items():
            if totals:
                sections.append(table(total_columns(key), totals, width))
        sections.append(self._event_lines(several))
        return "\n\n".join("\n".join(lines) for lines in sections if lines) + "\n"

    def _job_lines(self, several: bool, width: int | None) -> list[str]:
        if not self.jobs:
            return ["No job matches." if any(self._filters) else "No job was seen."]
        titles = "JOB,USER,PROJECT,ON,TIME,WATCHED,MEAN,PEAK,PEAK MEM,ENERGY,VERDICT"
        jobs = table(job_columns(titles, self.jobs, several), self.jobs, width)
        if any(row.account.joules_estimated for row in self.jobs):
            jobs.append("~ marks an estimate: the job shared a device.")
        if any(row.places.startswith("(") for row in self.jobs):
            jobs.append("(Brackets) mark a device that the job was given, and was not seen on.")
        return jobs

    def _device_columns(self, several: bool, width: int | None) -> list[Column[DeviceRow]]:
        # The graph gets what the other columns' 78 cells leave.
        cells = min(max((width or 200) - 78, _SPARKLINE_CELLS // 2), _SPARKLINE_CELLS)

        def graph(row: DeviceRow) -> str:
            means = row.account.profile.columns(self._since, self._until, cells)
            return units.sparkline(means)

        columns: list[Column[DeviceRow]] = [
            column("HOST", lambda row: row.host, units.text, 10),
            column("DEVICE", lambda row: row.account.label, units.text),
            column("NAME", lambda row: row.account.name, units.text, spare=3),
            column("USE OVER TIME", graph, units.text),
            column("MEAN", lambda row: row.account.mean_percent, units.percent),
            column("WATCHED", lambda row: row.account.watched_seconds, _hours, spare=2),
            column("IDLE", lambda row: row.account.idle_seconds, _hours),
            column("ENERGY", lambda row: row.account.joules, units.energy),
            column("THROTTLED", lambda row: row.account.throttled_seconds, units.duration),
            column("EVENTS", lambda row: row.events, str, spare=1),
        ]
        return columns if several else columns[1:]

    def _event_lines(self, several: bool) -> list[str]:
        # Throttling is in the table already, and would crowd out the rarer and graver kinds.
        events = sorted((e for e in self._events if e.kind != "throttle"), key=attrgetter("time"))
        lines = []
        for event in events[-_EVENTS_PRINTED:]:
            text = f"{event.host}  {event.text}" if several else event.text
            lines.append(clean(f"{local(event.time)}  {text}"))
        if (earlier := len(events) - _EVENTS_PRINTED) > 0:
            lines.insert(0, f"({plural(earlier, 'earlier event')}; --json lists them all)")
        return lines


def _hours(seconds: float | None) -> str:
    if seconds is None or seconds < 3600:
        return units.duration(seconds)
    return f"{seconds / 3600:.1f} h"


def _round(value: float | None) -> float | None:
    return None if value is None else round(value, 2)


def _rounded(values: dict[str, object]) -> dict[str, object]:
    return {key: round(each, 2) if type(each) is float else each for key, each in values.items()}


def _job_object(host: str, account: JobAccount, current: bool) -> dict[str, object]:
    summary: dict[str, object] = {"host": host, **account.summary()}
    if not current:
        summary["state"] = "finished"
    return summary


def _device_summary(row: DeviceRow) -> DeviceSummary:
    account = row.account
    return DeviceSummary(
        row.host,
        account.id,
        account.kind,
        account.index,
        account.name,
        account.bus_id,
        watched_seconds=_round(account.watched_seconds),
        idle_seconds=_round(account.idle_seconds),
        utilization_mean_percent=_round(account.mean_percent),
        utilization_peak_percent=_round(account.peak_percent),
        memory_peak_bytes=account.peak_memory_bytes,
        energy_joules=_round(account.joules),
        throttled_seconds=_round(account.throttled_seconds),
        events=row.events,
        temperature_peak_celsius=account.peak_celsius,
    )
