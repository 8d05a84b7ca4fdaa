"""Whether the frameworks and CUDA runtimes that a job here could load suit the driver and GPUs."""

import os
import re
from collections.abc import Iterator
from typing import ClassVar, Literal

from msgspec import Struct
from msgspec.structs import replace

from accmon import system
from accmon.doctor import builds, environments, frameworks
from accmon.doctor.builds import Build
from accmon.doctor.environments import Environment
from accmon.doctor.frameworks import Explanation, FrameworkCheck, Trial
from accmon.doctor.results import ALARMS, CheckRequest, Fix, Result, about, grouped
from accmon.formatting.words import named
from accmon.model.device import Device
from accmon.model.snapshot import Snapshot
from accmon.system.files import list_directory, read_text, system_path
from accmon.vendors.nvidia import VARIABLE, VENDOR, driver_of, gpus_of
from accmon.vendors.nvidia.checks import releases, start
from accmon.vendors.nvidia.checks.releases import Version, dotted
from accmon.vendors.nvidia.machine import version_tuple

_RUNTIME_PACKAGE = r"nvidia_cuda_runtime(_cu\d+)?|cuda_cudart|cudatoolkit"
_TOOLKIT_VARIABLES = ("CUDA_HOME", "CUDA_PATH")
_VERSION = r"([0-9]{1,2})\.([0-9]{1,2})"
_EXPLANATIONS: tuple[Explanation, ...] = (
    ("no kernel image|NO_BINARY_FOR_GPU|ARCH_MISMATCH", "it has no code for this GPU", None),
    (
        "driver version is insufficient|driver on your system is too old",
        "the driver is too old for it",
        None,
    ),
    ("(?i)unsupported toolchain|UNSUPPORTED_PTX", "its PTX is too new for the driver", None),
    (
        "busy or unavailable|DEVICE_UNAVAILABLE|DevicesUnavailable",
        "the GPU admits no further process",
        "End the job that holds it, or use another GPU.",
    ),
    (
        "(?i)cudnn.*(version|incompatib|compiled with)|runtime cudnn",
        "it has loaded a cuDNN that it was not built for",
        "Take the other cuDNN off PATH."
        if system.IS_WINDOWS
        else "Take the other cuDNN off LD_LIBRARY_PATH; on a cluster, unload its module.",
    ),
    (
        "Unable to load cu|Cannot dlopen some GPU libraries|plugin configuration error",
        "its CUDA libraries do not load",
        None,
    ),
)


class _Runtime(Struct, frozen=True):
    # (12,) where only the major version is known.
    version: tuple[int, ...]
    origin: str
    # "spare" is one that is installed, and that nothing points to.
    role: Literal["image", "toolkit", "python", "spare"]
    # The framework that needs it, if that is how it was found.
    build: Build | None = None


# Runtimes of one version.
_Group = list[_Runtime]


