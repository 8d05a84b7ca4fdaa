"""Which of NVIDIA's libraries a process has really loaded, and from where."""

import os
import re
from glob import escape, glob

from msgspec import Struct

from accmon import system
from accmon.doctor import environments
from accmon.doctor.results import Fix, Result
from accmon.model.snapshot import Snapshot
from accmon.system.files import list_directory, read_text
from accmon.vendors.nvidia.checks.releases import library_path

# By file name: its title, and its package among NVIDIA's wheels.
_FAMILIES = {
    "libcuda": ("CUDA driver", ""),
    "libcudart": ("CUDA runtime", "cuda_runtime"),
    "libcudnn": ("cuDNN", "cudnn"),
    "libcublas": ("cuBLAS", "cublas"),
    "libnccl": ("NCCL", "nccl"),
}
# Such as libcudnn_ops.so.9.1.0, libcublasLt.so.12 and the libcudart-1a2b3c4d.so.11.0 of a wheel.
_LIBRARY = re.compile(
    rf"({'|'.join(_FAMILIES)})(?:Lt|_\w+)?(?:-[0-9a-f]{{8}})?\.so\.?([\d.]*)( \(deleted\))?"
)


class _LoadedLibrary(Struct, frozen=True):
    family: str
    path: str
    # As in its file name, which may give only the major version, or none.
    named_version: str
    version: str

    @property
    def title(self) -> str:
        return f"{_FAMILIES[self.family][0]} {self.version or 'of unknown version'}"


def check(snapshot: Snapshot, pid: int) -> Result:
    try:
        mapped, root = system.mapped_files(pid), system.root_of(pid)
    except PermissionError:
        summary = f"Process {pid} is another user's, so its libraries are unknown."
        return Result("skip", summary, "Run accmon as that user.")
    # cuDNN and cuBLAS come in several files; one from each folder stands for them all.
    loaded: dict[tuple[str, str], _LoadedLibrary] = {}
    for library in filter(None, (_library(root, path) for path in sorted(mapped, key=len))):
        loaded.setdefault((library.family, os.path.dirname(library.path)), library)
    if not loaded:
        return Result(
            "note", f"Process {pid} has loaded no CUDA, cuDNN, cuBLAS or NCCL library yet."
        )
    variables, places = system.starting_variables(pid, ["LD_LIBRARY_PATH"]), _own_places(pid)
    lines, clashes, folders = [f"Process {pid} has loaded:"], [], []
    for library in sorted(loaded.values(), key=lambda each: list(_FAMILIES).index(each.family)):
        may_be_forced, culprit = False, "LD_LIBRARY_PATH"
        if any(library.path.startswith(f"{os.path.realpath(place)}/") for place in places):
            origin = "its Python environment"
        elif variables is None:
            origin, may_be_forced = "outside its Python environment", True
            culprit = "Something, perhaps LD_LIBRARY_PATH,"
        elif _on_library_path(root, library, library_path(variables.get("LD_LIBRARY_PATH", ""))):
            origin, may_be_forced = "LD_LIBRARY_PATH", True
        else:
            origin = "the system"
        lines.append(f"{library.title} from {origin}: {library.path}")
        if (
            may_be_forced
            and library.family != "libcuda"
            and (own := _own_copy(root, places, library))
        ):
            clashes.append(
                f"{culprit} put {library.title} ahead of the environment's own {own.title}."
            )
            folders.append(os.path.dirname(library.path))
    if not clashes:
        return Result("pass", "\n".join(lines))
    clashes.append("That causes version warnings, missing symbols and crashes.")
    take_off = f"Take {' and '.join(dict.fromkeys(folders))} off LD_LIBRARY_PATH for this job"
    fix = Fix(f"{take_off}.", in_slurm_job=f"{take_off}: unload the module that adds it.")
    return Result("warn", "\n".join([*lines, " ".join(clashes)]), fix)


def _library(root: str, path: str) -> _LoadedLibrary | None:
    """`root` is the process's own file system, which may be a container's."""
    if not (match := _LIBRARY.fullmatch(os.path.basename(path))):
        return None
    family, version, is_replaced = match.groups()
    exact = None if is_replaced else _version_of_wheel(root, path, family, version)
    return _LoadedLibrary(family, path, version, exact or version)


def _version_of_wheel(root: str, path: str, family: str, named_version: str) -> str | None:
    """The wheels for CUDA 12 and 13 can be installed at once, so ask which one has the file."""
    start, found, rest = path.partition("-packages/nvidia/")
    if not found:
        return None
    folder, pattern = (
        f"{root}{start}-packages",
        rf"nvidia_{_FAMILIES[family][1]}(?:_cu\d+)?-([\d.]+)\.dist-info",
    )
    sizes: dict[str, str | None] = {}
    for match in filter(None, (re.fullmatch(pattern, name) for name in list_directory(folder))):
        record = read_text(f"{folder}/{match[0]}/RECORD", 1 << 22)
        if row := re.search(rf"^nvidia/{re.escape(rest)},[^,]*,(\d*)", record or "", re.M):
            sizes[match[1]] = row[1]
        elif record is None and _major(match[1]) == _major(named_version):
            sizes[match[1]] = None
    if len(sizes) > 1:
        # NCCL's two builds have one path, and the later install overwrites the earlier.
        size = str(os.path.getsize(root + path))
        sizes = {version: each for version, each in sizes.items() if each == size} or sizes
    return " or ".join(sizes) or None


def _own_places(pid: int) -> list[str]:
    """The folders in which the process's Python environment keeps libraries, by its own paths."""
    if (environment := environments.of_process(pid)) is None:
        return []
    places = [folder.removeprefix(environment.root) for folder in environment.folders]
    is_system = environment.prefix in ("/usr", "/usr/local")
    return places if is_system else [*places, f"{environment.prefix}/lib"]


def _own_copy(root: str, places: list[str], library: _LoadedLibrary) -> _LoadedLibrary | None:
    """Only a copy of the same major version could have been loaded in its place."""
    name = f"{library.family}.so.{_major(library.named_version)}".rstrip(".")
    for place in places:
        for folder in ("nvidia/*/lib/", "torch/lib/", ""):
            if paths := glob(f"{escape(root + place)}/{folder}{name}*"):
                return _library(root, max(paths, key=len).removeprefix(root))
    return None


def _on_library_path(root: str, library: _LoadedLibrary, directories: list[str]) -> bool:
    for directory in directories:
        # The map names the real file, and the path may lead to it through links.
        for candidate in glob(f"{escape(root + directory)}/{library.family}*.so*"):
            if os.path.realpath(candidate.removeprefix(root)) == library.path:
                return True
    return os.path.dirname(library.path) in (each.rstrip("/") for each in directories)


def _major(version: str) -> str:
    return version.partition(".")[0]
