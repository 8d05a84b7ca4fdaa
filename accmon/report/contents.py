"""What each job and device did over a stretch of time, and its JSON and CSV."""

from collections import Counter
from collections.abc import Iterable, Iterator
from operator import attrgetter
from typing import NamedTuple

from msgspec import Struct, field
from msgspec.structs import asdict, replace

from accmon.accounts.device import DeviceAccount
from accmon.accounts.host_accounts import HostAccounts
from accmon.accounts.job import JobAccount
from accmon.accounts.periods import Period
from accmon.accounts.totals import Total, totals_by
from accmon.formatting.words import plural
from accmon.model.events import Event
from accmon.model.filters import Filters
from accmon.model.outcome import Outcome, outcome_of
from accmon.model.snapshot import SCHEMA, Job
from accmon.model.times import epoch, instant
from accmon.output.columns import JobRow
from accmon.output.rows import csv_lines
from accmon.output.wording import differences_of
from accmon.report.holdings import Holding, Holdings, corrected, holdings_of
from accmon.report.merge import HostRecord
from accmon.report.names import TASK_KINDS, Owner, owner_of
from accmon.report.price import Price

_NOTABLE_SECONDS, _NOTABLE_SHARE = 300, 0.05

# Each CSV table begins with these, in this order. Any newer key follows them.
_FIRST_COLUMNS = {
    "jobs": "host id kind name project application user pid started state detail progress_percent "
    "elapsed_seconds remaining_seconds exit_status assigned_devices devices verdict first_seen "
    "last_seen first_used duration_seconds watched_seconds first_use_seconds "
    "utilization_mean_percent utilization_peak_percent active_percent device_memory_peak_bytes "
    "energy_joules throttled_seconds energy_estimated simulated device_seconds_held "
    "device_seconds_busy temperature_peak_celsius findings cost",
    "devices": "host id kind index name bus_id watched_seconds idle_seconds "
    "utilization_mean_percent utilization_peak_percent memory_peak_bytes energy_joules "
    "throttled_seconds events simulated temperature_peak_celsius cost",
    "users": "name jobs jobs_used watched_seconds active_seconds energy_joules energy_estimated "
    "simulated device_seconds_held device_seconds_busy cost",
}


class ReportedDevice(NamedTuple):
    account: DeviceAccount
    host: str
    events: int
    accounts: HostAccounts


class ReportedMachine(NamedTuple):
    record: HostRecord
    # The devices that the filters want, and their events and holders.
    devices: list[ReportedDevice]
    events: list[Event]
    holdings: Holdings