class CudaFrameworks(FrameworkCheck):
    vendor, platform = VENDOR.name, "cuda"
    explanations = _EXPLANATIONS
    lacks: ClassVar = {"jax": "has no CUDA plugin"}
    why_untried = "No framework was tried, since CUDA offers none of these GPUs."

    def advice(self, build: Build) -> str:
        return releases.install_advice(self.environment, build, self.snapshot, self.request)

    def fit(self, build: Build) -> list[Result]:
        needs_extra = build.framework == "tensorflow" and not build.from_conda
        if needs_extra and not _is_any_runtime_installed(self.environment):
            defect = "has no CUDA libraries, which come only with its and-cuda extra"
            return [self.unusable(build, defect)]
        if build.defect:
            return [self.unusable(build, build.defect)]
        alike = grouped(self.devices, _capability_of)
        return [about(gpus, self._fit_to(build, gpus, each)) for each, gpus in alike.items()]

    def _fit_to(self, build: Build, gpus: list[Device], capability: Version) -> Result:
        if not capability:
            summary = f"{build.title} was not checked on {named(gpus)}"
            return Result("skip", f"{summary}, whose architecture is unknown.", self.settle_it)
        cards = f"{named(gpus)} ({gpus[0].name}, compute capability {dotted(capability)})"
        if build.compiles_at_run_time:
            oldest = releases.JAX_OLDEST.get(build.cuda[0], ()) if build.framework == "jax" else ()
            title = f"{build.title} for CUDA {build.cuda[0]}"
            if capability < oldest:
                summary = f"{title} needs compute capability {dotted(oldest)}, and so cannot use"
                return Result("warn", f"{summary} {cards}.", self.advice(build), "stops")
            return Result("pass", f"{title} is installed.")
        if build.targets is None:
            return self.not_checked(build)
        if releases.has_machine_code(build.targets, capability, build.cuda):
            return Result("pass", f"{build.title} has code for {cards}.")
        if not releases.has_ptx(build.targets, capability):
            summary = (
                f"{build.title} has no code for {cards}. It was built for "
                f'{" ".join(build.targets)}, and fails with "no kernel image is available".'
            )
            return Result("warn", summary, self.advice(build), "stops")
        summary = (
            f"{build.title} has only PTX for {cards}, which is compiled slowly at the first start"
        )
        if releases.cuda_needed(build.cuda, capability):
            summary += ", and its CUDA libraries predate that GPU."
            return Result("warn", summary, f"{self.advice(build)} {self.settle_it}", "unknown")
        return Result("note", f"{summary}.", self.advice(build))

    def offered(self) -> tuple[list[Device], dict[str, str]]:
        """In the order in which a framework will number them."""
        offers = start.offers(self.snapshot, self.request.deadline)
        pairs = [(each, gpu) for each in offers if (gpu := each.find_in(self.devices))]
        gpus = [gpu for _, gpu in pairs]
        if len(pairs) == len(offers):
            return gpus, {}
        return gpus, {VARIABLE: ",".join(each.name_in(gpu) for each, gpu in pairs)}

    def from_trial(self, trial: Trial, offered: list[Device], advice: str) -> list[Result]:
        results = []
        by_error: dict[str | None, list[Device]] = {}
        for gpu, error in zip(offered, trial.device_errors, strict=False):
            by_error.setdefault(error, []).append(gpu)
        unreached = offered[len(trial.device_errors) :]
        if unreached and trial.interruption:
            summary = f"{trial.title} {trial.interruption}."
            results.append(about(unreached, Result("skip", summary, effect="unknown")))
        elif unreached:
            by_error.setdefault(trial.error or "it finds no such device", []).extend(unreached)
        for error, gpus in by_error.items():
            if error is None:
                result = Result("pass", f"{trial.title} computed on {named(gpus)}.", effect="ran")
            else:
                subject = f"{trial.title} fails on {named(gpus)}"
                result = frameworks.failure(subject, error, trial.log, self.explanations, advice)
            results.append(about(gpus, result))
        return results

    def confirmed(self, result: Result, trial: Trial) -> Result:
        if trial.interruption:
            return result
        said = f'it says "{frameworks.quote(trial.error)}"' if trial.error else "it finds no GPU"
        return replace(result, summary=f"{result.summary} When tried, {said}.")


# The runtimes, against the driver and the GPUs


def cuda_version(snapshot: Snapshot, request: CheckRequest) -> list[Result]:
    if not (gpus := gpus_of(snapshot)):
        return []
    environment, driver = environments.find(request), driver_of(snapshot)
    unread = [
        Result("skip", f"The version.json of the toolkit in {name} cannot be read or parsed.")
        for name in _unreadable_toolkits()
    ]
    if not (groups := _groups(environment)):
        return unread or [
            Result("skip", "No CUDA runtime was found here to compare with the driver.")
        ]
    if not driver or not (supported := releases.own_cuda(driver)):
        return [Result("skip", "The driver's CUDA version is unknown, so no runtime was compared.")]
    version = driver.driver_version or ""
    compat = releases.forward_compatibility_driver(version)
    verdicts = [
        (g, about(gpus, _judge_version(g, version, supported, compat, gpus))) for g in groups
    ]
    return [*_weighed(verdicts, environment, snapshot, request), *unread]


def cuda_architecture(snapshot: Snapshot, request: CheckRequest) -> Iterator[Result]:
    if not (gpus := gpus_of(snapshot)):
        return
    environment = environments.find(request)
    if not (groups := _groups(environment)):
        return
    for capability, cards in grouped(gpus, _capability_of).items():
        if capability:
            verdicts = [
                (g, about(cards, _judge_architecture(g, cards, capability))) for g in groups
            ]
            yield from _weighed(verdicts, environment, snapshot, request)
        else:
            yield Result("skip", f"{named(cards)}: not checked, since its architecture is unknown.")


