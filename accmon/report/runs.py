"""The files of `accmon run --report`, as the accounts that they were written from."""

import json
import re
import shlex
from collections.abc import Iterable, Iterator, Sequence

import msgspec
from msgspec.structs import replace

from accmon.accounts.host_accounts import HostAccounts
from accmon.accounts.job import LONE_SAMPLE_SECONDS, JobAccount
from accmon.accounts.totals import DeviceTime, Seconds
from accmon.errors import Failure
from accmon.model.job_report import JobReport
from accmon.model.snapshot import SCHEMA, Job
from accmon.model.times import epoch
from accmon.model.wire import without_secrets
from accmon.report.merge import HostRecord
from accmon.system.job_names import job_name

# Such a file does not say where it ran.
NO_HOST = ""
_BETWEEN_REPORTS = re.compile(r"[\s\ufeff]*")
_LARGEST_FIGURE = 1e18


def accounts_in(path: str, text: str) -> Iterator[JobAccount]:
    """One report, or several that were joined."""
    at = number = 0
    while (found := _BETWEEN_REPORTS.match(text, at)) and found.end() < len(text):
        number += 1
        try:
            keys, at = json.JSONDecoder().raw_decode(text, found.end())
            yield _account(msgspec.convert(keys, JobReport))
        except (ValueError, RecursionError, msgspec.ValidationError) as error:
            raise Failure(
                f"{path} begins like a file of `accmon run --report`, "
                f"but report {number} in it cannot be read: {error}"
            ) from None


def with_runs(records: Sequence[HostRecord], runs: Iterable[JobAccount]) -> list[HostRecord]:
    """A run that was also recorded counts once, and gives the recording its outcome."""
    others = HostAccounts()
    for run in sorted(runs, key=lambda each: each.last_seen):
        job = run.job
        recorded = [each.accounts.jobs[job.id] for each in records if job.id in each.accounts.jobs]
        if not recorded:
            others.jobs[job.id] = run
        elif job.state == "finished":
            ended = {key: getattr(job, key) for key in ("exit_status", "exit_signal", "detail")}
            recorded[0].job = replace(recorded[0].job, state="finished", **ended)
    return [*records, HostRecord(NO_HOST, others, [], [])] if others.jobs else list(records)


def _account(report: JobReport) -> JobAccount:
    if report.schema > SCHEMA:
        raise ValueError("a newer accmon wrote it")
    for key, value in msgspec.structs.asdict(report).items():
        is_figure = key not in Job.__struct_fields__ and isinstance(value, int | float)
        if is_figure and not 0 <= value < _LARGEST_FIGURE:
            raise ValueError(f"{key} is {value}")
    times = (each for finding in report.findings for each in (finding.since, finding.until))
    for moment in filter(None, (report.started, *times)):
        epoch(moment)
    job = Job(*(getattr(report, key) for key in Job.__struct_fields__))
    mean, held = report.utilization_mean_percent, report.device_seconds_held or 0.0
    measured = 0.0 if mean is None else report.watched_seconds or LONE_SAMPLE_SECONDS
    seconds = Seconds(held, report.device_seconds_busy)
    # Unless it was given one, its name is its command line.
    command = None if job.name == job.application else without_secrets(job.name)
    name = job_name(_words(command)) if command else job.name
    return JobAccount(
        replace(job, name=name, findings=(), limit=None),
        epoch(report.first_seen),
        epoch(report.last_seen),
        report.devices,
        age=report.duration_seconds,
        watched_seconds=report.watched_seconds,
        ticks=1,
        # Any other verdict is taken from the job: a filter may have hidden the device it used.
        unseen_ticks=0 if report.verdict == "never_opened" else 1,
        opened=bool(report.devices),
        first_used=epoch(report.first_used) if report.first_used else None,
        age_at_first_use=report.first_use_seconds,
        measured_seconds=measured,
        percent_seconds=(mean or 0) * measured,
        active_seconds=(report.active_percent or 0) * measured / 100,
        peak_percent=report.utilization_peak_percent,
        peak_memory_bytes=report.device_memory_peak_bytes,
        joules=report.energy_joules,
        joules_estimated=report.energy_estimated,
        throttled_seconds=report.throttled_seconds,
        device_time=DeviceTime(seconds, seconds, seconds),
        peak_celsius=report.temperature_peak_celsius,
        findings=report.findings,
        command=command,
        limit_milliseconds={report.limit: 1} if report.limit else None,
    )


def _words(command: str) -> list[str]:
    try:
        return shlex.split(command)
    except ValueError:
        # A long one is cut short, perhaps within a quote.
        return command.partition("'")[0].split()