class ReportedJob(JobRow, frozen=True, kw_only=True):
    holding: Holding = field(default_factory=Holding)

    @property
    def owner(self) -> Owner:
        return owner_of(self.account.job)

    @property
    def outcome(self) -> Outcome:
        return outcome_of(self.account.job)

    @property
    def main_limit(self) -> str | None:
        limit, _ = self.account.main_limit or ("unknown", 0)
        return None if limit == "unknown" else limit

    @property
    def start(self) -> float:
        account = self.account
        if account.job.started:
            return epoch(account.job.started)
        return min(account.first_seen, account.last_seen - account.duration_seconds)

    @property
    def device_names(self) -> str:
        """The file of a run has no indices."""
        count = len(self.account.devices)
        return plural(count, "device") if count and not self.accounts.devices else self.places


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
        self,
        records: Iterable[HostRecord],
        covered: Period,
        filters: Filters,
        price: Price | None = None,
        asked: Period | None = None,
    ) -> None:
        """`covered` is the part of the time that was `asked` for which the files hold."""
        (self.since, self.until), self.filters, self.price = covered, filters, price
        # Where the files fall well short of what was asked for.
        since, until = asked or covered
        leeway = max(_NOTABLE_SECONDS, _NOTABLE_SHARE * (until - since))
        self.begins_late, self.ends_early = self.since - since > leeway, until - self.until > leeway
        # A host that lacks less time than this has only started late, or been restarted.
        self.notable_seconds = min(
            _NOTABLE_SECONDS, max(_NOTABLE_SHARE * (self.until - self.since), 10)
        )
        self.machines = list(map(self._machine, records))
        self.simulated = any(each.record.accounts.simulated for each in self.machines)
        self.devices = [device for each in self.machines for device in each.devices]
        jobs = [job for each in self.machines for job in self._jobs(each)]
        told = differences_of([(each.account.job, each.account.command) for each in jobs])
        self.jobs = [replace(job, difference=each) for job, each in zip(jobs, told, strict=True)]

    def _machine(self, record: HostRecord) -> ReportedMachine:
        wanted = record.accounts.wanted_devices(self.filters)
        event_counts = Counter(event.device for event in record.events)
        devices = [
            ReportedDevice(each, record.host, event_counts[id], record.accounts)
            for id, each in sorted(wanted.items(), key=lambda item: (item[1].kind, item[1].index))
        ]
        events = [each for each in record.events if each.device is None or each.device in wanted]
        return ReportedMachine(record, devices, events, holdings_of(record, wanted))

    def _jobs(self, machine: ReportedMachine) -> Iterator[ReportedJob]:
        accounts, holdings = machine.record.accounts, machine.holdings
        is_silent = self.ends_early or self.until - accounts.until > self.notable_seconds
        with_desktop = {
            each.job.user
            for id, each in accounts.jobs.items()
            if id in holdings.jobs and holdings.jobs[id].was_desktop
        }
        for account in sorted(accounts.jobs.values(), key=attrgetter("first_seen")):
            if account.passes(self.filters, holdings.watched):
                job, holding = account.job, holdings.jobs.get(account.job.id) or Holding()
                # Stored times are rounded to the millisecond.
                was_running = account.last_seen >= accounts.until - 0.01 and job.state != "finished"
                yield ReportedJob(
                    corrected(account, holding, job.user in with_desktop),
                    None if was_running and is_silent else was_running,
                    machine.record.host,
                    accounts,
                    holding=holding,
                )

    @property
    def narrowed_to(self) -> str:
        """Such as "user ml01, device 0-3". Empty where no filter is set."""
        named = zip(("device", "user", "pid", "vendor"), self.filters, strict=False)
        return ", ".join(f"{name} {','.join(map(str, each))}" for name, each in named if each)

    def _totals(self) -> dict[str, list[Total]]:
        accounts = [row.account for row in self.jobs]
        tasks = [each for each in accounts if each.job.kind in TASK_KINDS]
        return {"user": totals_by("user", accounts), "project": totals_by("project", tasks)}

    def as_json(self) -> dict[str, object]:
        totals, covered = self._totals(), bool(self.devices or self.jobs)
        events = [event for each in self.machines for event in each.events]
        return {
            "schema": SCHEMA,
            "simulated": self.simulated,
            "since": instant(self.since) if covered else None,
            "until": instant(self.until) if covered else None,
            "jobs": list(map(self._job_object, self.jobs)),
            "devices": list(map(self._device_object, self.devices)),
            "users": list(map(self._total_object, totals["user"])),
            "projects": list(map(self._total_object, totals["project"])),
            "events": list(map(_event_object, sorted(events, key=attrgetter("time")))),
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
            keys, *rows = map(self._total_object, (Total(None), *self._totals()["user"]))
        else:
            devices = ReportedDevice(DeviceAccount(), "", 0, HostAccounts()), *self.devices
            keys, *rows = map(self._device_object, devices)
        header = _FIRST_COLUMNS[which].split()
        header += [key for key in keys if key not in (*header, "missing")]
        rows = [row | {"simulated": self.simulated} for row in rows]
        return csv_lines([header, *([row[key] for key in header] for row in rows)])

    def _cost(self, joules: float | None) -> dict[str, object]:
        return {"cost": self.price.cost(joules) if self.price else None}

    def _job_object(self, row: JobRow) -> dict[str, object]:
        summary: dict[str, object] = {"host": row.host or None, **row.account.summary()}
        if row.current is False:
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
