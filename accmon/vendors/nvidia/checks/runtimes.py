"""Finds the CUDA runtimes that a job started from here could load. Nothing is imported or run."""

import os
import re
import shutil
import sys
from collections.abc import Iterator
from glob import escape, glob
from typing import Literal, NamedTuple

from accmon.system.files import list_directory, read_text, system_path

_VERSION = r"([0-9]{1,2})\.([0-9]{1,2})"


class Runtime(NamedTuple):
    version: tuple[int, int]
    origin: str
    # "spare" is a toolkit that is installed, and that nothing points to.
    role: Literal["image", "toolkit", "python", "spare"]


def _version(pattern: str, text: str | None) -> tuple[int, int] | None:
    match = re.search(pattern.replace("{}", _VERSION), text or "")
    return (int(match[1]), int(match[2])) if match else None


def library_path(value: str | None = None) -> list[str]:
    text = os.environ.get("LD_LIBRARY_PATH", "") if value is None else value
    return [directory for directory in text.split(":")[:64] if directory]


def site_packages(prefix: str) -> list[str]:
    return sorted(glob(f"{escape(prefix)}/lib/python3*/*-packages"))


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


def _python_prefix() -> str:
    """The environment that `python` would run in, which need not be accmon's own."""
    active = os.environ.get("VIRTUAL_ENV") or os.environ.get("CONDA_PREFIX")
    python = shutil.which("python") or shutil.which("python3")
    return active or (os.path.dirname(os.path.dirname(python)) if python else sys.prefix)


def _of_python() -> Iterator[Runtime]:
    prefix = _python_prefix()
    places = [*library_path(os.environ.get("PYTHONPATH", "")), *site_packages(prefix)]
    if not os.path.exists(f"{prefix}/pyvenv.cfg"):
        places += site_packages(os.path.expanduser("~/.local"))
        places += site_packages(system_path("/usr/local")) if prefix == "/usr" else []
    for place in [*places, f"{prefix}/conda-meta"]:
        if version := _version(r"cuda\b[^=\n]*= *['\"]{}", read_text(f"{place}/torch/version.py")):
            yield Runtime(version, "the torch wheel", "python")
        for name in list_directory(place):
            pattern = r"^(?:nvidia_cuda_runtime(?:_cu\d+)?|cuda-cudart|cudatoolkit)-{}"
            if version := _version(pattern, name) if name.endswith(("-info", ".json")) else None:
                kind = "conda package" if name.endswith(".json") else "wheel"
                package = re.split(r"-\d", name)[0].replace("_", "-")
                yield Runtime(version, f"the {package} {kind}", "python")
            elif match := re.match(r"(cupy_cuda|jax_cuda)(\d\d)(?:x|_plugin)-.*-info$", name):
                yield Runtime((int(match[2]), 0), f"the {match[1]}{match[2]} wheel", "python")


def find() -> list[Runtime]:
    found = list(_of_python())
    for name, pattern in (("CUDA_VERSION", "^{}"), ("NVIDIA_REQUIRE_CUDA", "cuda>={}")):
        if version := _version(pattern, os.environ.get(name)):
            found.append(Runtime(version, f"the image's {name}", "image"))
    for name in ("CUDA_HOME", "CUDA_PATH"):
        if os.environ.get(name) and (version := _of_toolkit(os.environ[name])):
            found.append(Runtime(version, f"the toolkit in {name}", "toolkit"))
    for directory in library_path():
        if version := _in_directory(directory):
            found.append(Runtime(version, "libcudart on LD_LIBRARY_PATH", "toolkit"))
    if version := _of_toolkit(system_path("/usr/local/cuda")):
        found.append(Runtime(version, "the toolkit in /usr/local/cuda", "spare"))
    return list(dict.fromkeys(found))


def forward_compatibility_driver() -> str | None:
    """The version of a cuda-compat libcuda that the loader would take before the host's."""
    configured = glob(escape(system_path("/etc/ld.so.conf.d")) + "/*compat*.conf")
    listed = [system_path(line) for path in configured for line in (read_text(path) or "").split()]
    for directory in library_path() + listed:
        for name in list_directory(directory) if "compat" in directory else ():
            if match := re.fullmatch(r"libcuda\.so\.(\d{3}\.[\d.]+)", name):
                return match[1]
    return None
