"""NVIDIA's Reader: starts the driver, notices new GPUs, and reads them all on each tick."""

import time
from collections.abc import Sequence

import pynvml as nvml
from msgspec.structs import replace

from accmon import log, system
from accmon.model.device import Device
from accmon.model.settings import Settings
from accmon.model.snapshot import FIRST_WINDOW_SECONDS, Backend
from accmon.system import pci, tasks
from accmon.system.tasks import HUNG_SECONDS, Failed, Task
from accmon.vendors.base import Reader, Readings
from accmon.vendors.nvidia import explain, machine
from accmon.vendors.nvidia.reader import library
from accmon.vendors.nvidia.reader.events import XidWatch
from accmon.vendors.nvidia.reader.gpm import GpmReader
from accmon.vendors.nvidia.reader.gpu import NvidiaGpu
from accmon.vendors.nvidia.reader.library import DriverError, attempt, call
from accmon.vendors.nvidia.reader.topology import Mapper

# Between two looks for a new GPU. A GPU's first reading looks back as far.
_RECHECK_SECONDS = FIRST_WINDOW_SECONDS
_POLL_SECONDS = 0.1
# Each card takes seconds to start, so with this many a long start proves no fault.
_MANY_CARDS = 2
# With a longer interval, the next snapshot is too far off to leave the topology to it.
_LONG_INTERVAL = 2.0


