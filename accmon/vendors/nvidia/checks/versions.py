"""Whether the CUDA runtimes here can run on this driver and these GPUs."""

import re

from accmon import system
from accmon.formatting.devices import named
from accmon.model.checks import Result, gravest
from accmon.model.snapshot import Device, Snapshot
from accmon.vendors.nvidia.checks import runtimes
from accmon.vendors.nvidia.checks.gpus import driver_of, gpus_of
from accmon.vendors.nvidia.checks.runtimes import Runtime
from accmon.vendors.nvidia.machine import version_tuple

# The Linux driver that each toolkit first shipped with.
_SHIPPED_WITH = {
    (11, 0): "450.51.05",
    (11, 1): "455.23",
    (11, 2): "460.27.03",
    (11, 3): "465.19.01",
    (11, 4): "470.42.01",
    (11, 5): "495.29.05",
    (11, 6): "510.39.01",
    (11, 7): "515.43.04",
    (11, 8): "520.61.05",
    (12, 0): "525.60.13",
    (12, 1): "530.30.02",
    (12, 2): "535.54.03",
    (12, 3): "545.23.06",
    (12, 4): "550.54.14",
    (12, 5): "555.42.02",
    (12, 6): "560.28.03",
    (12, 8): "570.26",
    (12, 9): "575.51.03",
    (13, 0): "580.65.06",
    (13, 1): "590.44.01",
    (13, 2): "595.45.04",
    (13, 3): "610.43.02",
}
# From these on, a driver runs every later minor version of its major one.
_MINOR_COMPATIBLE_FROM = {11: "450.80.02", 12: "525.60.13", 13: "580.65.06"}
# The oldest compute capability that a major version builds for, and what it dropped.
_OLDEST_ARCHITECTURE = {
    11: ((3, 5), "early Kepler"),
    12: ((5, 0), "Kepler"),
    13: ((7, 5), "Maxwell, Pascal and Volta"),
}


def _by_version(found: list[Runtime]) -> dict[tuple[int, int], list[Runtime]]:
    groups: dict[tuple[int, int], list[Runtime]] = {}
    for runtime in found:
        groups.setdefault(runtime.version, []).append(runtime)
    return groups


def _name(group: list[Runtime]) -> str:
    major, minor = group[0].version
    return f"CUDA {major}.{minor} ({', '.join(each.origin for each in group)})"


def _soften(results: list[tuple[list[Runtime], Result]]) -> Result:
    """A runtime that jobs are unlikely to load is no cause for alarm."""
    wheels = [r for group, r in results if any(each.role == "python" for each in group)]
    wheels_work = bool(wheels) and all(result.status != "fail" for result in wheels)
    softened = []
    for group, result in results:
        roles = {runtime.role for runtime in group}
        if result.status == "fail" and roles == {"spare"}:
            summary = f"{result.summary} Nothing here points to that toolkit."
            result = Result("note", summary, result.fix)
        elif result.status == "fail" and wheels_work and "image" not in roles:
            summary = (
                f"{result.summary} The Python environment has a runtime of its own that works."
            )
            result = Result("warn", summary, result.fix)
        softened.append(result)
    return gravest(softened)


def cuda_version(snapshot: Snapshot) -> Result | None:
    if not gpus_of(snapshot):
        return None
    nvidia, found = driver_of(snapshot), runtimes.find()
    if not found:
        return Result("skip", "No CUDA runtime was found here to compare with the driver.")
    if not (nvidia and nvidia.driver_version and nvidia.cuda_version):
        return Result("skip", "The driver's CUDA version is unknown, so no runtime was compared.")
    driver, supported = nvidia.driver_version, nvidia.cuda_version
    groups = _by_version(found).values()
    return _soften([(g, _judge_version(g, driver, supported, gpus_of(snapshot))) for g in groups])


def _judge_version(
    group: list[Runtime], driver: str, supported: str, cards: list[Device]
) -> Result:
    version, name = group[0].version, _name(group)
    if version <= version_tuple(supported):
        return Result("pass", f"{name} runs on this driver.")
    floor = _MINOR_COMPATIBLE_FROM.get(version[0])
    same_major = version[0] == version_tuple(supported)[0]
    if same_major and version[0] >= 11 and version_tuple(driver) >= version_tuple(floor or "0"):
        return Result(
            "note",
            f"{name} is newer than the driver's CUDA {supported}, and runs through minor-version "
            "compatibility. Only newer PTX and the newest features will fail.",
        )
    compat = runtimes.forward_compatibility_driver()
    bridged = compat is not None and version_tuple(compat) >= version_tuple(floor or "9999")
    consumer = any(re.search("GeForce|TITAN", card.name) for card in cards)
    if bridged and not consumer:
        return Result("note", f"{name} runs through forward compatibility (cuda-compat {compat}).")
    shipped = _SHIPPED_WITH.get(version)
    needed = (
        f"driver {shipped} or later" if shipped else f"a driver for CUDA {version[0]}.{version[1]}"
    )
    if floor and floor != shipped:
        needed += f" (or at least {floor}, through minor-version compatibility)"
    summary = (
        f"The driver is too old: {driver} supports CUDA {supported}, and {name} needs {needed}. "
        'CUDA programs fail at start with "driver version is insufficient".'
    )
    if bridged:
        summary += " cuda-compat is present, but does not work on this kind of GPU (error 804)."
    if system.in_container() or any(each.role == "image" for each in group):
        summary += " The driver comes from the host, so nothing in the image can update it."
        fix = f"Update the host's driver, or use an image built on CUDA {supported} or older."
    else:
        fix = f"Update the driver, or install a build for CUDA {supported} or older."
    return Result("fail", summary, fix)


def cuda_architecture(snapshot: Snapshot) -> Result | None:
    if not gpus_of(snapshot) or not (found := runtimes.find()):
        return None
    gpus = gpus_of(snapshot)
    results = []
    if cards := [gpu for gpu in gpus if gpu.compute_capability]:
        groups = _by_version(found).values()
        results.append(_soften([(group, _judge_architecture(group, cards)) for group in groups]))
    if unknown := [gpu for gpu in gpus if not gpu.compute_capability]:
        summary = f"{named(unknown)}: the compute capability is unknown, so nothing was compared."
        results.append(Result("skip", summary))
    return gravest(results)


def _judge_architecture(group: list[Runtime], cards: list[Device]) -> Result:
    major = group[0].version[0]
    for card in cards:
        capability = version_tuple(card.compute_capability or "")
        for since, (oldest, family) in _OLDEST_ARCHITECTURE.items():
            if major >= since and capability < oldest:
                alike = [
                    each for each in cards if each.compute_capability == card.compute_capability
                ]
                return Result(
                    "fail",
                    f"{_name(group)} cannot run on {named(alike)} (compute capability "
                    f"{card.compute_capability}): CUDA {since} dropped {family}. "
                    'Programs fail with "no kernel image is available".',
                    f"Use a build for CUDA {since - 1}.",
                )
    return Result("pass", f"No CUDA runtime here has dropped the architecture of {named(cards)}.")
