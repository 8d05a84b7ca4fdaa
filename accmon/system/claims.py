"""Where the claims of `accmon run --gpus` and its queues lie, and how the claims are read.

Both are range locks, whose place and length hold all that there is to say. Each device has an area
of 2**40 bytes for its claims, and others for its queue, found by a hash. Every accmon on a machine
must agree on this layout, so it must not change. What they cannot hold is in notices.py's records,
which accmon 0.2 neither posts nor reads. run/queue.py takes the locks.
"""

import os
import sys
import time
import zlib
from collections.abc import Iterable, Sequence
from typing import Annotated, TypeVar

from msgspec import Meta, Struct

from accmon import system
from accmon.model.device import Device
from accmon.system import notices
from accmon.system.files import ROOT

if sys.platform == "linux" and system.IS_LINUX:
    from accmon.system.linux.range_locks import RangeLocks as RangeLocks
else:
    from accmon.system.portable_range_locks import (  # type: ignore[assignment, unused-ignore]
        RangeLocks as RangeLocks,
    )

_AREA_BITS, _HASH_BITS = 40, 22
_CLAIMS, _QUEUES = 0, 1
_END = (1 << 63) - 1
# A claim starts at its depth and twice its pid, and its length is 1 more than its start time.
_DEPTH_SHIFT = 36
DEEPEST = 15
# A place in a queue is kept for this period and the next, so that a waiter that has been stopped,
# as by Ctrl-Z, holds up nobody for long.
_PERIOD_SECONDS = 4
_TICKET_PID_BITS = 6
TICKETS_A_TICK = 1 << _TICKET_PID_BITS
# In place of a device's id: the queue of those who have yet to learn which devices there are.
ARRIVING = "arriving"

_MOST_WAITERS = 4096
_Pid = Annotated[int, Meta(ge=0, lt=1 << 32)]
_Whole = Annotated[int, Meta(ge=0)]
_Depth = Annotated[int, Meta(ge=0, le=DEEPEST + 1)]


class ClaimOwner(Struct, frozen=True, array_like=True):
    """The command that has a claim."""

    # As its own container counts. 0 until the command has started.
    pid: _Pid
    start_ticks: _Whole
    # How many claims it lies within, as when a script with two GPUs queues its own work on them.
    depth: _Depth

    def is_process(self, stat: system.Stat) -> bool:
        return (stat.pid, stat.start_ticks) == (self.pid, self.start_ticks)

    @property
    def key(self) -> str:
        return f"{self.pid}:{self.start_ticks}"


# The notices. Their fields are stored by position, so add any at the end, with a default.


class Share(Struct, frozen=True, array_like=True):
    """Says that a claim is for only some of a device's memory. Its lock alone would claim all."""

    # The device's `address_of`.
    address: str
    owner: ClaimOwner
    memory_bytes: _Whole
    # What was in use as it began, by neither a share nor a process that could be seen.
    untraced_bytes: _Whole


class WaitingRun(Struct, frozen=True, array_like=True):
    """Says whose a ticket is, and what it is for."""

    ticket: Annotated[int, Meta(ge=0, lt=1 << _AREA_BITS)]
    # The process of `accmon run` itself.
    process: ClaimOwner
    count: _Whole
    memory_bytes: _Whole | None
    share: bool


class KnownDevice(Struct, frozen=True, array_like=True):
    """Lets a device's areas be found without a driver. Its claims and its first waiter post it."""

    id: str
    kind: str
    index: _Whole
    bus_id: str | None


_Notice = TypeVar("_Notice", Share, WaitingRun, KnownDevice)
_NOTICE_AREAS: dict[type[Struct], str] = {
    Share: "shares",
    WaitingRun: "waiters",
    KnownDevice: "devices",
}


