"""The arguments that tell a job from its user's other jobs of the same name, as in a sweep."""

from collections import defaultdict
from collections.abc import Sequence

from accmon.formatting.commands import differences
from accmon.model.snapshot import Job, Snapshot

_JobsAndCommands = Sequence[tuple[Job, str | None]]


def differences_of(jobs: _JobsAndCommands) -> list[str]:
    """For each job, which comes with the command of its process on a device.

    What was typed after `accmon run` comes first, since a run that waits or dies early has no such
    process. The processes' commands serve for other jobs, and where each run was typed alike.
    """
    typed = _among_namesakes([(job, job.command) for job, _ in jobs])
    pairs = zip(typed, _among_namesakes(jobs), strict=True)
    return [first or second for first, second in pairs]


def job_differences(snapshot: Snapshot) -> dict[str | None, str]:
    """By job id."""
    # As in a job's account, the command is its top process's, or else its first.
    commands = {each.job: each.command for each in reversed(snapshot.processes) if each.command}
    by_pid: dict[tuple[str | None, int | None], str | None] = {
        (each.job, each.pid): each.command for each in snapshot.processes
    }
    found = differences_of(
        [(job, by_pid.get((job.id, job.pid)) or commands.get(job.id)) for job in snapshot.jobs]
    )
    return {job.id: each for job, each in zip(snapshot.jobs, found, strict=True) if each}


def _among_namesakes(jobs: _JobsAndCommands) -> list[str]:
    namesakes: defaultdict[tuple[str, str | None], set[str]] = defaultdict(set)
    for job, command in jobs:
        if command and job.kind == "process":
            namesakes[job.name, job.user].add(command)
    told = {key: differences(commands) for key, commands in namesakes.items() if len(commands) > 1}
    if not told:
        return [""] * len(jobs)
    return [told.get((job.name, job.user), {}).get(command or "", "") for job, command in jobs]
