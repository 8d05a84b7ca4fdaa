"""A job and a process as rows of a table, and their columns, for the text and the live view."""

from collections.abc import Sequence
from operator import attrgetter

from msgspec import Struct
from msgspec.structs import replace

from accmon.accounts import verdicts
from accmon.accounts.device import DeviceAccount
from accmon.accounts.host_accounts import HostAccounts
from accmon.accounts.job import JobAccount
from accmon.accounts.limit.wording import in_brief
from accmon.accounts.namesakes import differences_of, job_differences
from accmon.accounts.totals import Total
from accmon.formatting import units
from accmon.formatting.text import DASH
from accmon.formatting.words import named
from accmon.model.device import Device
from accmon.model.outcome import outcome_of
from accmon.model.snapshot import Finding, Job, Process, Snapshot
from accmon.model.text import clean
from accmon.output import wording
from accmon.output.table import Column, column


class JobRow(Struct, frozen=True, gc=False):
    """A job in a table. Its texts are made on request, as few of a cluster's rows are on screen."""

    account: JobAccount
    # None where the job was running when its host was last heard from.
    current: bool | None
    host: str
    accounts: HostAccounts
    # The arguments that tell it from others of the same name. `told_apart` fills this in.
    difference: str = ""
    # What limits it now, which only its latest snapshot has.
    limit_now: str | None = None

    @property
    def limit(self) -> str | None:
        """Of a job that has ended, what limited it for longest."""
        main = None if self.current else self.account.main_limit
        return main[0] if main else self.limit_now

    @property
    def has_failed(self) -> bool:
        return outcome_of(self.account.job).is_failure

    @property
    def title(self) -> str:
        return wording.job_title_with_name(self.account.job, self.difference)

    @property
    def standing_findings(self) -> tuple[Finding, ...]:
        return self.accounts.standing_findings(self.account) if self.current else ()

    @property
    def places(self) -> str:
        """Such as "GPU 0-3". In brackets where it was given them, and was not seen on them."""
        places = named(self._devices())
        return (f"({places})" if places and not self.account.devices else places) or DASH

    @property
    def verdict(self) -> str:
        return self._judgement()[0]

    @property
    def tone(self) -> verdicts.Tone:
        return self._judgement()[1]

    def _devices(self) -> list[DeviceAccount]:
        ids = self.account.devices or self.account.job.assigned_devices or ()
        return [self.accounts.devices[id] for id in ids if id in self.accounts.devices]

    def _judgement(self) -> tuple[str, verdicts.Tone]:
        if self.account.job.state == "waiting":
            return wording.place_in_line(self.account.job) if self.current else "no news", "plain"
        if findings := self.standing_findings:
            return verdicts.findings_in_words(self.account, findings), "warn"
        kinds = {each.kind for each in self._devices() or self.accounts.devices.values()}
        noun = wording.device_noun(kinds) if len(kinds) <= 1 else "device"
        return verdicts.in_words(self.account, self.current, clean(noun))


def told_apart(rows: Sequence[JobRow]) -> list[JobRow]:
    found = differences_of([(row.account.job, row.account.command) for row in rows])
    pairs = zip(rows, found, strict=True)
    return [replace(row, difference=each) if each else row for row, each in pairs]


_JOB_COLUMNS: list[Column[JobRow]] = [
    column("HOST", lambda row: row.host, units.text, 10),
    Column(
        "JOB",
        lambda row: f"{row.account.job.name} {row.difference}",
        lambda row: row.title,
        20,
        cut_middle=True,
    ),
    column("KIND", lambda row: row.account.job.kind, units.text, 9, spare=8),
    column("USER", lambda row: row.account.job.user, units.text, 8, spare=3),
    column("PROJECT", lambda row: row.account.job.project, units.text, 13, spare=4),
    column("ON", lambda row: row.places, units.text, 9, spare=1),
    column("DONE", lambda row: row.account.job.progress_percent, units.percent, 5, spare=4),
    column("LEFT", lambda row: row.account.job.remaining_seconds, units.duration, 7, spare=9),
    column("TIME", lambda row: row.account.duration_seconds, units.duration, 7, spare=4),
    column("WATCHED", lambda row: row.account.watched_seconds, units.duration, 8, spare=11),
    column("MEAN", lambda row: row.account.mean_percent, units.percent, 5, spare=2),
    column("PEAK", lambda row: row.account.known_peak_percent, units.percent, 5, spare=5),
    column("ACTIVE", lambda row: row.account.active_percent, units.percent, 7, spare=10),
    column("PEAK MEM", lambda row: row.account.peak_memory_bytes, units.size, 9, spare=6),
    Column(
        "ENERGY",
        lambda row: row.account.joules,
        lambda row: wording.energy_of(row.account.joules, row.account.joules_estimated),
        9,
        numeric=True,
        spare=7,
    ),
    column("LIMIT", lambda row: row.limit and in_brief(row.limit), units.text, 13, spare=4),
    column("VERDICT", lambda row: row.verdict, units.text, 28),
]
JOB_COLUMNS = {each.title: each for each in _JOB_COLUMNS}
_OF_SOME_JOBS = "PROJECT", "DONE", "LEFT", "LIMIT"