class Claims:
    """Reads the claims, places and notices of others."""

    def __init__(self, own: RangeLocks | None = None) -> None:
        """The locks of `own` are left out."""
        self._locks = own or open_locks()

    def are_there_any(self) -> bool:
        """Claims, places or notices. One question, where asking about each device takes several."""
        return bool(self._locks.of_others(range(_END), most=1))

    def owners_of(self, devices: Sequence[Device]) -> dict[str, list[ClaimOwner]]:
        """By each device's id, the outermost first."""
        found = {
            device.id: {
                owner_of(span, area)
                for area in claim_areas(device)[1]
                for span in self._locks.of_others(area)
            }
            for device in devices
        }
        # Of three locks on one device, two may cover the third. A claim that is just beginning
        # posts its share before it gives up its first lock, so these are read last.
        shares = self.notices(Share)
        for device in devices:
            found[device.id].update(each.owner for each in shares_on(device, shares))
        return {id: sorted(found[id], key=lambda each: (each.depth, each.pid)) for id in found}

    def outermost(self, devices: Sequence[Device]) -> dict[ClaimOwner, list[str]]:
        """Each command that has some of them, with their ids. A claim within one is part of it."""
        claims: dict[ClaimOwner, list[str]] = {}
        for id, owners in self.owners_of(devices).items():
            for owner in owners:
                if owner.pid and owner.depth == owners[0].depth:
                    claims.setdefault(owner, []).append(id)
        return claims

    def tickets(self, id: str, depth: int) -> set[int]:
        """Of those who wait for a device."""
        area = queue_area(id, depth)
        return {span.start - area.start for span in self._locks.of_others(area, _MOST_WAITERS)}

    def notices(self, kind: type[_Notice]) -> list[_Notice]:
        return notices.read(self._locks, _notice_area(kind), kind)

    def devices(self) -> tuple[list[Device], bool]:
        """Those that notices name, and whether no other is claimed or waited for."""
        named = {each.id: each for each in self.notices(KnownDevice)}.values()
        devices = [Device(each.id, each.kind, each.index, "", each.bus_id) for each in named]
        ids = ARRIVING, *(each.id for each in devices)
        known = [
            *map(_notice_area, _NOTICE_AREAS),
            *(area for each in devices for area in claim_areas(each)[0]),
            # A waiter gives up the last period's place only when it next looks.
            *(queue_area(id, depth, at) for id in ids for depth in (0, 1) for at in (-1, 0, 1)),
        ]
        return devices, not self._are_any_outside(known)

    def _are_any_outside(self, areas: Iterable[range]) -> bool:
        areas = sorted(areas, key=lambda area: area.start)
        starts = 0, *(area.stop for area in areas)
        stops = *(area.start for area in areas), _END
        return any(self._locks.of_others(gap, most=1) for gap in map(range, starts, stops))

    def close(self) -> None:
        self._locks.close()


def open_locks() -> RangeLocks:
    return RangeLocks()


def post(locks: RangeLocks, notice: Share | WaitingRun | KnownDevice) -> list[range]:
    """It lasts as long as the locks that are returned."""
    return notices.post(locks, _notice_area(type(notice)), notice)


def notice_of(device: Device) -> KnownDevice:
    return KnownDevice(device.id, device.kind, device.index, device.bus_id)


def address_of(device: Device) -> str:
    """Unlike its id, this is the same while it sleeps."""
    return device.bus_id or device.id


def shares_on(device: Device, shares: Iterable[Share]) -> list[Share]:
    return [each for each in shares if each.address == address_of(device)]


def claim_areas(device: Device) -> tuple[list[range], list[range]]:
    """Where to lock a claim, and where to look for one.

    A sleeping GPU has its address for an id, so two accmons may know one GPU by different ids.
    """
    by_address = _area(_CLAIMS, device.bus_id, "as its id")
    beside_id = _area(_CLAIMS, device.bus_id, "beside its id")
    if device.bus_id and device.bus_id in device.id:
        return [by_address], [by_address, beside_id]
    by_id = _area(_CLAIMS, device.id)
    return [by_id, beside_id], [by_id, by_address]


def queue_area(id: str, depth: int, periods_ahead: int = 0) -> range:
    return _area(_QUEUES, id, depth, int(time.time() // _PERIOD_SECONDS) + periods_ahead)


def span_of(owner: ClaimOwner, area: range) -> range:
    # The pid is doubled, since the kernel would join a lock at 1 to the first lock, at 0.
    start = area.start + (owner.depth << _DEPTH_SHIFT) + 2 * owner.pid
    return range(start, start + owner.start_ticks + 1)


def owner_of(span: range, area: range) -> ClaimOwner:
    depth, twice_pid = divmod(span.start - area.start, 1 << _DEPTH_SHIFT)
    return ClaimOwner(twice_pid // 2, len(span) - 1, depth)


def ticket_of(pid: int, started_after_boot: float) -> int:
    """A waiter's place in each queue's area. The lowest is first."""
    ticks = round(100 * started_after_boot)
    return (ticks << _TICKET_PID_BITS | pid % (1 << _TICKET_PID_BITS)) % (1 << _AREA_BITS)


def seconds_of(ticket: int) -> float:
    """When its waiter began, after the boot."""
    return (ticket >> _TICKET_PID_BITS) / 100


def _notice_area(kind: type[Struct]) -> range:
    return _area(_CLAIMS, "notices of", _NOTICE_AREAS[kind])


def _area(kind: int, *name: object) -> range:
    # Each test's machine has its own ROOT, and so its own areas.
    hash = zlib.crc32(os.fsencode(" ".join(map(str, (ROOT, *name))))) % (1 << _HASH_BITS)
    start = (kind << _HASH_BITS | hash) << _AREA_BITS
    return range(start, start + (1 << _AREA_BITS))
