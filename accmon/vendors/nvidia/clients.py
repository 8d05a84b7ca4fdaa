"""The processes on one GPU, and each one's share of it."""

import time
from typing import Any

import pynvml as nvml

from accmon import system
from accmon.model.snapshot import Instance
from accmon.vendors.backend import Client
from accmon.vendors.nvidia import library
from accmon.vendors.nvidia.library import Handle
from accmon.vendors.nvidia.namespaces import PidCheck, process_of_thread
from accmon.vendors.nvidia.rates import Window

_LISTS = {"Compute": "C", "Graphics": "G", "MPSCompute": "M"}
# The graphics list costs milliseconds and is empty on most servers.
_EMPTY_LIST_SECONDS = 2.0


# For each list that the driver keeps: the MIG instance, the type's letter, and (pid, memory) rows.
Lists = list[tuple[str | None, str, list[tuple[int, int]]]]


class ClientReader:
    def __init__(self, device_id: str) -> None:
        self._device_id = device_id
        self._pids = PidCheck()
        self._window = Window()
        self._ask_again_at: dict[tuple[str | None, str], float] = {}
        self._listed: set[int] = set()
        self._first = True
        self._samples_supported = True
        self._has_sampled = False
        self._memory_used: int | None = None
        self._lists: Lists = []
        self._holders: dict[int, Client] = {}

    def read(
        self, handle: Handle, instances: list[tuple[Handle, Instance]], values: dict[str, Any]
    ) -> tuple[list[Client], str | None]:
        """The clients, and the reason why the list is incomplete, if it is."""
        if values.get("memory_used_bytes") != self._memory_used:
            self._memory_used = values.get("memory_used_bytes")
            self._ask_again_at.clear()
        # Under MIG the parent's list needs privilege, and each instance's does not.
        targets: dict[str | None, Handle] = {mig.id: each for each, mig in instances}
        lists: Lists = []
        problem = None
        for instance, target in (targets or {None: handle}).items():
            problem = self._list(target, instance, lists) or problem
        if lists != self._lists:
            self._lists, self._holders = lists, _holders(self._device_id, lists)
        pids = set(self._holders)
        shares = self._shares(handle, pids, bool(values.get("utilization_percent")))
        confirmed = self._pids.confirmed(pids)
        holders = self._holders.items()
        return [_with_share(each, shares(pid), pid in confirmed) for pid, each in holders], problem

    def _list(self, handle: Handle, instance: str | None, into: Lists) -> str | None:
        problem, now = None, time.monotonic()
        for kind, letter in _LISTS.items():
            if now < self._ask_again_at.get((instance, kind), 0):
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
            if rows:
                into.append((instance, letter, rows))
            elif letter != "C":
                self._ask_again_at[instance, kind] = now + _EMPTY_LIST_SECONDS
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
        if strays - listed_before and not system.sees_host_pids():
            absent = "other_namespace"
        elif busy and not self._has_sampled:
            absent = "no_samples"

        def share(pid: int) -> Any:
            if pid not in window:
                return absent
            recent = latest.get(pid, [0])
            mean = recent[0] if len(recent) == 1 else round(sum(recent) / len(recent), 1)
            return mean, max(window[pid] + recent)

        return share


def _holders(device_id: str, lists: Lists) -> dict[int, Client]:
    """One client for each pid, however many lists it is in."""
    types: dict[int, set[str]] = {}
    # By MIG instance. A pid listed twice for one instance holds that memory once.
    memories: dict[int, dict[str | None, int | None]] = {}
    for instance, letter, rows in lists:
        for pid, size in rows:
            types.setdefault(pid, set()).add(letter)
            memory = memories.setdefault(pid, {})
            if size == library.NO_VALUE:
                memory.setdefault(instance, None)
            else:
                memory[instance] = max(size, memory.get(instance) or 0)
    clients = {}
    for pid, memory in memories.items():
        known = None not in memory.values()
        values = {
            "device": device_id,
            "type": "M" if "M" in types[pid] else "+".join(sorted(types[pid])),
            "instance": next(iter(memory)),
            "device_memory_bytes": sum(filter(None, memory.values())) if known else None,
        }
        clients[pid] = Client(pid, values, {} if known else {"device_memory_bytes": "unsupported"})
    return clients


def _with_share(client: Client, share: Any, confirmed: bool) -> Client:
    pid, values, missing, _ = client
    # The work of an MPS client is booked to the MPS server.
    if values["type"] == "M" and share == (0, 0):
        share = "no_samples"
    if type(share) is str:
        missing = missing | {"utilization_percent": share, "utilization_peak_percent": share}
    else:
        values = values | {"utilization_percent": share[0], "utilization_peak_percent": share[1]}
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
