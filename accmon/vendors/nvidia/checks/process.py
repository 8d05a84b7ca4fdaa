"""Checks of one running process: what it has really loaded, and what it can see."""

import os
import re
from glob import escape, glob
from typing import NamedTuple

from msgspec.structs import replace

from accmon import system
from accmon.model.checks import Result, gravest
from accmon.model.snapshot import Snapshot
from accmon.system.files import list_directory
from accmon.vendors.nvidia.checks.gpus import gpus_of
from accmon.vendors.nvidia.checks.runtimes import library_path, site_packages

# By file name: its title, and its folder and package among NVIDIA's wheels.
_FAMILIES = {
    "libcuda": ("CUDA driver", ""),
    "libcudart": ("CUDA runtime", "cuda_runtime"),
    "libcudnn": ("cuDNN", "cudnn"),
    "libcublas": ("cuBLAS", "cublas"),
    "libnccl": ("NCCL", "nccl"),
}
# Such as libcudnn_ops.so.9.1.0, libcublasLt.so.12 and the libcudart-1a2b3c4d.so.11.0 of a wheel.
_LIBRARY = re.compile(r"(libcudart|libcuda|libcudnn|libcublas|libnccl)(?:Lt|_\w+)?(?:-[0-9a-f]{8})?\.so\.?([\d.]*)$")  # fmt: skip # noqa: E501
_VARIABLES = ("LD_LIBRARY_PATH", "VIRTUAL_ENV", "CONDA_PREFIX", "CUDA_VISIBLE_DEVICES")


class Library(NamedTuple):
    family: str
    path: str
    version: str


def _library(root: str, path: str) -> Library | None:
    """`root` is the process's own file system, which may be a container's."""
    if not (match := _LIBRARY.match(os.path.basename(path))):
        return None
    family, version = match.groups()
    packages, found, _ = path.partition("-packages/nvidia/")
    # A wheel's file name has only the major version; its metadata has the rest.
    for name in list_directory(f"{root}{packages}-packages") if found else ():
        if wheel := re.match(
            rf"nvidia_{_FAMILIES[family][1]}(?:_cu\d+)?-([\d.]+)\.dist-info", name
        ):
            version = wheel[1]
    return Library(family, path, version or "of unknown version")


def _environments(pid: int, mapped: list[str], variables: dict[str, str]) -> list[str]:
    """The folders in which the process's own Python environment keeps libraries."""
    root = system.root_of(pid)
    prefixes = [variables.get("VIRTUAL_ENV") or variables.get("CONDA_PREFIX")]
    for word in (system.arguments(pid) or [])[:1]:
        program = os.path.join(system.working_folder(pid) or "/", word)
        prefix = os.path.dirname(os.path.dirname(os.path.normpath(program)))
        if any(os.path.exists(f"{root}{prefix}/{mark}") for mark in ("pyvenv.cfg", "conda-meta")):
            # The interpreter that runs decides, whichever environment the shell has active.
            prefixes = [prefix]
    places = [
        path[: match.end()] for path in mapped if (match := re.search("-packages(?=/)", path))
    ]
    for prefix in filter(None, prefixes):
        places += [each.removeprefix(root) for each in site_packages(root + prefix)]
        places.append(f"{prefix}/lib")
    return list(dict.fromkeys(places))


def _own_copy(root: str, places: list[str], library: Library) -> Library | None:
    for place in places:
        for folder in ("nvidia/*/lib/", "torch/lib/", ""):
            paths = glob(f"{escape(root + place)}/{folder}{library.family}.so*")
            if paths:
                return _library(root, max(paths, key=len).removeprefix(root))
    return None


def _on_library_path(root: str, library: Library, directories: list[str]) -> bool:
    for directory in directories:
        # The map names the real file, and the path may lead to it through links.
        for candidate in glob(f"{escape(root + directory)}/{library.family}*.so*"):
            if os.path.realpath(candidate.removeprefix(root)) == library.path:
                return True
    return os.path.dirname(library.path) in (each.rstrip("/") for each in directories)


def libraries(snapshot: Snapshot, pid: int) -> Result:
    try:
        mapped, root = system.mapped_files(pid), system.root_of(pid)
    except PermissionError:
        summary = f"Process {pid} is another user's, so its libraries are unknown."
        return Result("skip", summary, "Run accmon as that user.")
    # cuDNN and cuBLAS come in several files; one from each folder stands for them all.
    loaded: dict[tuple[str, str], Library] = {}
    for library in filter(None, (_library(root, path) for path in sorted(mapped, key=len))):
        loaded.setdefault((library.family, os.path.dirname(library.path)), library)
    if not loaded:
        return Result(
            "note", f"Process {pid} has loaded no CUDA, cuDNN, cuBLAS or NCCL library yet."
        )
    variables = system.environment(pid, _VARIABLES) or {}
    places, directories = (
        _environments(pid, mapped, variables),
        library_path(variables.get("LD_LIBRARY_PATH", "")),
    )
    lines, results = [f"Process {pid} has loaded:"], [Result("pass", "")]
    for library in sorted(loaded.values(), key=lambda each: list(_FAMILIES).index(each.family)):
        title = _FAMILIES[library.family][0]
        own = any(library.path.startswith(f"{os.path.realpath(place)}/") for place in places)
        forced = not own and _on_library_path(root, library, directories)
        origin = "its Python environment" if own else "LD_LIBRARY_PATH" if forced else "the system"
        lines.append(f"{title} {library.version} from {origin}: {library.path}")
        if (
            forced
            and library.family != "libcuda"
            and (shadowed := _own_copy(root, places, library))
        ):
            results.append(
                Result(
                    "warn",
                    f"LD_LIBRARY_PATH put {title} {library.version} ahead of the environment's own "
                    f"{title} {shadowed.version}, which the framework was built for. That causes "
                    "version warnings, missing symbols and crashes.",
                    f"Take {os.path.dirname(library.path)} off LD_LIBRARY_PATH for this job (on a "
                    "cluster, unload the module that adds it).",
                )
            )
    verdict = gravest(results)
    return replace(verdict, summary="\n".join([*lines, verdict.summary]).strip())


def visible_devices(snapshot: Snapshot, pid: int) -> Result | None:
    if (variables := system.environment(pid, _VARIABLES)) is None:
        return Result(
            "skip", f"Process {pid} is another user's, so its CUDA_VISIBLE_DEVICES is unknown."
        )
    if (value := variables.get("CUDA_VISIBLE_DEVICES")) is None:
        return Result(
            "pass", f"Process {pid} started without CUDA_VISIBLE_DEVICES, and sees every GPU."
        )
    seen = f"Process {pid} started with CUDA_VISIBLE_DEVICES={value[:400]}"
    # CUDA stops at the first entry that names no GPU.
    first, count = value.partition(",")[0].strip(), len(gpus_of(snapshot))
    in_range = first.isascii() and first.isdigit() and (int(first[:9]) < count or not count)
    if in_range or first.startswith(("GPU-", "MIG-")):
        return Result("pass", f"{seen}.")
    return Result(
        "warn",
        f"{seen}, which names no GPU. CUDA finds no device, and the job may run on the CPU.",
        "Unset it, or set it to indices from 0. On a cluster, ask the scheduler for a GPU.",
    )