def _judge_version(
    group: _Group, driver: str, supported: Version, compat: str | None, gpus: list[Device]
) -> Result:
    """`compat` is the driver version of a cuda-compat library that the loader takes first."""
    version, name, own = group[0].version, _name(group), dotted(supported)
    if version <= supported:
        return Result("pass", f"{name} runs on this driver, which supports CUDA {own}.")
    floor = releases.MINOR_COMPATIBLE_FROM.get(version[0])
    # Only among the drivers of CUDA 11.0 are there some without minor-version compatibility.
    is_compatible = supported > (11, 0) or version_tuple(driver) >= version_tuple(floor or "9999")
    if version[0] == supported[0] and is_compatible:
        return Result(
            "note",
            f"{name} is newer than the driver's CUDA {own}, and runs through minor-version "
            "compatibility. Only newer PTX and the newest features will fail.",
        )
    bridged = compat is not None and version_tuple(compat) >= version_tuple(floor or "9999")
    if bridged and not any(re.search("GeForce|TITAN", gpu.name) for gpu in gpus):
        return Result("note", f"{name} runs through forward compatibility (cuda-compat).")
    needed = releases.driver_for(version)
    if floor and version > (version[0], 0):
        needed += f" (or, through minor-version compatibility, {releases.driver_for(version[:1])})"
    summary = (
        f"The driver is too old: {driver} supports CUDA {own}, and {name} needs {needed}. "
        'CUDA programs fail at start with "driver version is insufficient".'
    )
    if bridged:
        summary += " cuda-compat is present, but does not work on this kind of GPU (error 804)."
    older = f"CUDA {own} or older"
    fix = Fix(
        f"Install a build for {older}, or have the driver updated.",
        in_slurm_job=f"Load a module or install a build for {older}.",
        on_wsl=f"Update the driver in Windows, or install a build for {older}.",
    )
    if system.in_container() or any(each.role == "image" for each in group):
        summary += " The driver comes from the host, so nothing in the image can update it."
        fix = Fix(f"Use an image built on {older}, or have the host's driver updated.")
    return Result("fail", summary, fix, "stops")


def _judge_architecture(group: _Group, gpus: list[Device], capability: Version) -> Result:
    version = group[0].version
    cards = f"{named(gpus)} (compute capability {dotted(capability)})"
    for since, (oldest, family) in releases.OLDEST_ARCHITECTURE.items():
        if version[0] >= since and capability < oldest:
            return Result(
                "fail",
                f"{_name(group)} cannot run on {cards}: CUDA {since} dropped {family}. "
                'Programs fail with "no kernel image is available".',
                f"Use a build for CUDA {since - 1}.",
                "stops",
            )
    if first := releases.cuda_needed(version, capability):
        if all(each.role == "python" for each in group) and any(map(_lists_its_code, group)):
            return Result("note", f"{_name(group)} predates {cards}; see the framework's check.")
        return Result(
            "warn",
            f"{_name(group)} predates {cards}, so only a program that carries PTX can run there.",
            f"Use a build for CUDA {dotted(first)} or later.",
        )
    return Result("pass", f"No CUDA runtime here is too old or too new for {named(gpus)}.")


def _weighed(
    verdicts: list[tuple[_Group, Result]],
    environment: Environment | None,
    snapshot: Snapshot,
    request: CheckRequest,
) -> Iterator[Result]:
    """A runtime that jobs are unlikely to load is no cause for alarm."""
    wheels = [r for group, r in verdicts if any(each.role == "python" for each in group)]
    wheels_work = bool(wheels) and all(each.status not in ALARMS for each in wheels)
    for group, result in verdicts:
        roles = {runtime.role for runtime in group}
        build = next((runtime.build for runtime in group if runtime.build), None)
        if result.status not in ALARMS:
            yield result
        elif roles == {"spare"}:
            yield Result("note", f"{result.summary} Nothing here points to it.", result.fix)
        elif wheels_work and ("image" not in roles or result.status == "warn"):
            summary = f"{result.summary} The Python environment has a runtime that works."
            yield Result("warn" if result.status == "fail" else "note", summary, result.fix)
        elif environment and build and "image" not in roles:
            yield replace(
                result, fix=releases.install_advice(environment, build, snapshot, request)
            )
        else:
            yield result


