"""The NVIDIA backend: starts the driver, and reads every GPU under the tick's deadline."""

import time
from functools import partial
from typing import Any

import pynvml as nvml

from accmon.model.settings import Settings
from accmon.model.snapshot import Backend
from accmon.system.lanes import Lane
from accmon.vendors.backend import Client, Readings
from accmon.vendors.nvidia import explain, library, machine, topology
from accmon.vendors.nvidia.events import XidQueue
from accmon.vendors.nvidia.gpu import Gpu

_RETRY_SECONDS = 5.0
_MAPPING_PATIENCE = 0.1
_OPEN_PATIENCE = 2.0
# Each card takes seconds to start, so with this many a long start proves no fault.
_MANY_CARDS = 2
_LONG_INTERVAL = 2.0

_status = partial(Backend, "nvidia")


class Nvidia:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._began = time.monotonic()
        self._startup_limit = settings.startup_limit
        self._status = _status("failed", explain.START_CRASHED)
        self._queue: XidQueue | None = None
        self._gpus: list[Gpu] = []
        self._starter = Lane("nvidia", self._start_driver)
        self._events = Lane("nvidia/events", self._drain_events)
        self._mapper = Lane("nvidia/topology", self._map_topology)
        self._mapped: list[int] = []
        self._ticks = 0
        everything = machine.cards()
        self._has_cards = bool(everything)
        # A card that is bound to vfio-pci or nouveau is none of this driver's. One that is bound
        # to nothing may be, but only until the driver is loaded.
        cards = [card for card in everything if card.driver == "nvidia"]
        cards = cards or [card for card in everything if card.driver is None]
        if len(cards) >= _MANY_CARDS and not machine.runs_persistence_daemon():
            self._startup_limit = max(self._startup_limit, Settings().startup_limit)
        if any(card.asleep for card in cards):
            self._gpus = [Gpu(index, card, settings) for index, card in enumerate(cards)]
        self._sleepers = cards if self._gpus else []
        self._try_starting()

    def _try_starting(self) -> None:
        if self._sleepers and all(card.asleep for card in self._sleepers):
            bound = any(card.driver for card in self._sleepers)
            self._status = _status("ok", None if bound else "No driver is bound to the card.")
        elif self._starter.name not in self._settings.crashed:
            self._starter.start()

    def prepare(self, deadline: float) -> str | None:
        waited = time.monotonic() - self._began
        if self._starter.wait(deadline) and self._opened(deadline):
            return None
        if waited >= self._startup_limit:
            return None
        return (
            f"Waiting for the NVIDIA driver to start ({waited:.0f} s). "
            "This can take 30 s on a large host without persistence mode."
        )

    def _opened(self, deadline: float) -> bool:
        """Opening may be slow for all GPUs. One that is far slower than the rest is hung."""
        openers = [gpu.opener for gpu in self._gpus if gpu.opener.started_at]
        waiting = [lane for lane in openers if not lane.wait(deadline)]
        done = [lane.last_duration for lane in openers if not lane.out]
        if not waiting or not done:
            return not waiting
        return waiting[0].seconds_out > _OPEN_PATIENCE + 3 * max(done)

    def due(self) -> list[Lane[Any]]:
        if not self._starter.wait(0):
            return []
        if self._queue is None and time.monotonic() - self._starter.started_at >= _RETRY_SECONDS:
            self._try_starting()
        lanes: list[Lane[Any]] = [gpu.lane for gpu in self._gpus if gpu.is_due()]
        if self._queue and self._events.name not in self._settings.crashed:
            lanes.insert(0, self._events)
        return lanes

    def finish(self, deadline: float) -> Readings:
        self._ticks += 1
        status = self._status
        if not self._starter.wait(0) and self._starter.seconds_out > 1:
            status = _status("failed", explain.not_answering(self._starter.seconds_out))
        self._starter.take()
        some_work = any(gpu.reader for gpu in self._gpus)
        if self._settings.topology and self._settings.interval > _LONG_INTERVAL:
            # The next snapshot is too far off to leave the map to it.
            self._keep_topology()
        rows = [gpu.finish(deadline, some_work) for gpu in self._gpus if not gpu.is_withheld]
        if self._settings.topology and self._ticks > 1:
            self._keep_topology()
        clients: list[Client] = [client for _, each in rows for client in each]
        needed = self._has_cards or status.state != "failed"
        return Readings(status, tuple(device for device, _ in rows), tuple(clients), needed)

    def _start_driver(self) -> None:
        try:
            library.load()
            nvml.nvmlInit()
        except OSError as error:
            self._status = _status(*explain.no_library(error))
            return
        except nvml.NVMLError as error:
            self._status = _status("failed", explain.start_failure(error.value))
            return
        try:
            count = nvml.nvmlDeviceGetCount()
            problem = None if count else explain.no_gpu()
        except nvml.NVMLError as error:
            problem = explain.start_failure(error.value)
        driver = library.optional(library.text, "nvmlSystemGetDriverVersion")
        cuda = library.optional(nvml.nvmlSystemGetCudaDriverVersion)
        versions = driver, f"{cuda // 1000}.{cuda % 1000 // 10}" if cuda else None
        if problem:
            self._status = _status("failed", problem, *versions)
            library.optional(nvml.nvmlShutdown)
            return
        self._queue = XidQueue()
        self._gpus = self._gpus or [Gpu(index, None, self._settings) for index in range(count)]
        for gpu in self._gpus:
            gpu.queue = self._queue
            gpu.open()
        self._status = _status("ok", None, *versions)

    def _drain_events(self) -> None:
        for address, xid in self._queue.drain() if self._queue else ():
            for gpu in self._gpus:
                if gpu.address == address:
                    gpu.note_xid(xid)

    def _keep_topology(self) -> None:
        """Map the GPUs once, and again when one that was left out becomes usable."""
        usable = [gpu.index for gpu in self._gpus if gpu.is_usable()]
        if self._mapper.name in self._settings.crashed or set(usable) <= set(self._mapped):
            return
        if self._mapper.wait(0):
            self._mapped = usable
            self._mapper.start()
            self._mapper.wait(time.monotonic() + _MAPPING_PATIENCE)

    def _map_topology(self) -> None:
        ports = [
            topology.read_ports(reader.handle, gpu.bus_id)
            if (reader := gpu.reader) and gpu.index in self._mapped
            else None
            for gpu in self._gpus
        ]
        for gpu, own, links in zip(self._gpus, ports, topology.links_between(ports), strict=True):
            if own:
                gpu.layout = {**own.affinities, "links": links}

    def close(self, deadline: float) -> None:
        lanes: list[Lane[Any]] = [self._starter, self._events, self._mapper]
        lanes += [lane for gpu in self._gpus for lane in (gpu.lane, gpu.opener)]
        # Shutting NVML down under a call that is still out could crash it.
        if self._queue and all(lane.wait(0) for lane in lanes):
            closer = Lane("nvidia/close", partial(self._shut_down, self._queue, deadline))
            closer.start()
            closer.wait(deadline)

    def _shut_down(self, queue: XidQueue, deadline: float) -> None:
        if all(gpu.reader.close(deadline) for gpu in self._gpus if gpu.reader):
            queue.close()
            library.optional(nvml.nvmlShutdown)
