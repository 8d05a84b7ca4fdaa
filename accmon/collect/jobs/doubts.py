"""Says when a job that is seen on no device may be on one all the same.

Work that a daemon starts for a job, as Docker's does, does not descend from that job.
"""

from collections.abc import Sequence

from msgspec import Struct
from msgspec.structs import replace

from accmon.collect.processes import TrackedProcess
from accmon.model.snapshot import SCHEDULER_KINDS, Job

_UNMATCHED = "its work may be in a container whose name this user cannot read"
_OUTSIDE = "its GPU is in use from outside the job, perhaps on its behalf"


class Work(Struct, frozen=True):
    """A process that computes on a device."""

    device: str
    process: TrackedProcess
    job: Job


def with_doubt(job: Job, uses_container: bool, work: Sequence[Work]) -> Job:
    """A job with a detail and no pid gets no verdict."""
    if job.kind == "boinc" and job.pid and job.state == "running":
        if any(_may_be_of_task(each, job, uses_container) for each in work):
            return replace(job, pid=None, detail=_UNMATCHED)
    elif job.kind in SCHEDULER_KINDS and any(_may_be_of_batch_job(each, job) for each in work):
        return replace(job, pid=None, detail=_OUTSIDE)
    return job


def of_commands(commands: Sequence[Job], work: Sequence[Work]) -> dict[str, Job]:
    """Those commands of `accmon run --gpus` that may be such as `docker run`, with their doubt."""
    return {
        job.id: replace(job, pid=None, detail=_OUTSIDE)
        for job in commands
        if any(_may_be_of_batch_job(each, job) for each in work)
    }


def _may_be_of_task(work: Work, task: Job, uses_container: bool) -> bool:
    if work.job.id == f"container:{work.job.name}":
        return uses_container or work.process.user == task.user
    return uses_container and work.job.kind == "process"


def _may_be_of_batch_job(work: Work, job: Job) -> bool:
    if work.device not in (job.assigned_devices or ()):
        return False
    # Without cgroups, a process that has detached itself keeps only the job's variables.
    is_detached = job.id == f"slurm:{work.process.variables.get('SLURM_JOB_ID')}"
    return is_detached or work.job.kind == "container"
