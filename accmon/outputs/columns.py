"""The columns of the process and job tables, for the plain text and the live view alike."""

from collections.abc import Callable
from operator import attrgetter
from typing import Any, NamedTuple

from accmon.accounts import verdicts
from accmon.accounts.device import DeviceAccount
from accmon.accounts.job import JobAccount
from accmon.accounts.ledger import Ledger
from accmon.formatting import units
from accmon.formatting.text import DASH, fit, ranges, shorten_middle
from accmon.model.metrics import explain, metrics_of
from accmon.model.snapshot import Device, Job, Process, Snapshot
from accmon.model.text import clean


class Column(NamedTuple):
    title: str
    # What it is sorted by. None is unknown, and sorts last.
    value: Callable[[Any], Any]
    # The cell's text, from the row.
    text: Callable[[Any], str]
    width: int
    numeric: bool = False
    # In a narrow window the highest number goes first. 0 never goes.
    spare: int = 0
    cut_middle: bool = False

    def cell(self, text: str, cells: int) -> str:
        return fit(shorten_middle(text, cells) if self.cut_middle else text, cells, self.numeric)


def column(
    title: str, value: Callable[[Any], Any], show: Callable[[Any], str], width: int, spare: int = 0
) -> Column:
    numeric = show is not units.text
    return Column(title, value, lambda row: show(value(row)), width, numeric, spare)


class ProcessRow(NamedTuple):
    process: Process
    device: Device
    job: Job | None
    snapshot: Snapshot


class JobRow(NamedTuple):
    """Its words are made on request, since few of a cluster's thousands of rows are on screen."""

    account: JobAccount
    # None where the job was running when its host was last heard from.
    current: bool | None
    host: str
    ledger: Ledger

    def _devices(self) -> list[DeviceAccount]:
        ids = self.account.devices or self.account.job.assigned_devices or ()
        return [self.ledger.devices[id] for id in ids if id in self.ledger.devices]

    def _judgement(self) -> tuple[str, verdicts.Tone]:
        noun = device_noun({each.kind for each in self._devices() or self.ledger.devices.values()})
        return verdicts.in_words(self.account, self.current, clean(noun).replace("DEV", "device"))

    @property
    def places(self) -> str:
        devices = self._devices()
        places = " ".join(
            f"{kind.upper()} {ranges([each.index for each in devices if each.kind == kind])}"
            for kind in sorted({each.kind for each in devices})
        )
        return clean(f"({places})" if places and not self.account.devices else places) or DASH

    @property
    def verdict(self) -> str:
        return self._judgement()[0]

    @property
    def tone(self) -> verdicts.Tone:
        return self._judgement()[1]


def process_rows(snapshot: Snapshot) -> list[ProcessRow]:
    devices = {device.id: device for device in snapshot.devices}
    jobs: dict[str | None, Job] = {job.id: job for job in snapshot.jobs}
    return [
        ProcessRow(process, devices[process.device], jobs.get(process.job), snapshot)
        for process in snapshot.processes
        if process.device in devices
    ]


def device_noun(kinds: set[str]) -> str:
    return "DEV" if len(kinds) > 1 else next(iter(kinds), "gpu").upper()


def job_title(job: Job | None) -> str:
    if job is None:
        return DASH
    return clean(f"slurm {job.name}" if job.kind == "slurm" else job.name)


def command_of(process: Process) -> str:
    if process.command is None:
        return clean(f"({explain(process.missing.get('command'))})")
    return clean(process.command)


def place_of(row: ProcessRow, with_kind: bool) -> str:
    place = (
        f"{row.device.kind[:1].upper()}{row.device.index}" if with_kind else str(row.device.index)
    )
    for position, instance in enumerate(row.device.instances):
        if instance.id == row.process.instance:
            return clean(f"{place}:{position}")
    return clean(place)


def _reading(title: str, key: str, width: int, spare: int = 0) -> Column:
    metric = metrics_of(Process)[key]
    show = units.number if metric.unit == "percent" else units.formatter(metric)
    return column(title, attrgetter(f"process.{key}"), show, width, spare)


