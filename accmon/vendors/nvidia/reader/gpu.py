"""One GPU through its whole life: opening, reading, hanging, getting lost, sleeping."""

import time
from collections.abc import Sequence

import pynvml as nvml
from msgspec import Struct
from msgspec.structs import replace

from accmon import system
from accmon.model.device import Device, DeviceState, Instance, id_while_asleep
from accmon.model.metrics import Missing, with_readings, with_reason
from accmon.model.settings import Settings
from accmon.model.snapshot import Process
from accmon.system import pci
from accmon.system.tasks import Failed, Task
from accmon.vendors.nvidia import codes, explain
from accmon.vendors.nvidia.reader import rates
from accmon.vendors.nvidia.reader.events import XidWatch
from accmon.vendors.nvidia.reader.gpm import GpmReader, GpuActivity
from accmon.vendors.nvidia.reader.library import DriverError, Handle, attempt, call
from accmon.vendors.nvidia.reader.mig import MigReader
from accmon.vendors.nvidia.reader.probes import (
    ENGINE_KEYS,
    IS_NUMA_NODE,
    JPEG_PERCENT,
    OPTICAL_FLOW_PERCENT,
    PROBES,
)
from accmon.vendors.nvidia.reader.processes import GpuProcesses
from accmon.vendors.nvidia.reader.samples import Shares
from accmon.vendors.nvidia.reader.schedule import RetriedCall, Schedule

_REOPEN_SECONDS = 3.0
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


class GpuReading(Struct, frozen=True):
    # By key of Device, a value or Missing.
    readings: dict[str, object]
    instances: tuple[Instance, ...]
    processes: list[Process]
    list_problem: Missing | None
    hidden_processes: bool
    is_failing: bool


