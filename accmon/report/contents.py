"""What each job and device did over a stretch of time, and its JSON and CSV."""

from collections import Counter
from functools import cached_property
from operator import attrgetter
from typing import NamedTuple

from msgspec import Struct
from msgspec.structs import asdict

from accmon.accounts.device import DeviceAccount
from accmon.accounts.host_accounts import HostAccounts
from accmon.accounts.job import JobAccount
from accmon.accounts.totals import Total, totals_by
from accmon.model.events import Event
from accmon.model.filters import Filters
from accmon.model.snapshot import SCHEMA, Job
from accmon.model.times import instant
from accmon.output.columns import JobRow, told_apart
from accmon.output.rows import csv_lines
from accmon.report.price import Price

# The CSV columns that follow `simulated`, in order. A new one goes at the end.
_LATER_COLUMNS = (
    "device_seconds_held",
    "device_seconds_busy",
    "temperature_peak_celsius",
    "findings",
    "cost",
)


class ReportedDevice(NamedTuple):
    account: DeviceAccount
    host: str
    events: int
    accounts: HostAccounts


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


class UsageReport:
    def __init__(
        self, since: float, until: float, filters: Filters, price: Price | None = None
    ) -> None:
        self.since, self.until, self.filters, self.price = since, until, filters, price
        self.hosts: list[str] = []
        self.simulated = False
        self._jobs: list[JobRow] = []
        self.devices: list[ReportedDevice] = []
        self._events: list[Event] = []

    def add(self, host: str, accounts: HostAccounts, events: list[Event]) -> None:
        self.hosts.append(host)
        self.simulated = self.simulated or accounts.simulated
        accounts.join_sleepers()
        wanted = accounts.wanted_devices(self.filters)
        self._events += [each for each in events if each.device is None or each.device in wanted]
        event_counts = Counter(event.device for event in events)
        for id, each in sorted(wanted.items(), key=lambda item: (item[1].kind, item[1].index)):
            self.devices.append(ReportedDevice(each, host, event_counts[id], accounts))
        for account in sorted(accounts.jobs.values(), key=attrgetter("first_seen")):
            if account.passes(self.filters, wanted):
                # Stored times are rounded to the millisecond.
                running = account.last_seen >= accounts.until - 0.01
                current = running and account.job.state != "finished"
                self._jobs.append(JobRow(account, current, host, accounts))
        vars(self).pop("jobs", None)

    @cached_property
    def jobs(self) -> list[JobRow]:
        return told_apart(self._jobs)

    @property
    def narrowed_to(self) -> str:
        """Such as "user ml01, device 0-3". Empty where no filter is set."""
        named = zip(("device", "user", "pid", "vendor"), self.filters, strict=False)
        return ", ".join(f"{name} {','.join(map(str, each))}" for name, each in named if each)

    def totals(self) -> dict[str, list[Total]]:
        accounts = [row.account for row in self.jobs]
        tasks = [each for each in accounts if each.job.kind in ("boinc", "fah")]
        return {"user": totals_by("user", accounts), "project": totals_by("project", tasks)}

    def notable_events(self) -> list[Event]:
        """Each device tells its throttling, which here would crowd out rarer and graver kinds."""
        return sorted((e for e in self._events if e.kind != "throttle"), key=attrgetter("time"))

    def as_json(self) -> dict[str, object]:
        totals, covered = self.totals(), bool(self.devices or self.jobs)
        return {
            "schema": SCHEMA,
            "simulated": self.simulated,
            "since": instant(self.since) if covered else None,
            "until": instant(self.until) if covered else None,
            "jobs": list(map(self._job_object, self.jobs)),
            "devices": list(map(self._device_object, self.devices)),
            "users": list(map(self._total_object, totals["user"])),
            "projects": list(map(self._total_object, totals["project"])),
            "events": list(map(_event_object, sorted(self._events, key=attrgetter("time")))),
        }

    def as_csv(self, which: str) -> str:
        # The header comes from a blank row, as a table may have no other.
        if which == "jobs":
            blank = JobRow(JobAccount(Job("", "process", ""), 0, 0), True, "", HostAccounts())
            keys, *rows = (
                self._job_object(row)
                | {"findings": tuple(dict.fromkeys(each.kind for each in row.account.findings))}
                for row in (blank, *self.jobs)
            )
        elif which == "users":
            keys, *rows = map(self._total_object, (Total(None), *self.totals()["user"]))
        else:
            devices = ReportedDevice(DeviceAccount(), "", 0, HostAccounts()), *self.devices
            keys, *rows = map(self._device_object, devices)
        header = [key for key in keys if key not in (*_LATER_COLUMNS, "missing")]
        header += ["simulated", *(key for key in _LATER_COLUMNS if key in keys)]
        rows = [row | {"simulated": self.simulated} for row in rows]
        return csv_lines([header, *([row[key] for key in header] for row in rows)])

    def _cost(self, joules: float | None) -> dict[str, object]:
        return {"cost": self.price.cost(joules) if self.price else None}

    def _job_object(self, row: JobRow) -> dict[str, object]:
        summary: dict[str, object] = {"host": row.host, **row.account.summary()}
        if not row.current:
            summary["state"] = "finished"
        return summary | self._cost(row.account.joules)

    def _device_object(self, row: ReportedDevice) -> dict[str, object]:
        return _rounded(asdict(_device_summary(row))) | self._cost(row.account.joules)

    def _total_object(self, total: Total) -> dict[str, object]:
        return _rounded(asdict(total)) | self._cost(total.energy_joules)


def _event_object(event: Event) -> dict[str, object]:
    keys = "host", "device", "kind", "text", "job"
    return {"time": instant(event.time)} | {key: getattr(event, key) for key in keys}


def _rounded(values: dict[str, object]) -> dict[str, object]:
    return {key: round(each, 2) if type(each) is float else each for key, each in values.items()}


def _device_summary(row: ReportedDevice) -> DeviceSummary:
    account = row.account
    return DeviceSummary(
        row.host,
        account.id,
        account.kind,
        account.index,
        account.name,
        account.bus_id,
        watched_seconds=account.watched_seconds,
        idle_seconds=account.idle_seconds,
        utilization_mean_percent=account.mean_percent,
        utilization_peak_percent=account.peak_percent,
        memory_peak_bytes=account.peak_memory_bytes,
        energy_joules=account.joules,
        throttled_seconds=account.throttled_seconds,
        events=row.events,
        temperature_peak_celsius=account.peak_celsius,
    )
