"""Whether the user's frameworks can use a vendor's devices: by their files, and by trying them."""

import os
import re
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import ClassVar

from msgspec import Struct
from msgspec.structs import replace

from accmon.doctor import builds, environments
from accmon.doctor.builds import Build
from accmon.doctor.environments import FRAMEWORKS, Environment
from accmon.doctor.results import CheckRequest, Result, about, devices_of
from accmon.formatting.words import named, plural
from accmon.model import secrets
from accmon.model.device import Device
from accmon.model.snapshot import Snapshot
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

_PLATFORM_NAMES = {
    "cuda": "NVIDIA's GPUs",
    "rocm": "AMD's GPUs",
    "xpu": "Intel's GPUs",
    "tpu": "TPUs",
}
# What JAX_PLATFORMS may call each.
_JAX_NAMES = {
    "cuda": {"cuda", "gpu"},
    "rocm": {"rocm", "gpu"},
    "xpu": {"oneapi", "gpu", "sycl", "xpu"},
    "tpu": {"tpu"},
}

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


class _ChildReport(Struct, frozen=True):
    """As far as framework_child.py got."""

    is_installed: bool | None = None
    version: str = ""
    error: str | None = None
    device_count: int | None = None
    device_errors: tuple[str | None, ...] = ()


class FrameworkCheck(ABC):
    """The check `framework`. A vendor's subclass says what is particular to its devices."""

    vendor: ClassVar[str]
    # One of a Build's `platforms`.
    platform: ClassVar[str]
    device_noun: ClassVar[str] = "device"
    explanations: ClassVar[tuple[Explanation, ...]] = ()
    # Completes "jax 0.6 ...", for a framework that reaches these devices through a further package.
    lacks: ClassVar[Mapping[str, str]] = {}
    # What is said where no device is offered to --python.
    why_untried: ClassVar[str | None] = None

    def __init__(
        self,
        snapshot: Snapshot,
        request: CheckRequest,
        devices: list[Device],
        environment: Environment,
    ) -> None:
        """`devices` are those of the vendor's that the user asks about."""
        self.snapshot, self.request = snapshot, request
        self.devices, self.environment = devices, environment

    @classmethod
    def run(cls, snapshot: Snapshot, request: CheckRequest) -> list[Result]:
        devices = [each for each in devices_of(snapshot, cls.vendor) if each.id in request.devices]
        if not devices:
            return []
        if (environment := environments.find(request)) is None:
            return [Result("skip", "No Python environment was found.", "Name one with --python.")]
        return cls(snapshot, request, devices, environment)._results()

    @abstractmethod
    def fit(self, build: Build) -> list[Result]:
        """Judges a build that is for this platform, from its files."""

    @abstractmethod
    def advice(self, build: Build) -> str:
        """How to install a build of that framework for these devices."""

    @abstractmethod
    def offered(self) -> tuple[list[Device], Mapping[str, str | None]]:
        """The devices that may be tried, and the variables that give a framework just those."""

    def is_for_platform(self, build: Build) -> bool:
        return self.platform in (build.platforms or ())

    def from_trial(self, trial: Trial, offered: list[Device], advice: str) -> list[Result]:
        return [about(offered, as_a_whole(trial, self.device_noun, self.explanations, advice))]

    def confirmed(self, result: Result, trial: Trial) -> Result:
        """The files' result for a build that is not for this platform, once it has been tried."""
        return result

    @property
    def settle_it(self) -> str:
        return f"`accmon doctor --python {self.environment.python}` settles it, by trying."

    def not_checked(self, build: Build) -> Result:
        summary = f"{build.title} was not checked, since {build.unknown_because}."
        return Result("skip", summary, self.settle_it)

    def unusable(self, build: Build, defect: str) -> Result:
        summary = f"{build.title} {defect}, so it cannot use {named(self.devices)}."
        return about(self.devices, Result("warn", summary, self.advice(build), "stops"))

    def _results(self) -> list[Result]:
        found = {build.framework: build for build in builds.read_all(self.environment)}
        from_files = {name: self._from_files(build) for name, build in found.items()}
        unrelated = {name for name, build in found.items() if self._is_unrelated(build)}
        if not (python := self.request.python):
            return self._together(from_files, unrelated)
        offered, variables = self.offered()
        if not offered:
            remarks = [Result("skip", self.why_untried)] if self.why_untried else []
            return self._together(from_files, unrelated) + remarks
        # What the interpreter does not find is left out, whatever the files suggest.
        tried = {}
        for trial in run_trials(python, self.platform, variables, self.request.deadline):
            name = trial.framework
            build = found.get(name) or Build(framework=name, version="", platforms=None)
            tried[name] = self.from_trial(trial, offered, self.advice(build))
            if any(result.effect == "ran" for result in tried[name]):
                unrelated.discard(name)
            elif name in unrelated:
                # The files say why it finds no device, which the framework itself does not.
                tried[name] = [self.confirmed(result, trial) for result in from_files[name]]
        return self._together(tried, unrelated)

    def _from_files(self, build: Build) -> list[Result]:
        if build.platforms is None:
            return [about(self.devices, self.not_checked(build))]
        if self._is_kept_off(build):
            devices = _PLATFORM_NAMES[self.platform]
            summary = f"JAX_PLATFORMS keeps {build.title} off {devices}, as was chosen."
            return [Result("note", summary, "Unset it to use them.")]
        if self.is_for_platform(build):
            return self.fit(build)
        others = " and ".join(_PLATFORM_NAMES[each] for each in build.platforms)
        built_for = f"is built for {others or 'the CPU alone'}"
        return [self.unusable(build, self.lacks.get(build.framework, built_for))]

    def _is_kept_off(self, build: Build) -> bool:
        choice = os.environ.get("JAX_PLATFORMS", "") if build.framework == "jax" else ""
        return bool(choice) and _JAX_NAMES[self.platform].isdisjoint(choice.lower().split(","))

    def _is_unrelated(self, build: Build) -> bool:
        """Whether it is seen not to be meant for these devices at all."""
        if build.platforms is None:
            return False
        return self._is_kept_off(build) or not self.is_for_platform(build)

    def _together(self, by_name: Mapping[str, list[Result]], unrelated: set[str]) -> list[Result]:
        """A framework stops a job only where no other would serve: many are mere dependencies."""
        if not by_name:
            summary = f"None of {', '.join(FRAMEWORKS)} is in {self.environment.title}."
            fix = "If the job uses another, name it with --python or --pid."
            return [Result("skip", summary, fix)]
        served = {
            device
            for name, results in by_name.items()
            for result in results
            if name not in unrelated and result.effect in (None, "ran")
            for device in result.devices
        }
        weighed = []
        for name, results in by_name.items():
            for result in results:
                if result.effect in ("stops", "unknown"):
                    left = tuple(device for device in result.devices if device not in served)
                    result = replace(result, devices=left, effect=result.effect if left else None)
                    if not left and name in unrelated:
                        result = replace(result, status="note")
                weighed.append(replace(result, lead=f"In {self.environment.title}, "))
        return weighed


