"""What a vendor's module provides."""

from typing import Any, NamedTuple, Protocol

from accmon.model.snapshot import Backend, Device
from accmon.system.lanes import Lane


class Client(NamedTuple):
    """A process on a device, as far as the driver knows it."""

    pid: int
    # Fields of Process: device, type, and the readings that the driver has.
    values: dict[str, Any]
    missing: dict[str, str]
    # False where the pid may be a number from another PID namespace.
    confirmed: bool = True


class Readings(NamedTuple):
    status: Backend
    devices: tuple[Device, ...] = ()
    clients: tuple[Client, ...] = ()
    # False where the driver fails, and the bus shows nothing for it to drive.
    needed: bool = True


class Vendor(Protocol):
    """No method may outlast its deadline, a time.monotonic() reading: use lanes."""

    def prepare(self, deadline: float) -> str | None:
        """Initialise. Returns what is still being waited for, or None when ready."""

    def due(self) -> list[Lane[Any]]:
        """The lanes that this tick must run. The collector runs them before `finish`."""

    def finish(self, deadline: float) -> Readings: ...

    def close(self, deadline: float) -> None: ...
