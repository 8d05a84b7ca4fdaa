"""Which processes belong to a job, and each one's fixed facts. Any may end meanwhile."""

import os
import re
import time
from collections.abc import Collection, Iterator

from msgspec import Struct

from accmon import system

# The one that counts across hosts comes first.
_RANK_VARIABLES = ("RANK", "OMPI_COMM_WORLD_RANK", "PMI_RANK", "LOCAL_RANK")
_PYTHON = re.compile(r"/(lib)?python[0-9.]*[a-z]?(\.so[0-9.]*)?( \(deleted\))?$")
_MIXED_PRECISION = re.compile(r"/(libtorch[^/]*|libtensorflow[^/]*|jaxlib/.*)\.so")


class ProcessInfo(Struct, frozen=True):
    """None is unknown, as for another user's process."""

    rank: int | None = None
    folder: str | None = None
    # What to put before its paths, where it sees other files than we do.
    root: str = ""
    # Seconds since 1970.
    started: float | None = None
    is_python: bool | None = None
    has_mixed_precision: bool | None = None


class ProcessTree:
    """The host's processes by their parents. A refresh looks only at those that are new."""

    def __init__(self) -> None:
        self._parents: dict[int, int] = {}
        self.refresh()

    def refresh(self) -> None:
        known = self._parents
        self._parents = {pid: known.get(pid) or _parent_of(pid) for pid in system.all_pids()}

    def parent_of(self, pid: int) -> int:
        """0 or less where it is unknown."""
        return self._parents.get(pid, 0)

    def ancestors(self, pid: int) -> Iterator[int]:
        """The nearest first."""
        seen = {pid, 0, -1}
        # Windows keeps the pid of a parent that has ended, so a process can seem its own ancestor.
        while (pid := self.parent_of(pid)) not in seen:
            seen.add(pid)
            yield pid

    def family(self, roots: Collection[int]) -> list[int]:
        """The roots and their descendants."""
        children: dict[int, list[int]] = {}
        for pid, parent in self._parents.items():
            if pid not in roots:
                children.setdefault(parent, []).append(pid)
        found = [pid for pid in roots if pid in self._parents]
        for pid in found:
            found += children.pop(pid, ())
        return found

    def roots_of(self, pids: Collection[int], leader: int | None) -> list[int]:
        """The fewest processes that have all of `pids` below them, and little else.

        A launcher is one, so that a rank which has not opened its device is found too.
        """
        tops = {pid for pid in pids if not any(each in pids for each in self.ancestors(pid))}
        parents = set(map(self.parent_of, tops))
        is_launcher = len(parents) == 1 and (len(tops) > 1 or leader in parents)
        return sorted(parents if is_launcher and min(parents) > 1 else tops)


def _parent_of(pid: int) -> int:
    """-1 where it is hidden or has none, so that it is not asked again."""
    stat = system.stat(pid)
    return (stat and stat.parent) or -1


def info_of(pid: int) -> ProcessInfo:
    """Read them from the system. This blocks while the process's memory map is locked."""
    variables = system.environment(pid, _RANK_VARIABLES) or {}
    ranks = (variables.get(name, "") for name in _RANK_VARIABLES)
    try:
        files = system.mapped_files(pid)
    except OSError:
        # Only Linux tells, and only to the owner.
        files = []
    stat = system.stat(pid)
    return ProcessInfo(
        rank=next((int(each) for each in ranks if re.fullmatch("[0-9]{1,9}", each)), None),
        folder=system.working_folder(pid),
        root="" if system.shares_namespace(pid, "mnt") else system.root_of(pid),
        started=time.time() - system.uptime() + stat.started_after_boot if stat else None,
        is_python=any(map(_PYTHON.search, files)) if files else None,
        has_mixed_precision=any(map(_MIXED_PRECISION.search, files)) if files else None,
    )


def path_of(file: str, info: ProcessInfo) -> str:
    """As the process would open it. Python before 3.9 keeps a script's path as it was typed."""
    return os.path.join(info.folder, file) if info.folder and file[:1] != "<" else file