def process_columns(kinds: set[str]) -> list[Column]:
    noun, mixed = clean(device_noun(kinds)), len(kinds) > 1
    return [
        Column(
            noun, attrgetter("device.kind", "device.index"), lambda r: place_of(r, mixed), 4, True
        ),
        column("PID", attrgetter("process.pid"), str, 7),
        column("TYPE", attrgetter("process.type"), units.text, 4, spare=4),
        _reading("USER", "user", 8),
        _reading(f"{noun} MEM", "device_memory_bytes", 9),
        _reading(f"{noun}%", "utilization_percent", 5),
        _reading("CPU%", "cpu_percent", 5, spare=1),
        _reading("RAM", "host_memory_bytes", 9, spare=5),
        column("TIME", lambda row: row.snapshot.age_of(row.process), units.clock, 8, spare=3),
        Column(
            "JOB",
            lambda r: r.job and r.job.name,
            lambda r: job_title(r.job),
            16,
            spare=2,
            cut_middle=True,
        ),
        Column("COMMAND", attrgetter("process.command"), lambda r: command_of(r.process), 16),
    ]


def energy_of(joules: float | None, estimated: bool) -> str:
    return ("~" if estimated and joules is not None else "") + units.energy(joules)


def _account(
    title: str, key: str, show: Callable[[Any], str], width: int, spare: int = 0
) -> Column:
    return column(title, attrgetter(f"account.{key}"), show, width, spare)


JOB_COLUMNS = {
    each.title: each
    for each in (
        column("HOST", attrgetter("host"), units.text, 10),
        Column(
            "JOB",
            attrgetter("account.job.name"),
            lambda r: job_title(r.account.job),
            20,
            cut_middle=True,
        ),
        _account("KIND", "job.kind", units.text, 9, spare=8),
        _account("USER", "job.user", units.text, 8, spare=3),
        _account("PROJECT", "job.project", units.text, 13, spare=4),
        column("ON", attrgetter("places"), units.text, 7, spare=1),
        _account("DONE", "job.progress_percent", units.percent, 5, spare=4),
        _account("LEFT", "job.remaining_seconds", units.duration, 7, spare=9),
        _account("TIME", "duration_seconds", units.duration, 7, spare=4),
        _account("WATCHED", "watched_seconds", units.duration, 8, spare=11),
        _account("MEAN", "mean_percent", units.percent, 5, spare=2),
        _account("PEAK", "known_peak_percent", units.percent, 5, spare=5),
        _account("ACTIVE", "active_percent", units.percent, 7, spare=10),
        _account("PEAK MEM", "peak_memory_bytes", units.size, 9, spare=6),
        Column(
            "ENERGY",
            attrgetter("account.joules"),
            lambda row: energy_of(row.account.joules, row.account.joules_estimated),
            9,
            True,
            7,
        ),
        column("VERDICT", attrgetter("verdict"), units.text, 28),
    )
}


def job_columns(titles: str, rows: list[JobRow], several_hosts: bool = False) -> list[Column]:
    """The named columns, less those that only some kinds of job fill and none here does."""
    chosen = [JOB_COLUMNS[title] for title in ("HOST," * several_hosts + titles).split(",")]
    return [
        each
        for each in chosen
        if each.title not in ("PROJECT", "DONE", "LEFT")
        or any(each.value(row) is not None for row in rows)
    ]


def total_columns(key: str) -> list[Column]:
    """For rows of Total."""
    return [
        column(key.upper(), attrgetter("name"), units.text, 12),
        column("JOBS", attrgetter("jobs"), str, 5),
        column("USED A DEVICE", attrgetter("jobs_used"), str, 14),
        column("WATCHED", attrgetter("watched_seconds"), units.duration, 8),
        column("ACTIVE", attrgetter("active_seconds"), units.duration, 8),
        Column(
            "ENERGY",
            attrgetter("energy_joules"),
            lambda total: energy_of(total.energy_joules, total.energy_estimated),
            10,
            True,
        ),
    ]
