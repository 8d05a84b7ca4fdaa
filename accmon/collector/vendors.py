"""Runs every vendor's Reader. Whatever one raises, hangs on or crashes in becomes a state."""

import time
from collections.abc import Callable, Collection, Mapping, Sequence

from msgspec import Struct
from msgspec.structs import replace

from accmon import system
from accmon.model.device import Device, DeviceState
from accmon.model.metrics import with_reason
from accmon.model.settings import Settings
from accmon.model.snapshot import Backend, Process
from accmon.system import tasks
from accmon.system.tasks import HUNG_SECONDS, Failed, Task
from accmon.vendors import VENDORS, title_of
from accmon.vendors.base import Reader, Readings, Vendor

_Step = Callable[["_VendorRunner"], object]

_REOPEN_SECONDS = 5.0
# How long starting and closing are waited for at a time.
_BRIEF_SECONDS = 0.3
_NO_LONGER_LISTED = (
    f"The driver no longer lists it. Unless it was removed, look in {system.LOG_NAME}."
)
_NO_APPLE = (
    "Apple's GPUs are not supported. Watch a Linux machine from here with `accmon --host NAME`."
)


class Listing(Struct, frozen=True):
    """What all the drivers say on one tick."""

    backends: Sequence[Backend]
    devices: Sequence[Device]
    rows: Sequence[Process]
    # By device id, the reason for each whose list of processes is incomplete.
    unread: Mapping[str, str]
    # As in `Readings`.
    minors: Mapping[str, int]
    # The vendors that have an integrated GPU which is not among `devices`.
    left_out: Collection[str]


class Vendors:
    def __init__(self, settings: Settings) -> None:
        self._runners = [_VendorRunner(vendor, settings) for vendor in _vendors_here()]

    def waiting_for(self) -> str | None:
        _run_step(self._runners, _VendorRunner.ask_if_ready, _BRIEF_SECONDS)
        return " ".join(filter(None, (each.waiting_for() for each in self._runners))) or None

    def read(self) -> Listing:
        readings = _read(self._runners)
        if _has_only_integrated(readings.values()):
            # Unless --vendor asks for it, an integrated GPU is read only where nothing else is.
            integrated = [runner for runner, each in readings.items() if each.leaves_out_integrated]
            for runner in integrated:
                runner.includes_integrated = True
            readings |= _read(integrated)
        return _listing(list(readings.values()))

    def between_ticks(self) -> None:
        _run_step(self._opened(), _VendorRunner.between_ticks)

    def close(self) -> None:
        _run_step(self._opened(), _VendorRunner.close, _BRIEF_SECONDS)

    def _opened(self) -> list["_VendorRunner"]:
        return [each for each in self._runners if each.is_open]


class _VendorRunner:
    """One vendor's Reader, the task in which it runs, and the devices that it has listed."""

    def __init__(self, vendor: Vendor, settings: Settings) -> None:
        self._vendor, self._settings = vendor, settings
        self._reader: Reader | None = None
        # One task for every step, so that a reader is never in two of them at once.
        self.step: _Step = _VendorRunner.ask_if_ready
        self.task = Task(vendor.backend, lambda: self.step(self))
        self._ready_by = time.monotonic() + settings.startup_limit
        earlier = settings.earlier.devices if settings.earlier else ()
        self._devices = tuple(each for each in earlier if each.vendor == vendor.name)
        self._have_answered = {each.id for each in self._devices if each.state != "asleep"}
        self.includes_integrated = any(each.integrated for each in self._devices) or any(
            name in (vendor.name, "all") for name in settings.vendors
        )

    # The steps. They run in the task, and may block.

    def ask_if_ready(self) -> str | None:
        return self._open().waiting_for()

    def read(self) -> Readings:
        reader = self._open()
        if self.includes_integrated:
            reader.include_integrated()
        return reader.read()

    def between_ticks(self) -> None:
        self._open().between_ticks()

    def close(self) -> None:
        self._open().close()

    def _open(self) -> Reader:
        self._reader = self._reader or self._vendor.open_reader(self._settings)
        return self._reader

    # What has come of them.

    @property
    def is_open(self) -> bool:
        return self._reader is not None

    @property
    def can_read(self) -> bool:
        """One whose reader could not be opened is tried again every few seconds."""
        waited = time.monotonic() - self.task.started_at
        return not self.task.in_flight and (self.is_open or waited >= _REOPEN_SECONDS)

    def waiting_for(self) -> str | None:
        self.task.wait(_BRIEF_SECONDS)
        if self.task.in_flight and time.monotonic() < self._ready_by:
            return f"Waiting for the {self._vendor.backend} driver to start."
        outcome = self.task.outcome
        return outcome if isinstance(outcome, str) else None

    def readings(self, was_asked: bool) -> Readings:
        """Without an answer on this tick, the last devices stay, with no readings."""
        outcome = self.task.outcome
        if isinstance(outcome, Readings) and was_asked:
            name = self._vendor.name
            listed = [
                each if each.vendor == name else replace(each, vendor=name)
                for each in outcome.devices
            ]
            self._have_answered.update(each.id for each in listed if each.state == "ok")
            self._devices = (*listed, *self._vanished(listed, outcome.status))
            return replace(outcome, devices=self._devices)
        failed = outcome if isinstance(outcome, Failed) else Failed("timeout", "answered too late")
        detail = f"The {self._vendor.backend} reader {failed.what_happened}. {_advice(failed)}"
        state: DeviceState = "unresponsive" if failed.reason == "timeout" else "failing"
        devices = tuple(_unread(each, state, detail, failed.reason) for each in self._devices)
        return Readings(Backend(self._vendor.backend, "failed", detail), devices)

    def _vanished(self, devices: list[Device], status: Backend) -> list[Device]:
        """A device that was there and is no longer listed is lost. Its jobs may still live."""
        # A device's id changes when its driver first names it, so its address counts too.
        listed = {each.id for each in devices} | {each.bus_id for each in devices if each.bus_id}
        detail = (status.state == "failed" and status.detail) or _NO_LONGER_LISTED
        return [
            _unread(each, "lost", detail, "lost")
            for each in self._devices
            if each.id in self._have_answered
            and listed.isdisjoint((each.id, each.bus_id or each.id))
        ]


