"""A job as a row of a table, and the columns of jobs and of their totals."""

from collections import defaultdict
from collections.abc import Sequence
from operator import attrgetter

from msgspec import Struct
from msgspec.structs import replace

from accmon.accounts import verdicts
from accmon.accounts.device import DeviceAccount
from accmon.accounts.host_accounts import HostAccounts
from accmon.accounts.job import JobAccount
from accmon.accounts.totals import Total
from accmon.formatting import units
from accmon.formatting.commands import differences
from accmon.formatting.text import DASH
from accmon.formatting.words import ranges
from accmon.model.snapshot import SCHEDULER_KINDS, Finding, Job, Snapshot
from accmon.model.text import clean
from accmon.output.columns import Column, column, device_noun


class JobRow(Struct, frozen=True, gc=False):
    """A job in a table. Its texts are made on request, as few of a cluster's rows are on screen."""

    account: JobAccount
    # None where the job was running when its host was last heard from.
    current: bool | None
    host: str
    accounts: HostAccounts
    # The arguments that tell it from others of the same name. `told_apart` fills this in.
    difference: str = ""

    @property
    def title(self) -> str:
        return clean(f"{job_title_with_name(self.account.job)} {self.difference}".rstrip())

    def _devices(self) -> list[DeviceAccount]:
        ids = self.account.devices or self.account.job.assigned_devices or ()
        return [self.accounts.devices[id] for id in ids if id in self.accounts.devices]

    def _judgement(self) -> tuple[str, verdicts.Tone]:
        if findings := self.standing_findings:
            return verdicts.findings_in_words(self.account, findings), "warn"
        kinds = {each.kind for each in self._devices() or self.accounts.devices.values()}
        noun = device_noun(kinds) if len(kinds) <= 1 else "device"
        return verdicts.in_words(self.account, self.current, clean(noun))

    @property
    def standing_findings(self) -> tuple[Finding, ...]:
        return self.accounts.standing_findings(self.account) if self.current else ()

    @property
    def places(self) -> str:
        """Such as "GPU 0-3". In brackets where it was given them, and was not seen on them."""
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


def _differences(jobs: Sequence[tuple[Job, str | None]]) -> list[str]:
    """For each job and its command, what tells it from its user's other jobs of that name."""
    namesakes: defaultdict[tuple[str, str | None], set[str]] = defaultdict(set)
    for job, command in jobs:
        if command and job.kind == "process":
            namesakes[job.name, job.user].add(command)
    told = {key: differences(commands) for key, commands in namesakes.items() if len(commands) > 1}
    return [told.get((job.name, job.user), {}).get(command or "", "") for job, command in jobs]


def told_apart(rows: Sequence[JobRow]) -> list[JobRow]:
    found = _differences([(row.account.job, row.account.command) for row in rows])
    pairs = zip(rows, found, strict=True)
    return [replace(row, difference=each) if each else row for row, each in pairs]


def job_differences(snapshot: Snapshot) -> dict[str | None, str]:
    """By job id, the arguments that tell it from others of the same name."""
    # As in a job's account, the command is its top process's, or else its first.
    commands = {each.job: each.command for each in reversed(snapshot.processes) if each.command}
    by_pid: dict[tuple[str | None, int | None], str | None] = {
        (each.job, each.pid): each.command for each in snapshot.processes
    }
    found = _differences(
        [(job, by_pid.get((job.id, job.pid)) or commands.get(job.id)) for job in snapshot.jobs]
    )
    return {job.id: each for job, each in zip(snapshot.jobs, found, strict=True) if each}


def job_title(job: Job | None) -> str:
    if job is None:
        return DASH
    return clean(f"{job.kind} {job.name}" if job.kind in SCHEDULER_KINDS else job.name)


def job_title_with_name(job: Job) -> str:
    """A scheduler's job also has the name that its owner gave it."""
    if job.kind in SCHEDULER_KINDS and job.application:
        return clean(f"{job.name} {job.application}")
    return job_title(job)


def energy_of(joules: float | None, estimated: bool) -> str:
    return ("~" if estimated and joules is not None else "") + units.energy(joules)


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
        lambda row: energy_of(row.account.joules, row.account.joules_estimated),
        9,
        numeric=True,
        spare=7,
    ),
    column("VERDICT", lambda row: row.verdict, units.text, 28),
]
JOB_COLUMNS = {each.title: each for each in _JOB_COLUMNS}
_OF_SOME_JOBS = {
    "PROJECT": attrgetter("project"),
    "DONE": attrgetter("progress_percent"),
    "LEFT": attrgetter("remaining_seconds"),
}


def job_columns(
    titles: str, rows: list[JobRow], several_hosts: bool = False
) -> list[Column[JobRow]]:
    """The named columns, less those that only some kinds of job fill and none here does."""
    if several_hosts:
        titles = f"HOST,{titles}"
    jobs = [row.account.job for row in rows]
    return [
        JOB_COLUMNS[title]
        for title in titles.split(",")
        if title not in _OF_SOME_JOBS or set(map(_OF_SOME_JOBS[title], jobs)) - {None}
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
            lambda total: energy_of(total.energy_joules, total.energy_estimated),
            10,
            numeric=True,
        ),
    ]
