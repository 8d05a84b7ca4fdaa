"""What each framework in an environment was built for, from its files. None is imported."""

import os
import re
import sys
from typing import BinaryIO

from msgspec import Struct

from accmon import log
from accmon.doctor.environments import Environment, Package
from accmon.system.files import read_bytes

_CHUNK_BYTES = 1 << 20
_LONGEST_LIST_BYTES = 1024
_TARGET = r"(?:sm|compute)_[0-9]{2,3}[af]?"
# The plain start makes the search far faster than one for either prefix.
_TARGET_LIST = re.compile(f"sm_[0-9]{{2,3}}[af]?(?: {_TARGET}){{0,63}}(?= ?\\x00)".encode())
_GFX = "gfx[0-9][0-9a-z:+-]{1,40}"
_GFX_LIST = re.compile(f"{_GFX}(?: {_GFX}){{0,63}}(?= ?\\x00)".encode())


class Build(Struct, frozen=True, kw_only=True):
    framework: str
    version: str
    # "cuda", "tpu", "rocm" or "xpu". Empty for a build for the CPU alone, and None where unknown.
    platforms: tuple[str, ...] | None
    # Such as (12, 8), or (12,) where the files give only the major version.
    cuda: tuple[int, ...] = ()
    # Such as ("sm_80", "compute_90") or ("gfx942",). None where the files have no list.
    targets: tuple[str, ...] | None = None
    # Completes "not checked, since ...", where `platforms` or `targets` is unknown.
    unknown_because: str | None = None
    # Completes "torch 2.8 ...", where a part that its CUDA support needs is absent or is wrong.
    defect: str | None = None
    from_conda: bool = False

    @property
    def title(self) -> str:
        return f"{self.framework} {self.version}".strip()

    @property
    def compiles_at_run_time(self) -> bool:
        """Such a framework needs no code for the GPU among its files."""
        return self.framework in ("jax", "cupy")


def read_all(environment: Environment) -> list[Build]:
    """Raises OSError where the environment cannot be listed."""
    packages = environment.packages()
    readers = {"torch": _torch, "jax": _jax, "tensorflow": _tensorflow, "cupy": _cupy}
    builds = []
    for framework, read in readers.items():
        try:
            build = read(environment, packages)
        except OSError as error:
            log.exception(f"reading the files of {framework}", error)
            name = os.path.basename(error.filename or "") or "a file"
            build = _unknown(framework, None, f"its {name} cannot be read ({error.strerror})")
        if build:
            builds.append(build)
    return builds


def companions(environment: Environment, framework: str) -> list[str]:
    """The installed packages that are compiled against it, and break if it is replaced alone."""
    installed = {package.name for package in environment.packages()}
    names = ("torchvision", "torchaudio") if framework == "torch" else ()
    return [name for name in names if name in installed]


def _unknown(framework: str, package: Package | None, reason: str) -> Build:
    version = package.version if package else ""
    return Build(framework=framework, version=version, platforms=None, unknown_because=reason)


def _named(packages: list[Package], pattern: str) -> Package | None:
    return next((each for each in packages if re.fullmatch(pattern, each.name)), None)


def _conda_build(packages: list[Package], name: str) -> str | None:
    return next(
        (each.conda_build for each in packages if each.name == name and each.conda_build), None
    )


def _text(path: str) -> str:
    return read_bytes(path, 1 << 16).decode(errors="replace")


def _numbers(text: str) -> tuple[int, ...]:
    return tuple(int(part) for part in re.findall("[0-9]{1,4}", text)[:2])


def _cuda_of_conda(build: str) -> tuple[int, ...]:
    """cuda129_py312_0 is for CUDA 12.9."""
    match = re.search(r"cuda([0-9]{2})\.?([0-9])", build)
    return (int(match[1]), int(match[2])) if match else ()


