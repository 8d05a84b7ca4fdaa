"""Which drivers, CUDA releases, GPUs and builds of frameworks go together, and what to install."""

import os
import re
from collections.abc import Iterable
from glob import escape, glob

from accmon import system
from accmon.doctor import builds
from accmon.doctor.builds import Build
from accmon.doctor.environments import Environment
from accmon.doctor.results import CheckRequest
from accmon.model.snapshot import Backend, Snapshot
from accmon.system.files import read_bytes, read_text, system_path
from accmon.vendors.nvidia import driver_of, gpus_of
from accmon.vendors.nvidia.machine import driver_of_library, version_tuple

Version = tuple[int, ...]

# The Linux driver that each toolkit first shipped with.
_SHIPPED_WITH: dict[Version, str] = {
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
MINOR_COMPATIBLE_FROM = {11: "450.80.02", 12: "525.60.13", 13: "580.65.06"}
# The oldest compute capability that a major version builds for, and what it dropped.
OLDEST_ARCHITECTURE = {
    11: ((3, 5), "early Kepler"),
    12: ((5, 0), "Kepler"),
    13: ((7, 5), "Maxwell, Pascal and Volta"),
}
# The first CUDA that builds for any GPU of a major version.
_FIRST_CUDA = {6: (8, 0), 7: (9, 0), 8: (11, 0), 9: (11, 8), 10: (12, 8), 11: (13, 0), 12: (12, 8)}
# Jetson's GPUs run only code that was built for them, until the CUDA version given.
_JETSON_UNTIL: dict[Version, Version | None] = {
    (5, 3): None,
    (6, 2): None,
    (7, 2): (13, 2),
    (8, 7): (13, 2),
    (10, 1): None,
}
# What torch's published builds hold. This only picks one to suggest: an installed build is
# judged by its own list.
_TORCH_BUILDS: dict[Version, str] = {
    (11, 8): "sm_37 sm_50 sm_60 sm_70 sm_75 sm_80 sm_86 sm_90",
    (12, 6): "sm_50 sm_60 sm_70 sm_75 sm_80 sm_86 sm_90",
    (12, 8): "sm_75 sm_80 sm_86 sm_90 sm_100 sm_120",
    (13, 0): "sm_75 sm_80 sm_86 sm_90 sm_100 sm_110 sm_120",
}
# The last release of torch for each CUDA that it has since dropped.
_LAST_TORCH: dict[Version, str] = {(11, 8): "2.7", (12, 6): "2.14", (12, 8): "2.11"}
_TORCH_INDEX = "https://download.pytorch.org/whl"
# The oldest compute capability that jax runs on, by CUDA's major version.
JAX_OLDEST = {12: (5, 2), 13: (7, 5)}


def dotted(version: Version) -> str:
    return ".".join(map(str, version))


# Which compiled code runs on which GPU


def has_machine_code(targets: Iterable[str], capability: Version, cuda: Version) -> bool:
    """Code for X.y runs on X.z where z is at least y, and on no other major version."""
    until = _JETSON_UNTIL.get(capability)
    needs_its_own = capability in _JETSON_UNTIL and (until is None or cuda < until)
    return any(
        version == capability
        or (
            not is_exact
            and not needs_its_own
            and version[0] == capability[0]
            and version < capability
        )
        for version, is_exact in _of_kind(targets, "sm")
    )


def has_ptx(targets: tuple[str, ...], capability: Version) -> bool:
    """PTX is compiled at load for any newer GPU. PTX for a build's older targets is no rescue."""
    newest = max((version for version, _ in _of_kind(targets, "sm")), default=())
    return capability not in _JETSON_UNTIL and any(
        newest <= version <= capability and not is_exact
        for version, is_exact in _of_kind(targets, "compute")
    )


def cuda_needed(cuda: Version, capability: Version) -> Version | None:
    """The first CUDA for that GPU, where `cuda` predates its whole major version."""
    first = _FIRST_CUDA.get(capability[0]) if capability else None
    # Where only the major version is known, it may be the latest of them.
    return first if first and cuda and cuda < first[: len(cuda)] else None


def _of_kind(targets: Iterable[str], kind: str) -> list[tuple[Version, bool]]:
    """Each version, and whether it runs on that very version alone, as sm_90a does."""
    matches = (re.fullmatch(f"{kind}_([0-9]{{1,2}})([0-9])([af]?)", each) for each in targets)
    return [((int(each[1]), int(each[2])), each[3] == "a") for each in matches if each]


# Which driver runs which CUDA


def driver_for(cuda: Version) -> str:
    """What to ask for. Windows' drivers, which WSL uses too, have other numbers than Linux's."""
    floor = MINOR_COMPATIBLE_FROM.get(cuda[0])
    shipped = floor if len(cuda) == 1 else _SHIPPED_WITH.get(cuda)
    if shipped and not (system.IS_WINDOWS or system.on_wsl()):
        return f"driver {shipped} or later"
    return f"a driver for CUDA {dotted(cuda)} or later"


def own_cuda(driver: Backend | None) -> Version:
    """The CUDA version of the driver itself. Empty where it is unknown.

    NVML gives that of whichever libcuda loads. It is believed unless that one is seen to be a newer
    driver's: some drivers, such as Jetson's, have numbers that fit no table.
    """
    if not driver or not driver.driver_version or not driver.cuda_version:
        return ()
    claimed, branch = version_tuple(driver.cuda_version), version_tuple(driver.driver_version)[:1]
    if not forward_compatibility_driver(driver.driver_version):
        return claimed
    shipped = (cuda for cuda, first in _SHIPPED_WITH.items() if version_tuple(first)[:1] <= branch)
    return min(claimed, max(shipped, default=(10, 2)))


def forward_compatibility_driver(running: str) -> str | None:
    """The driver that the loader's first libcuda belongs to, if newer than the running one."""
    configured = glob(escape(system_path("/etc/ld.so.conf.d")) + "/*compat*.conf")
    listed = [system_path(line) for path in configured for line in (read_text(path) or "").split()]
    paths = [f"{directory}/libcuda.so.1" for directory in library_path() + listed]
    # A container's runtime may link cuda-compat's library into the system's own folder.
    cached = (each for each in loader_cache().split(b"\0") if each.endswith(b"/libcuda.so.1"))
    paths += [system_path(os.fsdecode(each)) for each in cached]
    first = next(filter(os.path.exists, paths), None)
    theirs = first and driver_of_library(os.path.realpath(first))
    return theirs if theirs and version_tuple(theirs) > version_tuple(running) else None


def library_path(value: str | None = None) -> list[str]:
    text = os.environ.get("LD_LIBRARY_PATH", "") if value is None else value
    return [directory for directory in text.split(":")[:64] if directory]


def loader_cache() -> bytes:
    path = system_path("/etc/ld.so.cache")
    return read_bytes(path, 16 << 20) if os.path.exists(path) else b""


# The command that installs a build of a framework for these GPUs and this driver


def install_advice(
    environment: Environment, build: Build, snapshot: Snapshot, request: CheckRequest
) -> str:
    known = (gpu.compute_capability for gpu in gpus_of(snapshot) if gpu.id in request.devices)
    capabilities = sorted({version_tuple(each) for each in known if each})
    if any(each in _JETSON_UNTIL for each in capabilities):
        return f"Install the build of {build.framework} that NVIDIA publishes for this JetPack."
    if system.IS_WINDOWS and build.framework in ("jax", "tensorflow"):
        return f"Use {build.framework} in WSL: its builds for Windows do not use a GPU."
    driver = own_cuda(driver_of(snapshot))
    cuda = _best_cuda(capabilities, driver)
    if cuda is None:
        listed = " and ".join(map(dotted, capabilities))
        return (
            f"No one build that accmon knows serves compute capability {listed}. Build "
            f"{build.framework} from source, or use an environment for each kind of GPU."
        )
    if build.framework in ("jax", "tensorflow") and cuda[0] < 12:
        return f"Use a release of {build.framework} for CUDA 11, or a newer driver or GPU."
    first = ""
    if driver and cuda[0] > driver[0]:
        first = f"First update to {driver_for(cuda)}. "
    then = ""
    if build.framework == "torch" and not build.from_conda and cuda in _LAST_TORCH:
        then = f" Those builds end with torch {_LAST_TORCH[cuda]}."
        if (latest := _best_cuda(capabilities, ())) and latest != cuda:
            then += f" Later ones need {driver_for(latest[:1])}."
    return first + _command(environment, build, cuda) + then


def _best_cuda(capabilities: list[Version], driver: Version) -> Version | None:
    """The one with the latest torch that the driver runs, or else the latest that the GPUs do."""
    fitting = [
        cuda
        for cuda, targets in _TORCH_BUILDS.items()
        if all(has_machine_code(targets.split(), each, cuda) for each in capabilities)
    ]
    # A driver runs every minor version of its own major one.
    runnable = [cuda for cuda in fitting if cuda[:1] <= driver[:1]]
    return max(
        runnable or fitting,
        key=lambda cuda: (cuda not in _LAST_TORCH, version_tuple(_LAST_TORCH.get(cuda, ""))),
        default=None,
    )


def _command(environment: Environment, build: Build, cuda: Version) -> str:
    companions = builds.companions(environment, build.framework)
    if build.from_conda:
        names = {"torch": "pytorch-gpu", "jax": "jaxlib=*=cuda*", "tensorflow": "tensorflow-gpu"}
        package = names.get(build.framework, build.framework)
        # conda-forge builds on a minor version of its own choice, and asks for that or a later one.
        command = environment.conda_command(package, *companions, f"cuda-version={cuda[0]}.*")
        return f"Run `{command}`."
    if build.framework == "torch":
        tag = f"cu{cuda[0]}{cuda[1]}"
        if environment.is_uv:
            words = ["--reinstall", "torch", *companions, f"--torch-backend={tag}"]
        else:
            index = f"{_TORCH_INDEX}/{tag}"
            words = ["--force-reinstall", "torch", *companions, "--index-url", index]
        return f"Run `{environment.install_command(*words)}`."
    requirements = {
        "jax": f"jax[cuda{cuda[0]}]",
        "tensorflow": "tensorflow[and-cuda]",
        "cupy": f"cupy-cuda{cuda[0]}x",
    }
    command = environment.install_command("--upgrade", requirements[build.framework])
    if build.framework == "cupy" or (
        build.framework == "jax" and build.cuda[:1] not in ((), cuda[:1])
    ):
        return f"Uninstall the present {build.framework} packages, and run `{command}`."
    return f"Run `{command}`."
