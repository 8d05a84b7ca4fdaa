"""Batch jobs and the GPUs that they were given, whether or not they ever open one."""

import os
import re
from collections.abc import Collection, Mapping, Sequence
from functools import cached_property

from msgspec import Struct
from msgspec.structs import replace

from accmon.collector import attribution, slurm
from accmon.collector.batch_scan import BatchScan
from accmon.collector.cgroups import Origin, origin_of
from accmon.collector.processes import ProcessTracker, TrackedProcess
from accmon.collector.schedulers import STEP_TITLE, Placement, gpus_in, placement_of
from accmon.collector.vendors import Listing
from accmon.formatting.words import named
from accmon.model.device import Device
from accmon.model.snapshot import Job

# These steps last exactly as long as their job.
_LIFELONG_STEPS = ("batch", "extern")
_UNANSWERED = "Slurm's controller does not answer, so what it says of this job is missing or old"

# Device ids by number.
_Order = dict[int, str]


class _Given(Struct, frozen=True):
    """The ids of one job's devices."""

    surely: tuple[str, ...]
    # Those that it has in one of the possible orders, and not in the other.
    perhaps: tuple[str, ...] = ()


class Allocations:
    def __init__(self, processes: ProcessTracker, looks_for_all: bool) -> None:
        """Unless it `looks_for_all`, it knows only the jobs that `job_of` is asked about."""
        self._processes = processes
        commands = slurm.find_commands() if looks_for_all else None
        self._controller = slurm.Controller(commands) if commands else None
        self._scan = BatchScan(processes, bool(commands)) if looks_for_all else None
        # What the node has told of each job.
        self._placements: dict[str, Placement] = {}
        # The process by which each job that the scan has found is followed.
        self._followed: dict[TrackedProcess, Job] = {}
        # The jobs whose lifelong step has been seen. Without it they are over.
        self._had_lifelong_step: set[str] = set()
        self._numbering = _Numbering()
        # The ids of the GPUs that a job has if the scheduler counts in one way, and not otherwise.
        self.perhaps_given: frozenset[str] = frozenset()

    def job_of(self, process: TrackedProcess, origin: Origin) -> Job | None:
        if (new := placement_of(process, origin)) is None:
            return None
        old = self._placements.get(new.job.id, new)
        first = min(old.job, new.job, key=lambda job: job.started or "")
        titled = new.job if new.job.application and not old.job.application else old.job
        self._placements[new.job.id] = Placement(
            replace(titled, pid=first.pid, started=first.started),
            tuple(dict.fromkeys(old.gpus + new.gpus)),
            old.has_all_gpus or new.has_all_gpus,
        )
        return new.job

    def jobs(self, on_devices: Mapping[str, Collection[str]], listing: Listing) -> list[Job]:
        """Those of the jobs `on_devices` that are a scheduler's, and all that were given a GPU."""
        scan = self._scan if listing.devices else None
        alive = {*on_devices, *(self._scanned_jobs(scan) if scan else ())}
        self._placements = {id: each for id, each in self._placements.items() if id in alive}
        placements, gpus = dict(self._placements), _scheduled_gpus(listing.devices)

        def resolve(placements: Mapping[str, Placement]) -> dict[str, _Given]:
            own = placements.get(f"slurm:{self._own_slurm_job}")
            own_gpus = _own_gpus() or (own.gpus if own else ())
            words = {id: each.gpus for id, each in placements.items()}
            return self._numbering.resolve(words, on_devices, gpus, listing.minors, own_gpus)

        if self._controller and scan and gpus:
            told = {id: each for id, each in placements.items() if each.has_all_gpus}
            taken = {gpu for each in resolve(told).values() for gpu in each.surely}
            if len(taken) == len(gpus) and len(told) == len(placements):
                self._controller.forget()
            else:
                self._controller.update(told)
                self._add_listed(self._controller, placements, self._lifelong_steps(scan))
        given = resolve(placements)
        self.perhaps_given = frozenset(gpu for each in given.values() for gpu in each.perhaps)
        return [
            _with_devices(placements[id].job, each, gpus)
            for id, each in given.items()
            if id in on_devices or each.surely or each.perhaps
        ]

    def _scanned_jobs(self, scan: BatchScan) -> list[str]:
        """One live process of each group is enough to follow. The others wait for it to end."""
        scan.update()
        before, self._followed = self._followed, {}
        for group in scan.groups.values():
            while group:
                process = self._processes.get(group[0])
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
        self, controller: slurm.Controller, placements: dict[str, Placement], lifelong: set[str]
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
                placements[id] = replace(each, job=_with_gap(each.job, "timeout", _UNANSWERED))

    def _lifelong_steps(self, scan: BatchScan) -> set[str]:
        """The ids of the jobs that have such a step now."""
        daemons = filter(None, map(self._processes.get, scan.step_daemons))
        titles = filter(None, (re.match(STEP_TITLE, each.command or "") for each in daemons))
        return {f"slurm:{title[1]}" for title in titles if title[2] in _LIFELONG_STEPS}

    @cached_property
    def _own_slurm_job(self) -> str | None:
        """A login that Slurm has adopted into a job has its cgroup, and none of its variables."""
        return origin_of(None).slurm_job


