"""Reads one open GPU, each probe on its own schedule."""

import math
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import pynvml as nvml

from accmon import system
from accmon.model.metrics import unknown
from accmon.model.settings import Settings
from accmon.model.snapshot import NOTABLE_MEMORY_BYTES, Device
from accmon.vendors.backend import Client
from accmon.vendors.nvidia import library, mig, rates
from accmon.vendors.nvidia.clients import ClientReader
from accmon.vendors.nvidia.library import Handle
from accmon.vendors.nvidia.probes import OFTEN, PROBES, TICK, Probe, probe

# Lost, needs a reset, power cables, interrupts: the whole device is out, not one reading.
_FATAL = frozenset({library.GPU_IS_LOST, 16, 8, 11})
_UNINITIALIZED = 1
_LONGEST_RETRY = 30.0
# So that a period of 5 s is every fifth tick and not every sixth.
_EARLY = 0.1
_GPM_FIELDS = "sm_activity_percent tensor_activity_percent"
# On the host the driver lists every process, so only a large remainder casts doubt on the list.
_DOUBTFUL_MEMORY_BYTES = 1 << 30


class Sample(NamedTuple):
    values: dict[str, Any]
    missing: dict[str, str]
    clients: list[Client]


class _Schedule:
    def __init__(self, probe: Probe) -> None:
        self.probe = probe
        self.due = 0.0
        self.failures = 0
        self.error = 0


class GpuReader:
    def __init__(self, handle: Handle, device_id: str, lane_name: str, settings: Settings) -> None:
        self.handle = handle
        self._clients = ClientReader(device_id)
        self._mig = mig.Mig(settings.gpm)
        self._gpm = rates.Gpm()
        self._pcie = rates.PcieTraffic(lane_name, settings.unattended)
        self._has_read = False
        self._values: dict[str, Any] = {}
        self._missing = unknown(Device, {}, "unsupported")
        probes = [
            *PROBES,
            probe(
                TICK,
                "utilization_mean_percent utilization_peak_percent",
                rates.RecentUtilization().read,
            ),
            probe(TICK, "pcie_rx_bytes_per_second pcie_tx_bytes_per_second", self._pcie.read),
            probe(
                TICK,
                "nvlink_rx_bytes_per_second nvlink_tx_bytes_per_second",
                rates.nvlink_traffic().read,
            ),
        ]
        if settings.gpm:
            probes.append(probe(TICK, _GPM_FIELDS, self._gpm.read))
        else:
            self._missing.update(dict.fromkeys(_GPM_FIELDS.split(), "off"))
        self._schedules = [_Schedule(each) for each in probes]
        # Those that can come due before `_sweep_at`. The others are not even looked at until then.
        self._soon, self._sweep_at = self._schedules, 0.0

    def read(self) -> Sample:
        """Raises NVMLError when the device as a whole is out."""
        mig_before, mood_before = self._values.get("mig_enabled"), self._mood()
        self._run_due_probes()
        if mig_before is not None and self._values.get("mig_enabled") != mig_before:
            # What is supported changes with the MIG mode.
            self._run_again(lambda schedule: schedule.probe.period != TICK or schedule.error != 0)
        elif self._has_read and self._mood() != mood_before:
            # Clocks and the PCIe link follow the load, and old readings would look like faults.
            self._run_again(lambda schedule: schedule.probe.period == OFTEN and not schedule.error)
        self._has_read = True
        values, missing = dict(self._values), dict(self._missing)
        instances = self._mig.read(self.handle) if values.get("mig_enabled") else []
        if instances:
            values["instances"] = tuple(instance for _, instance in instances)
            used = mig.memory_of(list(values["instances"]))
            if "memory_used_bytes" not in values and used is not None:
                values["memory_used_bytes"] = used
                del missing["memory_used_bytes"]
        clients, problem = self._clients.read(self.handle, instances, values)
        _account_for_memory(values, missing, clients, problem)
        return Sample(values, missing, clients)

    def _mood(self) -> tuple[bool, object]:
        return bool(self._values.get("utilization_percent")), self._values.get("throttle_reasons")

    def _run_again(self, wanted: Callable[[_Schedule], bool]) -> None:
        for schedule in filter(wanted, self._schedules):
            self._run(schedule, time.monotonic())
        self._sweep_at = 0.0

    def _run_due_probes(self) -> None:
        now = time.monotonic()
        for schedule in self._schedules if now >= self._sweep_at else self._soon:
            if now >= schedule.due:
                self._run(schedule, now)
        if now >= self._sweep_at:
            self._sweep_at = now + OFTEN - _EARLY
            self._soon = [each for each in self._schedules if each.due < self._sweep_at]
        # One reading that fails is nvidia-smi's ERR!. All the basic ones failing is the device.
        load, memory, temperature = self._schedules[:3]
        if memory.error in (library.UNKNOWN, _UNINITIALIZED) and load.error and temperature.error:
            raise nvml.NVMLError(memory.error)

    def _run(self, schedule: _Schedule, now: float) -> None:
        period, fields, read = schedule.probe
        try:
            result = read(self.handle)
            schedule.due, schedule.failures, schedule.error = now + period - _EARLY, 0, 0
        except nvml.NVMLError as error:
            if error.value in _FATAL:
                raise
            result = rates.Absent(library.reason_for(error.value))
            schedule.error = error.value
            retry = min(2.0**schedule.failures - 1, _LONGEST_RETRY)
            schedule.due = math.inf if result == "unsupported" else now + retry
            schedule.failures = min(schedule.failures + 1, 8)
        if len(fields) == 1 or type(result) is rates.Absent:
            result = (result,) * len(fields)
        values, missing = self._values, self._missing
        for position, field in enumerate(fields):
            value = result[position]
            if value is None or type(value) is rates.Absent:
                values.pop(field, None)
                missing[field] = str(value or "unsupported")
            else:
                if field not in values:
                    del missing[field]
                values[field] = value

    def close(self, deadline: float) -> bool:
        """Whether no call is out any more."""
        self._pcie.lane.retire()
        self._gpm.close()
        self._mig.close()
        return self._pcie.lane.wait(deadline)


def _account_for_memory(
    values: dict[str, Any], missing: dict[str, str], clients: list[Client], problem: str | None
) -> None:
    key = "memory_unaccounted_bytes"
    held = [client.values.get("device_memory_bytes") for client in clients]
    hidden = problem is not None or (not clients and system.on_wsl())
    if "memory_used_bytes" not in values:
        missing[key] = missing["memory_used_bytes"]
    elif problem or values.get("memory_shared") or None in held:
        missing[key] = problem or "unsupported"
    else:
        values[key] = max(values["memory_used_bytes"] - sum(filter(None, held)), 0)
        del missing[key]
    if system.sees_host_pids():
        hidden = hidden or (not clients and values.get(key, 0) >= _DOUBTFUL_MEMORY_BYTES)
    else:
        hidden = hidden or values.get(key, NOTABLE_MEMORY_BYTES) >= NOTABLE_MEMORY_BYTES
    values["hidden_processes"] = hidden
    if problem:
        values["detail"] = f"Its process list cannot be read ({problem})."
