"""Finds the CUDA runtimes that a job started from here could load. Nothing is imported or run."""

import os
import re
from collections.abc import Iterator
from glob import escape, glob
from typing import Literal

from msgspec import Struct

from accmon.frameworks import builds
from accmon.frameworks.builds import Build
from accmon.frameworks.environments import Environment
from accmon.system.files import list_directory, read_bytes, read_text, system_path
from accmon.vendors.nvidia.machine import driver_of_library, version_tuple

_RUNTIME_PACKAGE = r"nvidia_cuda_runtime(_cu\d+)?|cuda_cudart|cudatoolkit"
_TOOLKIT_VARIABLES = ("CUDA_HOME", "CUDA_PATH")
_VERSION = r"([0-9]{1,2})\.([0-9]{1,2})"


class Runtime(Struct, frozen=True):
    # (12,) where only the major version is known.
    version: tuple[int, ...]
    origin: str
    # "spare" is one that is installed, and that nothing points to.
    role: Literal["image", "toolkit", "python", "spare"]
    # The framework that needs it, if that is how it was found.
    build: Build | None = None


def _version(pattern: str, text: str | None) -> tuple[int, int] | None:
    match = re.search(pattern.replace("{}", _VERSION), text or "")
    return (int(match[1]), int(match[2])) if match else None


def library_path(value: str | None = None) -> list[str]:
    text = os.environ.get("LD_LIBRARY_PATH", "") if value is None else value
    return [directory for directory in text.split(":")[:64] if directory]


def _in_directory(directory: str) -> tuple[int, int] | None:
    """From libcudart.so.12.4.127. A bare .so.12 does not tell the minor version."""
    names = (name for name in list_directory(directory) if name.startswith("libcudart.so."))
    longest = max(names, key=len, default="")
    return _version(r"\.so\.{}", longest)


def _of_toolkit(home: str) -> tuple[int, int] | None:
    return (
        _version(r'"cuda"\s*:\s*\{[^}]*"version"\s*:\s*"{}', read_text(f"{home}/version.json"))
        or _version("CUDA Version {}", read_text(f"{home}/version.txt"))
        or _in_directory(f"{home}/lib64")
        or _version("cuda-{}", os.path.realpath(home) if os.path.isdir(home) else "")
    )


def _of_python(environment: Environment) -> Iterator[Runtime]:
    needing = [build for build in builds.read_all(environment) if build.cuda]
    for build in needing:
        yield Runtime(build.cuda, build.title, "python", build)
    for package in environment.packages():
        is_runtime = re.fullmatch(_RUNTIME_PACKAGE, package.name)
        if is_runtime and (version := _version("^{}", package.version)):
            # An upgrade of a framework leaves the former major version's wheels behind.
            is_left_over = needing and all(build.cuda[0] != version[0] for build in needing)
            origin = f"the package {package.name.replace('_', '-')}"
            yield Runtime(version, origin, "spare" if is_left_over else "python")


def is_any_installed(environment: Environment) -> bool:
    """Whether a framework that brings no CUDA libraries of its own may find some."""
    if any(runtime.build is None for runtime in find(environment)):
        return True
    return b"libcudart.so" in _loader_cache()


def _loader_cache() -> bytes:
    path = system_path("/etc/ld.so.cache")
    return read_bytes(path, 16 << 20) if os.path.exists(path) else b""


def find(environment: Environment | None) -> list[Runtime]:
    found = list(_of_python(environment)) if environment else []
    for name, pattern in (("CUDA_VERSION", "^{}"), ("NVIDIA_REQUIRE_CUDA", "cuda>={}")):
        if version := _version(pattern, os.environ.get(name)):
            found.append(Runtime(version, f"the image's {name}", "image"))
    for name in _TOOLKIT_VARIABLES:
        if os.environ.get(name) and (version := _of_toolkit(os.environ[name])):
            found.append(Runtime(version, f"the toolkit in {name}", "toolkit"))
    for directory in library_path():
        if version := _in_directory(directory):
            found.append(Runtime(version, "libcudart on LD_LIBRARY_PATH", "toolkit"))
    if version := _of_toolkit(system_path("/usr/local/cuda")):
        found.append(Runtime(version, "the toolkit in /usr/local/cuda", "spare"))
    return list(dict.fromkeys(found))


def unreadable_toolkits() -> list[str]:
    """The variables that name a toolkit whose version file tells nothing."""
    homes = {name: os.environ.get(name) for name in _TOOLKIT_VARIABLES}
    return [
        name
        for name, home in homes.items()
        if home and os.path.lexists(f"{home}/version.json") and not _of_toolkit(home)
    ]


def forward_compatibility_driver(running: str) -> str | None:
    """The driver that the loader's first libcuda belongs to, if newer than the running one."""
    configured = glob(escape(system_path("/etc/ld.so.conf.d")) + "/*compat*.conf")
    listed = [system_path(line) for path in configured for line in (read_text(path) or "").split()]
    paths = [f"{directory}/libcuda.so.1" for directory in library_path() + listed]
    # A container's runtime may link cuda-compat's library into the system's own folder.
    cached = (each for each in _loader_cache().split(b"\0") if each.endswith(b"/libcuda.so.1"))
    paths += [system_path(os.fsdecode(each)) for each in cached]
    first = next(filter(os.path.exists, paths), None)
    theirs = first and driver_of_library(os.path.realpath(first))
    return theirs if theirs and version_tuple(theirs) > version_tuple(running) else None