class NvidiaGpu:
    """`card` is given only where a GPU may be asleep, and is then opened by its address."""

    def __init__(
        self,
        index: int,
        card: pci.Function | None,
        xids: XidWatch,
        settings: Settings,
        earlier: Sequence[Device],
    ) -> None:
        self.index = index
        # The N of /dev/nvidiaN.
        self.minor: int | None = None
        self.opened: OpenGpu | None = None
        # This tick's, if it has one.
        self.reading: GpuReading | None = None
        self._card, self._xids, self._settings = card, xids, settings
        self._identity = _first_identity(index, card, earlier)
        self._identification = RetriedCall()
        # NVML's code for why it is not open.
        self._failure: int | None = None
        self._has_opened = False
        self._asleep = False
        self._between_ticks = False
        self._was_awake_between_ticks = False
        # Two tasks, so that a GPU that crashes the driver when it is read can still be named.
        self.opener = Task(f"nvidia/{index}/open", self._open)
        self.task = Task(f"nvidia/{index}", self._read)

    @property
    def bus_id(self) -> str | None:
        return self._identity.bus_id

    @property
    def has_call_in_flight(self) -> bool:
        sampler = [opened.pcie.sampler] if (opened := self.opened) else []
        return any(each.in_flight for each in (self.opener, self.task, *sampler))

    @property
    def is_withheld(self) -> bool:
        """A container sees the whole bus, and its driver only the cards that it was given."""
        return self._failure == codes.NOT_FOUND and not self._has_opened and system.in_container()

    def begin_tick(self) -> None:
        self.reading = None
        self._asleep = self._card is not None and self._card.asleep

    @property
    def wants_opening(self) -> bool:
        waited = time.monotonic() - self.opener.started_at
        return self.opened is None and not self._asleep and waited >= _REOPEN_SECONDS

    def reading_task(self, between_ticks: bool = False) -> Task[object] | None:
        if between_ticks and not self._asleep:
            self._was_awake_between_ticks = True
        if self.opened is None or self._asleep or self.task.in_flight:
            return None
        self._between_ticks = between_ticks
        return self.task

    def take_reading(self) -> None:
        """For after the task has run on this tick. A later answer would be an old one."""
        outcome = self.task.outcome
        self.reading = None if isinstance(outcome, Failed) else outcome

    def close(self, failure: int | None = None) -> None:
        self.opened, self._failure = None, failure

    def _open(self) -> None:
        label = f"GPU {self.index}"
        try:
            if self._card:
                pointer = call(label, nvml.nvmlDeviceGetHandleByPciBusId, self._card.bus_id)
            else:
                pointer = call(label, nvml.nvmlDeviceGetHandleByIndex, self.index)
            handle = Handle(pointer, label).for_reading("its identity")
            self._identify(handle)
        except DriverError as error:
            self._failure = error.code
            return
        self._has_opened = True
        if isinstance(minor := attempt(lambda: handle.ask(nvml.nvmlDeviceGetMinorNumber)), int):
            self.minor = minor
        opened = OpenGpu(handle, self.task.name, self._settings)
        if self._was_awake_between_ticks:
            opened.shares.note_gap()
        self.opened = opened

    def _identify(self, handle: Handle) -> None:
        """What cannot be read now keeps the value that it had, and is asked for again."""
        bus_id = attempt(lambda: str(handle.ask(nvml.nvmlDeviceGetPciInfo).busId))
        name = attempt(lambda: handle.text("nvmlDeviceGetName"))
        uuid = attempt(lambda: handle.text("nvmlDeviceGetUUID"))
        if problems := [each for each in (uuid, bus_id, name) if isinstance(each, Missing)]:
            self._identification.failed(problems[0])
        else:
            self._identification.succeeded()
        known = self._identity
        if isinstance(bus_id, str) and bus_id:
            id = id_while_asleep(bus_id) if known.id.startswith("GPU-unknown") else known.id
            known = replace(known, id=id, bus_id=bus_id)
            if self._card is None and pci.at(bus_id).read("power/control") == "auto":
                self._card = pci.at(bus_id)
        self._identity = replace(
            known,
            id=uuid if isinstance(uuid, str) else known.id,
            name=name if isinstance(name, str) else known.name,
        )

    def _read(self) -> GpuReading | None:
        if (opened := self.opened) is None:
            return None
        try:
            if self._between_ticks:
                opened.processes.read_samples()
                return None
            if self._identification.problem and self._identification.is_due:
                self._identify(opened.handle)
            self._xids.register(opened.handle, self._identity.id)
            reading = opened.read(self._identity.id)
        except DriverError as error:
            # A handle that has failed is never used again: that has crashed other monitors.
            self.close(error.code)
            return None
        self._failure = None
        return reading

    def device(self, layout: dict[str, object], others_work: bool) -> Device:
        """Its row for this tick. `layout` has its readings of the topology."""
        id = self._identity.id
        was_awake, self._was_awake_between_ticks = self._was_awake_between_ticks, False
        row = replace(self._identity, xids=self._xids.latest[id])
        if (reading := self.reading) is None:
            state, detail, reason = self._why_unread(others_work)
            # Nothing has run on a GPU that has slept since the last tick.
            hidden = state != "asleep" or was_awake
            row = replace(row, state=state, detail=detail, hidden_processes=hidden)
            row = with_reason(replace(row, xid_errors=self._xids.seen_on(id) or None), reason)
        else:
            row = replace(
                row, instances=reading.instances, hidden_processes=reading.hidden_processes
            )
            if reading.is_failing:
                row = replace(row, state="failing", detail=explain.FAILING)
            elif problem := reading.list_problem:
                row = replace(row, detail=f"Its process list cannot be read ({problem.reason}).")
            readings = {**reading.readings, **layout, "xid_errors": self._xids.count_of(id)}
            row, reason = with_reason(with_readings(row, readings), "unsupported"), "unsupported"
        return row if row.bus_id else with_readings(row, {"bus_id": Missing(reason)})

    def _why_unread(self, others_work: bool) -> tuple[DeviceState, str, str]:
        """Its state, the detail of that, and the reason for its missing readings."""
        if self._asleep:
            return "asleep", explain.ASLEEP, "asleep"
        task = self.task if self.opened or self.task.in_flight else self.opener
        if task.in_flight:
            return "unresponsive", explain.not_answering(task.stalled_seconds), "timeout"
        if isinstance(failed := task.outcome, Failed) and failed.reason == "error":
            if failed.crashed:
                return "lost", explain.CRASHED, "lost"
            return "failing", explain.own_fault("Reading it", failed.what_happened), "error"
        if self._failure:
            state, detail = explain.device_failure(self._failure, others_work)
            return state, detail, state
        return "unresponsive", "The driver has not yet answered for it.", "timeout"


