"""A report as JSON and CSV. The keys are public."""

from functools import partial
from operator import attrgetter

from msgspec import Struct
from msgspec.structs import asdict

from accmon.accounts.device import DeviceAccount
from accmon.accounts.host_accounts import HostAccounts
from accmon.accounts.job import JobAccount
from accmon.accounts.totals import Total, totals_by
from accmon.model.events import Event
from accmon.model.snapshot import SCHEMA, Job
from accmon.model.times import instant
from accmon.output.columns import JobRow
from accmon.output.rows import csv_lines
from accmon.report.contents import ReportedDevice, UsageReport
from accmon.report.names import TASK_KINDS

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


def as_json(report: UsageReport) -> dict[str, object]:
    totals, covered = _totals(report), bool(report.devices or report.jobs)
    events = [event for each in report.machines for event in each.events]
    return {
        "schema": SCHEMA,
        "simulated": report.simulated,
        "since": instant(report.since) if covered else None,
        "until": instant(report.until) if covered else None,
        "jobs": list(map(partial(_job_object, report), report.jobs)),
        "devices": list(map(partial(_device_object, report), report.devices)),
        "users": list(map(partial(_total_object, report), totals["user"])),
        "projects": list(map(partial(_total_object, report), totals["project"])),
        "events": list(map(_event_object, sorted(events, key=attrgetter("time")))),
    }


def as_csv(report: UsageReport, which: str) -> str:
    # The header comes from a blank row, as a table may have no other.
    if which == "jobs":
        blank = JobRow(JobAccount(Job("", "process", ""), 0, 0), True, "", HostAccounts())
        keys, *rows = (
            _job_object(report, row)
            | {"findings": tuple(dict.fromkeys(each.kind for each in row.account.findings))}
            for row in (blank, *report.jobs)
        )
    elif which == "users":
        keys, *rows = map(partial(_total_object, report), (Total(None), *_totals(report)["user"]))
    else:
        devices = ReportedDevice(DeviceAccount(), "", 0, HostAccounts()), *report.devices
        keys, *rows = map(partial(_device_object, report), devices)
    header = _FIRST_COLUMNS[which].split()
    header += [key for key in keys if key not in (*header, "missing")]
    rows = [row | {"simulated": report.simulated} for row in rows]
    return csv_lines([header, *([row[key] for key in header] for row in rows)])


def _totals(report: UsageReport) -> dict[str, list[Total]]:
    accounts = [row.account for row in report.jobs]
    tasks = [each for each in accounts if each.job.kind in TASK_KINDS]
    return {"user": totals_by("user", accounts), "project": totals_by("project", tasks)}


def _cost(report: UsageReport, joules: float | None) -> dict[str, object]:
    return {"cost": report.price.cost(joules) if report.price else None}


def _job_object(report: UsageReport, row: JobRow) -> dict[str, object]:
    summary: dict[str, object] = {"host": row.host or None, **row.account.summary()}
    if row.current is False:
        summary["state"] = "finished"
    return summary | _cost(report, row.account.joules)


def _device_object(report: UsageReport, row: ReportedDevice) -> dict[str, object]:
    return _rounded(asdict(_device_summary(row))) | _cost(report, row.account.joules)


def _total_object(report: UsageReport, total: Total) -> dict[str, object]:
    return _rounded(asdict(total)) | _cost(report, total.energy_joules)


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