class NvidiaReader(Reader):
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._status = Backend("nvidia", "ok")
        self._is_started = False
        self._waits_for_a_card = False
        earlier = settings.earlier.devices if settings.earlier else ()
        self._devices = tuple(each for each in earlier if each.vendor == "nvidia")
        self._xids = XidWatch(self._devices)
        self._gpm = GpmReader(settings)
        self._use([])
        self._starter = Task("nvidia/start", self._start)
        self._counter = Task("nvidia/count", self._has_new_gpu)
        self._samplers: list[Task[object]] = []
        self._pcie_sampling = Task("nvidia/pcie", lambda: tasks.run_all(self._samplers))
        self._is_first_tick = True
        self._count = 0
        self._signs_of_gpus: set[str] = set()
        self._look_at_bus()
        patience = settings.startup_limit
        if len(self._cards) >= _MANY_CARDS and not machine.runs_persistence_daemon():
            patience = max(patience, Settings().startup_limit)
        self._began = self._checked_at = time.monotonic()
        self._ready_by = self._began + patience
        self._starter.start()

    def waiting_for(self) -> str | None:
        is_ready = self._starter.wait(_POLL_SECONDS) and self._are_opened()
        if is_ready or time.monotonic() >= self._ready_by:
            return None
        waiting = (
            f"Waiting for the NVIDIA driver to start ({time.monotonic() - self._began:.0f} s)."
        )
        why = " This can take 30 s on a large host without persistence mode."
        return waiting + why if system.IS_LINUX else waiting

    def read(self) -> Readings:
        self._start_again_if_needed()
        self._begin_tick()
        if self._is_started and not self._starter.in_flight:
            self._read_gpus()
            self._start_slow_readings()
        self._is_first_tick = False
        return self._readings()

    def between_ticks(self) -> None:
        if not self._starter.in_flight:
            self._begin_tick()
            due = [gpu for gpu in self._gpus if gpu.reading_task(between_ticks=True)]
            tasks.run_all([gpu.task for gpu in due])
            self._sample_traffic([gpu for gpu in due if not gpu.task.in_flight])

    def close(self) -> None:
        # Shutting NVML down under a call that is still in flight could crash it.
        if not self._starter.in_flight and not self._has_call_in_flight():
            self._shut_down()

    # Starting the driver

    def _use(self, cards: Sequence[pci.Function | None]) -> None:
        gpus = [
            NvidiaGpu(index, card, self._xids, self._settings, self._devices)
            for index, card in enumerate(cards)
        ]
        self._gpus, self._mapper = gpus, Mapper(gpus)

    def _look_at_bus(self) -> None:
        try:
            everything = machine.cards()
        except OSError as error:
            if system.IS_LINUX:
                log.exception("reading the PCI bus", error)
            everything, self._bus_is_empty = [], False
        else:
            self._bus_is_empty = not everything
        # A card that is bound to vfio-pci or nouveau is none of this driver's. One that is bound
        # to nothing may be, but only until the driver is loaded.
        bound = [card for card in everything if card.driver == "nvidia"]
        self._cards: list[pci.Function] = bound or [c for c in everything if c.driver is None]

    def _are_opened(self) -> bool:
        """Opening may be slow for all GPUs. One that is far slower than the rest is hung."""
        openers = [gpu.opener for gpu in self._gpus if gpu.opener.started_at]
        waiting = [each for each in openers if each.in_flight]
        durations = [each.duration for each in openers if not each.in_flight]
        if not waiting:
            return True
        waiting[0].wait(_POLL_SECONDS)
        limit = HUNG_SECONDS + 3 * max(durations) if durations else float("inf")
        return all(each.stalled_seconds > limit for each in waiting)

    def _start(self) -> None:
        self._shut_down()
        self._look_at_bus()
        some_sleep = any(card.asleep for card in self._cards)
        if some_sleep and len(self._gpus) != len(self._cards):
            # The driver would wake a card to number it, so they are opened by their addresses.
            self._use(self._cards)
        self._waits_for_a_card = some_sleep and all(card.asleep for card in self._cards)
        if self._waits_for_a_card:
            bound = any(card.driver for card in self._cards)
            self._status = Backend("nvidia", "ok", None if bound else explain.UNBOUND)
            return
        self._status, count = _initialise()
        self._is_started = self._status.state == "ok"
        if not self._is_started:
            return
        if not some_sleep and len(self._gpus) != count:
            self._use([None] * count)
        self._xids.open()
        self._begin_tick()
        self._count = count
        # Those that take longer carry on in the background.
        tasks.run_all([gpu.opener for gpu in self._gpus if gpu.wants_opening], patience=0.3)
        self._signs_of_gpus = self._look_for_gpus()

    def _look_for_gpus(self) -> set[str]:
        return {card.address for card in self._cards} | machine.device_nodes()

    def _has_new_gpu(self) -> bool:
        """NVML may count its GPUs only when it starts, so the system's files are asked too."""
        self._look_at_bus()
        if not self._look_for_gpus() <= self._signs_of_gpus:
            return True
        if any(card.asleep for card in self._cards):
            return False
        count = attempt(lambda: int(call("the number of GPUs", nvml.nvmlDeviceGetCount)))
        return isinstance(count, int) and count > self._count

    def _has_card_woken(self) -> bool:
        return self._waits_for_a_card and not all(card.asleep for card in self._cards)

    def _is_recheck_due(self) -> bool:
        # A command that is followed may use a new GPU and end, all within that time.
        if self._is_started and self._settings.followed:
            return True
        return time.monotonic() - self._checked_at >= _RECHECK_SECONDS

    def _start_again_if_needed(self) -> None:
        if not (self._is_recheck_due() or self._has_card_woken()) or self._starter.in_flight:
            return
        self._checked_at = time.monotonic()
        if self._is_started:
            tasks.run_all([self._counter])
            if self._counter.outcome is not True or self._has_call_in_flight():
                return
        tasks.run_all([self._starter])

    def _has_call_in_flight(self) -> bool:
        shared = self._counter, self._xids.task, self._mapper.task, self._gpm.task
        return any(each.in_flight for each in (*shared, self._pcie_sampling)) or any(
            gpu.has_call_in_flight for gpu in self._gpus
        )

    def _shut_down(self) -> None:
        if self._is_started:
            self._is_started = False
            for gpu in self._gpus:
                gpu.close()
            self._gpm.close()
            self._xids.close()
            attempt(lambda: call("closing", nvml.nvmlShutdown))

    # One tick

    def _begin_tick(self) -> None:
        for gpu in self._gpus:
            gpu.begin_tick()

    def _read_gpus(self) -> None:
        tasks.run_all([gpu.opener for gpu in self._gpus if gpu.wants_opening])
        due = [gpu for gpu in self._gpus if gpu.reading_task()]
        tasks.run_all([*(gpu.task for gpu in due), self._xids.task])
        for gpu in due:
            gpu.take_reading()
        self._gpm.update(opened.activity for gpu in due if gpu.reading and (opened := gpu.opened))
        for gpu in due:
            if gpu.reading and (opened := gpu.opened):
                gpu.reading = opened.with_activity(gpu.reading, self._gpm)

    def _start_slow_readings(self) -> None:
        is_long = self._settings.interval > _LONG_INTERVAL
        if self._settings.topology and (is_long or not self._is_first_tick):
            self._mapper.keep_up(wait=is_long)
        # Not on the first tick, so that a single snapshot does not wait for it on the way out.
        if not self._is_first_tick:
            self._sample_traffic([gpu for gpu in self._gpus if gpu.reading])

    def _sample_traffic(self, gpus: list[NvidiaGpu]) -> None:
        traffic = [opened.pcie for gpu in gpus if (opened := gpu.opened)]
        due: list[Task[object]] = [each.sampler for each in traffic if each.wants_sample]
        if due and not self._pcie_sampling.in_flight:
            self._samplers = due
            self._pcie_sampling.start()

    def _readings(self) -> Readings:
        gpus = [gpu for gpu in self._gpus if not gpu.is_withheld]
        some_work = any(gpu.reading for gpu in gpus)
        devices = [gpu.device(self._mapper.readings_of(gpu), some_work) for gpu in gpus]
        self._devices = tuple(devices) or self._devices
        status = self._backend()
        return Readings(
            status,
            self._with_side_failures(devices),
            tuple(row for gpu in gpus if gpu.reading for row in gpu.reading.processes),
            unread_lists={
                device.id: gpu.reading.list_problem.reason
                for gpu, device in zip(gpus, devices, strict=True)
                if gpu.reading and gpu.reading.list_problem
            },
            minors={
                device.id: gpu.minor
                for gpu, device in zip(gpus, devices, strict=True)
                if gpu.minor is not None
            },
            # A TPU VM's image may carry NVIDIA's library, and that it does not start is no fault.
            status_beside_others=Backend("nvidia", "absent", "none of its cards is on the PCI bus")
            if self._bus_is_empty and status.state == "failed"
            else None,
            has_card=bool(self._cards),
        )

    def _backend(self) -> Backend:
        outcome = self._starter.outcome
        if not isinstance(outcome, Failed):
            return self._status
        if self._starter.in_flight:
            detail = explain.not_answering(time.monotonic() - self._starter.started_at)
        elif outcome.crashed:
            detail = explain.START_CRASHED
        else:
            detail = explain.own_fault("Starting the NVIDIA driver", outcome.what_happened)
        return Backend("nvidia", "failed", detail)

    def _with_side_failures(self, devices: list[Device]) -> tuple[Device, ...]:
        """Work for all GPUs that raised or crashed costs only its own readings, and says so."""
        for what, task in (
            ("Watching for Xids", self._xids.task),
            ("Mapping", self._mapper.task),
            ("Reading GPM, which --no-gpm turns off,", self._gpm.task),
        ):
            if isinstance(failed := task.outcome, Failed) and failed.reason == "error":
                text = explain.own_fault(what, failed.what_happened)
                devices = [replace(d, detail=f"{d.detail or ''} {text}".lstrip()) for d in devices]
        return tuple(devices)


def _initialise() -> tuple[Backend, int]:
    """How the driver is, and how many GPUs it has. It stays started only if it is ok."""
    try:
        library.load()
        call("starting", nvml.nvmlInit)
    except OSError as error:
        return Backend("nvidia", *explain.no_library(error)), 0
    except DriverError as error:
        return Backend(
            "nvidia", "failed", explain.start_failure(error.code, library.loaded_path())
        ), 0
    driver = attempt(lambda: library.text("driver_version", "nvmlSystemGetDriverVersion"))
    cuda = attempt(lambda: int(call("cuda_version", nvml.nvmlSystemGetCudaDriverVersion)))
    status = Backend(
        "nvidia",
        "ok",
        driver_version=driver if isinstance(driver, str) else None,
        cuda_version=f"{cuda // 1000}.{cuda % 1000 // 10}" if isinstance(cuda, int) else None,
    )
    try:
        if count := call("the number of GPUs", nvml.nvmlDeviceGetCount):
            return status, count
        problem = explain.no_gpu()
    except DriverError as error:
        problem = explain.start_failure(error.code, library.loaded_path())
    attempt(lambda: call("closing", nvml.nvmlShutdown))
    return replace(status, state="failed", detail=problem), 0
