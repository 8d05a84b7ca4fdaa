"""Finds the Python environment that the user's job runs in. Nothing in it is imported or run."""

import os
import re
import shlex
import shutil
import sys
from collections.abc import Iterable, Iterator
from glob import escape, glob

from msgspec import Struct

from accmon import system
from accmon.doctor.results import CheckRequest
from accmon.system.files import read_text, system_path

FRAMEWORKS = ("torch", "jax", "tensorflow", "cupy")

_DISTRIBUTION = re.compile(r"(\w[\w.]*)-([0-9][^-]*)(?:-py.*)?\.(?:dist|egg)-info")
_CONDA_PACKAGE = re.compile(r"(.+)-([^-]+)-([^-]+)\.json")
# What follows the prefix in a folder such as PREFIX/lib/python3.12/site-packages.
_BELOW_PREFIX = re.compile("/lib(64)?/python3[^/]*/[^/]*$")


class Package(Struct, frozen=True):
    # In lower case, with underscores.
    name: str
    version: str
    # Its dist-info, or its file in conda-meta.
    path: str
    # conda's build string, such as cuda129_py312_0.
    conda_build: str | None = None


class Environment(Struct, frozen=True):
    prefix: str
    # Why this is the one, as in "the active environment".
    origin: str
    # Where it imports from, in that order, as we reach them.
    folders: tuple[str, ...]
    # Comes before its paths where it is another process's, which may be in a container.
    root: str = ""

    @property
    def title(self) -> str:
        return f"{self.prefix} ({self.origin})"

    def packages(self) -> list[Package]:
        """Raises OSError."""
        found = [
            Package(_normal(match[1]), match[2], f"{folder}/{name}")
            for folder in self.folders
            for name in _names_in(folder)
            if (match := _DISTRIBUTION.fullmatch(name))
        ]
        conda = f"{self.root}{self.prefix}/conda-meta"
        return found + [
            Package(_normal(match[1]), match[2], f"{conda}/{name}", match[3])
            for name in _names_in(conda)
            if (match := _CONDA_PACKAGE.fullmatch(name))
        ]

    def folder_of(self, module: str) -> str | None:
        paths = (f"{folder}/{module}" for folder in self.folders)
        return next((path for path in paths if os.path.isdir(path)), None)

    def holds(self, framework: str) -> bool:
        return any(
            name in (framework, f"{framework}.egg-link") or name.startswith(f"{framework}-")
            for folder in self.folders
            for name in _names_in(folder)
        )

    @property
    def holds_a_framework(self) -> bool:
        return any(map(self.holds, FRAMEWORKS))

    @property
    def is_uv(self) -> bool:
        return bool(re.search("^uv *=", _configuration(self.root + self.prefix), re.M))

    @property
    def python(self) -> str:
        """As a word for a shell."""
        return _command_line([python_in(self.prefix, "3")])

    def install_command(self, *arguments: str) -> str:
        """An environment that uv made has no pip."""
        pip = f"uv pip install --python {self.python}"
        return (
            f"{pip if self.is_uv else f'{self.python} -m pip install'} {_command_line(arguments)}"
        )

    def conda_command(self, *packages: str) -> str:
        return _command_line(
            ["conda", "install", "-p", self.prefix, "-c", "conda-forge", *packages]
        )


def find(request: CheckRequest) -> Environment | None:
    """The one that was named, or else the likeliest that holds a framework. Raises OSError."""
    if request.python:
        return _own(_prefix_of(request.python), "named by --python")
    for pid in request.pids:
        if system.stat(pid) and (environment := of_process(pid)):
            return environment
    likely = list(_likely())
    equipped = (each for each in likely if each.holds_a_framework)
    return next(equipped, likely[0] if likely else None)


def of_process(pid: int) -> Environment | None:
    """None for a process that shows no sign of Python. Raises OSError."""
    if not system.IS_LINUX:
        python = next(iter(system.arguments(pid) or ()), "")
        is_python = os.path.isabs(python) and os.path.basename(python).startswith("python")
        return _own(_prefix_of(python), f"the environment of process {pid}") if is_python else None
    root = system.root_of(pid)
    matches = (
        re.match(".*?/(?:site|dist)-packages(?=/)", each) for each in system.mapped_files(pid)
    )
    in_use = list(dict.fromkeys(match[0] for match in matches if match))
    variables = system.starting_variables(pid, ("VIRTUAL_ENV", "CONDA_PREFIX", "HOME")) or {}
    program = next(iter(system.arguments(pid) or ()), "")
    program_path = os.path.normpath(os.path.join(system.working_folder(pid) or "/", program))
    # The interpreter that runs decides, whichever environment its shell had active.
    candidates = [os.path.dirname(os.path.dirname(program_path))] if "/" in program else []
    candidates += [_BELOW_PREFIX.sub("", folder) for folder in in_use]
    candidates += [variables.get("VIRTUAL_ENV", ""), variables.get("CONDA_PREFIX", "")]
    marks = "pyvenv.cfg", "conda-meta"
    for prefix in filter(None, candidates):
        if any(os.path.exists(f"{root}{prefix}/{mark}") for mark in marks):
            folders = _folders(prefix, root, variables.get("HOME", ""))
            break
    else:
        if not in_use:
            return None
        prefix, folders = _BELOW_PREFIX.sub("", in_use[0]), []
    everything = dict.fromkeys([*(root + folder for folder in in_use), *folders])
    return Environment(prefix, f"the environment of process {pid}", tuple(everything), root)


