"""Batch jobs and the GPUs that they were given, whether or not they ever open one."""

import os
import re
from collections.abc import Collection, Sequence
from functools import cached_property

from msgspec.structs import replace

from accmon.collect.jobs.cgroups import Origin, origin_of
from accmon.collect.jobs.schedulers import STEP_TITLE, Placement, gpus_in, placement_of
from accmon.collect.jobs.slurm import Controller
from accmon.collect.jobs.survey import Survey
from accmon.collect.processes import ProcessTable, TrackedProcess
from accmon.model.snapshot import Device, Job

# These steps last exactly as long as their job.
_LIFELONG_STEPS = ("batch", "extern")
_UNANSWERED = "Slurm's controller does not answer, so what it says of this job is missing or old"


class Allocations:
    def __init__(self, slurm_folder: str | None) -> None:
        self._controller = Controller(slurm_folder) if slurm_folder else None
        # What the node has told of each job.
        self._placements: dict[str, Placement] = {}
        self._followed: dict[TrackedProcess, Job] = {}
        # The jobs whose lifelong step has been seen. Without it they are over.
        self._had_lifelong_step: set[str] = set()

    def job_of(self, process: TrackedProcess, origin: Origin) -> Job | None:
        if (new := placement_of(process, origin)) is None:
            return None
        old = self._placements.get(new.job.id, new)
        first = min(old.job, new.job, key=lambda job: job.started or "")
        named = new.job if new.job.application and not old.job.application else old.job
        self._placements[new.job.id] = Placement(
            replace(named, pid=first.pid, started=first.started),
            tuple(dict.fromkeys(old.gpus + new.gpus)),
            old.has_all_gpus or new.has_all_gpus,
        )
        return new.job

    def jobs(
        self,
        on_devices: Collection[str],
        survey: Survey | None,
        table: ProcessTable,
        devices: Sequence[Device],
    ) -> list[Job]:
        """Those of the jobs `on_devices` that are a scheduler's, and all that were given one."""
        alive = {*on_devices, *(self._surveyed_jobs(survey, table) if survey else ())}
        self._placements = {id: each for id, each in self._placements.items() if id in alive}
        gpus = [each for each in devices if each.can_report("compute_capability")]
        # A scheduler's numbers are those of one vendor's cards, and the first are the likeliest.
        gpus = [g for g in gpus if (g.vendor, g.integrated) == (gpus[0].vendor, gpus[0].integrated)]
        placements = dict(self._placements)
        if self._controller and survey and gpus:
            told = {id: each for id, each in placements.items() if each.has_all_gpus}
            taken = {gpu for job in self._given(told, gpus) for gpu in job.assigned_devices or ()}
            if len(taken) == len(gpus) and len(told) == len(placements):
                self._controller.forget()
            else:
                self._controller.update(told)
                self._add_listed(self._controller, placements, _lifelong_steps(survey, table))
        jobs = self._given(placements, gpus)
        return [job for job in jobs if job.id in on_devices or job.assigned_devices]

    def _surveyed_jobs(self, survey: Survey, table: ProcessTable) -> list[str]:
        """One live process of each group is enough to follow. The others wait for it to end."""
        before, self._followed = self._followed, {}
        for group in survey.groups.values():
            while group:
                process = table.get(group[0])
                if process and process.command is None:
                    # Its texts could not be read yet.
                    break
                job = process and (before.get(process) or self.job_of(process, origin_of(group[0])))
                if process and job:
                    self._followed[process] = job
                    break
                del group[0]
        return [job.id for job in self._followed.values()]

    def _add_listed(
        self,
        controller: Controller,
        placements: dict[str, Placement],
        lifelong: set[str],
    ) -> None:
        self._had_lifelong_step &= controller.jobs.keys()
        self._had_lifelong_step |= lifelong
        for id, listed in controller.jobs.items():
            if here := placements.get(id):
                job = replace(here.job, name=listed.job.name, application=listed.job.application)
                gpus = here.gpus if here.has_all_gpus else listed.gpus or here.gpus
                placements[id] = replace(here, job=job, gpus=gpus)
            elif id in lifelong or id not in self._had_lifelong_step:
                placements[id] = Placement(listed.job, listed.gpus or ())
        for id, each in placements.items() if controller.has_failed else ():
            if each.job.kind == "slurm" and not (id in self._placements and each.job.application):
                placements[id] = replace(each, job=replace(each.job, detail=_UNANSWERED))

    def _given(self, placements: dict[str, Placement], gpus: Sequence[Device]) -> list[Job]:
        own = placements.get(f"slurm:{self._own_slurm_job}")
        numbered = _by_number(gpus, _own_gpus() or (own.gpus if own else ()))
        return [
            replace(each.job, assigned_devices=_device_ids(each.gpus, gpus, numbered))
            for each in placements.values()
        ]

    @cached_property
    def _own_slurm_job(self) -> str | None:
        """A login that Slurm has adopted into a job has its cgroup, and none of its variables."""
        return origin_of(None).slurm_job


def _lifelong_steps(survey: Survey, table: ProcessTable) -> set[str]:
    """The ids of the jobs that have such a step now."""
    daemons = filter(None, map(table.get, survey.step_daemons))
    titles = filter(None, (re.match(STEP_TITLE, each.command or "") for each in daemons))
    return {f"slurm:{title[1]}" for title in titles if title[2] in _LIFELONG_STEPS}


def _own_gpus() -> tuple[str, ...]:
    names = "SLURM_STEP_GPUS", "SLURM_JOB_GPUS", "CUDA_VISIBLE_DEVICES_ORIG"
    return gpus_in(next(filter(None, map(os.environ.get, names)), None))


def _by_number(gpus: Sequence[Device], own: Sequence[str]) -> dict[int, str]:
    """Device ids by the schedulers' numbers. `own` are the GPUs of the job that accmon is in."""
    if any(each.partitions for each in gpus):
        # A scheduler then counts instances, in an order that the driver does not tell.
        return {}
    if len(own) == len(gpus) and all(each.isdecimal() for each in own):
        # Inside a job that is confined to its GPUs, the driver numbers just those, from 0.
        return dict(zip(sorted(map(int, own)), (each.id for each in gpus), strict=True))
    return {each.index: each.id for each in gpus}


def _device_ids(
    words: Sequence[str], gpus: Sequence[Device], numbered: dict[int, str]
) -> tuple[str, ...] | None:
    ids: list[str | None] = []
    for word in words:
        if number := re.fullmatch("(?i)(?:gpu|cuda)?([0-9]{1,4})", word):
            ids.append(numbered.get(int(number[1])))
        else:
            # HTCondor gives only the start of a UUID.
            found = [
                gpu.id
                for gpu in gpus
                if gpu.id.startswith(word) or any(each.id == word for each in gpu.instances)
            ]
            ids.append(found[0] if len(found) == 1 else None)
    return tuple(dict.fromkeys(filter(None, ids))) or None
