"""--device, --vendor, --user and --pid, applied in one place for every output."""

import re
from collections.abc import Collection, Iterable
from typing import NamedTuple, Protocol

from msgspec.structs import replace

from accmon.model.device import vendor_of_kind
from accmon.model.snapshot import Snapshot


def _bus_address(text: str) -> str:
    """One spelling for 00000000:2F:00.0, 0000:2f:00.0 and 2F:00.0."""
    *domain, bus, slot = ["", *text.lower().split(":")]
    return f"{''.join(domain).lstrip('0')}:{bus}:{slot}"


class _Identified(Protocol):
    """A device, or its account."""

    @property
    def id(self) -> str: ...
    @property
    def kind(self) -> str: ...
    @property
    def vendor(self) -> str: ...
    @property
    def index(self) -> int: ...
    @property
    def bus_id(self) -> str | None: ...


def _selects(selector: str, device: _Identified) -> bool:
    index, bus_id = device.index, device.bus_id
    if selector.lower() in (str(index), f"{device.kind}{index}", device.id.lower()):
        return True
    if span := re.fullmatch("([0-9]{1,9})-([0-9]{1,9})", selector):
        return int(span[1]) <= index <= int(span[2])
    return bus_id is not None and _bus_address(selector) == _bus_address(bus_id)


class Filters(NamedTuple):
    devices: tuple[str, ...] = ()
    users: tuple[str, ...] = ()
    pids: tuple[int, ...] = ()
    vendors: tuple[str, ...] = ()

    @property
    def by_device(self) -> bool:
        return bool(self.devices or self.vendors)

    @property
    def by_owner(self) -> bool:
        return bool(self.users or self.pids)

    def unmatched(self, snapshot: Snapshot) -> list[str]:
        """The words of --device that select nothing."""
        devices = list(filter(self.wants_vendor, snapshot.devices))
        return [each for each in self.devices if not any(_selects(each, d) for d in devices)]

    def wants_vendor(self, device: _Identified) -> bool:
        return not self.vendors or (device.vendor or vendor_of_kind(device.kind)) in self.vendors

    def wants_device(self, device: _Identified) -> bool:
        is_named = not self.devices or any(_selects(each, device) for each in self.devices)
        return is_named and self.wants_vendor(device)

    def wants_owner(self, user: str | None, pids: Iterable[int | None]) -> bool:
        if self.users and user not in self.users:
            return False
        return not self.pids or any(pid in self.pids for pid in pids)

    def wants_place(self, devices: Iterable[str], wanted: Collection[str]) -> bool:
        return not self.by_device or any(device in wanted for device in devices)

    def apply(self, snapshot: Snapshot) -> Snapshot:
        if not any(self):
            return snapshot
        devices = list(filter(self.wants_device, snapshot.devices))
        ids = {device.id for device in devices}
        processes = [
            process
            for process in snapshot.processes
            if process.device in ids and self.wants_owner(process.user, [process.pid])
        ]
        # Whoever reads the result must not take the processes that are left for all of them.
        kept = set(map(id, processes))
        thinned = {process.device for process in snapshot.processes if id(process) not in kept}
        devices = [replace(d, hidden_processes=True) if d.id in thinned else d for d in devices]
        named = {process.job for process in processes}
        jobs = [
            job
            for job in snapshot.jobs
            if job.id in named
            or (
                self.wants_owner(job.user, [job.pid])
                and self.wants_place(job.devices + (job.assigned_devices or ()), ids)
            )
        ]
        return replace(
            snapshot,
            hidden_devices=snapshot.hidden_devices or len(devices) < len(snapshot.devices),
            devices=tuple(devices),
            processes=tuple(processes),
            jobs=tuple(jobs),
        )
