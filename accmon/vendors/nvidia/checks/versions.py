"""Whether the CUDA runtimes here can run on this driver and these GPUs."""

import re
from collections.abc import Iterator

from msgspec.structs import replace

from accmon import system
from accmon.formatting.words import named
from accmon.frameworks import environments
from accmon.frameworks.environments import Environment
from accmon.model.checks import Fix, Request, Result
from accmon.model.snapshot import Device, Snapshot
from accmon.vendors.judging import about
from accmon.vendors.nvidia.checks import architectures, installing, releases, runtimes
from accmon.vendors.nvidia.checks.architectures import Version, dotted
from accmon.vendors.nvidia.checks.gpus import driver_of, gpus_of
from accmon.vendors.nvidia.checks.runtimes import Runtime
from accmon.vendors.nvidia.machine import version_tuple

# Runtimes of one version.
Group = list[Runtime]


def _groups(environment: Environment | None) -> list[Group]:
    groups: dict[Version, Group] = {}
    for runtime in runtimes.find(environment):
        groups.setdefault(runtime.version, []).append(runtime)
    return list(groups.values())


def _name(group: Group) -> str:
    return f"CUDA {dotted(group[0].version)} ({', '.join(each.origin for each in group)})"


def _weighed(
    verdicts: list[tuple[Group, Result]],
    environment: Environment | None,
    snapshot: Snapshot,
    request: Request,
) -> Iterator[Result]:
    """A runtime that jobs are unlikely to load is no cause for alarm."""
    wheels = [r for group, r in verdicts if any(each.role == "python" for each in group)]
    wheels_work = bool(wheels) and all(each.status not in ("fail", "warn") for each in wheels)
    for group, result in verdicts:
        roles = {runtime.role for runtime in group}
        build = next((runtime.build for runtime in group if runtime.build), None)
        if result.status not in ("fail", "warn"):
            yield result
        elif roles == {"spare"}:
            yield Result("note", f"{result.summary} Nothing here points to it.", result.fix)
        elif wheels_work and ("image" not in roles or result.status == "warn"):
            summary = f"{result.summary} The Python environment has a runtime that works."
            yield Result("warn" if result.status == "fail" else "note", summary, result.fix)
        elif environment and build and "image" not in roles:
            yield replace(result, fix=installing.advice(environment, build, snapshot, request))
        else:
            yield result


def cuda_version(snapshot: Snapshot, request: Request) -> list[Result]:
    if not (gpus := gpus_of(snapshot)):
        return []
    environment, driver = environments.find(request), driver_of(snapshot)
    unread = [
        Result("skip", f"The version.json of the toolkit in {name} cannot be read or parsed.")
        for name in runtimes.unreadable_toolkits()
    ]
    if not (groups := _groups(environment)):
        return unread or [
            Result("skip", "No CUDA runtime was found here to compare with the driver.")
        ]
    if not driver or not (supported := releases.own_cuda(driver)):
        return [Result("skip", "The driver's CUDA version is unknown, so no runtime was compared.")]
    version = driver.driver_version or ""
    compat = runtimes.forward_compatibility_driver(version)
    verdicts = [
        (g, about(gpus, _judge_version(g, version, supported, compat, gpus))) for g in groups
    ]
    return [*_weighed(verdicts, environment, snapshot, request), *unread]


def _judge_version(
    group: Group, driver: str, supported: Version, compat: str | None, gpus: list[Device]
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


def cuda_architecture(snapshot: Snapshot, request: Request) -> Iterator[Result]:
    if not (gpus := gpus_of(snapshot)):
        return
    environment = environments.find(request)
    groups = _groups(environment)
    alike: dict[Version, list[Device]] = {}
    for gpu in gpus if groups else ():
        alike.setdefault(version_tuple(gpu.compute_capability or ""), []).append(gpu)
    for capability, cards in alike.items():
        if capability:
            verdicts = [
                (g, about(cards, _judge_architecture(g, cards, capability))) for g in groups
            ]
            yield from _weighed(verdicts, environment, snapshot, request)
        else:
            yield Result("skip", f"{named(cards)}: not checked, since its architecture is unknown.")


def _lists_its_code(runtime: Runtime) -> bool:
    return runtime.build is not None and runtime.build.targets is not None


def _judge_architecture(group: Group, gpus: list[Device], capability: Version) -> Result:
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
    if first := architectures.cuda_needed(version, capability):
        if all(each.role == "python" for each in group) and any(map(_lists_its_code, group)):
            return Result("note", f"{_name(group)} predates {cards}; see the framework's check.")
        return Result(
            "warn",
            f"{_name(group)} predates {cards}, so only a program that carries PTX can run there.",
            f"Use a build for CUDA {dotted(first)} or later.",
        )
    return Result("pass", f"No CUDA runtime here is too old or too new for {named(gpus)}.")
