"""Gives every device process its job."""

import re
from collections.abc import Container
from functools import cache, cached_property

from msgspec.structs import replace

from accmon.collect.jobs import cgroups, containers, trees
from accmon.collect.processes import Known
from accmon.model.settings import Settings
from accmon.model.snapshot import Device, Job
from accmon.system.files import read_system, read_text
from accmon.vendors.backend import Client

# A task, and whether it has a row even while it is on no device.
Task = tuple[Job, bool]


def _origin(pid: int | str) -> cgroups.Origin:
    return cgroups.parse(read_system(f"/proc/{pid}/cgroup", cgroups.MAX_BYTES) or "")


@cache
def _boot() -> int:
    return int((read_text("/proc/sys/kernel/random/boot_id") or "0")[:8], 16)


def _tree_id(pid: int, start_ticks: int) -> str:
    """The same in every collector, and opaque: it is a Prometheus label, and a pid must not be."""
    return f"process:{hash((_boot(), pid, start_ticks)) & 0xFFFFFFFFFFFF:012x}"


class JobNamer:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        # Jobs of the last tick, so that each is described once and keeps its description.
        self._jobs: dict[str, Job] = {}
        # On most ticks the same processes are on the same devices, and the answer stands.
        self._cast: object = None
        self._named: tuple[list[str | None], list[Job]] = [], []

    @cached_property
    def _own_container(self) -> str | None:
        return _origin("self").container

    def name(
        self, found: list[tuple[Client, Known | None]], tasks: list[Task], devices: list[Device]
    ) -> tuple[list[str | None], list[Job]]:
        """The job id of each client, and the jobs."""
        cast = [(k, k and (k.ancestors, k.user), c.values["device"]) for c, k in found], tasks
        if cast != self._cast:
            self._cast, self._named = cast, self._name_afresh(found, tasks, devices)
        return self._named

    def _name_afresh(
        self, found: list[tuple[Client, Known | None]], tasks: list[Task], devices: list[Device]
    ) -> tuple[list[str | None], list[Job]]:
        jobs = {job.id: job for job, listed in tasks if listed}
        claims = {job.pid: job for job, _ in tasks if job.pid}
        if followed := self._followed():
            jobs[followed.id] = claims[self._settings.follow_root or 0] = followed
        computing = {client.pid for client, _ in found if client.values["type"] != "G"}
        ids: list[str | None] = []
        places: dict[str, dict[str, None]] = {}
        for client, known in found:
            job = known and self._job_of(known, claims, tasks, computing)
            ids.append(job.id if job else None)
            if job:
                jobs.setdefault(job.id, job)
                places.setdefault(job.id, {})[client.values["device"]] = None
        self._jobs = {
            id: _placed(self._jobs.get(id, job) if job.kind != "boinc" else job, places, devices)
            for id, job in jobs.items()
        }
        # A job may have been described before its user's name was known.
        names: dict[str | None, str | None] = {str(k.uid): k.user for _, k in found if k}
        jobs = {id: replace(j, user=names.get(j.user, j.user)) for id, j in self._jobs.items()}
        return ids, list(jobs.values())

    def _followed(self) -> Job | None:
        pid = self._settings.follow_leader
        return Job(_tree_id(pid, 0), "process", "run", pid=pid) if pid else None

    def _job_of(
        self, known: Known, claims: dict[int, Job], tasks: list[Task], computing: Container[int]
    ) -> Job:
        if claims:
            for each in (known, *known.ancestors):
                if each.stat.pid in claims:
                    return claims[each.stat.pid]
        if known.job is None:
            job = _folding(known) or self._contained(known) or self._tree(known, computing)
            known.job = self._jobs.get(job.id, job)
        # BOINC's containers need not descend from their task's wrapper.
        if known.job.name.startswith("boinc__"):
            for task, _ in tasks:
                if known.job.name.endswith("__" + task.name.lower()):
                    return task
        return known.job

    def _contained(self, known: Known) -> Job | None:
        origin = _origin(known.stat.pid)
        # From inside a container everything is in it, and saying so would name nothing.
        if not origin.slurm_job and origin.container in (None, self._own_container):
            return None
        top = known
        for ancestor in known.ancestors:
            if _origin(ancestor.stat.pid) != origin:
                break
            top = ancestor
        if origin.slurm_job:
            number, name = self._slurm_job(known, origin.slurm_job)
            job = Job(f"slurm:{number}", "slurm", number, application=name)
        elif origin.pod:
            host_name = known.variables.get("HOSTNAME")
            namespace, name = containers.pod_name(origin.pod) or (None, host_name)
            job = Job(f"pod:{origin.pod}", "pod", name or origin.pod[:8], project=namespace)
        else:
            id = origin.container or ""
            name = containers.container_name(id, known)
            job = Job(f"container:{id[:12]}", "container", name or id[:12])
        return replace(job, user=known.user, pid=top.stat.pid, started=top.started)

    def _slurm_job(self, known: Known, id: str) -> tuple[str, str | None]:
        """The job's number where it can be learnt, and the name that its owner gave it."""
        variables = known.variables
        if not id.isdigit():
            titles = (each.command or "" for each in known.ancestors)
            matches = (re.match(r"slurmstepd: \[(\d+)\.", each) for each in titles)
            number = next((each[1] for each in matches if each), variables.get("SLURM_JOB_ID", ""))
            id = number if number.isdigit() else id
        return id, variables.get("SLURM_JOB_NAME")

    def _tree(self, known: Known, computing: Container[int]) -> Job:
        leader = trees.leader_of(known, computing)
        pid = leader.stat.pid
        id, name = _tree_id(pid, leader.stat.start_ticks), trees.title(leader)
        return Job(id, "process", name, user=leader.user, pid=pid, started=leader.started)


def _folding(known: Known) -> Job | None:
    """A Folding@home core may run under a wrapper, which has the same -dir."""
    for each in (known, *known.ancestors[:2]):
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


def _placed(job: Job, places: dict[str, dict[str, None]], devices: list[Device]) -> Job:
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
