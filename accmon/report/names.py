"""Jobs' titles for a page, which gets passed around, and so holds nothing of their arguments."""

import re
from collections import Counter

from msgspec.structs import replace

from accmon.accounts.job import JobAccount
from accmon.model.snapshot import Job
from accmon.output.columns import JobRow

# A program, and perhaps the script that it launches.
_PROGRAM = r"[\w.+:-]*( [\w.+-]+\.py\Z)?"


def without_arguments(rows: list[JobRow]) -> list[JobRow]:
    """A user's jobs of one name are numbered, in the order in which they began."""
    rows = [
        replace(row, account=replace(row.account, job=_plain(row.account)), difference="")
        for row in rows
    ]
    names = [(row.title, row.account.job.user) for row in rows]
    counts, numbered = Counter(names), Counter[tuple[str, str | None]]()
    for at in sorted(range(len(rows)), key=lambda at: rows[at].account.first_seen):
        if counts[names[at]] > 1:
            numbered[names[at]] += 1
            rows[at] = replace(rows[at], difference=f"#{numbered[names[at]]}")
    return rows


def _plain(account: JobAccount) -> Job:
    """A process's name may hold a server's model, a title, or the script of `bash -lc`."""
    job = account.job
    is_notebook = job.name.endswith(".ipynb") and "kernel" in (account.command or "")
    if job.kind == "process" and not is_notebook:
        return replace(job, name=_program(job.name))
    if job.kind == "lsf" and job.application:
        # Without `bsub -J`, the name is the whole command.
        return replace(job, application=_program(job.application.split(" ")[0].split("/")[-1]))
    return job


def _program(name: str) -> str:
    found = re.match(_PROGRAM, name)
    return (found and found[0]) or "job"
