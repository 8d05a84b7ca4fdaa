"""Batch jobs and the GPUs that they were given, whether or not they ever open one."""

import os
import re
from collections.abc import Collection, Mapping, Sequence
from functools import cached_property

from msgspec.structs import replace

from accmon.collector.jobs.cgroups import Origin, origin_of
from accmon.collector.jobs.numbering import Given, Numbering
from accmon.collector.jobs.schedulers import STEP_TITLE, Placement, gpus_in, placement_of
from accmon.collector.jobs.slurm import Controller
from accmon.collector.jobs.survey import Survey
from accmon.collector.processes import ProcessTable, TrackedProcess
from accmon.formatting.words import named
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
        self._numbering = Numbering()
        # The ids of the GPUs that a job has if the scheduler counts in one way, and not otherwise.
        self.perhaps_given: frozenset[str] = frozenset()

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
        on_devices: Mapping[str, Collection[str]],
        survey: Survey | None,
        table: ProcessTable,
        devices: Sequence[Device],
        minors: Mapping[str, int],
    ) -> list[Job]:
        """Those of the jobs `on_devices` that are a scheduler's, and all that were given one."""
        alive = {*on_devices, *(self._surveyed_jobs(survey, table) if survey else ())}
        self._placements = {id: each for id, each in self._placements.items() if id in alive}
        gpus = [each for each in devices if each.can_report("compute_capability")]
        # A scheduler's numbers are those of one vendor's cards, and the first are the likeliest.
        gpus = [g for g in gpus if (g.vendor, g.integrated) == (gpus[0].vendor, gpus[0].integrated)]
        placements = dict(self._placements)

        def resolve(placements: Mapping[str, Placement]) -> dict[str, Given]:
            own = placements.get(f"slurm:{self._own_slurm_job}")
            own_gpus = _own_gpus() or (own.gpus if own else ())
            words = {id: each.gpus for id, each in placements.items()}
            return self._numbering.resolve(words, on_devices, gpus, minors, own_gpus)

        if self._controller and survey and gpus:
            told = {id: each for id, each in placements.items() if each.has_all_gpus}
            taken = {gpu for each in resolve(told).values() for gpu in each.surely}
            if len(taken) == len(gpus) and len(told) == len(placements):
                self._controller.forget()
            else:
                self._controller.update(told)
                self._add_listed(self._controller, placements, _lifelong_steps(survey, table))
        given = resolve(placements)
        self.perhaps_given = frozenset(gpu for each in given.values() for gpu in each.perhaps)
        return [
            _with_devices(placements[id].job, each, gpus)
            for id, each in given.items()
            if id in on_devices or each.surely or each.perhaps
        ]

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

    @cached_property
    def _own_slurm_job(self) -> str | None:
        """A login that Slurm has adopted into a job has its cgroup, and none of its variables."""
        return origin_of(None).slurm_job


def _with_devices(job: Job, given: Given, gpus: Sequence[Device]) -> Job:
    job = replace(job, assigned_devices=given.surely or None)
    if not given.perhaps:
        return job
    candidates = named(each for each in gpus if each.id in given.perhaps)
    detail = f"it was given some of {candidates}; which will show when a job opens its GPU"
    return replace(job, detail=detail, missing={"assigned_devices": "numbering"})


def _lifelong_steps(survey: Survey, table: ProcessTable) -> set[str]:
    """The ids of the jobs that have such a step now."""
    daemons = filter(None, map(table.get, survey.step_daemons))
    titles = filter(None, (re.match(STEP_TITLE, each.command or "") for each in daemons))
    return {f"slurm:{title[1]}" for title in titles if title[2] in _LIFELONG_STEPS}


def _own_gpus() -> tuple[str, ...]:
    names = "SLURM_STEP_GPUS", "SLURM_JOB_GPUS", "CUDA_VISIBLE_DEVICES_ORIG"
    return gpus_in(next(filter(None, map(os.environ.get, names)), None))
