"""The GPUs that a running process was shown."""

from accmon import system
from accmon.model.checks import Result
from accmon.model.snapshot import Snapshot
from accmon.vendors.nvidia.checks import visibility
from accmon.vendors.nvidia.checks.gpus import gpus_of
from accmon.vendors.nvidia.checks.visibility import VARIABLE

_MOST_ANCESTORS = 12


def visible_devices(snapshot: Snapshot, pid: int) -> Result:
    try:
        variables = system.starting_variables(pid, [VARIABLE])
    except PermissionError:
        summary = f"Process {pid} is another user's, so its {VARIABLE} is unknown."
        return Result("skip", summary, "Run accmon as that user.")
    if variables is None:
        overwritten = f"Process {pid} has overwritten its environment, as vLLM and Ray do"
        if (inherited := _of_ancestor(pid)) is None:
            return Result("skip", f"{overwritten}, so its {VARIABLE} is unknown.")
        ancestor, value = inherited
        seen = (
            f"{overwritten}. Its ancestor {ancestor} started with {visibility.quoted(value)}, "
            "which it has inherited unless one of them changed it."
        )
    elif VARIABLE in variables:
        value = variables[VARIABLE]
        seen = f"Process {pid} started with {visibility.quoted(value)}."
    else:
        summary = f"Process {pid} started without {VARIABLE}. Only it knows what it has set since."
        return Result("pass", summary)
    if problem := visibility.problem(value, gpus_of(snapshot)):
        return Result("warn", f"{seen} {problem.summary}", problem.fix)
    return Result("note" if variables is None else "pass", seen)


def _of_ancestor(pid: int) -> tuple[int, str] | None:
    """The nearest one whose environment is intact, if that holds the variable."""
    for _ in range(_MOST_ANCESTORS):
        stat = system.stat(pid)
        if stat is None or not stat.parent:
            return None
        pid = stat.parent
        try:
            variables = system.starting_variables(pid, [VARIABLE])
        except (PermissionError, FileNotFoundError, ProcessLookupError):
            return None
        if variables is not None:
            return (pid, variables[VARIABLE]) if VARIABLE in variables else None
    return None