def _run_step(
    runners: Sequence[_VendorRunner], step: _Step, patience: float = HUNG_SECONDS
) -> None:
    """Those that are still in an earlier step are left out."""
    idle = [each for each in runners if not each.task.in_flight]
    for runner in idle:
        runner.step = step
    tasks.run_all([each.task for each in idle], patience)


def _read(runners: Sequence[_VendorRunner]) -> dict[_VendorRunner, Readings]:
    due = [each for each in runners if each.can_read]
    _run_step(due, _VendorRunner.read)
    return {each: each.readings(was_asked=each in due) for each in runners}


def _has_only_integrated(readings: Collection[Readings]) -> bool:
    return any(each.leaves_out_integrated for each in readings) and not any(
        each.devices or each.has_card or _status(each, True).state == "failed" for each in readings
    )


def _listing(readings: Sequence[Readings]) -> Listing:
    devices = _numbered([each.devices for each in readings])
    return Listing(
        backends=[_status(each, bool(devices)) for each in readings],
        devices=devices,
        rows=[row for each in readings for row in each.processes],
        unread={id: why for each in readings for id, why in _unread_lists(each).items()},
        minors={id: minor for each in readings for id, minor in each.minors.items()},
        left_out=[each.status.name for each in readings if each.leaves_out_integrated],
    )


def _status(readings: Readings, any_device: bool) -> Backend:
    return (readings.status_beside_others if any_device else None) or readings.status


def _unread_lists(readings: Readings) -> dict[str, str]:
    """For each device whose processes are not known on this tick, the reason."""
    return readings.unread_lists | {
        device.id: device.missing.get("utilization_percent", "error")
        for device in readings.devices
        if device.state == "asleep" or (not device.is_read and device.hidden_processes)
    }


def _numbered(by_vendor: Sequence[Sequence[Device]]) -> list[Device]:
    """Each kind's indices run on from one vendor to the next, with integrated GPUs last.

    A reader numbers its own devices from 0, and gives `links` by those numbers.
    """
    next_index: dict[str, int] = {}
    moves: list[dict[int, int]] = [{} for _ in by_vendor]
    placed = []
    for integrated in (False, True):
        for devices, move in zip(by_vendor, moves, strict=True):
            if group := [each for each in devices if each.integrated == integrated]:
                kind, indices = group[0].kind, [each.index for each in group]
                shift = max(next_index.get(kind, 0) - min(indices), 0)
                next_index[kind] = max(indices) + shift + 1
                move.update({index: index + shift for index in indices if shift})
                placed += [(each, move) for each in group]
    return [_moved(device, move) if move else device for device, move in placed]


def _moved(device: Device, move: dict[int, int]) -> Device:
    paths = {move.get(index, index): path for index, path in enumerate(device.links or ())}
    links = tuple(paths.get(index, "?") for index in range(max(paths) + 1)) if paths else None
    return replace(device, index=move.get(device.index, device.index), links=links)


def _advice(failed: Failed) -> str:
    if failed.crashed or failed.reason == "timeout":
        return f"Look in {system.LOG_NAME}; a driver update or a reboot usually helps."
    return "Install accmon afresh. If it recurs, please report it, with ACCMON_LOG=FILE's log."


def _unread(device: Device, state: DeviceState, detail: str, reason: str) -> Device:
    identity = device.id, device.kind, device.index, device.name, device.bus_id
    row = Device(*identity, state, detail, vendor=device.vendor, hidden_processes=True)
    return with_reason(replace(row, xids=device.xids, integrated=device.integrated), reason)


class _Absent(Reader):
    def __init__(self, backend: str, why: str) -> None:
        self._readings = Readings(Backend(backend, "absent", why))

    def read(self) -> Readings:
        return self._readings


def _vendors_here() -> list[Vendor]:
    """On a system for which a vendor has no reader, it gets one that says so."""

    def absent(vendor: Vendor) -> Vendor:
        why = f"accmon reads no {title_of(vendor.backend)} device on {system.NAME}"
        return replace(vendor, open_reader=lambda _: _Absent(vendor.backend, why))

    if system.IS_MACOS:
        apple = _Absent("apple", _NO_APPLE)
        return [Vendor(name="apple", backend="apple", open_reader=lambda _: apple)]
    return [each if system.NAME in each.systems else absent(each) for each in VENDORS]
