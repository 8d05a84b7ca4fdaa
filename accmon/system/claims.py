"""Where the claims of `accmon run --gpus` and its queues lie, and how the claims are read.

Both are range locks, whose place and length hold all that there is to say. Each device has an area
of 2**40 bytes for its claims, and others for its queue, found by a hash. Every accmon on a machine
must agree on this layout, so it must not change. run/queue.py takes the locks.
"""

import os
import sys
import time
import zlib

from msgspec import Struct

from accmon import system
from accmon.model.device import Device
from accmon.system.files import ROOT

if sys.platform == "linux" and system.IS_LINUX:
    from accmon.system.linux.range_locks import RangeLocks
else:
    from accmon.system.portable_range_locks import (  # type: ignore[assignment, unused-ignore]
        RangeLocks,
    )

_AREA_BITS, _HASH_BITS = 40, 22
_CLAIMS, _QUEUES = 0, 1
# A claim starts at its depth and twice its pid, and its length is 1 more than its start time.
_DEPTH_SHIFT = 36
DEEPEST = 15
# A place in a queue is kept for this period and the next, so that a waiter that has been stopped,
# as by Ctrl-Z, holds up nobody for long.
_PERIOD_SECONDS = 4
_TICKET_PID_BITS = 6
# In place of a device's id: the queue of those who have yet to learn which devices there are.
ARRIVING = "arriving"


class ClaimOwner(Struct, frozen=True):
    """The command that has a claim."""

    # As its own container counts. 0 until the command has started.
    pid: int
    start_ticks: int
    # How many claims it lies within, as when a script with two GPUs queues its own work on them.
    depth: int

    def is_process(self, stat: system.Stat) -> bool:
        return (stat.pid, stat.start_ticks) == (self.pid, self.start_ticks)

    @property
    def key(self) -> str:
        return f"{self.pid}:{self.start_ticks}"


class Claims:
    """Reads the claims of others."""

    def __init__(self) -> None:
        self._locks = open_locks()

    def are_there_any(self) -> bool:
        """On any device. One question, where asking for each device's owners takes several."""
        every_area = range(_CLAIMS, _QUEUES << (_HASH_BITS + _AREA_BITS))
        return bool(self._locks.of_others(every_area, most=1))

    def owners(self, device: Device) -> list[ClaimOwner]:
        """The outermost first."""
        _, areas = claim_areas(device)
        found = {owner_of(span, area) for area in areas for span in self._locks.of_others(area)}
        return sorted(found, key=lambda owner: (owner.depth, -owner.pid))

    def close(self) -> None:
        self._locks.close()


def open_locks() -> RangeLocks:
    return RangeLocks()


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


def _area(kind: int, *name: object) -> range:
    # Each test's machine has its own ROOT, and so its own areas.
    hash = zlib.crc32(os.fsencode(" ".join(map(str, (ROOT, *name))))) % (1 << _HASH_BITS)
    start = (kind << _HASH_BITS | hash) << _AREA_BITS
    return range(start, start + (1 << _AREA_BITS))