class OpenGpu:
    """All that is kept for one handle. It is dropped with that, and made anew for the next."""

    def __init__(self, handle: Handle, task_name: str, settings: Settings) -> None:
        self.handle = handle
        self.pcie = rates.PcieTraffic(handle, task_name)
        self.shares = Shares(handle, settings)
        self.processes = GpuProcesses(handle, self.shares, settings)
        self.activity = GpuActivity(handle)
        self._schedule = Schedule(handle, [*PROBES, *rates.probes(self.pcie)])
        self._mig = MigReader(handle)

    def read(self, device_id: str) -> GpuReading:
        """Raises DriverError when the device as a whole is out."""
        readings = self._read_probes()
        is_failing = len(self._schedule.error_codes.keys() & _VITAL_READINGS) >= _FAILING_COUNT
        partitions = self._mig.read(readings["mig_enabled"])
        self.activity.gpu_instances = {each.gpu_instance_id for each in partitions.instances}
        if (
            isinstance(readings["memory_used_bytes"], Missing)
            and partitions.memory_used is not None
        ):
            readings["memory_used_bytes"] = partitions.memory_used
        percent_now = readings["utilization_percent"]
        # Under MIG the parent's list needs privilege, and each instance's does not.
        self.processes.read(
            partitions.handles or {None: self.handle},
            percent_now if isinstance(percent_now, int | Missing) else None,
        )
        other_engine_works = self._read_engines(readings)
        problem = partitions.problem or self.processes.problem
        unaccounted = problem or self._unaccounted_memory(readings)
        utilization = self.shares.of_device()
        readings |= {
            "utilization_mean_percent": utilization.mean,
            "utilization_peak_percent": utilization.peak,
            "memory_unaccounted_bytes": unaccounted,
        }
        for key in (IS_NUMA_NODE, JPEG_PERCENT, OPTICAL_FLOW_PERCENT):
            del readings[key]
        rows = self.processes.rows(device_id, other_engine_works)
        self.shares.start_interval()
        hidden = bool(problem) or self.processes.may_hide_some(unaccounted)
        return GpuReading(readings, tuple(partitions.instances), rows, problem, hidden, is_failing)

    def with_activity(self, reading: GpuReading, gpm: GpmReader) -> GpuReading:
        activity = gpm.of_gpu(self.activity)
        self.pcie.set_pace(reading.readings, "pcie_rx_bytes_per_second" in activity)
        instances = (
            with_readings(each, gpm.of_instance(self.activity, each.gpu_instance_id))
            for each in reading.instances
        )
        return replace(reading, readings={**reading.readings, **activity}, instances=(*instances,))

    def _read_probes(self) -> dict[str, object]:
        self._schedule.run_due()
        errors = self._schedule.error_codes
        all_fail = errors.keys() >= {"utilization_percent", "temperature_celsius"}
        if all_fail and errors.get("memory_used_bytes") in (codes.UNKNOWN, codes.UNINITIALIZED):
            raise DriverError(errors["memory_used_bytes"])
        return dict(self._schedule.readings)

    def _read_engines(self, readings: dict[str, object]) -> bool:
        """Returns whether the JPEG or optical flow engine works, and no process has a share.

        While no process has one, an old reading of any engine would hide work, or outlast it.
        """
        if self.shares.working_pids(include_earlier=False):
            return False
        if self.processes.listed or _shows_work(readings, ENGINE_KEYS):
            self._schedule.refresh(ENGINE_KEYS)
            readings.update({key: self._schedule.readings[key] for key in ENGINE_KEYS})
        return _shows_work(readings, (JPEG_PERCENT, OPTICAL_FLOW_PERCENT))

    def _unaccounted_memory(self, readings: dict[str, object]) -> int | Missing:
        if readings[IS_NUMA_NODE] is True:
            return Missing("kernel_memory")
        if system.on_wsl():
            return Missing("outside_wsl")
        is_shared = readings["memory_shared"] is True
        return self.processes.unaccounted_memory(readings["memory_used_bytes"], is_shared)


def _shows_work(readings: dict[str, object], keys: tuple[str, ...]) -> bool:
    return any(isinstance(utilization := readings[key], int) and utilization > 0 for key in keys)


def _first_identity(index: int, card: pci.Function | None, earlier: Sequence[Device]) -> Device:
    """What it goes by until the driver names it."""
    for each in earlier:
        if each.bus_id == card.bus_id if card else each.index == index:
            return Device(each.id, "gpu", index, each.name, each.bus_id, vendor="nvidia")
    id = id_while_asleep(card.bus_id) if card else f"GPU-unknown-{index}"
    return Device(id, "gpu", index, "NVIDIA GPU", card.bus_id if card else None, vendor="nvidia")
