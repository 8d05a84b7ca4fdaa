"""The variables that limit a program to some devices, as a running process was given them."""

from collections.abc import Callable, Mapping, Sequence

from accmon import system
from accmon.doctor.results import Result

# Eight UUIDs fit.
_LONGEST_QUOTE = 400
_MOST_ANCESTORS = 12


def of_process(
    pid: int,
    names: Sequence[str],
    problem_with: Callable[[Mapping[str, str]], Result | None] = lambda _: None,
) -> Result:
    """The check `process-devices`. The first of `names` is the vendor's main variable."""
    try:
        own = system.starting_variables(pid, names)
    except PermissionError:
        summary = f"Process {pid} is another user's, so its {names[0]} is unknown."
        return Result("skip", summary, "Run accmon as that user.")
    if own is None:
        overwritten = f"Process {pid} has overwritten its environment, as vLLM and Ray do"
        if (inherited := _of_ancestor(pid, names)) is None:
            return Result("skip", f"{overwritten}, so its {names[0]} is unknown.")
        ancestor, variables = inherited
        seen = (
            f"{overwritten}. Its ancestor {ancestor} started with {quoted(variables)}, "
            "which it has inherited unless one of them changed it."
        )
    elif own:
        variables, seen = own, f"Process {pid} started with {quoted(own)}."
    else:
        summary = f"Process {pid} started without {names[0]}. Only it knows what it has set since."
        return Result("pass", summary)
    if problem := problem_with(variables):
        return Result("warn", f"{seen} {problem.summary}", problem.fix)
    return Result("note" if own is None else "pass", seen)


def quoted(variables: Mapping[str, str]) -> str:
    return " and ".join(
        f"{name}={value[:_LONGEST_QUOTE]}" if value else f"an empty {name}"
        for name, value in variables.items()
    )


def _of_ancestor(pid: int, names: Sequence[str]) -> tuple[int, dict[str, str]] | None:
    """The nearest one whose environment is intact, if that holds any of the variables."""
    for _ in range(_MOST_ANCESTORS):
        stat = system.stat(pid)
        if stat is None or not stat.parent:
            return None
        pid = stat.parent
        try:
            variables = system.starting_variables(pid, names)
        except (PermissionError, FileNotFoundError, ProcessLookupError):
            return None
        if variables is not None:
            return (pid, variables) if variables else None
    return None