def without_devices(snapshot: Snapshot, request: CheckRequest) -> list[Result]:
    """Where there is a device, its vendor tries the frameworks."""
    if snapshot.devices or not request.python:
        return []
    results = []
    for each in run_trials(request.python, "cpu", {}, request.deadline):
        tried = as_a_whole(each, "CPU device", (), f"Install {each.framework} afresh.")
        results.append(
            Result("note" if tried.status == "pass" else tried.status, tried.summary, tried.fix)
        )
    return results or [Result("skip", f"{request.python} has no framework that accmon knows.")]


def run_trials(
    python: str, platform: str, variables: Mapping[str, str | None], deadline: float
) -> Iterator[Trial]:
    """A process for each framework, in turn, since one may crash or keep a device to itself."""
    # As text, since the interpreter may be in a container that cannot see our files.
    source = Path(__file__).with_name("framework_child.py").read_text()
    for framework in FRAMEWORKS:
        seconds = min(SECONDS_EACH, deadline - time.monotonic())
        command = [python, "-c", _LOADER, source, framework, platform]
        finished = programs.run(command, {**_VARIABLES, **variables}, seconds)
        report = finished.reported(_ChildReport)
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


def as_a_whole(
    trial: Trial, noun: str, explanations: tuple[Explanation, ...], reinstall: str
) -> Result:
    """For devices that cannot be told apart. `noun` is such as "TPU device"."""
    if error := trial.error or next(filter(None, trial.device_errors), None):
        return failure(f"{trial.title} fails", error, trial.log, explanations, reinstall)
    if trial.interruption:
        return Result("skip", f"{trial.title} {trial.interruption}.", effect="unknown")
    if not trial.device_errors:
        return Result("warn", f"{trial.title} finds no {noun}.", reinstall, "stops")
    count = plural(len(trial.device_errors), noun)
    return Result("pass", f"{trial.title} computed on {count}.", effect="ran")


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


def quote(error: str) -> str:
    """Its first line: frameworks follow that with general advice."""
    line = " ".join(error.strip().partition("\n")[0].split())
    # Before the cut, after which a password may no longer be known for one.
    return secrets.hide(line)[:_LONGEST_QUOTE].rstrip(".")
