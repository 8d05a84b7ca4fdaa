"""Puts one snapshot together from the vendors, the system and the job sources."""

import os
import threading
import time
from functools import cache, partial
from typing import NamedTuple

from msgspec.structs import replace

from accmon.collector.host import HostReader
from accmon.collector.jobs.boinc import Boinc
from accmon.collector.vendors import VendorRunner, numbered, vendors_here
from accmon.collector.workload import Listing, Workload, WorkloadReader
from accmon.model.device import Device
from accmon.model.settings import Settings
from accmon.model.snapshot import SCHEMA, Backend, Snapshot
from accmon.model.times import instant
from accmon.system import tasks
from accmon.system.tasks import AnyTask
from accmon.vendors.base import Readings

_BRIEF_SECONDS = 0.3


class _Gathered(NamedTuple):
    time: float
    readings: list[Readings]
    listing: Listing


class Collector:
    def __init__(self, settings: Settings) -> None:
        tasks.bar(settings.barred_until)
        self._interval = settings.interval
        self._host = HostReader(settings.unattended)
        self._vendors = [VendorRunner(vendor, settings) for vendor in vendors_here()]
        self._boinc = Boinc(settings.unattended)
        self._workload = WorkloadReader(settings, self._boinc)
        self._previous: Snapshot | None = None
        self._clock_offset = 0.0

    def waiting_for(self) -> str | None:
        """To be asked until it gives None, before the first tick. It waits a moment itself."""
        tasks.run_all([task for each in self._vendors for task in each.starting()], _BRIEF_SECONDS)
        for vendor in self._vendors:
            vendor.task.wait(_BRIEF_SECONDS)
        return " ".join(filter(None, (each.waiting_for() for each in self._vendors))) or None

    def tick(self) -> Snapshot:
        due = [task for vendor in self._vendors for task in vendor.reading()]
        due += self._boinc.polling()
        # The workload's task and this method both need the vendors' readings, which are gathered
        # once, by whichever asks first. That is the task, unless it is stuck from an earlier tick.
        gathered, lock = cache(partial(self._gather, due)), threading.Lock()

        def gather() -> _Gathered:
            with lock:
                return gathered()

        tasks.run_all([*due, *self._workload.reading(lambda: gather().listing)])
        now, readings, listing = gather()
        devices, workload = listing.devices, self._workload.take(listing)
        snapshot = Snapshot(
            schema=SCHEMA,
            time=instant(now),
            interval_seconds=self._interval,
            host=replace(self._host.read(), detail=workload.problem),
            backends=tuple(_status(each, bool(devices)) for each in readings),
            job_sources=(self._boinc.status,),
            devices=tuple(_with_doubts(each, workload) for each in devices),
            processes=tuple(workload.processes),
            jobs=tuple(workload.jobs),
        )
        self._previous = replace(snapshot, stream=self._stream_of(snapshot))
        return self._previous

    def _gather(self, due: list[AnyTask]) -> _Gathered:
        tasks.wait_for_earlier(due)
        readings = self._with_lone_integrated([vendor.readings() for vendor in self._vendors])
        self._boinc.take_poll([r.status.name for r in readings if r.leaves_out_integrated])
        listing = Listing(
            [row for each in readings for row in each.processes],
            numbered([each.devices for each in readings]),
            {id: why for each in readings for id, why in _unread_lists(each).items()},
            {id: minor for each in readings for id, minor in each.minors.items()},
        )
        return _Gathered(time.time(), readings, listing)

    def _with_lone_integrated(self, readings: list[Readings]) -> list[Readings]:
        """Unless --vendor asks for it, an integrated GPU is read only where nothing else is."""
        if not any(each.leaves_out_integrated for each in readings) or any(
            each.devices or each.has_card or _status(each, True).state == "failed"
            for each in readings
        ):
            return readings
        for position, vendor in enumerate(self._vendors):
            if readings[position].leaves_out_integrated:
                vendor.includes_integrated = True
                tasks.run_all(vendor.reading())
                readings[position] = vendor.readings()
        return readings

    @property
    def choosers_job(self) -> str | None:
        return self._workload.choosers_job

    def between_ticks(self) -> None:
        tasks.run_all([task for vendor in self._vendors for task in vendor.between_ticks()])

    def close(self) -> None:
        tasks.run_all([task for each in self._vendors for task in each.closing()], _BRIEF_SECONDS)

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


def _unread_lists(readings: Readings) -> dict[str, str]:
    """For each device whose processes are not known on this tick, the reason."""
    return readings.unread_lists | {
        device.id: device.missing.get("utilization_percent", "error")
        for device in readings.devices
        if device.state == "asleep" or (not device.is_read and device.hidden_processes)
    }


def _status(readings: Readings, any_device: bool) -> Backend:
    return (readings.status_beside_others if any_device else None) or readings.status