def _scheduled_gpus(devices: Sequence[Device]) -> list[Device]:
    """A scheduler's numbers are those of one vendor's cards, and the first are the likeliest."""
    gpus = [each for each in devices if each.can_report("compute_capability")]
    return [g for g in gpus if (g.vendor, g.integrated) == (gpus[0].vendor, gpus[0].integrated)]


def _with_devices(job: Job, given: _Given, gpus: Sequence[Device]) -> Job:
    job = replace(job, assigned_devices=given.surely or None)
    if not given.perhaps:
        return job
    candidates = named(each for each in gpus if each.id in given.perhaps)
    detail = f"it was given some of {candidates}; which will show when a job opens its GPU"
    return _with_gap(replace(job, missing={"assigned_devices": "numbering"}), "numbering", detail)


def _with_gap(job: Job, reason: str, detail: str) -> Job:
    """A job that only the controller knows of gets no verdict while its answer is incomplete."""
    return replace(job, detail=detail) if job.pid else attribution.unjudged(job, reason, detail)


def _own_gpus() -> tuple[str, ...]:
    names = "SLURM_STEP_GPUS", "SLURM_JOB_GPUS", "CUDA_VISIBLE_DEVICES_ORIG"
    return gpus_in(next(filter(None, map(os.environ.get, names)), None))


class _Numbering:
    """Which GPUs a scheduler means by its numbers.

    Slurm with AutoDetect counts as the driver's index does. Without it, N is /dev/nvidiaN, the
    minor number. Where the two orders differ, only the GPUs on which jobs are seen tell which.
    """

    def __init__(self) -> None:
        # The orders that the latest evidence speaks for.
        self._believed = {"index", "minor"}

    def resolve(
        self,
        words_by_job: Mapping[str, Sequence[str]],
        opened_by_job: Mapping[str, Collection[str]],
        gpus: Sequence[Device],
        minors: Mapping[str, int],
        own: Sequence[str],
    ) -> dict[str, _Given]:
        """`words_by_job` are the scheduler's names, and `own` those of the job that we are in."""
        orders = _orders(gpus, minors, own)
        choices = {
            job: {name: _device_ids(words, gpus, order) for name, order in orders.items()}
            for job, words in words_by_job.items()
        }
        proven = {}
        for job, by_order in choices.items():
            opened = opened_by_job.get(job, ())
            fitting = {name for name, ids in by_order.items() if set(opened) <= set(ids)}
            if 0 < len(fitting) < len(orders):
                proven[job] = fitting
        if proven:
            self._believed = set().union(*proven.values())
        believed = self._believed & orders.keys() or orders.keys()
        return {
            job: _common([by_order[name] for name in sorted(proven.get(job, believed))])
            for job, by_order in choices.items()
        }


def _orders(
    gpus: Sequence[Device], minors: Mapping[str, int], own: Sequence[str]
) -> dict[str, _Order]:
    if any(each.partitions for each in gpus):
        # A scheduler then counts instances, in an order that the driver does not tell.
        return {"none": {}}
    if len(own) == len(gpus) and all(each.isdecimal() for each in own):
        # Inside a job that is confined to its GPUs, the driver numbers just those, from 0.
        return {"own": dict(zip(sorted(map(int, own)), (each.id for each in gpus), strict=True))}
    by_index = {each.index: each.id for each in gpus}
    by_minor = {minors[each.id]: each.id for each in gpus if each.id in minors}
    # Where jobs are not confined, as ours is not, the number only goes into CUDA_VISIBLE_DEVICES.
    if own or by_minor.items() <= by_index.items():
        return {"index": by_index}
    return {"index": by_index, "minor": by_minor}


def _device_ids(words: Sequence[str], gpus: Sequence[Device], order: _Order) -> tuple[str, ...]:
    ids: list[str | None] = []
    for word in words:
        if number := re.fullmatch("(?i)(?:gpu|cuda)?([0-9]{1,4})", word):
            ids.append(order.get(int(number[1])))
        else:
            # HTCondor gives only the start of a UUID.
            found = [
                gpu.id
                for gpu in gpus
                if gpu.id.startswith(word) or any(each.id == word for each in gpu.instances)
            ]
            ids.append(found[0] if len(found) == 1 else None)
    return tuple(dict.fromkeys(filter(None, ids)))


def _common(choices: Sequence[tuple[str, ...]]) -> _Given:
    every = dict.fromkeys(id for ids in choices for id in ids)
    surely = tuple(id for id in every if all(id in ids for ids in choices))
    return _Given(surely, tuple(id for id in every if id not in surely))
