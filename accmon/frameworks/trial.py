"""--python: has each framework compute on each device, and explains what it says."""

import re
import time
from collections.abc import Iterator, Mapping
from pathlib import Path

from msgspec import Struct

from accmon.formatting.words import plural
from accmon.frameworks.environments import FRAMEWORKS
from accmon.model import secrets
from accmon.model.checks import Result
from accmon.system import programs

# A first import from a network file system can take most of a minute.
SECONDS_EACH = 60.0
_VARIABLES = {
    # Otherwise jax and tensorflow take most of each device's memory from other jobs.
    "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
    "TF_FORCE_GPU_ALLOW_GROWTH": "true",
    "PYTHONDONTWRITEBYTECODE": "1",
}
_LONGEST_QUOTE = 300
# `python -c` would import from the working folder, which may hold a json.py or a torch.py.
_LOADER = "import sys; sys.path = list(filter(None, sys.path)); exec(sys.argv.pop(1))"

# A pattern in a framework's error, what it means, and the fix. None is to reinstall it.
Explanation = tuple[str, str, str | None]
_ANY_PLATFORM: tuple[Explanation, ...] = (
    (
        "out of memory|RESOURCE_EXHAUSTED|OutOfMemory|ALLOC_FAILED",
        "the device has no memory to spare",
        "End the job that holds the memory, which `accmon --once` shows, or use another device.",
    ),
    (
        "undefined symbol|GLIBC",
        "it has loaded a library that it was not built for",
        "Try with LD_LIBRARY_PATH unset. If that does not help, install the framework afresh.",
    ),
    (
        "cannot open shared object|DLL load failed|WinError 126|No module named",
        "a part of it is not installed",
        None,
    ),
)


class _Report(Struct, frozen=True):
    is_installed: bool | None = None
    version: str = ""
    error: str | None = None
    device_count: int | None = None
    device_errors: tuple[str | None, ...] = ()


class Trial(Struct, frozen=True):
    framework: str
    title: str
    # What it printed, in which a plugin that failed to load says why.
    log: str
    # For each device that it got to, in its own order: None, or the error.
    device_errors: tuple[str | None, ...]
    # Why it got no further, if it raised or crashed.
    error: str | None
    # Why it got no further, where that proves no fault.
    interruption: str | None


def run_all(
    python: str, platform: str, variables: Mapping[str, str | None], deadline: float
) -> Iterator[Trial]:
    """A process for each framework, in turn, since one may crash or keep a device to itself."""
    # As text, since the interpreter may be in a container that cannot see our files.
    source = Path(__file__).with_name("child.py").read_text()
    for framework in FRAMEWORKS:
        seconds = min(SECONDS_EACH, deadline - time.monotonic())
        command = [python, "-c", _LOADER, source, framework, platform]
        finished = programs.run(command, {**_VARIABLES, **variables}, seconds)
        report = finished.reported(_Report)
        if report.is_installed is None:
            said = finished.last_error_line or "it gave no report"
            raise OSError(f"{python} did not run as Python 3.7 or later does: {said}")
        if not report.is_installed:
            continue
        error, interruption = report.error, None
        if error is None and report.device_count != len(report.device_errors):
            if finished.crash:
                error = f"it crashed with {finished.crash}. {finished.last_error_line}".strip()
            elif finished.status is None:
                interruption = f"did not finish in {seconds:.0f} s, which proves no fault"
            else:
                interruption = f"ended early, with status {finished.status}"
        title = f"{framework} {report.version}".strip()
        yield Trial(framework, title, finished.stderr, report.device_errors, error, interruption)


def quote(error: str) -> str:
    """Its first line: frameworks follow that with general advice."""
    line = " ".join(error.strip().partition("\n")[0].split())
    # Before the cut, after which a password may no longer be known for one.
    return secrets.hide(line)[:_LONGEST_QUOTE].rstrip(".")


def failure(
    subject: str, error: str, log: str, explanations: tuple[Explanation, ...], reinstall: str
) -> Result:
    """`subject` is such as "torch 2.8 fails on GPU 0"."""
    for text in (error, *reversed(log.splitlines()[-200:])):
        for pattern, meaning, fix in (*explanations, *_ANY_PLATFORM):
            if re.search(pattern, text):
                summary = f'{subject}: {meaning}. It says "{quote(text)}".'
                return Result("warn", summary, fix or reinstall, "stops")
    return Result("warn", f'{subject}: "{quote(error)}".', reinstall, "stops")


def as_a_whole(
    trial: Trial, platform: str, explanations: tuple[Explanation, ...], reinstall: str
) -> Result:
    """For devices that cannot be told apart. `platform` is a noun such as "TPU device"."""
    if error := trial.error or next(filter(None, trial.device_errors), None):
        return failure(f"{trial.title} fails", error, trial.log, explanations, reinstall)
    if trial.interruption:
        return Result("skip", f"{trial.title} {trial.interruption}.", effect="unknown")
    if not trial.device_errors:
        return Result("warn", f"{trial.title} finds no {platform}.", reinstall, "stops")
    count = plural(len(trial.device_errors), platform)
    return Result("pass", f"{trial.title} computed on {count}.", effect="ran")