def python_in(prefix: str, version: str = "") -> str:
    if sys.platform == "win32":
        is_venv = os.path.exists(f"{prefix}/pyvenv.cfg")
        return os.path.join(prefix, "Scripts" if is_venv else "", "python.exe")
    return f"{prefix}/bin/python{version}"


def _likely() -> Iterator[Environment]:
    venv = os.environ.get("VIRTUAL_ENV")
    active = venv or os.environ.get("CONDA_PREFIX")
    # conda activates its base in every shell, so that is no choice of the user's.
    is_chosen = venv or os.environ.get("CONDA_DEFAULT_ENV") != "base"
    if active and is_chosen:
        yield _own(active, "the active environment")
    if project := _project_venv():
        environment = _own(project, "the project's environment")
        # In accmon's own checkout, that is accmon's.
        if not os.path.samefile(project, sys.prefix) or environment.holds_a_framework:
            yield environment
    if active and not is_chosen:
        yield _own(active, "the active environment")
    if not active and (python := shutil.which("python") or shutil.which("python3")):
        yield _own(_prefix_of(python), "the Python on PATH")


def _project_venv() -> str | None:
    """`uv run` uses it, although the shell may never have activated it."""
    folder, name = os.getcwd(), os.environ.get("UV_PROJECT_ENVIRONMENT") or ".venv"
    while not os.path.exists(os.path.join(folder, name, "pyvenv.cfg")):
        if folder == os.path.dirname(folder) or os.path.exists(f"{folder}/pyproject.toml"):
            return None
        folder = os.path.dirname(folder)
    return os.path.join(folder, name)


def _own(prefix: str, origin: str) -> Environment:
    extra = [each for each in os.environ.get("PYTHONPATH", "").split(os.pathsep)[:64] if each]
    home = "" if os.environ.get("PYTHONNOUSERSITE") else os.path.expanduser("~")
    return Environment(prefix, origin, (*extra, *_folders(prefix, "", home)))


def _prefix_of(python: str) -> str:
    """A venv's interpreter is a link to its base, so that link must not be followed."""
    prefix = os.path.dirname(os.path.dirname(os.path.abspath(python)))
    if os.path.exists(f"{prefix}/pyvenv.cfg"):
        return prefix
    return _prefix_above(os.path.dirname(os.path.realpath(python)))


def _prefix_above(folder: str) -> str:
    """From the folder of an interpreter that is no venv's."""
    return folder if sys.platform == "win32" else os.path.dirname(folder)


def _folders(prefix: str, root: str, home: str) -> list[str]:
    configuration = _configuration(root + prefix)
    if os.path.exists(f"{root}{prefix}/pyvenv.cfg"):
        own = _site_packages(root + prefix)
        base = re.search("^home *= *(.+)", configuration, re.M)
        if not base or not re.search("^include-system-site-packages *= *true", configuration, re.M):
            return own
        return own + _base_folders(_prefix_above(base[1].strip()), root, home)
    return _base_folders(prefix, root, home)


def _base_folders(prefix: str, root: str, home: str) -> list[str]:
    """Outside a venv, what `pip install --user` installed comes first, under conda too."""
    if sys.platform == "win32":
        # The version is in the name of a file such as python312.dll.
        versions = (
            re.findall(r"\bpython(3[0-9]+)\.dll", " ".join(_names_in(prefix))) if home else []
        )
        user = [
            os.path.expandvars(rf"%APPDATA%\Python\Python{each}\site-packages") for each in versions
        ]
        return user + _site_packages(prefix)
    version = os.path.basename(os.path.realpath(f"{root}{prefix}/bin/python3"))
    user = _site_packages(f"{root}{home}/.local", escape(version)) if home else []
    if prefix != "/usr":
        return user + _site_packages(root + prefix)
    usr = f"{root}/usr" if root else system_path("/usr")
    return user + _site_packages(f"{usr}/local", escape(version)) + _site_packages(usr)


def _site_packages(prefix: str, version: str = "python3*") -> list[str]:
    if sys.platform == "win32":
        return [os.path.join(prefix, "Lib", "site-packages")]
    libraries = (f"{prefix}/{name}" for name in ("lib", "lib64") if name in _names_in(prefix))
    return [
        path
        for library in libraries
        # glob would take a folder that cannot be read for an empty one.
        if _names_in(library)
        for path in sorted(glob(f"{escape(library)}/{version}/*-packages"))
    ]


def _configuration(prefix: str) -> str:
    return read_text(f"{prefix}/pyvenv.cfg") or ""


def _names_in(folder: str) -> list[str]:
    """Python itself passes over a folder that is absent. Raises OSError for any other failure."""
    try:
        return sorted(os.listdir(folder))
    except (FileNotFoundError, NotADirectoryError):
        return []


def _normal(name: str) -> str:
    return re.sub("[-.]", "_", name.lower())


def _command_line(words: Iterable[str]) -> str:
    if sys.platform == "win32":
        return " ".join(
            word if re.fullmatch(r"[\w.:\\/-]+", word) else f'"{word}"' for word in words
        )
    return shlex.join(words)
