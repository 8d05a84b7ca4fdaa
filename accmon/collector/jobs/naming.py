"""Gives every device process its job."""

from collections.abc import Collection, Container, Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING

from msgspec import Struct
from msgspec.structs import replace

from accmon import system
from accmon.accounts.load import CLEAR_WORK_PERCENT
from accmon.collector.jobs import containers, doubts, trees
from accmon.collector.jobs.cgroups import Origin, origin_of
from accmon.collector.jobs.claimed import Claimant, claimants
from accmon.collector.jobs.survey import Survey, slurm_folder
from accmon.collector.processes import ProcessTable, TrackedProcess, shortened
from accmon.model.device import Device
from accmon.model.settings import Settings
from accmon.model.snapshot import SCHEDULER_KINDS, Job, Process
from accmon.model.times import instant
from accmon.system.claims import Claims

if TYPE_CHECKING:
    from accmon.collector.jobs.allocations import Allocations

_LONGEST_NAME = 256


class NamedJob(Struct, frozen=True):
    """A job that its source, such as BOINC, has named. The descendants of its pid belong to it."""

    job: Job
    # Whether it has a row even while it is on no device.
    always_listed: bool = True
    # Whether its work runs in a container, whose processes do not descend from its pid.
    uses_container: bool = False


def _tree_id(pid: int, start_ticks: int) -> str:
    return f"process:{trees.opaque_key(pid, start_ticks)}"


