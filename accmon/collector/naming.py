"""Gives every process on a device its job, and lists the jobs that are on none."""

from collections.abc import Collection, Container, Mapping, Sequence

from msgspec import Struct
from msgspec.structs import replace

from accmon import system
from accmon.accounts.utilization import CLEAR_WORK_PERCENT
from accmon.collector import attribution, containers, servers, trees
from accmon.collector.allocations import Allocations
from accmon.collector.boinc import BoincTask
from accmon.collector.cgroups import origin_of
from accmon.collector.processes import ProcessTracker, TrackedProcess, shortened
from accmon.collector.vendors import Listing
from accmon.collector.waiters import WaitingJobs
from accmon.model.device import Device
from accmon.model.settings import Followed, Settings
from accmon.model.snapshot import SCHEDULER_KINDS, Job, Process
from accmon.model.times import instant
from accmon.system.claims import ClaimOwner, Claims
from accmon.system.job_ids import tree_id
from accmon.system.run_arguments import run_arguments
from accmon.system.waiters import own_command, unseen_claim

_LONGEST_NAME = 256

# The drivers' rows, each with its process where that could be found.
Found = Sequence[tuple[Process, TrackedProcess | None]]
# By job id, the ids of the devices that the job is on.
_Places = Mapping[str, Collection[str]]


class Naming(Struct, frozen=True):
    # For each row.
    job_ids: list[str | None]
    jobs: list[Job]
    # As in `Workload`.
    perhaps_given: frozenset[str]
    choosers_job: str | None


class _Declared(Struct):
    """The jobs that BOINC and `accmon run` have declared, before any row is looked at."""

    boinc_tasks: Sequence[BoincTask]
    # The descendants of each of these pids belong to its job.
    by_pid: dict[int, Job] = {}
    # By id, those that are listed even while they are on no device.
    listed: dict[str, Job] = {}
    # Likewise the commands of `run --gpus`, which are described anew on every tick.
    commands: dict[str, Job] = {}
    # For each such command that runs in a container or a batch job: that job, with its devices.
    claims_within: list[Job] = []
    # Those whose processes cannot be seen from here.
    claims_unseen: list[Job] = []


