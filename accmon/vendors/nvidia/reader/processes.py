"""The processes on one GPU: those that the driver lists, and the signs of others."""

import time
from collections.abc import Mapping
from ctypes import byref, c_uint
from functools import partial

import pynvml as nvml
from msgspec import Struct

from accmon import system
from accmon.model.device import NOTABLE_MEMORY_BYTES
from accmon.model.metrics import UNSUPPORTED, Missing, with_readings
from accmon.model.settings import Settings
from accmon.model.snapshot import Process, ProcessType
from accmon.vendors.nvidia.reader.library import (
    Handle,
    attempt,
    first_supported,
    has_symbol,
    read_entries,
    symbol,
)
from accmon.vendors.nvidia.reader.namespaces import PidCheck
from accmon.vendors.nvidia.reader.samples import Shares, Utilization

# By the name of the driver's list.
_TYPES: dict[str, ProcessType] = {"Compute": "C", "Graphics": "G", "MPSCompute": "M"}
_VALUE_NOT_AVAILABLE = 2**64 - 1
_NO_PID = 2**32 - 1
# On the host the driver lists every process, so only a large remainder casts doubt on the list.
_DOUBTFUL_MEMORY_BYTES = 1 << 30
# The samples still name a process for a moment after it has left the list.
_LEAVING_SECONDS = 2.5
# As the kernel cuts nvidia-cuda-mps-server short.
_MPS_SERVER = "nvidia-cuda-mps"
_WDDM = Missing("wddm")
_GONE = Missing("gone")
_NO_SAMPLES = Missing("no_samples")
_OTHER_ENGINE = Missing("other_engine")
_OTHER_NAMESPACE = Missing("other_namespace")


class _ListedProcess(Struct):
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


class GpuProcesses:
    """`read` comes first on each tick, and the other methods say what it has found."""

    def __init__(self, handle: Handle, shares: Shares, settings: Settings) -> None:
        self.listed: dict[int, _ListedProcess] = {}
        # Why the lists are incomplete, if they are.
        self.problem: Missing | None = None
        self._shares = shares
        self._pid_check = PidCheck()
        # What a followed command did before the first tick counts too.
        self._looks_back = settings.followed is not None
        self._is_wddm = system.IS_WINDOWS and _is_wddm(handle)
        self._lists_that_worked: set[tuple[str | None, str]] = set()
        self._listed_at: dict[int, float] = {}
        self._is_mps_server: dict[int, bool] = {}
        # Whether the samples name a pid that no list does.
        self._has_strays = False
        self._mps_server_may_work = False
        self._rows_before: list[Process] = []

    def read(self, targets: Mapping[str | None, Handle], percent_now: int | Missing | None) -> None:
        """`targets` are the MIG instances by id, or else the GPU itself under None."""
        listed_before = self.listed
        self._read_lists(targets)
        self.read_samples(percent_now)
        now = time.monotonic()
        recent = {pid: at for pid, at in self._listed_at.items() if now - at < _LEAVING_SECONDS}
        working = self._shares.working_pids(self._looks_back)
        if strays := working.difference(self.listed, listed_before, recent):
            # It may have opened the GPU a moment ago.
            self._read_lists(targets)
        self._listed_at = recent | dict.fromkeys(self.listed, now)
        self._has_strays = bool(strays - self.listed.keys())
        self._look_for_mps_servers()

    def read_samples(self, percent_now: int | Missing | None = None) -> None:
        """`percent_now` is the device's utilisation, or None between two ticks."""
        desktop = any("G" in each.type for each in self.listed.values())
        self._shares.read(self.listed, desktop, percent_now)

    def unaccounted_memory(self, used: object, is_shared: bool) -> int | Missing:
        """Of the device's memory in use, what no listed process holds."""
        if not isinstance(used, int):
            return used if isinstance(used, Missing) else UNSUPPORTED
        if self._is_wddm:
            return _WDDM
        held = [each.memory_bytes for each in self.listed.values()]
        if is_shared or None in held:
            return UNSUPPORTED
        return max(used - sum(filter(None, held)), 0)

    def may_hide_some(self, unaccounted: int | Missing) -> bool:
        """Whether something may be using the GPU that the lists do not name."""
        if self._has_strays or (not self.listed and system.on_wsl()):
            return True
        if self._mps_server_may_work and all(each.type != "M" for each in self.listed.values()):
            return True
        if not system.sees_host_pids():
            return isinstance(unaccounted, Missing) or unaccounted >= NOTABLE_MEMORY_BYTES
        if self.listed or isinstance(unaccounted, Missing):
            return False
        return unaccounted >= _DOUBTFUL_MEMORY_BYTES

    def rows(self, device_id: str, other_engine_works: bool) -> list[Process]:
        """Once a tick."""
        confirmed = self._pid_check.confirmed(self.listed)
        rows = [
            _row(
                Process(pid, device_id, listed.type, next(iter(listed.memory))),
                self._memory_of(listed),
                self._utilization_of(pid, listed.type, other_engine_works),
                is_local=pid in confirmed,
            )
            for pid, listed in self.listed.items()
        ]
        departed, self._rows_before = self._last_work_of_departed(), rows
        return rows + departed

    def _read_lists(self, targets: Mapping[str | None, Handle]) -> None:
        self.listed, self.problem = {}, None
        for instance, handle in targets.items():
            handle = handle.for_reading("its processes")
            for name, type in _TYPES.items():
                for pid, size in self._read_list(instance, handle, name):
                    if listed := self.listed.get(pid):
                        listed.merge(type, instance, size)
                    else:
                        self.listed[pid] = _ListedProcess(type, {instance: size}, size)

    def _read_list(
        self, instance: str | None, handle: Handle, name: str
    ) -> list[tuple[int, int | None]]:
        rows = attempt(partial(_running_processes, handle, name))
        if isinstance(rows, list):
            self._lists_that_worked.add((instance, name))
            return rows
        # A driver that has never had such a list has no such process.
        if name == "Compute" or rows != UNSUPPORTED or (instance, name) in self._lists_that_worked:
            self.problem = rows
        return []

    def _look_for_mps_servers(self) -> None:
        """An MPS server is booked with the work of its clients, which may not be listed."""
        known = self._is_mps_server
        self._is_mps_server = {
            pid: known[pid] if pid in known else _is_named(pid, _MPS_SERVER) for pid in self.listed
        }
        servers = (pid for pid, is_server in self._is_mps_server.items() if is_server)
        self._mps_server_may_work = any(self._shares.of_process(pid).peak != 0 for pid in servers)

    def _memory_of(self, listed: _ListedProcess) -> int | Missing:
        if self._is_wddm and not listed.memory_bytes:
            return _WDDM
        return UNSUPPORTED if listed.memory_bytes is None else listed.memory_bytes

    def _utilization_of(self, pid: int, type: ProcessType, other_engine_works: bool) -> Utilization:
        """Its share, unless that is 0 and its work may be booked elsewhere."""
        utilization = self._shares.of_process(pid)
        if other_engine_works:
            return Utilization(_OTHER_ENGINE, utilization.peak or _OTHER_ENGINE)
        if utilization.peak != 0:
            return utilization
        if self._has_strays and not system.sees_host_pids():
            return Utilization(_OTHER_NAMESPACE, _OTHER_NAMESPACE)
        if type == "M" or (self._mps_server_may_work and type != "G"):
            return Utilization(_NO_SAMPLES, _NO_SAMPLES)
        return utilization

    def _last_work_of_departed(self) -> list[Process]:
        """One more row for each that was at rest, then worked and left: that may be all it did."""
        rows = []
        for row in self._rows_before:
            if row.pid in self.listed or row.utilization_peak_percent:
                continue
            utilization = self._shares.of_process(row.pid)
            if not isinstance(utilization.peak, Missing) and utilization.peak:
                bare = Process(row.pid, row.device, row.type, row.instance)
                rows.append(_row(bare, _GONE, utilization, is_local="command" not in row.missing))
        return rows


