"""Reads one GPU that has been opened: its probes, its instances and its processes."""

import time
from ctypes import byref, c_uint

import pynvml as nvml
from msgspec import Struct

from accmon import system
from accmon.model.device import NOTABLE_MEMORY_BYTES, Instance
from accmon.model.metrics import UNSUPPORTED, Missing, with_readings
from accmon.model.settings import Settings
from accmon.model.snapshot import Process, ProcessType
from accmon.vendors.nvidia import codes
from accmon.vendors.nvidia.reader import rates
from accmon.vendors.nvidia.reader.library import DriverError, Handle, attempt, symbol
from accmon.vendors.nvidia.reader.mig import MigReader, Partitions
from accmon.vendors.nvidia.reader.namespaces import PidCheck
from accmon.vendors.nvidia.reader.probes import (
    ENGINE_KEYS,
    IS_NUMA_NODE,
    JPEG_PERCENT,
    OFTEN,
    ONCE,
    OPTICAL_FLOW_PERCENT,
    PROBES,
    RARELY,
    SOMETIMES,
    TICK,
    Probe,
)
from accmon.vendors.nvidia.reader.processes import ProcessLists
from accmon.vendors.nvidia.reader.schedule import Schedule
from accmon.vendors.nvidia.reader.shares import Load, Shares

# One reading that fails is nvidia-smi's ERR! in one cell. This many of these are a failing GPU.
_FAILING_COUNT = 3
_VITAL_READINGS = frozenset(
    {
        "utilization_percent",
        "memory_used_bytes",
        "temperature_celsius",
        "power_watts",
        "fan_percent",
        "performance_state",
        "sm_clock_hertz",
    }
)
# On the host the driver lists every process, so only a large remainder casts doubt on the list.
_DOUBTFUL_MEMORY_BYTES = 1 << 30
# The samples still name a process for a moment after it has left the list.
_LEAVING_SECONDS = 2.5
# As the kernel cuts nvidia-cuda-mps-server short.
_MPS_SERVER = "nvidia-cuda-mps"
_WDDM, _GONE, _OTHER_ENGINE = Missing("wddm"), Missing("gone"), Missing("other_engine")


class GpuReading(Struct, frozen=True):
    # By key of Device, a value or Missing.
    readings: dict[str, object]
    instances: tuple[Instance, ...]
    processes: list[Process]
    list_problem: Missing | None
    hidden_processes: bool
    is_failing: bool