class JobNamer:
    def __init__(self, settings: Settings, processes: ProcessTracker) -> None:
        self._followed, self._chooser = settings.followed, settings.chooser
        self._processes = processes
        # A chooser reads the claims itself, as they change between two ticks.
        self._claims = None if settings.chooser else Claims()
        self._waiting = WaitingJobs(self._claims, processes) if self._claims else None
        # `accmon run` reports only its own command, so it looks for no other job.
        self._allocations = Allocations(processes, looks_for_all=not settings.followed)
        self._command_doubts = attribution.CommandDoubts()
        self._servers = servers.ServerNamer()
        # Jobs of the last tick, so that each is described once and keeps its description.
        self._jobs: dict[str, Job] = {}
        # Those of them that were described before every command line had been read.
        self._provisional: set[str] = set()
        # Those whose leader is itself on no device.
        self._delegating: set[str] = set()

    def name(self, found: Found, boinc_tasks: Sequence[BoincTask], listing: Listing) -> Naming:
        while self._provisional:
            self._jobs.pop(self._provisional.pop(), None)
        declared = self._declared_jobs(boinc_tasks, listing.devices)
        of_rows = self._jobs_of_rows(found, declared, listing.devices)
        job_ids = [job.id if job else None for job in of_rows]
        places = _places(found, job_ids)

        jobs = dict(declared.listed)
        for job in filter(None, of_rows):
            jobs.setdefault(job.id, job)
        jobs = self._with_those_between_workers(jobs, found)
        jobs = self._as_first_described(jobs) | declared.commands
        choosers_job = self._batch_job_of_chooser()
        jobs |= self._batch_jobs(places, choosers_job, listing)
        jobs |= self._doubted(jobs, places, found, job_ids, boinc_tasks)
        self._jobs = {id: _placed(job, places, listing.devices) for id, job in jobs.items()}

        jobs = _with_claims(_with_user_names(self._jobs, found), declared, found)
        jobs = self._servers.apply(jobs, _computing(found, job_ids))
        if self._waiting and not self._followed:
            jobs |= self._waiting.read(listing.devices, [row for row, _ in found], jobs)
        return Naming(job_ids, list(jobs.values()), self._allocations.perhaps_given, choosers_job)

    # The jobs that somebody has declared

    def _declared_jobs(self, tasks: Sequence[BoincTask], devices: Sequence[Device]) -> _Declared:
        declared = _Declared(
            tasks,
            by_pid={task.job.pid: task.job for task in tasks if task.job.pid},
            listed={task.job.id: task.job for task in tasks if task.wants_gpu},
        )
        claims = self._claimed_devices(devices)
        if self._followed:
            self._declare_followed(self._followed, claims, declared)
        else:
            for owner, device_ids in claims.items():
                self._declare_claim(owner, tuple(device_ids), declared)
        return declared

    def _claimed_devices(self, devices: Sequence[Device]) -> dict[ClaimOwner, list[str]]:
        """A claim within another is part of the outer one's job. `accmon run` gets its own."""
        if not (self._claims and self._claims.are_there_any()):
            return {}
        if not self._followed:
            return self._claims.outermost(devices)
        claims: dict[ClaimOwner, list[str]] = {}
        for id, owners in self._claims.owners_of(devices).items():
            for owner in owners:
                if owner.pid == self._followed.leader:
                    claims.setdefault(owner, []).append(id)
        return claims

    def _process_of(self, owner: ClaimOwner) -> TrackedProcess | None:
        process = self._processes.get(owner.pid)
        return process if process and owner.is_process(process.stat) else None

    def _declare_followed(
        self, followed: Followed, claims: Mapping[ClaimOwner, list[str]], declared: _Declared
    ) -> None:
        given = (tuple(ids) for owner, ids in claims.items() if self._process_of(owner))
        job = Job(
            tree_id(followed.leader, 0),
            "process",
            "run",
            pid=followed.leader,
            started=instant(followed.started),
            assigned_devices=next(given, None),
        )
        declared.listed[job.id] = declared.by_pid[followed.root] = job

    def _declare_claim(
        self, owner: ClaimOwner, given: tuple[str, ...], declared: _Declared
    ) -> None:
        if (process := self._process_of(owner)) is None:
            if not self._processes.ended_among([owner.pid]):
                declared.claims_unseen.append(replace(unseen_claim(owner), assigned_devices=given))
            return
        around = _declared_job_of(process, declared) or self._describe(process, (), ())
        if around.kind != "process":
            declared.claims_within.append(replace(around, assigned_devices=given))
            return
        job = replace(_led_by(process), assigned_devices=given)
        declared.commands[job.id] = declared.by_pid[owner.pid] = job
        # `accmon run` adopts its command's orphans.
        if process.ancestors and process.ancestors[0].program == "accmon":
            declared.by_pid[process.ancestors[0].stat.pid] = job

    # The job of each row

    def _jobs_of_rows(
        self, found: Found, declared: _Declared, devices: Sequence[Device]
    ) -> list[Job | None]:
        desktop = _desktop_pids(found, declared.by_pid) if system.IS_WINDOWS else set()
        computing = {row.pid for row, _ in found if row.type != "G"} - desktop

        def job_of(process: TrackedProcess) -> Job:
            if job := _declared_job_of(process, declared):
                return job
            job = self._describe(process, computing, devices)
            return _task_of_container(job, declared.boinc_tasks) or job

        return [job_of(each) if each and row.pid not in desktop else None for row, each in found]

    def _describe(
        self, process: TrackedProcess, computing: Container[int], devices: Sequence[Device]
    ) -> Job:
        """Once in the life of a process, as soon as its own and its ancestors' texts are read."""
        if process.job:
            return process.job
        is_final = all(each.has_texts for each in (process, *process.ancestors))
        origin = origin_of(process.stat.pid)
        job = (
            _folding(process, devices)
            or self._allocations.job_of(process, origin)
            or containers.job_of(process, origin)
            or _led_by(trees.leader_of(process, computing))
        )
        job = replace(job, name=shortened(job.name, _LONGEST_NAME))
        if is_final:
            process.job = self._jobs.get(job.id, job)
        elif job.id not in self._jobs:
            self._provisional.add(job.id)
        return process.job or job

    # The list of jobs

    def _with_those_between_workers(self, jobs: dict[str, Job], found: Found) -> dict[str, Job]:
        """Adds the jobs whose leader lives on between two workers, as a sweep's does."""
        resting = {}
        for id in self._delegating - jobs.keys():
            job = self._jobs.get(id)
            leader = job and job.pid and self._processes.get(job.pid)
            if job and leader and id == tree_id(leader.stat.pid, leader.stat.start_ticks):
                resting[id] = job
        on_devices = {row.pid for row, _ in found}
        leaderless = (job for job in jobs.values() if job.pid not in on_devices)
        self._delegating = {job.id for job in leaderless if job.kind == "process"} | resting.keys()
        return resting | jobs

    def _as_first_described(self, jobs: dict[str, Job]) -> dict[str, Job]:
        """Keeps each job's first description, except BOINC's, whose progress changes."""
        return {
            id: job if job.kind == "boinc" else self._jobs.get(id, job) for id, job in jobs.items()
        }

    def _batch_job_of_chooser(self) -> str | None:
        process = self._processes.get(self._chooser) if self._chooser else None
        job = process and self._allocations.job_of(process, origin_of(process.stat.pid))
        return job.id if job else None

    def _batch_jobs(self, places: _Places, own: str | None, listing: Listing) -> dict[str, Job]:
        """The chooser's `own` is listed though it is on no device."""
        wanted = {own: (), **places} if own else places
        return {job.id: job for job in self._allocations.jobs(wanted, listing)}

    def _doubted(
        self,
        jobs: Mapping[str, Job],
        places: _Places,
        found: Found,
        job_ids: Sequence[str | None],
        boinc_tasks: Sequence[BoincTask],
    ) -> dict[str, Job]:
        """The jobs that are on no device, each with its doubt if others may be working for it."""
        if not (unseen := [job for id, job in jobs.items() if id not in places]):
            return {}
        work = [
            attribution.DeviceWork(row, process, jobs[id])
            for (row, process), id in zip(found, job_ids, strict=True)
            if process and id and row.type != "G"
        ]
        in_containers = {task.job.id for task in boinc_tasks if task.uses_container}

        def with_doubt(job: Job) -> Job:
            if self._followed and job.pid == self._followed.leader:
                return self._command_doubts.apply(job, work)
            if job.kind == "boinc":
                return attribution.of_task(job, job.id in in_containers, work)
            return attribution.of_job_with_devices(job, work)

        return {job.id: with_doubt(job) for job in unseen}


