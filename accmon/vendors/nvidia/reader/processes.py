"""The processes that the driver lists on one GPU."""

import time
from collections.abc import Mapping
from functools import partial

from msgspec import Struct

from accmon.model.metrics import Missing
from accmon.model.snapshot import ProcessType
from accmon.vendors.nvidia.reader import buffers
from accmon.vendors.nvidia.reader.buffers import ListedProcess
from accmon.vendors.nvidia.reader.library import Handle, attempt

# The graphics list costs milliseconds, and it and the MPS list are empty on most servers.
_EMPTY_LIST_SECONDS = 4.9
_UNSUPPORTED = Missing("unsupported")


class Holder(Struct):
    """One process, however many of the driver's lists it is in."""

    lists: set[str] = set()
    # By MIG instance, or under None. A pid listed twice for one instance holds that memory once.
    memory: dict[str | None, int | None] = {}

    @property
    def type(self) -> ProcessType:
        if "MPSCompute" in self.lists:
            return "M"
        if "Graphics" in self.lists:
            return "C+G" if "Compute" in self.lists else "G"
        return "C"

    @property
    def memory_bytes(self) -> int | Missing:
        sizes = self.memory.values()
        return _UNSUPPORTED if None in sizes else sum(filter(None, sizes))


class ProcessLists:
    def __init__(self) -> None:
        self.holders: dict[int, Holder] = {}
        # Why the lists are incomplete, if they are.
        self.problem: Missing | None = None
        self._empty_at: dict[tuple[str | None, str], float] = {}
        self._has_worked: set[tuple[str | None, str]] = set()
        self._skipped: list[tuple[str | None, Handle, str]] = []

    def read(self, targets: Mapping[str | None, Handle]) -> None:
        """`targets` are the MIG instances by id, or else the GPU itself under None."""
        self.holders, self.problem, self._skipped = {}, None, []
        now = time.monotonic()
        for instance, handle in targets.items():
            self._add(instance, handle, "Compute")
            for kind in ("Graphics", "MPSCompute"):
                if (
                    now - self._empty_at.get((instance, kind), -_EMPTY_LIST_SECONDS)
                    < _EMPTY_LIST_SECONDS
                ):
                    self._skipped.append((instance, handle, kind))
                else:
                    self._add(instance, handle, kind)

    def read_skipped(self) -> None:
        """For when something suggests that a list that was empty is so no longer."""
        while self._skipped:
            self._add(*self._skipped.pop())

    def _add(self, instance: str | None, handle: Handle, kind: str) -> None:
        key, handle = (instance, kind), handle.for_reading("its processes")
        rows: list[ListedProcess] | Missing = attempt(
            partial(buffers.running_processes, handle, kind)
        )
        if isinstance(rows, Missing):
            # A driver that has never had such a list has no such process.
            if kind == "Compute" or rows != _UNSUPPORTED or key in self._has_worked:
                self.problem = rows
                self._empty_at.pop(key, None)
                return
            rows = []
        else:
            self._has_worked.add(key)
        if rows:
            self._empty_at.pop(key, None)
        else:
            self._empty_at[key] = time.monotonic()
        for row in rows:
            holder = self.holders.setdefault(row.pid, Holder())
            holder.lists.add(kind)
            sizes = [n for n in (holder.memory.get(instance), row.memory_bytes) if n is not None]
            holder.memory[instance] = max(sizes, default=None)
