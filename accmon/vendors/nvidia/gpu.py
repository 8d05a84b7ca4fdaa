"""One GPU's row through its whole life: opening, reading, hanging, getting lost, sleeping."""

import time
from typing import Any

import pynvml as nvml
from msgspec.structs import replace

from accmon import system
from accmon.model.metrics import unknown
from accmon.model.settings import Settings
from accmon.model.snapshot import Device, DeviceState, Xid
from accmon.system import pci
from accmon.system.lanes import Lane
from accmon.vendors.backend import Client
from accmon.vendors.nvidia import explain, library, topology
from accmon.vendors.nvidia.events import XidQueue, address_of
from accmon.vendors.nvidia.reader import GpuReader, Sample

_REOPEN_SECONDS = 3.0
# A shorter delay is a busy driver, not a hung one.
_UNRESPONSIVE_SECONDS = 1.9
_XIDS_KEPT = 8
_BLANK = Device("", "gpu", 0, "")


class Gpu:
    """`card` is given only where a GPU may be asleep, and is then opened by its address."""

    def __init__(self, index: int, card: pci.Function | None, settings: Settings) -> None:
        self.index = index
        self.queue: XidQueue | None = None
        self.reader: GpuReader | None = None
        self.address = 0
        self.bus_id = card.bus_id if card else None
        self.layout: dict[str, Any] | None = None
        self._card = card
        self._settings = settings
        self._id = f"PCI-{card.bus_id}" if card else f"GPU-unknown-{index}"
        self._name = "NVIDIA GPU"
        self._failure: int | None = None
        self._xids: tuple[Xid, ...] = ()
        self._xid_count = 0
        self._xid_problem: str | None = None
        # Two lanes, so that a GPU that crashes the driver when read can still be named.
        self.opener = Lane(f"nvidia/{index}/open", self._open)
        self.lane = Lane(f"nvidia/{index}", self._read)
        self._asleep = False

    def is_usable(self) -> bool:
        return self.reader is not None and self.lane.wait(0) and not self._asleep

    @property
    def is_withheld(self) -> bool:
        """A container sees the whole bus, and its driver only the cards that it was given."""
        return self._failure == library.NOT_FOUND and not self.address and system.in_container()

    def open(self) -> None:
        if self.opener.name in self._settings.crashed:
            self._failure = explain.CRASH
        elif self.queue and not (self._card and self._card.asleep):
            self.opener.start()

    def is_due(self) -> bool:
        """Whether it can be read on this tick. One that has failed is opened afresh."""
        self._asleep = self._card is not None and self._card.asleep
        if self._asleep or not self.opener.wait(0):
            return False
        if not self.reader and time.monotonic() - self.opener.started_at >= _REOPEN_SECONDS:
            self.open()
            return False
        return self.reader is not None

    def finish(self, deadline: float, others_work: bool) -> tuple[Device, list[Client]]:
        if self._asleep:
            return self._without_readings("asleep", explain.ASLEEP, "asleep"), []
        if sample := self.lane.result(deadline):
            return self._device(sample), sample.clients
        waited = max(self.lane.seconds_out, self.opener.seconds_out)
        if waited >= _UNRESPONSIVE_SECONDS:
            detail = explain.not_answering(waited)
            return self._without_readings("unresponsive", detail, "timeout"), []
        if self._failure:
            state, detail = explain.device_failure(self._failure, others_work)
            return self._without_readings(state, detail, reason=state), []
        return self._without_readings("ok", "Waiting for the driver to answer.", "timeout"), []

    def note_xid(self, xid: Xid) -> None:
        self._xids = (*self._xids, xid)[-_XIDS_KEPT:]
        self._xid_count += 1

    def _open(self) -> None:
        try:
            if self._card:
                handle = nvml.nvmlDeviceGetHandleByPciBusId(self._card.bus_id)
            else:
                handle = nvml.nvmlDeviceGetHandleByIndex(self.index)
        except nvml.NVMLError as error:
            self._failure = error.value
            return
        self._identify(handle)
        if self.lane.name in self._settings.crashed:
            self._failure = explain.CRASH
            return
        address = address_of(handle)
        if self.queue and (address != self.address or self._xid_problem):
            self.address, self._xid_problem = address, self.queue.register(handle)
        self.reader = GpuReader(handle, self._id, self.lane.name, self._settings)

    def _identify(self, handle: library.Handle) -> None:
        """What cannot be read now keeps the value that it had."""
        if info := library.optional(nvml.nvmlDeviceGetPciInfo, handle):
            self.bus_id = library.optional(getattr, info, "busId") or self.bus_id
        self._name = library.optional(library.text, "nvmlDeviceGetName", handle) or self._name
        if uuid := library.optional(library.text, "nvmlDeviceGetUUID", handle):
            self._id = uuid
        elif self.bus_id and self._id.startswith("GPU-unknown"):
            self._id = f"PCI-{self.bus_id}"
        if (
            self._card is None
            and self.bus_id
            and pci.at(self.bus_id).read("power/control") == "auto"
        ):
            self._card = pci.at(self.bus_id)

    def _read(self) -> Sample | None:
        if self.reader is None:
            return None
        try:
            sample = self.reader.read()
        except nvml.NVMLError as error:
            # A handle that has failed is never used again: that has crashed other monitors.
            reader, self.reader = self.reader, None
            self._failure = error.value
            reader.close(0)
            return None
        self._failure = None
        return sample

    def _device(self, sample: Sample) -> Device:
        values, missing = sample.values, sample.missing
        if self._xid_problem:
            missing["xid_errors"] = self._xid_problem
        else:
            values["xid_errors"] = self._xid_count
            del missing["xid_errors"]
        for key in topology.FIELDS:
            if self.layout is None:
                missing[key] = "pending"
            elif key in self.layout:
                values[key] = self.layout[key]
                del missing[key]
        return self._row(values, missing)

    def _without_readings(self, state: DeviceState, detail: str, reason: str) -> Device:
        values: dict[str, Any] = {"state": state, "detail": detail}
        # Nothing runs on a sleeping GPU.
        values["hidden_processes"] = state != "asleep"
        if self._xid_count:
            values["xid_errors"] = self._xid_count
        return self._row(values, unknown(Device, values, reason))

    def _row(self, values: dict[str, Any], missing: dict[str, str]) -> Device:
        if self.bus_id is None:
            missing["bus_id"] = missing.get("utilization_percent", "unsupported")
        identity = {"id": self._id, "index": self.index, "name": self._name, "bus_id": self.bus_id}
        return replace(_BLANK, xids=self._xids, missing=missing, **identity, **values)
