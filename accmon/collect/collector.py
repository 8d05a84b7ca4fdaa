"""Puts one snapshot together from the vendors, /proc and the job sources."""

import os
import time
from collections.abc import Callable

from msgspec.structs import replace

from accmon import system
from accmon.collect.host import HostReader
from accmon.collect.jobs.boinc import Boinc
from accmon.collect.jobs.naming import JobNamer
from accmon.collect.processes import Known, ProcessTable, describe, undescribed
from accmon.collect.relay import Steps
from accmon.model.metrics import unknown
from accmon.model.settings import Settings
from accmon.model.snapshot import SCHEMA, Backend, Device, Host, Job, Process, Snapshot
from accmon.model.times import instant
from accmon.system.lanes import Lane
from accmon.vendors.backend import Client, Readings, Vendor
from accmon.vendors.nvidia.vendor import Nvidia
from accmon.vendors.tpu.vendor import Tpu

VENDORS: tuple[Callable[[Settings], Vendor], ...] = (Nvidia, Tpu)

_LONGEST_PATIENCE = 2.0


class Collector:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._host = HostReader()
        self._vendors = [vendor(settings) for vendor in VENDORS]
        self._boinc = Boinc()
        self._table = ProcessTable(settings.unattended)
        self._namer = JobNamer(settings)
        self._clients: list[Client] = []
        self._devices: list[Device] = []
        self._found: list[tuple[Client, Known | None]] = []
        self._proc_lane = Lane("proc", self._read_processes)
        self._patience = _LONGEST_PATIENCE
        self._stream = ""
        self._previous: Snapshot | None = None
        self._clock_offset = 0.0

    def prepare(self, deadline: float) -> Snapshot | None:
        """None when every vendor is ready; until then, a snapshot that says what it waits for."""
        waits = [wait for vendor in self._vendors if (wait := vendor.prepare(deadline))]
        if not waits:
            return None
        name, missing = system.host_name(), unknown(Host, {}, "pending")
        return Snapshot(
            schema=SCHEMA,
            time=instant(time.time()),
            interval_seconds=self._settings.interval,
            host=Host(name, "starting", " ".join(waits), missing=missing),
        )

    def tick(self) -> Steps[Snapshot]:
        deadline = time.monotonic() + self._patience
        yield [*(lane for vendor in self._vendors for lane in vendor.due()), *self._boinc.due()]
        readings = [vendor.finish(deadline) for vendor in self._vendors]
        self._boinc.finish(deadline)
        now = time.time()
        clients = [client for each in readings for client in each.clients]
        devices = [device for each in readings for device in each.devices]
        processes, jobs = yield from self._describe(clients, devices)
        self._patience = min(max(0.8 * self._settings.interval, 0.5), _LONGEST_PATIENCE)
        return self._in_stream(
            Snapshot(
                schema=SCHEMA,
                time=instant(now),
                interval_seconds=self._settings.interval,
                host=self._host.read(),
                backends=tuple(_status(each, bool(devices)) for each in readings),
                job_sources=(self._boinc.status,),
                devices=tuple(_flag_nameless(devices, processes)),
                processes=tuple(processes),
                jobs=tuple(jobs),
            )
        )

    def close(self, deadline: float) -> None:
        for vendor in self._vendors:
            vendor.close(deadline)

    def _describe(
        self, clients: list[Client], devices: list[Device]
    ) -> Steps[tuple[list[Process], list[Job]]]:
        if self._proc_lane.wait(0):
            self._clients, self._devices = clients, devices
            yield [self._proc_lane]
            if self._proc_lane.wait(time.monotonic() + _LONGEST_PATIENCE):
                return self._proc_lane.take() or ([], [])
        return undescribed(clients, "timeout"), []

    def _read_processes(self) -> tuple[list[Process], list[Job]]:
        clients, table = self._clients, self._table
        table.begin_tick({client.pid for client in clients if client.confirmed})
        found = [(each, table.get(each.pid) if each.confirmed else None) for each in clients]
        self._found = found = found + self._stranded()
        tasks = self._boinc.tasks(table, self._devices, (known for _, known in found if known))
        job_ids, jobs = self._namer.name(found, tasks, self._devices)
        processes = [
            describe(client, known, job)
            for (client, known), job in zip(found, job_ids, strict=True)
        ]
        return processes, jobs

    def _stranded(self) -> list[tuple[Client, Known | None]]:
        """The live processes that were last seen on a device that can no longer be read."""
        unread = {each.id: each for each in self._devices if not each.is_read}
        for client in self._clients if unread else ():
            unread.pop(client.values["device"], None)
        return [
            (_without_readings(client, unread[client.values["device"]]), known)
            for client, known in (self._found if unread else ())
            if client.values["device"] in unread and known and self._table.get(client.pid) is known
        ]

    def _in_stream(self, snapshot: Snapshot) -> Snapshot:
        """Start a new stream after a stall, a suspend or a step of the clock."""
        offset = time.time() - time.monotonic()
        stalled = not snapshot.seconds_since(self._previous)
        if stalled or abs(offset - self._clock_offset) > 1:
            self._stream = os.urandom(4).hex()
        self._previous, self._clock_offset = snapshot, offset
        return replace(snapshot, stream=self._stream)


def _without_readings(client: Client, device: Device) -> Client:
    values = {key: client.values.get(key) for key in ("device", "type", "instance")}
    reason = device.missing.get("utilization_percent", "error")
    keys = "device_memory_bytes", "utilization_percent", "utilization_peak_percent"
    return Client(client.pid, values, dict.fromkeys(keys, reason))


def _status(readings: Readings, others_work: bool) -> Backend:
    """A TPU VM's image may carry NVIDIA's library too, and that it does not start is no fault."""
    if readings.needed or not others_work:
        return readings.status
    return Backend(readings.status.name, "absent", "none of its cards is on the PCI bus")


def _flag_nameless(devices: list[Device], processes: list[Process]) -> list[Device]:
    """A process that /proc could not be asked about may belong to any job."""
    doubtful = {
        process.device
        for process in processes
        if process.job is None and process.missing.get("started") != "gone"
    }
    return [
        replace(each, hidden_processes=True) if each.id in doubtful else each for each in devices
    ]
