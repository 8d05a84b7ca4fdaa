"""The processes that the driver lists on one GPU."""

import time
from collections.abc import Mapping
from functools import partial

from msgspec import Struct

from accmon.model.metrics import UNSUPPORTED, Missing
from accmon.model.snapshot import ProcessType
from accmon.vendors.nvidia.reader import buffers
from accmon.vendors.nvidia.reader.library import Handle, attempt

# The graphics list costs milliseconds, and it and the MPS list are empty on most servers.
_EMPTY_LIST_SECONDS = 4.9
_TYPES: dict[str, ProcessType] = {"Compute": "C", "Graphics": "G", "MPSCompute": "M"}


class Holder(Struct):
    """One process, however many of the driver's lists it is in."""

    type: ProcessType
    # By MIG instance, or under None. A pid listed twice for one instance holds that memory once.
    memory: dict[str | None, int | None]
    # The sum of those.
    memory_bytes: int | None

    def merge(self, type: ProcessType, instance: str | None, size: int | None) -> None:
        if type != self.type:
            self.type = "M" if "M" in (type, self.type) else "C+G"
        sizes = [each for each in (self.memory.get(instance), size) if each is not None]
        self.memory[instance] = max(sizes, default=None)
        is_known = None not in self.memory.values()
        self.memory_bytes = sum(filter(None, self.memory.values())) if is_known else None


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
        rows = attempt(partial(buffers.running_processes, handle, kind))
        if not isinstance(rows, list):
            # A driver that has never had such a list has no such process.
            if kind == "Compute" or rows != UNSUPPORTED or key in self._has_worked:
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
        for pid, size in rows:
            if holder := self.holders.get(pid):
                holder.merge(_TYPES[kind], instance, size)
            else:
                self.holders[pid] = Holder(_TYPES[kind], {instance: size}, size)
