"""Adds users, commands and jobs to the drivers' process rows.

A process stays listed until it is seen to be gone: a failure to look ends no job.
"""

import time
from collections.abc import Container, Sequence

from msgspec import Struct
from msgspec.structs import replace

from accmon.collector.boinc import Boinc
from accmon.collector.naming import Found, JobNamer
from accmon.collector.processes import ProcessTracker, TrackedProcess, shortened
from accmon.collector.runs import OwnRuns
from accmon.collector.vendors import Listing
from accmon.model.metrics import Missing, with_readings, with_reason
from accmon.model.settings import Settings
from accmon.model.snapshot import Job, Process
from accmon.system import tasks
from accmon.system.tasks import Failed, Task

# JSON may spell a character in 12 bytes, and a snapshot must stay within its 16 MiB.
_ALL_COMMANDS_LENGTH = 1 << 20
_IDENTITY_READINGS = ("user", "command", "started")
_DRIVER_READINGS = ("device_memory_bytes", "utilization_percent", "utilization_peak_percent")


class Workload(Struct, frozen=True):
    processes: Sequence[Process] = ()
    jobs: Sequence[Job] = ()
    # The devices with a process that could not be identified, and so may belong to any job.
    with_strangers: frozenset[str] = frozenset()
    # The devices that a batch job may or may not have been given.
    perhaps_given: frozenset[str] = frozenset()
    # The id of the batch job that `Settings.chooser` runs in.
    choosers_job: str | None = None
    problem: str | None = None


class WorkloadReader:
    def __init__(self, settings: Settings) -> None:
        self._processes = ProcessTracker()
        self.boinc = Boinc(self._processes)
        self._namer = JobNamer(settings, self._processes)
        self._listing: Listing
        self._task = Task("processes", lambda: self._describe_all(self._listing))
        # Pids that a driver still lists, although their processes were seen to end.
        self._ended: set[int] = set()
        earlier = settings.earlier
        self._last = Workload(earlier.processes, earlier.jobs) if earlier else Workload()
        since = earlier.timestamp if earlier else time.time()
        is_monitor = not (settings.once or settings.followed or settings.chooser)
        self._runs = OwnRuns(self._processes, since) if is_monitor else None

    def read(self, listing: Listing) -> Workload:
        self.boinc.poll()
        outcome: Workload | Failed = Failed("timeout", "has not answered")
        if not self._task.in_flight:
            self._listing = listing
            tasks.run_all([self._task])
            outcome = self._task.outcome
        if isinstance(outcome, Failed):
            outcome = self._from_memory([*listing.rows, *self._unlisted(listing)], outcome)
        self._last = outcome
        return replace(outcome, processes=_with_short_commands(outcome.processes))

    def _describe_all(self, listing: Listing) -> Workload:
        found = self._find_processes(listing)
        boinc_tasks = self.boinc.tasks(listing, [each for _, each in found if each])
        naming = self._namer.name(found, boinc_tasks, listing)
        rows = [_describe(*each, job) for each, job in zip(found, naming.job_ids, strict=True)]
        rows, jobs = self._with_departed_named(rows, naming.jobs)
        return Workload(
            rows,
            self._runs.with_ends(jobs) if self._runs else jobs,
            with_strangers=frozenset(
                row.device for row, process in found if not process and row.pid not in self._ended
            ),
            perhaps_given=naming.perhaps_given,
            choosers_job=naming.choosers_job,
        )

    def _find_processes(self, listing: Listing) -> Found:
        processes, unlisted = self._processes, self._unlisted(listing)
        pids = {row.pid for row in (*listing.rows, *unlisted) if _is_local(row)}
        processes.begin_tick(pids)
        self._ended = (self._ended & pids) | processes.ended_among(pids)
        found = [(row, processes.get(row.pid) if _is_local(row) else None) for row in listing.rows]
        return found + [(row, each) for row in unlisted if (each := processes.get(row.pid))]

    def _unlisted(self, listing: Listing) -> list[Process]:
        """The last tick's rows that an incomplete list leaves out."""
        if not (unread := listing.unread):
            return []
        present = {(row.pid, row.device) for row in listing.rows}
        return [
            _without_readings(row, unread[row.device])
            for row in self._last.processes
            if row.device in unread and row.started and (row.pid, row.device) not in present
        ]

    def _with_departed_named(
        self, rows: list[Process], jobs: Sequence[Job]
    ) -> tuple[list[Process], Sequence[Job]]:
        """A reader may give a last row for a process that has worked and ended since a tick ago."""
        departed = {
            row.pid
            for row in rows
            if row.job is None and row.missing.get("device_memory_bytes") == "gone"
        }
        if not departed:
            return rows, jobs
        rows = self._named_as_before(rows, departed, "gone")
        lacking = {row.job for row in rows if row.pid in departed} - {job.id for job in jobs}
        return rows, [*jobs, *(job for job in self._last.jobs if job.id in lacking)]

    def _named_as_before(
        self, rows: Sequence[Process], pids: Container[int], reason: str
    ) -> list[Process]:
        """The rows of these pids get the user, command and job that they had on the last tick."""
        known = {row.pid: row for row in self._last.processes if row.job}
        return [
            with_reason(_named_as(row, known[row.pid]) if row.pid in known else row, reason)
            if row.pid in pids
            else row
            for row in rows
        ]

    def _from_memory(self, rows: Sequence[Process], failure: Failed) -> Workload:
        """For when the system cannot be asked."""
        processes = self._named_as_before(rows, {row.pid for row in rows}, failure.reason)
        strangers = frozenset(row.device for row in processes if row.job is None)
        problem = f"Reading the system's processes {failure.what_happened}."
        return replace(self._last, processes=processes, with_strangers=strangers, problem=problem)


def _is_local(row: Process) -> bool:
    return "command" not in row.missing


def _without_readings(row: Process, reason: str) -> Process:
    bare = Process(row.pid, row.device, row.type, row.instance)
    return with_readings(bare, dict.fromkeys(_DRIVER_READINGS, Missing(reason)))


def _named_as(row: Process, before: Process) -> Process:
    return replace(
        row,
        user=before.user,
        command=before.command,
        started=before.started,
        parents=before.parents,
        job=before.job,
        missing={key: why for key, why in row.missing.items() if key not in _IDENTITY_READINGS},
    )


def _describe(row: Process, tracked: TrackedProcess | None, job: str | None) -> Process:
    if tracked is None:
        return with_reason(row, row.missing.get("command", "gone"))
    row = replace(
        row,
        user=tracked.user,
        command=tracked.command,
        started=tracked.started,
        cpu_percent=tracked.cpu_percent if tracked.is_visible else None,
        host_memory_bytes=tracked.stat.resident_bytes if tracked.is_visible else None,
        parents=tracked.parents,
        job=job,
        loader=tracked.loader if tracked.is_visible else None,
    )
    if None not in (row.user, row.command, row.cpu_percent):
        return row
    if tracked.text_reader.in_flight:
        return with_reason(row, "timeout")
    return with_reason(
        row, "pending" if tracked.is_visible and row.user and row.command else "gone"
    )


def _with_short_commands(rows: Sequence[Process]) -> Sequence[Process]:
    if sum(len(row.command or "") for row in rows) <= _ALL_COMMANDS_LENGTH:
        return rows
    length = _ALL_COMMANDS_LENGTH // len(rows)
    return [replace(row, command=row.command and shortened(row.command, length)) for row in rows]
