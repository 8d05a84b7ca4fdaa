"""The processes on one GPU, and each one's share of it."""

import time
from typing import Any

import pynvml as nvml

from accmon.collect.backend import Client
from accmon.collect.nvidia import library
from accmon.collect.nvidia.library import Handle
from accmon.collect.nvidia.namespaces import PidCheck, process_of_thread
from accmon.collect.nvidia.rates import Window
from accmon.model.snapshot import Instance
from accmon.system import machine

_LISTS = {"Compute": "C", "Graphics": "G", "MPSCompute": "M"}
# The graphics list costs milliseconds and is empty on most servers.
_EMPTY_LIST_SECONDS = 2.0


class _Entry:
    def __init__(self) -> None:
        self.types: set[str] = set()
        # By MIG instance. A pid listed twice for one instance holds that memory once.
        self.memory: dict[str | None, int | None] = {}

    @property
    def type(self) -> str:
        return "M" if "M" in self.types else "+".join(sorted(self.types))


class ClientReader:
    def __init__(self, device_id: str) -> None:
        self._device_id = device_id
        self._pids = PidCheck()
        self._window = Window()
        self._ask_again_at: dict[str, float] = {}
        self._listed: set[int] = set()
        self._first = True
        self._samples_supported = True
        self._has_sampled = False
        self._memory_used: int | None = None

    def read(
        self, handle: Handle, instances: list[tuple[Handle, Instance]], values: dict[str, Any]
    ) -> tuple[list[Client], str | None]:
        """The clients, and the reason why the list is incomplete, if it is."""
        if values.get("memory_used_bytes") != self._memory_used or instances:
            self._memory_used = values.get("memory_used_bytes")
            self._ask_again_at.clear()
        entries: dict[int, _Entry] = {}
        # Under MIG the parent's list needs privilege, and each instance's does not.
        targets: dict[str | None, Handle] = {mig.id: each for each, mig in instances}
        targets = targets or {None: handle}
        problems = [self._list(target, instance, entries) for instance, target in targets.items()]
        shares = self._shares(handle, set(entries), bool(values.get("utilization_percent")))
        confirmed = self._pids.confirmed(set(entries))
        clients = [
            self._client(pid, entry, shares(pid), pid in confirmed)
            for pid, entry in entries.items()
        ]
        return clients, next(filter(None, problems), None)

    def _list(self, handle: Handle, instance: str | None, into: dict[int, _Entry]) -> str | None:
        problem, now = None, time.monotonic()
        for kind, letter in _LISTS.items():
            if instance is None and now < self._ask_again_at.get(kind, 0):
                continue
            try:
                rows = library.running_processes(handle, kind)
            except nvml.NVMLError as error:
                if error.value == library.GPU_IS_LOST:
                    raise
                if letter == "C" or error.value not in library.UNSUPPORTED:
                    problem = library.reason_for(error.value)
                    continue
                rows = []
            if not rows and letter != "C":
                self._ask_again_at[kind] = now + _EMPTY_LIST_SECONDS
            for pid, memory in rows:
                entry = into.get(pid) or into.setdefault(pid, _Entry())
                entry.types.add(letter)
                if memory == library.NO_VALUE:
                    entry.memory.setdefault(instance, None)
                else:
                    entry.memory[instance] = max(memory, entry.memory.get(instance) or 0)
        return problem

    def _shares(self, handle: Handle, pids: set[int], busy: bool) -> Any:
        """A function from a pid to its (share, peak), or to the reason why that is unknown."""
        since, first = self._window.advance(), self._first
        listed_before, self._listed, self._first = self._listed, pids, False
        if not pids or not self._samples_supported:
            return lambda pid: "unsupported"
        try:
            window, strays = _by_pid(library.process_samples(handle, since), pids)
            latest = window
            if first and window:
                latest, _ = _by_pid(library.process_samples(handle, time.time() - 1), pids)
        except nvml.NVMLError as error:
            self._samples_supported = error.value not in library.UNSUPPORTED
            reason = library.reason_for(error.value)
            return lambda pid: reason
        self._has_sampled = self._has_sampled or bool(window)
        # The driver omits idle processes, so absence means 0 only where sampling is seen to work.
        absent: Any = (0, 0)
        if strays - listed_before and not machine.sees_host_pids():
            absent = "other_namespace"
        elif busy and not self._has_sampled:
            absent = "no_samples"

        def share(pid: int) -> Any:
            if pid not in window:
                return absent
            recent = latest.get(pid, [0])
            return round(sum(recent) / len(recent), 1), max(window[pid] + recent)

        return share

    def _client(self, pid: int, entry: _Entry, share: Any, confirmed: bool) -> Client:
        values: dict[str, Any] = {"device": self._device_id, "type": entry.type}
        values["instance"] = next(iter(entry.memory))
        missing = {}
        if None in entry.memory.values():
            missing["device_memory_bytes"] = "unsupported"
        else:
            values["device_memory_bytes"] = sum(filter(None, entry.memory.values()))
        # The work of an MPS client is booked to the MPS server.
        if share == (0, 0) and "M" in entry.types:
            share = "no_samples"
        if isinstance(share, str):
            missing["utilization_percent"] = missing["utilization_peak_percent"] = share
        else:
            values["utilization_percent"], values["utilization_peak_percent"] = share
        return Client(pid, values, missing, confirmed)


def _by_pid(
    samples: list[tuple[int, int]], pids: set[int]
) -> tuple[dict[int, list[int]], set[int]]:
    """Samples by listed pid, and the sampled pids that are not listed."""
    grouped: dict[int, list[int]] = {}
    strays = set()
    for pid, percent in samples:
        # Some drivers name the thread that submitted the work.
        owner = pid if pid in pids else process_of_thread(pid)
        if owner is not None and owner in pids:
            grouped.setdefault(owner, []).append(percent)
        else:
            strays.add(pid)
    return grouped, strays