class OpenGpu:
    def __init__(self, handle: Handle, task_name: str, settings: Settings) -> None:
        self.handle = handle
        self.pcie = rates.PcieTraffic(
            handle, task_name, RARELY if _is_sparing(settings) else SOMETIMES
        )
        self._gpm = rates.Gpm()
        self._schedule = Schedule(handle, [*PROBES, *self._stateful_probes(settings)])
        self._mig = MigReader(handle, settings.gpm)
        self._lists = ProcessLists()
        self._shares = Shares(handle, settings)
        self._pid_check = PidCheck()
        # What a followed command did before the first tick counts too.
        self._looks_back = settings.followed is not None
        self._unaccounted: int | Missing = Missing("pending")
        self._listed_at: dict[int, float] = {}
        self._rows_before: list[Process] = []
        self._is_mps_server: dict[int, bool] = {}
        self._is_wddm = system.IS_WINDOWS and _is_wddm(handle)

    def _stateful_probes(self, settings: Settings) -> list[Probe]:
        """Those that need to remember an earlier reading."""
        traffic_period = OFTEN if _is_sparing(settings) else TICK
        return [
            Probe(
                traffic_period,
                "pcie_rx_bytes_per_second pcie_tx_bytes_per_second",
                self.pcie.read,
                rates.PCIE_FIELDS,
            ),
            Probe(
                traffic_period,
                "nvlink_rx_bytes_per_second nvlink_tx_bytes_per_second",
                rates.CounterRates(rates.NVLINK_FIELDS, 1024).read,
                rates.NVLINK_FIELDS,
            ),
            Probe(
                TICK if settings.gpm else ONCE,
                "sm_activity_percent tensor_activity_percent",
                lambda gpu, _: self._gpm.read(gpu) if settings.gpm else Missing("off"),
            ),
        ]

    def read(self, device_id: str) -> GpuReading:
        """Raises DriverError when the device as a whole is out."""
        self._schedule.run_due()
        errors = self._schedule.error_codes
        all_fail = errors.keys() >= {"utilization_percent", "temperature_celsius"}
        if all_fail and errors.get("memory_used_bytes") in (codes.UNKNOWN, codes.UNINITIALIZED):
            raise DriverError(errors["memory_used_bytes"])
        readings = dict(self._schedule.readings)
        partitions = self._partitions(readings["mig_enabled"])
        if (
            isinstance(readings["memory_used_bytes"], Missing)
            and partitions.memory_used is not None
        ):
            readings["memory_used_bytes"] = partitions.memory_used
        strays = self._read_processes(partitions, readings)
        other_engine_works = self._read_engines(readings)
        load = self._shares.of_device()
        readings["utilization_mean_percent"] = load.mean
        readings["utilization_peak_percent"] = load.peak
        problem = partitions.problem or self._lists.problem
        unaccounted = problem or self._unaccounted
        if readings.pop(IS_NUMA_NODE) is True:
            unaccounted = problem or Missing("kernel_memory")
        elif system.on_wsl():
            unaccounted = problem or Missing("outside_wsl")
        readings["memory_unaccounted_bytes"] = unaccounted
        serves_others = self._mps_server_may_work()
        types = (each.type for each in self._lists.holders.values())
        hidden = problem or strays or (serves_others and "M" not in types)
        processes = self._rows(device_id, strays, serves_others, other_engine_works)
        departed = self._last_work_of_departed()
        self._rows_before = processes
        self._shares.start_interval()
        return GpuReading(
            readings,
            tuple(partitions.instances),
            processes + departed,
            problem,
            hidden_processes=bool(hidden) or self._hides_holders(unaccounted),
            is_failing=len(errors.keys() & _VITAL_READINGS) >= _FAILING_COUNT,
        )

    def _read_engines(self, readings: dict[str, object]) -> bool:
        """Returns whether the JPEG or optical flow engine works, and no process has a share.

        While no process has one, an old reading of any engine would hide work, or outlast it.
        """
        none_work = not self._shares.working_pids(include_earlier=False)
        if none_work and (self._lists.holders or _shows_load(readings, ENGINE_KEYS)):
            self._schedule.refresh(ENGINE_KEYS)
            readings.update({key: self._schedule.readings[key] for key in ENGINE_KEYS})
        works = _shows_load(readings, (JPEG_PERCENT, OPTICAL_FLOW_PERCENT))
        del readings[JPEG_PERCENT], readings[OPTICAL_FLOW_PERCENT]
        return none_work and works

    def _partitions(self, mig_enabled: object) -> Partitions:
        if isinstance(mig_enabled, Missing) and mig_enabled != UNSUPPORTED:
            return Partitions(problem=mig_enabled)
        return self._mig.read() if mig_enabled is True else Partitions()

    def note_gap(self) -> None:
        self._shares.note_gap()

    def read_samples(self, load_now: int | Missing | None = None) -> None:
        holders = self._lists.holders
        desktop = any("G" in each.type for each in holders.values())
        self._shares.read(holders, desktop, load_now)

    def _read_processes(self, partitions: Partitions, readings: dict[str, object]) -> set[int]:
        """Returns the pids that the samples name, and no list."""
        # Under MIG the parent's list needs privilege, and each instance's does not.
        targets = partitions.handles or {None: self.handle}
        listed_before = self._lists.holders
        self._lists.read(targets)
        if has_changed := self._remainder(readings) != self._unaccounted:
            self._lists.read_skipped()
        load_now = readings["utilization_percent"]
        self.read_samples(load_now if isinstance(load_now, int | Missing) else None)
        now = time.monotonic()
        strays = self._shares.working_pids(self._looks_back) - self._lists.holders.keys()
        if self._listed_at.keys() != self._lists.holders.keys():
            recent = self._listed_at.items()
            self._listed_at = {pid: at for pid, at in recent if now - at < _LEAVING_SECONDS}
        if strays := strays.difference(listed_before, self._listed_at):
            # It may have opened the GPU a moment ago.
            self._lists.read(targets)
            self._lists.read_skipped()
        self._listed_at.update(dict.fromkeys(self._lists.holders, now))
        if has_changed or strays:
            self._unaccounted = self._remainder(readings)
        return strays - self._lists.holders.keys()

    def _remainder(self, readings: dict[str, object]) -> int | Missing:
        """The memory in use that no listed process holds."""
        used = readings["memory_used_bytes"]
        if not isinstance(used, int):
            return used if isinstance(used, Missing) else UNSUPPORTED
        if self._is_wddm:
            return _WDDM
        held = [each.memory_bytes for each in self._lists.holders.values()]
        if readings["memory_shared"] is True or None in held:
            return UNSUPPORTED
        return max(used - sum(filter(None, held)), 0)

    def _hides_holders(self, unaccounted: int | Missing) -> bool:
        if not self._lists.holders and system.on_wsl():
            return True
        if not system.sees_host_pids():
            return isinstance(unaccounted, Missing) or unaccounted >= NOTABLE_MEMORY_BYTES
        if self._lists.holders or isinstance(unaccounted, Missing):
            return False
        return unaccounted >= _DOUBTFUL_MEMORY_BYTES

    def _mps_server_may_work(self) -> bool:
        """An MPS server is booked with the work of its clients, which may not be listed."""
        known = self._is_mps_server
        if known.keys() != self._lists.holders.keys():
            self._is_mps_server = {
                pid: known[pid] if pid in known else _is_named(pid, _MPS_SERVER)
                for pid in self._lists.holders
            }
        servers = [pid for pid, is_server in self._is_mps_server.items() if is_server]
        return any(self._shares.of_process(pid).peak != 0 for pid in servers)

    def _rows(
        self, device_id: str, strays: set[int], serves_others: bool, other_engine_works: bool
    ) -> list[Process]:
        confirmed = self._pid_check.confirmed(self._lists.holders)
        rows = []
        for pid, holder in self._lists.holders.items():
            load = self._shares.of_process(pid)
            if other_engine_works:
                load = Load(_OTHER_ENGINE, load.peak or _OTHER_ENGINE)
            elif load.peak == 0 and strays and not system.sees_host_pids():
                load = Load(Missing("other_namespace"), Missing("other_namespace"))
            elif load.peak == 0 and (holder.type == "M" or (serves_others and holder.type != "G")):
                load = Load(Missing("no_samples"), Missing("no_samples"))
            memory: int | Missing = (
                UNSUPPORTED if holder.memory_bytes is None else holder.memory_bytes
            )
            if self._is_wddm and not holder.memory_bytes:
                memory = _WDDM
            identity = pid, device_id, holder.type, next(iter(holder.memory))
            rows.append(_row(identity, memory, load, pid in confirmed))
        return rows

    def _last_work_of_departed(self) -> list[Process]:
        """One more row for each that was at rest, then worked and left: that may be all it did."""
        rows = []
        for row in self._rows_before:
            if row.pid in self._lists.holders or row.utilization_peak_percent:
                continue
            load = self._shares.of_process(row.pid)
            if not isinstance(load.peak, Missing) and load.peak:
                identity = row.pid, row.device, row.type, row.instance
                rows.append(_row(identity, _GONE, load, "command" not in row.missing))
        return rows

    def close(self) -> None:
        self._gpm.close()
        self._mig.close()


def _shows_load(readings: dict[str, object], keys: tuple[str, ...]) -> bool:
    return any(isinstance(load := readings[key], int) and load > 0 for key in keys)


def _is_sparing(settings: Settings) -> bool:
    """Whether traffic is read less often. A script may want it within a few snapshots."""
    return settings.for_view or settings.unattended


def _row(
    identity: tuple[int, str, ProcessType, str | None],
    memory: int | Missing,
    load: Load,
    is_local: bool,
) -> Process:
    mean, peak = load.mean, load.peak
    if (
        is_local
        and isinstance(memory, int)
        and isinstance(mean, (int, float))
        and isinstance(peak, int)
    ):
        # The usual case, in a third of the time.
        return Process(
            *identity,
            device_memory_bytes=memory,
            utilization_percent=mean,
            utilization_peak_percent=peak,
        )
    readings: dict[str, object] = {
        "device_memory_bytes": memory,
        "utilization_percent": mean,
        "utilization_peak_percent": peak,
    }
    if not is_local:
        readings["command"] = Missing("other_namespace")
    return with_readings(Process(*identity), readings)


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