class JobNamer:
    def __init__(self, settings: Settings) -> None:
        self._followed = followed = settings.followed
        self._chooser = settings.chooser
        # The id of the batch job that it runs in.
        self.choosers_job: str | None = None
        # A chooser reads the claims itself, as they change between two ticks.
        self._claims = None if settings.chooser else Claims()
        # Jobs of the last tick, so that each is described once and keeps its description.
        self._jobs: dict[str, Job] = {}
        # Those of them that were described before every command line had been read.
        self._provisional: set[str] = set()
        # Those whose leader is itself on no device.
        self._delegating: set[str] = set()
        # `accmon run` reports only its own command, so it looks for no other job.
        self._slurm_folder = None if followed else slurm_folder()
        self._survey = None if followed else Survey(with_step_daemons=bool(self._slurm_folder))
        self._loaded_allocations: Allocations | None = None
        self._command_doubts = doubts.CommandDoubts()

    @property
    def perhaps_given(self) -> frozenset[str]:
        """After `name`: the ids of the devices that a batch job may or may not have been given."""
        return self._loaded_allocations.perhaps_given if self._loaded_allocations else frozenset()

    @cached_property
    def _own_container(self) -> str | None:
        return origin_of(None).container

    def _allocations(self) -> "Allocations":
        """Imported late, so that a machine with no scheduler does not pay for it."""
        from accmon.collector.jobs.allocations import Allocations

        self._loaded_allocations = self._loaded_allocations or Allocations(self._slurm_folder)
        return self._loaded_allocations

    def name(
        self,
        found: Sequence[tuple[Process, TrackedProcess | None]],
        named_jobs: Sequence[NamedJob],
        table: ProcessTable,
        devices: Sequence[Device],
        minors: Mapping[str, int],
    ) -> tuple[list[str | None], list[Job]]:
        """The job id of each row, and the jobs. `minors` is as in `Readings`."""
        while self._provisional:
            self._jobs.pop(self._provisional.pop(), None)
        jobs = {named.job.id: named.job for named in named_jobs if named.always_listed}
        by_pid = {named.job.pid: named.job for named in named_jobs if named.job.pid}
        followed = self._followed
        only = followed.leader if followed else None
        given = claimants(self._claims, devices, table, only) if self._claims else []
        if followed:
            id, started = _tree_id(followed.leader, 0), instant(followed.started)
            command = Job(id, "process", "run", pid=followed.leader, started=started)
            assigned = next((each.devices for each in given if each.process), None)
            jobs[id] = by_pid[followed.root] = replace(command, assigned_devices=assigned)
            given = []
        commands, within = self._jobs_of_claimants(given, by_pid)
        desktop = _desktop_pids(found, by_pid) if system.IS_WINDOWS else set()
        computing = {row.pid for row, _ in found if row.type != "G"} - desktop
        ids: list[str | None] = []
        places: dict[str, dict[str, None]] = {}
        for row, tracked in found:
            job = None
            if tracked and row.pid not in desktop:
                job = self._job_of(tracked, by_pid, named_jobs, computing, devices)
            ids.append(job.id if job else None)
            if job:
                jobs.setdefault(job.id, job)
                places.setdefault(job.id, {})[row.device] = None
        jobs = self._between_workers(jobs, {row.pid for row, _ in found}, table) | jobs
        for id, job in jobs.items():
            jobs[id] = job if job.kind == "boinc" else self._jobs.get(id, job)
        own = self.choosers_job = self._batch_job_of_chooser(table)
        listed: dict[str, Collection[str]] = {own: (), **places} if own else {**places}
        batch_jobs = self._batch_jobs(listed, table, devices, minors)
        jobs |= commands | {job.id: job for job in batch_jobs}
        if unseen := [job for id, job in jobs.items() if id not in places]:
            work = [
                doubts.Work(row, tracked, jobs[id])
                for (row, tracked), id in zip(found, ids, strict=True)
                if tracked and id and row.type != "G"
            ]
            jobs |= {job.id: self._with_doubt(job, named_jobs, work) for job in unseen}
        self._jobs = {id: _placed(job, places, devices) for id, job in jobs.items()}
        # A job may have been described before its user's name was known.
        owners = {tracked.uid: tracked for _, tracked in found if tracked}
        names: dict[str | None, str | None] = {str(uid): p.user for uid, p in owners.items()}
        jobs = {
            id: replace(job, user=names[job.user]) if job.user in names else job
            for id, job in self._jobs.items()
        }
        if given:
            _add_claims(jobs, within, given, {row.device for row, _ in found if row.type != "G"})
        return ids, list(jobs.values())

    def _between_workers(
        self, jobs: Mapping[str, Job], on_devices: Container[int], table: ProcessTable
    ) -> dict[str, Job]:
        """The jobs whose leader works through others, has none now and lives on, as a sweep's."""
        resting = {}
        for id in self._delegating - jobs.keys():
            job = self._jobs.get(id)
            leader = job and job.pid and table.get(job.pid)
            if job and leader and id == _tree_id(leader.stat.pid, leader.stat.start_ticks):
                resting[id] = job
        leaderless = (job for job in jobs.values() if job.pid not in on_devices)
        self._delegating = {job.id for job in leaderless if job.kind == "process"} | resting.keys()
        return resting

    def _with_doubt(
        self, job: Job, named_jobs: Sequence[NamedJob], work: Sequence[doubts.Work]
    ) -> Job:
        """For a job that is on no device."""
        if self._followed and job.pid == self._followed.leader:
            return self._command_doubts.apply(job, work)
        if job.kind == "boinc":
            in_container = any(each.uses_container for each in named_jobs if each.job.id == job.id)
            return doubts.of_task(job, in_container, work)
        return doubts.of_holder(job, work)

    def _jobs_of_claimants(
        self, given: Sequence[Claimant], by_pid: dict[int, Job]
    ) -> tuple[dict[str, Job], list[Job]]:
        """The commands that are jobs of their own, which are added to `by_pid`. Then, for each
        that runs in a container or a batch job, that job with the command's devices.
        """
        commands, within = {}, []
        for claimant in given:
            if process := claimant.process:
                job = self._job_of(process, by_pid, (), (), ())
                if job.kind == "process":
                    job = _led_by(process)
                    commands[job.id] = job = replace(job, assigned_devices=claimant.devices)
                    by_pid |= dict.fromkeys(claimant.roots, job)
                else:
                    within.append(replace(job, assigned_devices=claimant.devices))
        return commands, within

    def _batch_job_of_chooser(self, table: ProcessTable) -> str | None:
        process = table.get(self._chooser) if self._chooser else None
        job = process and self._scheduled(process, origin_of(process.stat.pid))
        return job.id if job else None

    def _batch_jobs(
        self,
        on_devices: Mapping[str, Collection[str]],
        table: ProcessTable,
        devices: Sequence[Device],
        minors: Mapping[str, int],
    ) -> list[Job]:
        survey = self._survey if devices else None
        if survey:
            survey.update(table)
        if self._loaded_allocations or (survey and (survey.groups or self._slurm_folder)):
            return self._allocations().jobs(on_devices, survey, table, devices, minors)
        return []

    def _job_of(
        self,
        tracked: TrackedProcess,
        by_pid: dict[int, Job],
        named_jobs: Sequence[NamedJob],
        computing: Container[int],
        devices: Sequence[Device],
    ) -> Job:
        if by_pid:
            for each in (tracked, *tracked.ancestors):
                if each.stat.pid in by_pid:
                    return by_pid[each.stat.pid]
        job = tracked.job or self._describe(tracked, computing, devices)
        # BOINC's containers need not descend from their task's wrapper.
        if job.name.startswith("boinc__"):
            for named in named_jobs:
                if job.name.endswith("__" + named.job.name.lower()):
                    return named.job
        return job

    def _describe(
        self, tracked: TrackedProcess, computing: Container[int], devices: Sequence[Device]
    ) -> Job:
        """Once in the life of a process, as soon as its own and its ancestors' texts are read."""
        is_final = all(each.has_texts for each in (tracked, *tracked.ancestors))
        origin = origin_of(tracked.stat.pid)
        job = (
            _folding(tracked, devices)
            or self._scheduled(tracked, origin)
            or self._contained(tracked, origin)
            or _led_by(trees.leader_of(tracked, computing))
        )
        job = replace(job, name=shortened(job.name, _LONGEST_NAME))
        if is_final:
            tracked.job = self._jobs.get(job.id, job)
        elif job.id not in self._jobs:
            self._provisional.add(job.id)
        return tracked.job or job

    def _scheduled(self, tracked: TrackedProcess, origin: Origin) -> Job | None:
        hinted = any(each.hints_at_scheduler for each in (tracked, *tracked.ancestors))
        if hinted or origin.slurm_job or origin.batch:
            return self._allocations().job_of(tracked, origin)
        return None

    def _contained(self, tracked: TrackedProcess, origin: Origin) -> Job | None:
        if origin.container is None:
            return _monitored(tracked)
        # From inside a container everything is in it, and saying so would name nothing.
        if origin.container == self._own_container:
            return None
        top = tracked
        for ancestor in tracked.ancestors:
            if origin_of(ancestor.stat.pid) != origin:
                break
            top = ancestor
        if origin.pod:
            host_name = tracked.variables.get("HOSTNAME")
            namespace, name = containers.pod_name(origin.pod) or (None, host_name)
            job = Job(f"pod:{origin.pod}", "pod", name or origin.pod[:8], project=namespace)
        else:
            id = origin.container
            name = containers.container_name(id, tracked)
            job = Job(f"container:{id[:12]}", "container", name or id[:12])
        return replace(job, user=tracked.user, pid=top.stat.pid, started=top.started)