def assigned(source: str, name: str) -> str | None:
    """The text that Python source assigns to `name`: "" for None, and None where it does not."""
    pattern = rf"""^{name}[ \t]*(?::[^=\n]*)?=[ \t]*(?:None\b|['"]([^'"\n]{{1,80}})['"])"""
    match = re.search(pattern, source, re.M)
    return (match[1] or "") if match else None


def targets_in(
    library: BinaryIO, pattern: re.Pattern[bytes] = _TARGET_LIST
) -> tuple[str, ...] | None:
    """The one text such as "sm_75 sm_80" in torch's library. A letter may come just before it."""
    lists, unfinished = set(), b""
    while chunk := library.read(_CHUNK_BYTES):
        data = unfinished + chunk
        unfinished = data[-_LONGEST_LIST_BYTES:].rpartition(b"\0")[2]
        lists |= {tuple(match.decode().split()) for match in pattern.findall(data)}
    # A lone name may be part of some message, so it counts only where there is nothing else.
    lists = {each for each in lists if len(each) > 1} or lists
    return lists.pop() if len(lists) == 1 else None


def _torch(environment: Environment, packages: list[Package]) -> Build | None:
    if not environment.holds("torch"):
        return None
    package, folder = _named(packages, "torch|pytorch"), environment.folder_of("torch")
    if folder is None:
        return _unknown("torch", package, "its files are elsewhere, as after an editable install")
    source = _text(f"{folder}/version.py")
    cuda = assigned(source, "cuda")
    if cuda is None or (cuda and not _numbers(cuda)):
        return _unknown("torch", package, "its version.py does not say what it was built for")
    marks = {"cuda": cuda, "rocm": assigned(source, "hip"), "xpu": assigned(source, "xpu")}
    pattern = _TARGET_LIST if cuda else _GFX_LIST if marks["rocm"] else None
    targets, reason = _torch_targets(environment, folder, pattern) if pattern else (None, None)
    return Build(
        framework="torch",
        version=assigned(source, "__version__") or (package.version if package else ""),
        platforms=tuple(platform for platform, mark in marks.items() if mark),
        cuda=_numbers(cuda),
        targets=targets,
        unknown_because=reason,
        from_conda=bool(_conda_build(packages, "pytorch")),
    )


def _torch_targets(
    environment: Environment, folder: str, pattern: re.Pattern[bytes]
) -> tuple[tuple[str, ...] | None, str | None]:
    name = "torch_python.dll" if sys.platform == "win32" else "libtorch_python.so"
    path, in_prefix = f"{folder}/lib/{name}", f"{environment.root}{environment.prefix}/lib/{name}"
    # conda keeps the library in the prefix.
    if not os.path.exists(path) and os.path.exists(in_prefix):
        path = in_prefix
    try:
        with open(path, "rb") as library:
            targets = targets_in(library, pattern)
    except OSError as error:
        log.exception("reading torch's library", error)
        return None, f"its {name} cannot be read ({error.strerror})"
    return targets, None if targets else f"its {name} holds no list of architectures"


def _jax(environment: Environment, packages: list[Package]) -> Build | None:
    if not environment.holds("jax"):
        return None
    if (jaxlib := _named(packages, "jaxlib")) is None:
        return _unknown("jax", _named(packages, "jax"), "no installed jaxlib was found")
    conda = _conda_build(packages, "jaxlib")
    # Old wheels, and conda's, hold CUDA themselves.
    built_in = re.search(r"\+cuda([0-9]{2})", jaxlib.version)
    cuda = (int(built_in[1]),) if built_in else _cuda_of_conda(conda or "")
    defect = None
    if not cuda:
        cuda, defect = _jax_plugin(packages, jaxlib)
    has_libtpu = _named(packages, "libtpu(_nightly)?") or os.path.isfile(
        os.environ.get("TPU_LIBRARY_PATH", "")
    )
    marks = {
        "cuda": cuda,
        "tpu": has_libtpu,
        "rocm": _named(packages, r"jax_rocm\d*_plugin"),
        "xpu": _named(packages, "jax_oneapi_(plugin|pjrt)|intel_extension_for_openxla"),
    }
    return Build(
        framework="jax",
        version=jaxlib.version,
        platforms=tuple(platform for platform, mark in marks.items() if mark),
        cuda=cuda,
        defect=defect,
        from_conda=bool(conda),
    )


