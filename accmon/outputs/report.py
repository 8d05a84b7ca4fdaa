"""What each job and device did over a stretch of a recording, as text, JSON or CSV."""

from operator import attrgetter
from typing import Any, NamedTuple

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
    JOB_COLUMNS,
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


class DeviceRow(NamedTuple):
    account: DeviceAccount
    host: str
    events: int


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
        for id, each in sorted(wanted.items(), key=lambda item: (item[1].kind, item[1].index)):
            self.devices.append(DeviceRow(each, host, sum(event.device == id for event in events)))
        for account in sorted(ledger.jobs.values(), key=attrgetter("first_seen")):
            if account.passes(self._filters, wanted):
                running = account.last_seen >= ledger.until - 0.01
                current = running and account.job.state != "finished"
                self.jobs.append(JobRow(account, current, host, ledger))

    def _totals(self) -> dict[str, list[Total]]:
        accounts = [row.account for row in self.jobs]
        tasks = [each for each in accounts if each.job.kind in ("boinc", "fah")]
        return {"user": totals_by("user", accounts), "project": totals_by("project", tasks)}

    def _job_objects(self) -> list[dict[str, Any]]:
        return [_job_object(row.host, row.account, bool(row.current)) for row in self.jobs]

    def as_json(self) -> dict[str, Any]:
        totals, covered = self._totals(), bool(self.devices or self.jobs)
        return {
            "schema": SCHEMA,
            "simulated": self._simulated,
            "since": instant(self._since) if covered else None,
            "until": instant(self._until) if covered else None,
            "jobs": self._job_objects(),
            "devices": list(map(_device_object, self.devices)),
            "users": list(map(_rounded, map(vars, totals["user"]))),
            "projects": list(map(_rounded, map(vars, totals["project"]))),
            "events": [
                each._asdict() | {"time": instant(each.time)}
                for each in sorted(self._events, key=attrgetter("time"))
            ],
        }

    def as_csv(self, which: str) -> str:
        if which == "jobs":
            blank = _job_object("", JobAccount(Job("", "process", ""), 0, 0), True)
            objects = self._job_objects()
        else:
            blank = _device_object(DeviceRow(DeviceAccount(), "", 0))
            objects = list(map(_device_object, self.devices))
        rows = ([*each.values(), self._simulated] for each in objects)
        return spreadsheet.rows([[*blank, "simulated"], *rows])

    def as_text(self, width: int | None) -> str:
        several = len(self._hosts) > 1
        title = ["accmon report", *[SIMULATED] * self._simulated]
        title.append(plural(len(self._hosts), "host") if several else clean(self._hosts[0]))
        title.append(f"{local(self._since)} to {local(self._until)}")
        titles = "JOB,USER,PROJECT,ON,TIME,WATCHED,MEAN,PEAK,PEAK MEM,ENERGY,VERDICT"
        jobs = table(job_columns(titles, self.jobs, several), self.jobs, width)
        if any(row.account.joules_estimated for row in self.jobs):
            jobs.append("~ marks an estimate: the job shared a device.")
        if any(row.places.startswith("(") for row in self.jobs):
            jobs.append("(Brackets) mark a device that the job was given, and was not seen on.")
        sections = [
            ["  ".join(title)],
            jobs
            if self.jobs
            else ["No job matches." if any(self._filters) else "No job was seen."],
        ]
        sections.append(
            table(
                [JOB_COLUMNS["HOST"]] * several + self._device_columns(width), self.devices, width
            )
        )
        for key, totals in self._totals().items():
            sections.append(table(total_columns(key), totals, width) if totals else [])
        sections.append(self._event_lines(several))
        return "\n\n".join("\n".join(lines) for lines in sections if lines) + "\n"

    def _device_columns(self, width: int | None) -> list[Column]:
        cells = min(max((width or 200) - 78, _SPARKLINE_CELLS // 2), _SPARKLINE_CELLS)

        def graph(row: DeviceRow) -> str:
            means = row.account.profile.columns(self._since, self._until, cells)
            return units.sparkline(means)

        def hours(seconds: float | None) -> str:
            return (
                units.duration(seconds)
                if (seconds or 0) < 3600
                else f"{(seconds or 0) / 3600:.1f} h"
            )

        return [
            column("DEVICE", attrgetter("account.label"), units.text, 0),
            column("NAME", attrgetter("account.name"), units.text, 0, spare=3),
            column("USE OVER TIME", graph, units.text, 0),
            column("MEAN", attrgetter("account.mean_percent"), units.percent, 0),
            column("WATCHED", attrgetter("account.watched_seconds"), hours, 0, spare=2),
            column("IDLE", attrgetter("account.idle_seconds"), hours, 0),
            column("ENERGY", attrgetter("account.joules"), units.energy, 0),
            column("THROTTLED", attrgetter("account.throttled_seconds"), units.duration, 0),
            column("EVENTS", attrgetter("events"), str, 0, spare=1),
        ]

    def _event_lines(self, several: bool) -> list[str]:
        # Throttling is in the table already, and would crowd out the rarer and graver kinds.
        events = sorted((e for e in self._events if e.kind != "throttle"), key=attrgetter("time"))
        lines = [
            clean(f"{local(each.time)}  {f'{each.host}  ' * several}{each.text}")
            for each in events[-_EVENTS_PRINTED:]
        ]
        if (earlier := len(events) - _EVENTS_PRINTED) > 0:
            lines.insert(0, f"({plural(earlier, 'earlier event')}; --json lists them all)")
        return lines


def _rounded(values: dict[str, Any]) -> dict[str, Any]:
    return {key: round(each, 2) if type(each) is float else each for key, each in values.items()}


def _job_object(host: str, account: JobAccount, current: bool) -> dict[str, Any]:
    return {"host": host} | account.summary() | ({} if current else {"state": "finished"})


def _device_object(row: DeviceRow) -> dict[str, Any]:
    account = row.account
    identity = {key: getattr(account, key) for key in ("id", "kind", "index", "name", "bus_id")}
    figures = {
        "watched_seconds": account.watched_seconds,
        "idle_seconds": account.idle_seconds,
        "utilization_mean_percent": account.mean_percent,
        "utilization_peak_percent": account.peak_percent,
        "memory_peak_bytes": account.peak_memory_bytes,
        "energy_joules": account.joules,
        "throttled_seconds": account.throttled_seconds,
        "events": row.events,
    }
    return {"host": row.host} | identity | _rounded(figures)