def _led_by(leader: TrackedProcess) -> Job:
    pid, name = leader.stat.pid, shortened(trees.title(leader), _LONGEST_NAME)
    id = _tree_id(pid, leader.stat.start_ticks)
    return Job(id, "process", name, user=leader.user, pid=pid, started=leader.started)


def _add_claims(
    jobs: dict[str, Job], within: Sequence[Job], given: Sequence[Claimant], opened: Container[str]
) -> None:
    """The claims whose commands are no jobs of their own. They end before the jobs they join."""
    unseen = (each.unseen_job(opened) for each in given if each.process is None)
    for job in (*within, *filter(None, unseen)):
        known = jobs.get(job.id, job)
        ids = (known.assigned_devices or ()) + (job.assigned_devices or ())
        jobs[job.id] = replace(known, assigned_devices=tuple(dict.fromkeys(ids)))


def _desktop_pids(
    found: Sequence[tuple[Process, TrackedProcess | None]], claimed: Container[int]
) -> set[int]:
    """WDDM lists all that draws as computing too. That is no job until it has clearly worked."""
    return {row.pid for row, _ in found} - {
        row.pid
        for row, tracked in found
        if "G" not in row.type
        or row.missing.get("device_memory_bytes") != "wddm"
        or (row.utilization_percent or 0) >= CLEAR_WORK_PERCENT
        or (tracked and (tracked.job or _folding(tracked, ())))
        or (tracked and any(each.stat.pid in claimed for each in (tracked, *tracked.ancestors)))
    }


def _monitored(tracked: TrackedProcess) -> Job | None:
    """Podman gives a container no cgroup of its own where its user has no systemd login."""
    if (monitor := containers.monitor_of(tracked)) is None:
        return None
    top = [tracked, *tracked.ancestors][tracked.ancestors.index(monitor)]
    key = containers.id_from(monitor) or trees.opaque_key(top.stat.pid, top.stat.start_ticks)
    id, name = f"container:{key[:12]}", containers.name_from(monitor) or key[:12]
    return Job(id, "container", name, user=tracked.user, pid=top.stat.pid, started=top.started)


def _folding(tracked: TrackedProcess, devices: Sequence[Device]) -> Job | None:
    """A Folding@home core may run under a wrapper, which has the same -dir."""
    for each in (tracked, *tracked.ancestors[:2]):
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


def _placed(job: Job, places: dict[str, dict[str, None]], devices: Sequence[Device]) -> Job:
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
