"""Runs one vendor's Reader. Whatever that raises, hangs on or crashes in becomes a state."""

import time
from collections.abc import Callable, Sequence

from msgspec.structs import replace

from accmon import system
from accmon.model.device import Device, DeviceState
from accmon.model.metrics import with_reason
from accmon.model.settings import Settings
from accmon.model.snapshot import Backend
from accmon.system.tasks import AnyTask, Failed, Task
from accmon.vendors import VENDORS, title_of
from accmon.vendors.base import Reader, Readings, Vendor

_REOPEN_SECONDS = 5.0
_NO_LONGER_LISTED = (
    f"The driver no longer lists it. Unless it was removed, look in {system.LOG_NAME}."
)
_NO_APPLE = (
    "Apple's GPUs are not supported. Watch a Linux machine from here with `accmon --host NAME`."
)


class _Absent(Reader):
    def __init__(self, backend: str, why: str) -> None:
        self._readings = Readings(Backend(backend, "absent", why))

    def read(self) -> Readings:
        return self._readings


def vendors_here() -> list[Vendor]:
    """On a system for which a vendor has no reader, it gets one that says so."""

    def absent(vendor: Vendor) -> Vendor:
        why = f"accmon reads no {title_of(vendor.backend)} device on {system.NAME}"
        return replace(vendor, open_reader=lambda _: _Absent(vendor.backend, why))

    if system.IS_MACOS:
        apple = _Absent("apple", _NO_APPLE)
        return [Vendor(name="apple", backend="apple", open_reader=lambda _: apple)]
    return [each if system.NAME in each.systems else absent(each) for each in VENDORS]


class VendorRunner:
    """The methods that return `task` have set it up for the caller to run."""

    def __init__(self, vendor: Vendor, settings: Settings) -> None:
        self._vendor, self._settings = vendor, settings
        self._reader: Reader | None = None
        self._step: Callable[[Reader], object] = Reader.waiting_for
        # One task for every step, so that a reader is never in two of them at once.
        self.task = Task(vendor.backend, self._run_step)
        self._ready_by = time.monotonic() + settings.startup_limit
        self._is_reading = False
        earlier = settings.earlier.devices if settings.earlier else ()
        self._devices = tuple(each for each in earlier if each.vendor == vendor.name)
        self._have_answered = {each.id for each in self._devices if each.state != "asleep"}
        self.includes_integrated = any(each.integrated for each in self._devices) or any(
            name in (vendor.name, "all") for name in settings.vendors
        )

    def _run_step(self) -> object:
        self._reader = self._reader or self._vendor.open_reader(self._settings)
        return self._step(self._reader)

    def _set_up(self, step: Callable[[Reader], object]) -> list[Task[object]]:
        if self.task.in_flight:
            return []
        self._step = step
        return [self.task]

    def starting(self) -> list[Task[object]]:
        return self._set_up(lambda reader: reader.waiting_for())

    def reading(self) -> list[AnyTask]:
        waited = time.monotonic() - self.task.started_at
        due = self._set_up(self._read) if self._reader or waited >= _REOPEN_SECONDS else []
        self._is_reading = bool(due)
        return [*self._reader.tasks_before_read(), *due] if due and self._reader else [*due]

    def _read(self, reader: Reader) -> Readings:
        if self.includes_integrated:
            reader.include_integrated()
        return reader.read()

    def between_ticks(self) -> list[Task[object]]:
        return self._set_up(lambda reader: reader.between_ticks()) if self._reader else []

    def closing(self) -> list[Task[object]]:
        return self._set_up(lambda reader: reader.close()) if self._reader else []

    def waiting_for(self) -> str | None:
        """After `starting` has run."""
        if self.task.in_flight and time.monotonic() < self._ready_by:
            return f"Waiting for the {self._vendor.backend} driver to start."
        outcome = self.task.outcome
        return outcome if isinstance(outcome, str) else None

    def readings(self) -> Readings:
        """After `reading` has run. If that failed, the last devices stay, without readings."""
        outcome = self.task.outcome
        if isinstance(outcome, Readings) and self._is_reading:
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


def numbered(by_vendor: Sequence[Sequence[Device]]) -> list[Device]:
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