def _led_by(leader: TrackedProcess) -> Job:
    parent = leader.ancestors[0] if leader.ancestors else None
    run = run_arguments(parent.arguments) if parent else None
    command = own_command(parent.arguments, parent.uid) if parent and run else None
    given = shortened(run.name, _LONGEST_NAME) if run and run.name else None
    pid, name = leader.stat.pid, given or shortened(trees.title(leader), _LONGEST_NAME)
    id = tree_id(pid, leader.stat.start_ticks)
    return Job(id, "process", name, None, given, leader.user, pid, leader.started, command=command)


def _declared_job_of(process: TrackedProcess, declared: _Declared) -> Job | None:
    for each in (process, *process.ancestors) if declared.by_pid else ():
        if job := declared.by_pid.get(each.stat.pid):
            return job
    return None


def _task_of_container(job: Job, tasks: Sequence[BoincTask]) -> Job | None:
    """BOINC's containers need not descend from their task's wrapper."""
    if not job.name.startswith("boinc__"):
        return None
    return next((t.job for t in tasks if job.name.endswith("__" + t.job.name.lower())), None)


def _folding(process: TrackedProcess, devices: Sequence[Device]) -> Job | None:
    """A Folding@home core may run under a wrapper, which has the same -dir."""
    for each in (process, *process.ancestors[:2]):
        words = each.arguments
        core = each.program
        if core.startswith("FahCore_") and "-dir" in words[:-1]:
            unit = words[words.index("-dir") + 1]
            # Version 7 numbers its directories from 00, and reuses them.
            id = unit if len(unit) > 2 else f"{unit}:{each.stat.start_ticks}"
            uuid = words[words.index("-gpu-uuid") + 1] if "-gpu-uuid" in words[:-1] else ""
            # Each vendor's runtime has UUIDs of its own, and only NVIDIA's are the devices' ids.
            given = tuple(d.id for d in devices if d.id == "GPU-" + uuid.removeprefix("GPU-"))
            return Job(
                f"fah:{id}",
                "fah",
                unit,
                "Folding@home",
                core,
                each.user,
                each.stat.pid,
                each.started,
                assigned_devices=given or None,
            )
    return None


