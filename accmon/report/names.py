"""Jobs' names without their arguments, and whose jobs they count as."""

import re
from typing import Literal, NamedTuple

from msgspec.structs import replace

from accmon.accounts.job import JobAccount
from accmon.model.snapshot import SCHEDULER_KINDS, Job
from accmon.model.text import clean

# A program, and perhaps the script that it launches.
_PROGRAM = r"[\w.+:-]*( [\w.+-]+\.py\Z)?"
TASK_KINDS = "boinc", "fah"


class Owner(NamedTuple):
    """A job's user, or a volunteer's project, since all of those tasks run as one user."""

    kind: Literal["user", "project"]
    name: str | None

    def __str__(self) -> str:
        return clean(self.name or f"unknown {self.kind}")


def owner_of(job: Job) -> Owner:
    return Owner("project", job.project) if job.kind in TASK_KINDS else Owner("user", job.user)


def without_arguments(account: JobAccount) -> Job:
    """The job with only its program for a name. A name may hold a model, a title or a script."""
    job = account.job
    is_notebook = job.name.endswith(".ipynb") and "kernel" in (account.command or "")
    is_given = job.kind == "process" and job.name == job.application
    if job.kind in ("process", "container", "pod") and not (is_notebook or is_given):
        return replace(job, name=_program(job.name))
    if job.kind == "lsf" and job.application:
        # Without `bsub -J`, the name is the whole command.
        return replace(job, application=_program(job.application.split(" ")[0].split("/")[-1]))
    return job


def common_name(account: JobAccount) -> str:
    """The name that a sweep's runs share. For tasks and schedulers' jobs, the application."""
    job = without_arguments(account)
    if job.kind in SCHEDULER_KINDS or job.kind in TASK_KINDS:
        return clean(job.application or f"{job.kind} jobs")
    return clean(job.name)


def natural_order(name: str) -> list[tuple[str, int]]:
    """A key by which gpu2 comes before gpu10."""
    return [(text, int(digits or 0)) for text, digits in re.findall(r"(\D*)(\d{0,18})", name)]


def _program(name: str) -> str:
    found = re.match(_PROGRAM, name)
    return (found and found[0]) or "job"
