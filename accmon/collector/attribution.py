"""Says when a job that is seen on no device may be using one all the same.

Work that a server or a daemon does for a job, as Ollama and Docker do, does not descend from it.
"""

from collections.abc import Sequence

from msgspec import Struct
from msgspec.structs import replace

from accmon import system
from accmon.collector import trees
from accmon.collector.processes import TrackedProcess
from accmon.model.snapshot import Job, Process

_UNMATCHED = "its work may be in a container whose name this user cannot read"


class DeviceWork(Struct, frozen=True):
    """A process that computes on a device."""

    row: Process
    process: TrackedProcess
    job: Job

    @property
    def is_at_rest(self) -> bool:
        return self.row.utilization_percent == 0 and not self.row.utilization_peak_percent


def unjudged(job: Job, reason: str, detail: str) -> Job:
    """Marks a job whose absence from the devices proves nothing. `reason` is a key of REASONS."""
    return replace(job, detail=detail, missing=job.missing | {"verdict": reason})


def of_task(task: Job, uses_container: bool, work: Sequence[DeviceWork]) -> Job:
    """For a BOINC task."""
    if not task.pid or task.state != "running":
        return task
    for each in work:
        if each.job.id == f"container:{each.job.name}":
            if uses_container or each.process.user == task.user:
                return unjudged(task, "work_of_others", _UNMATCHED)
        elif each.job.kind == "process" and uses_container:
            return unjudged(task, "work_of_others", _UNMATCHED)
        elif each.job.kind == "process" and _may_have_detached(each, task):
            return _doubted_for(task, each)
    return task


def of_job_with_devices(job: Job, work: Sequence[DeviceWork]) -> Job:
    """For a job that a scheduler or `accmon run --gpus` has given devices."""
    for each in work:
        if each.row.device in (job.assigned_devices or ()) and (
            each.job.kind == "container"
            # Without cgroups, a process that has detached itself keeps only the job's variables.
            or job.id == f"slurm:{each.process.variables.get('SLURM_JOB_ID')}"
            or _may_have_detached(each, job)
            or (trees.serves_others(each.process) and not each.is_at_rest)
        ):
            return _doubted_for(job, each)
    return job


class CommandDoubts:
    """For the command that `accmon run` or `track` follows, which may be anybody's client."""

    def __init__(self) -> None:
        self._working_at_first: set[str] | None = None

    def apply(self, command: Job, work: Sequence[DeviceWork]) -> Job:
        working = [each for each in work if "G" not in each.row.type and not each.is_at_rest]
        if self._working_at_first is None:
            older = (each.job for each in working if not _is_younger(each.job, command))
            self._working_at_first = {job.id for job in older}
        for each in working:
            is_new = each.job.id not in self._working_at_first
            if trees.serves_others(each.process) or (is_new and not _is_unrelated(each, command)):
                return _doubted_for(command, each)
        return command


def _is_unrelated(work: DeviceWork, command: Job) -> bool:
    """Whether it was seen to be started by somebody else, or as another command."""
    if work.job.kind in ("boinc", "fah"):
        return True
    if any(each.program == "accmon" for each in work.process.ancestors):
        return True
    # An older process of another user may be a server that was resting.
    is_of_another_user = work.process.uid not in (0, system.own_user_id())
    return work.job.kind == "process" and is_of_another_user and _is_younger(work.job, command)


def _is_younger(job: Job, other: Job) -> bool:
    return job.started is not None and other.started is not None and job.started >= other.started


def _may_have_detached(work: DeviceWork, job: Job) -> bool:
    return work.job.kind == "process" and work.job.user == job.user and _is_younger(work.job, job)


def _doubted_for(job: Job, work: DeviceWork) -> Job:
    other = f"{work.job.name} (pid {work.row.pid})"
    detail = f"it is on no GPU itself, but {other} may be working for it"
    return unjudged(job, "work_of_others", detail)