def _jax_plugin(packages: list[Package], jaxlib: Package) -> tuple[tuple[int, ...], str | None]:
    """The CUDA version of the best pair of plugin packages, and what is wrong with that pair."""
    pairs: dict[int, dict[str, str]] = {}
    for package in packages:
        if match := re.fullmatch("jax_cuda([0-9]{2})_(plugin|pjrt)", package.name):
            pairs.setdefault(int(match[1]), {})[match[2]] = package.version
    best: tuple[tuple[int, ...], str | None] = (), None
    for major, versions in sorted(pairs.items()):
        if absent := {"plugin", "pjrt"} - versions.keys():
            best = (major,), f"lacks jax-cuda{major}-{absent.pop()}"
        elif others := set(versions.values()) - {jaxlib.version}:
            best = (major,), f"has the CUDA plugin of version {min(others)}, not of its own"
        else:
            return (major,), None
    return best


def _tensorflow(environment: Environment, packages: list[Package]) -> Build | None:
    if not environment.holds("tensorflow"):
        return None
    package = _named(packages, "tensorflow(_cpu|_gpu|_rocm|_aarch64)?|tf_nightly")
    if (folder := environment.folder_of("tensorflow")) is None:
        return _unknown("tensorflow", package, "its files are elsewhere")
    source = _text(f"{folder}/python/platform/build_info.py")

    def value(key: str, pattern: str) -> str:
        match = re.search(rf"""\b{key}['"]?\s*[,:=]\s*{pattern}""", source)
        return match[1] if match else ""

    marks = {each: value(f"is_{each}_build", "(True|False)") for each in ("cuda", "rocm", "tpu")}
    if not marks["cuda"]:
        return _unknown("tensorflow", package, "its build_info.py does not say what it is for")
    targets = tuple(re.findall(_TARGET, value("cuda_compute_capabilities", r"\[([^\]]*)\]")))
    # To tensorflow, compute_90 means PTX as well as machine code.
    targets += tuple(each.replace("compute", "sm") for each in targets if "compute" in each)
    return Build(
        framework="tensorflow",
        version=package.version if package else "",
        platforms=tuple(platform for platform, mark in marks.items() if mark == "True"),
        cuda=_numbers(value("cuda_version", r"""['"]([0-9.]+)['"]""")),
        targets=tuple(dict.fromkeys(targets)) or None,
        unknown_because=None if targets else "its build_info.py holds no list of architectures",
        from_conda=bool(_conda_build(packages, "tensorflow")),
    )


def _cupy(environment: Environment, packages: list[Package]) -> Build | None:
    package, folder = _named(packages, r"cupy(_cuda\w+|_rocm\w+)?"), environment.folder_of("cupy")
    if package is None:
        return _unknown("cupy", None, "it has no metadata") if folder else None
    match = re.match("cupy_cuda(1[0-9])", package.name)
    wheel = f"{folder}/.data/_wheel.json"
    if not match and folder and os.path.exists(wheel):
        match = re.search(r'"cuda"\s*:\s*"([0-9]{2})', _text(wheel))
    conda = _conda_build(packages, "cupy")
    if not match and conda and (pinned := _named(packages, "cuda_version|cudatoolkit")):
        match = re.match("([0-9]{2})", pinned.version)
    if not match and "rocm" not in package.name:
        return _unknown("cupy", package, "its files do not say what it was built for")
    return Build(
        framework="cupy",
        version=package.version,
        platforms=("cuda",) if match else ("rocm",),
        cuda=(int(match[1]),) if match else (),
        from_conda=bool(conda),
    )