def _lists_its_code(runtime: _Runtime) -> bool:
    return runtime.build is not None and runtime.build.targets is not None


def _name(group: _Group) -> str:
    return f"CUDA {dotted(group[0].version)} ({', '.join(each.origin for each in group)})"


def _capability_of(gpu: Device) -> Version:
    return version_tuple(gpu.compute_capability or "")


# Finding the runtimes. Nothing is imported or run


def _groups(environment: Environment | None) -> list[_Group]:
    groups: dict[Version, _Group] = {}
    for runtime in _runtimes(environment):
        groups.setdefault(runtime.version, []).append(runtime)
    return list(groups.values())


def _is_any_runtime_installed(environment: Environment) -> bool:
    """Whether a framework that brings no CUDA libraries of its own may find some."""
    if any(runtime.build is None for runtime in _runtimes(environment)):
        return True
    return b"libcudart.so" in releases.loader_cache()


def _runtimes(environment: Environment | None) -> list[_Runtime]:
    found = list(_of_python(environment)) if environment else []
    for name, pattern in (("CUDA_VERSION", "^{}"), ("NVIDIA_REQUIRE_CUDA", "cuda>={}")):
        if version := _version(pattern, os.environ.get(name)):
            found.append(_Runtime(version, f"the image's {name}", "image"))
    for name in _TOOLKIT_VARIABLES:
        if os.environ.get(name) and (version := _of_toolkit(os.environ[name])):
            found.append(_Runtime(version, f"the toolkit in {name}", "toolkit"))
    for directory in releases.library_path():
        if version := _in_directory(directory):
            found.append(_Runtime(version, "libcudart on LD_LIBRARY_PATH", "toolkit"))
    if version := _of_toolkit(system_path("/usr/local/cuda")):
        found.append(_Runtime(version, "the toolkit in /usr/local/cuda", "spare"))
    return list(dict.fromkeys(found))


def _of_python(environment: Environment) -> Iterator[_Runtime]:
    needing = [build for build in builds.read_all(environment) if build.cuda]
    for build in needing:
        yield _Runtime(build.cuda, build.title, "python", build)
    for package in environment.packages():
        is_runtime = re.fullmatch(_RUNTIME_PACKAGE, package.name)
        if is_runtime and (version := _version("^{}", package.version)):
            # An upgrade of a framework leaves the former major version's wheels behind.
            is_left_over = needing and all(build.cuda[0] != version[0] for build in needing)
            origin = f"the package {package.name.replace('_', '-')}"
            yield _Runtime(version, origin, "spare" if is_left_over else "python")


def _unreadable_toolkits() -> list[str]:
    """The variables that name a toolkit whose version file tells nothing."""
    homes = {name: os.environ.get(name) for name in _TOOLKIT_VARIABLES}
    return [
        name
        for name, home in homes.items()
        if home and os.path.lexists(f"{home}/version.json") and not _of_toolkit(home)
    ]


def _of_toolkit(home: str) -> tuple[int, int] | None:
    return (
        _version(r'"cuda"\s*:\s*\{[^}]*"version"\s*:\s*"{}', read_text(f"{home}/version.json"))
        or _version("CUDA Version {}", read_text(f"{home}/version.txt"))
        or _in_directory(f"{home}/lib64")
        or _version("cuda-{}", os.path.realpath(home) if os.path.isdir(home) else "")
    )


def _in_directory(directory: str) -> tuple[int, int] | None:
    """From libcudart.so.12.4.127. A bare .so.12 does not tell the minor version."""
    names = (name for name in list_directory(directory) if name.startswith("libcudart.so."))
    longest = max(names, key=len, default="")
    return _version(r"\.so\.{}", longest)


def _version(pattern: str, text: str | None) -> tuple[int, int] | None:
    match = re.search(pattern.replace("{}", _VERSION), text or "")
    return (int(match[1]), int(match[2])) if match else None
