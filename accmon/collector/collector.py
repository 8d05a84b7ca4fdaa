"""Puts one snapshot together: the vendors' devices, the work on them, and the host."""

import os
import time
from collections.abc import Callable
from typing import TypeVar

from msgspec.structs import replace

from accmon import log, system
from accmon.collector.vendors import Vendors
from accmon.collector.workload import Workload, WorkloadReader
from accmon.model.device import Device
from accmon.model.metrics import Missing, with_readings
from accmon.model.settings import Settings
from accmon.model.snapshot import SCHEMA, Host, Snapshot
from accmon.model.times import instant
from accmon.system import tasks

_Value = TypeVar("_Value")

# The kernel itself works out the load only this often.
_LOAD_SECONDS = 5.0


class Collector:
    def __init__(self, settings: Settings) -> None:
        tasks.bar(settings.barred_until)
        # The id of the batch job that `Settings.chooser` runs in, as of the last tick.
        self.choosers_job: str | None = None
        self._interval = settings.interval
        self._host = _HostReader()
        self._vendors = Vendors(settings)
        self._workload = WorkloadReader(settings)
        self._previous: Snapshot | None = None
        self._clock_offset = 0.0

    def waiting_for(self) -> str | None:
        """To be asked until it gives None, before the first tick. It waits a moment itself."""
        return self._vendors.waiting_for()

    def tick(self) -> Snapshot:
        listing = self._vendors.read()
        read_at = time.time()
        workload = self._workload.read(listing)
        snapshot = Snapshot(
            schema=SCHEMA,
            time=instant(read_at),
            interval_seconds=self._interval,
            host=replace(self._host.read(), detail=workload.problem),
            backends=tuple(listing.backends),
            job_sources=(self._workload.boinc.status,),
            devices=tuple(_with_doubts(each, workload) for each in listing.devices),
            processes=tuple(workload.processes),
            jobs=tuple(workload.jobs),
        )
        self.choosers_job = workload.choosers_job
        self._previous = replace(snapshot, stream=self._stream_of(snapshot))
        return self._previous

    def between_ticks(self) -> None:
        self._vendors.between_ticks()

    def close(self) -> None:
        self._vendors.close()

    def _stream_of(self, snapshot: Snapshot) -> str:
        """A new one begins after a stall, a suspend or a step of the clock."""
        offset_before, self._clock_offset = self._clock_offset, time.time() - time.monotonic()
        if self._previous and abs(self._clock_offset - offset_before) <= 1:
            seconds = snapshot.timestamp - self._previous.timestamp
            if 0 < seconds <= snapshot.overdue_after:
                return self._previous.stream
        return os.urandom(4).hex()


def _with_doubts(device: Device, workload: Workload) -> Device:
    if device.id in workload.with_strangers:
        device = replace(device, hidden_processes=True)
    if device.id in workload.perhaps_given:
        device = replace(device, missing=device.missing | {"availability": "numbering"})
    return device


class _HostReader:
    def __init__(self) -> None:
        # The moments before the first tick are those of our own start, and no sample of the host.
        self._cpu_seconds: tuple[float, float] | Missing = Missing("pending")
        self._slow: dict[str, object] = {}
        self._slow_due = 0.0

    def read(self) -> Host:
        now = time.monotonic()
        if now >= self._slow_due:
            self._slow_due = now + _LOAD_SECONDS
            self._slow = _sizes("swap", system.host_swap) | {
                "cpu_count": os.cpu_count() or Missing("unsupported"),
                "load_average": _attempt(system.host_load_average),
            }
        memory = _sizes("memory", system.host_memory) | _sizes("shm", system.shm_usage)
        readings = memory | self._slow | {"cpu_percent": self._cpu_percent()}
        return with_readings(Host(system.host_name()), readings)

    def _cpu_percent(self) -> float | Missing:
        before, self._cpu_seconds = self._cpu_seconds, _attempt(system.host_cpu_seconds)
        if isinstance(self._cpu_seconds, Missing):
            return self._cpu_seconds
        busy, total = self._cpu_seconds
        if isinstance(before, Missing) or total <= before[1]:
            return Missing("pending")
        return round(min(max(100 * (busy - before[0]) / (total - before[1]), 0), 100), 1)


def _sizes(name: str, read: Callable[[], tuple[int, int]]) -> dict[str, object]:
    sizes = _attempt(read)
    used, total = (sizes, sizes) if isinstance(sizes, Missing) else sizes
    return {f"{name}_used_bytes": used, f"{name}_total_bytes": total}


def _attempt(read: Callable[[], _Value]) -> _Value | Missing:
    try:
        return read()
    except FileNotFoundError:
        return Missing("unsupported")
    except OSError as error:
        log.exception("reading the host", error)
        return Missing("denied" if isinstance(error, PermissionError) else "error")