def _row(bare: Process, memory: int | Missing, utilization: Utilization, is_local: bool) -> Process:
    readings: dict[str, object] = {
        "device_memory_bytes": memory,
        "utilization_percent": utilization.mean,
        "utilization_peak_percent": utilization.peak,
    }
    if not is_local:
        readings["command"] = _OTHER_NAMESPACE
    return with_readings(bare, readings)


def _running_processes(handle: Handle, name: str) -> list[tuple[int, int | None]]:
    """Each pid of that list, and its memory in bytes."""

    def entries(suffix: str, layout: str) -> list[tuple[int, ...]]:
        function = symbol(f"nvmlDeviceGet{name}RunningProcesses{suffix}")
        return read_entries(lambda buffer, n: handle.ask(function, byref(n), buffer), layout)

    rows = first_supported(
        # _v2 goes first because its layout never changed.
        lambda: entries("_v2", "IQ8x"),
        lambda: entries("_v3", "IQ16x" if _has_wide_entries() else "IQ8x"),
        lambda: entries("", "IQ"),
    )
    return [
        (pid, None if size == _VALUE_NOT_AVAILABLE else size)
        for pid, size in rows
        if 0 < pid < _NO_PID
    ]


def _has_wide_entries() -> bool:
    """Early 535 drivers have, and only their symbols tell."""
    return has_symbol("nvmlDeviceGetConfComputeMemSizeInfo") and not has_symbol(
        "nvmlDeviceGetRunningProcessDetailList"
    )


def _is_wddm(handle: Handle) -> bool:
    """Nearly every GPU on Windows is, so only the driver's word says otherwise."""
    # pynvml knows only the _v2 of this call, which older drivers lack.
    model, function = c_uint(nvml.NVML_DRIVER_WDDM), symbol("nvmlDeviceGetDriverModel")
    handle = handle.for_reading("its driver model")
    attempt(lambda: handle.ask(function, byref(model), byref(c_uint())))
    return bool(model.value == nvml.NVML_DRIVER_WDDM)


def _is_named(pid: int, name: str) -> bool:
    stat = system.stat(pid)
    return stat is not None and stat.name == name