def job_columns(
    titles: str, rows: list[JobRow], several_hosts: bool = False
) -> list[Column[JobRow]]:
    """The named columns, less those that only some kinds of job fill and none here does."""
    if several_hosts:
        titles = f"HOST,{titles}"
    return [
        each
        for each in map(JOB_COLUMNS.__getitem__, titles.split(","))
        if each.title not in _OF_SOME_JOBS or set(map(each.value, rows)) - {None}
    ]


def total_columns(key: str) -> list[Column[Total]]:
    return [
        column(key.upper(), lambda total: total.name, units.text, 12),
        column("JOBS", lambda total: total.jobs, str, 5),
        column("USED A DEVICE", lambda total: total.jobs_used, str, 14),
        column("WATCHED", lambda total: total.watched_seconds, units.duration, 8),
        column("ACTIVE", lambda total: total.active_seconds, units.duration, 8),
        Column(
            "ENERGY",
            lambda total: total.energy_joules,
            lambda total: wording.energy_of(total.energy_joules, total.energy_estimated),
            10,
            numeric=True,
        ),
    ]


class ProcessRow(Struct, frozen=True, gc=False):
    """A process on one device, or a group of processes in the live view."""

    # A group's has the sums of its members, and is never signalled. They are.
    process: Process
    device: Device
    job: Job | None
    snapshot: Snapshot
    # The arguments that tell its job from others of the same name.
    difference: str = ""
    # The live view fills in the rest.
    is_desktop: bool = False
    members: Sequence["ProcessRow"] = ()
    # In a tree, what is drawn before the command.
    branch: str = ""

    @property
    def job_title(self) -> str:
        return wording.job_title(self.job, self.difference)

    def place(self, with_kind: bool) -> str:
        """Such as "2", "G2" with its kind, or "2:0" for the device's first instance."""
        prefix = self.device.kind[:1].upper() if with_kind else ""
        place = clean(f"{prefix}{self.device.index}")
        for position, instance in enumerate(self.device.instances):
            if instance.id == self.process.instance:
                return f"{place}:{position}"
        return place


def process_rows(snapshot: Snapshot) -> list[ProcessRow]:
    devices = {device.id: device for device in snapshot.devices}
    jobs: dict[str | None, Job] = {job.id: job for job in snapshot.jobs}
    told = job_differences(snapshot)
    return [
        ProcessRow(each, devices[each.device], jobs.get(each.job), snapshot, told.get(each.job, ""))
        for each in snapshot.processes
        if each.device in devices
    ]


def process_columns(kinds: set[str]) -> dict[str, Column[ProcessRow]]:
    """For devices of these kinds. A key is the title that it has on a GPU, in lower case."""
    noun, is_mixed = clean(wording.device_noun(kinds)), len(kinds) > 1
    return {
        "gpu": Column(
            noun,
            lambda row: (row.device.kind, row.device.index),
            lambda row: row.place(is_mixed),
            5,
            numeric=True,
        ),
        "pid": column("PID", attrgetter("process.pid"), str, 7),
        "type": column("TYPE", attrgetter("process.type"), units.text, 4, spare=4),
        "user": column("USER", attrgetter("process.user"), units.text, 8),
        "gpu mem": column(f"{noun} MEM", attrgetter("process.device_memory_bytes"), units.size, 9),
        "gpu%": column(f"{noun}%", attrgetter("process.utilization_percent"), units.number, 5),
        "cpu%": column("CPU%", attrgetter("process.cpu_percent"), units.number, 5, spare=1),
        "ram": column("RAM", attrgetter("process.host_memory_bytes"), units.size, 9, spare=5),
        "time": column(
            "TIME", lambda row: row.snapshot.age_of(row.process), units.duration, 8, spare=3
        ),
        "job": Column(
            "JOB",
            lambda row: row.job.name if row.job else None,
            lambda row: row.job_title,
            16,
            spare=2,
            cut_middle=True,
        ),
        "command": Column(
            "COMMAND",
            lambda row: row.process.command,
            lambda row: row.branch + wording.short_command_of(row.process),
            16,
        ),
    }
