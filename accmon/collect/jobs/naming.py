"""Gives every device process its job."""

import re
from collections.abc import Container, Sequence
from functools import cached_property

from msgspec import Struct
from msgspec.structs import replace

from accmon import system
from accmon.collect.jobs import cgroups, containers, trees
from accmon.collect.processes import TrackedProcess, shortened
from accmon.model.settings import Followed
from accmon.model.snapshot import Device, Job, Process
from accmon.model.times import instant

_LONGEST_NAME = 256


class Claim(Struct, frozen=True):
    """A job that something else has named. The descendants of its pid belong to it."""

    job: Job
    # Whether it has a row even while it is on no device.
    always_listed: bool = True


def _origin(pid: int | None) -> cgroups.Origin:
    return cgroups.parse(system.cgroups_of(pid, cgroups.MAX_BYTES) or "")


def _tree_id(pid: int, start_ticks: int) -> str:
    """The same in every collector, and opaque: it is a Prometheus label, and a pid must not be."""
    return f"process:{hash((system.boot_id(), pid, start_ticks)) & 0xFFFFFFFFFFFF:012x}"


class JobNamer:
    def __init__(self, followed: Followed | None) -> None:
        self._followed = followed
        # Jobs of the last tick, so that each is described once and keeps its description.
        self._jobs: dict[str, Job] = {}

    @cached_property
    def _own_container(self) -> str | None:
        return _origin(None).container

    def name(
        self,
        found: Sequence[tuple[Process, TrackedProcess | None]],
        claims: Sequence[Claim],
        devices: Sequence[Device],
    ) -> tuple[list[str | None], list[Job]]:
        """The job id of each row, and the jobs."""
        jobs = {claim.job.id: claim.job for claim in claims if claim.always_listed}
        by_pid = {claim.job.pid: claim.job for claim in claims if claim.job.pid}
        if followed := self._followed:
            id, started = _tree_id(followed.leader, 0), instant(followed.started)
            command = Job(id, "process", "run", pid=followed.leader, started=started)
            jobs[id] = by_pid[followed.root] = command
        computing = {row.pid for row, _ in found if row.type != "G"}
        ids: list[str | None] = []
        places: dict[str, dict[str, None]] = {}
        for row, tracked in found:
            job = tracked and self._job_of(tracked, by_pid, claims, computing)
            ids.append(job.id if job else None)
            if job:
                jobs.setdefault(job.id, job)
                places.setdefault(job.id, {})[row.device] = None
        self._jobs = {
            id: _placed(self._jobs.get(id, job) if job.kind != "boinc" else job, places, devices)
            for id, job in jobs.items()
        }
        # A job may have been described before its user's name was known.
        names: dict[str | None, str | None] = {str(p.uid): p.user for _, p in found if p}
        return ids, [
            replace(job, user=names[job.user]) if job.user in names else job
            for job in self._jobs.values()
        ]

    def _job_of(
        self,
        tracked: TrackedProcess,
        by_pid: dict[int, Job],
        claims: Sequence[Claim],
        computing: Container[int],
    ) -> Job:
        if by_pid:
            for each in (tracked, *tracked.ancestors):
                if each.stat.pid in by_pid:
                    return by_pid[each.stat.pid]
        if tracked.job is None:
            job = _folding(tracked) or self._contained(tracked) or self._tree(tracked, computing)
            job = replace(job, name=shortened(job.name, _LONGEST_NAME))
            tracked.job = self._jobs.get(job.id, job)
        # BOINC's containers need not descend from their task's wrapper.
        if tracked.job.name.startswith("boinc__"):
            for claim in claims:
                if tracked.job.name.endswith("__" + claim.job.name.lower()):
                    return claim.job
        return tracked.job

    def _contained(self, tracked: TrackedProcess) -> Job | None:
        origin = _origin(tracked.stat.pid)
        # From inside a container everything is in it, and saying so would name nothing.
        if not origin.slurm_job and origin.container in (None, self._own_container):
            return None
        top = tracked
        for ancestor in tracked.ancestors:
            if _origin(ancestor.stat.pid) != origin:
                break
            top = ancestor
        if origin.slurm_job:
            number, name = self._slurm_job(tracked, origin.slurm_job)
            job = Job(f"slurm:{number}", "slurm", number, application=name)
        elif origin.pod:
            host_name = tracked.variables.get("HOSTNAME")
            namespace, name = containers.pod_name(origin.pod) or (None, host_name)
            job = Job(f"pod:{origin.pod}", "pod", name or origin.pod[:8], project=namespace)
        else:
            id = origin.container or ""
            name = containers.container_name(id, tracked)
            job = Job(f"container:{id[:12]}", "container", name or id[:12])
        return replace(job, user=tracked.user, pid=top.stat.pid, started=top.started)

    def _slurm_job(self, tracked: TrackedProcess, id: str) -> tuple[str, str | None]:
        """The job's number where it can be learnt, and the name that its owner gave it."""
        variables = tracked.variables
        if not id.isdigit():
            titles = (each.command or "" for each in tracked.ancestors)
            matches = (re.match(r"slurmstepd: \[(\d+)\.", each) for each in titles)
            number = next((each[1] for each in matches if each), variables.get("SLURM_JOB_ID", ""))
            id = number if number.isdigit() else id
        return id, variables.get("SLURM_JOB_NAME")

    def _tree(self, tracked: TrackedProcess, computing: Container[int]) -> Job:
        leader = trees.leader_of(tracked, computing)
        pid = leader.stat.pid
        id, name = _tree_id(pid, leader.stat.start_ticks), trees.title(leader)
        return Job(id, "process", name, user=leader.user, pid=pid, started=leader.started)


def _folding(tracked: TrackedProcess) -> Job | None:
    """A Folding@home core may run under a wrapper, which has the same -dir."""
    for each in (tracked, *tracked.ancestors[:2]):
        words = each.arguments
        core = trees.program(words)
        if core.startswith("FahCore_") and "-dir" in words[:-1]:
            unit = words[words.index("-dir") + 1]
            # Version 7 numbers its directories from 00, and reuses them.
            id = unit if len(unit) > 2 else f"{unit}:{each.stat.start_ticks}"
            uuid = words[words.index("-gpu-uuid") + 1] if "-gpu-uuid" in words[:-1] else None
            return Job(
                f"fah:{id}",
                "fah",
                unit,
                "Folding@home",
                core,
                each.user,
                each.stat.pid,
                each.started,
                assigned_devices=("GPU-" + uuid.removeprefix("GPU-"),) if uuid else None,
            )
    return None


def _placed(job: Job, places: dict[str, dict[str, None]], devices: Sequence[Device]) -> Job:
    used = tuple(places.get(job.id, ()))
    if used == job.devices:
        return job
    labels = {device.id: device.label for device in devices}
    given = job.assigned_devices or ()
    elsewhere = [labels[id] for id in used if id not in given]
    if elsewhere and given and all(id in labels for id in given):
        were_given = ", ".join(labels[id] for id in given)
        detail = f"was given {were_given}, but runs on {', '.join(elsewhere)}"
        return replace(job, devices=used, detail=detail)
    return replace(job, devices=used, detail=job.detail if job.kind == "boinc" else None)