def _desktop_pids(found: Found, claimed: Container[int]) -> set[int]:
    """WDDM lists all that draws as computing too. That is no job until it has clearly worked."""
    return {row.pid for row, _ in found} - {
        row.pid
        for row, process in found
        if "G" not in row.type
        or row.missing.get("device_memory_bytes") != "wddm"
        or (row.utilization_percent or 0) >= CLEAR_WORK_PERCENT
        or (process and (process.job or _folding(process, ())))
        or (process and any(each.stat.pid in claimed for each in (process, *process.ancestors)))
    }


def _places(found: Found, job_ids: Sequence[str | None]) -> _Places:
    places: dict[str, dict[str, None]] = {}
    for (row, _), id in zip(found, job_ids, strict=True):
        if id:
            places.setdefault(id, {})[row.device] = None
    return places


def _computing(found: Found, job_ids: Sequence[str | None]) -> dict[str, list[TrackedProcess]]:
    processes: dict[str, list[TrackedProcess]] = {}
    for (row, process), id in zip(found, job_ids, strict=True):
        if id and process and row.type != "G":
            processes.setdefault(id, []).append(process)
    return processes


def _placed(job: Job, places: _Places, devices: Sequence[Device]) -> Job:
    used = tuple(places.get(job.id, ()))
    if used == job.devices:
        return job
    labels = {device.id: device.label for device in devices}
    given = job.assigned_devices or ()
    elsewhere = [labels[id] for id in used if id not in given]
    is_known = given and "assigned_devices" not in job.missing
    if elsewhere and is_known and all(id in labels for id in given):
        were_given = ", ".join(labels[id] for id in given)
        detail = f"was given {were_given}, but runs on {', '.join(elsewhere)}"
        return replace(job, devices=used, detail=detail, missing={})
    is_described_anew = job.kind == "boinc" or job.kind in SCHEDULER_KINDS
    if is_described_anew:
        return replace(job, devices=used)
    return replace(job, devices=used, detail=None, missing={})


def _with_user_names(jobs: Mapping[str, Job], found: Found) -> dict[str, Job]:
    """A job may have been described before its user's name was known."""
    by_uid = {process.uid: process for _, process in found if process}
    names: dict[str | None, str | None] = {str(uid): each.user for uid, each in by_uid.items()}
    return {
        id: replace(job, user=names[job.user]) if job.user in names else job
        for id, job in jobs.items()
    }


def _with_claims(jobs: dict[str, Job], declared: _Declared, found: Found) -> dict[str, Job]:
    """For claims whose commands are no jobs of their own. They end before those they join."""
    claims, jobs = list(declared.claims_within), dict(jobs)
    for job in declared.claims_unseen:
        # What is on a device already has a job, which is likely this one.
        opened = {row.device for row, _ in found if row.type != "G"}
        if unopened := tuple(id for id in job.assigned_devices or () if id not in opened):
            claims.append(replace(job, assigned_devices=unopened))
    for job in claims:
        known = jobs.get(job.id, job)
        ids = (known.assigned_devices or ()) + (job.assigned_devices or ())
        jobs[job.id] = replace(known, assigned_devices=tuple(dict.fromkeys(ids)))
    return jobs
