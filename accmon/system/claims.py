"""Which devices `accmon run --gpus` has given out, and who waits for them.

Both are marks, whose place and length hold all that there is to say. Each device has an area of
2**40 bytes for its claims, and others for its queue, found by a hash. Every accmon on a machine
must agree on this layout, so it must not change.
"""

import os
import sys
import time
import zlib
from collections.abc import Collection, Sequence

from msgspec import Struct

from accmon import system
from accmon.errors import Failure
from accmon.model.device import Device
from accmon.system.files import ROOT

if sys.platform == "linux" and system.IS_LINUX:
    from accmon.system.linux.marks import Marks
else:
    from accmon.system.portable_marks import Marks  # type: ignore[assignment, unused-ignore]

_AREA_BITS, _HASH_BITS = 40, 22
_CLAIMS, _QUEUES = 0, 1
# A claim starts at its depth and twice its pid, and its length is 1 more than its start time.
_DEPTH_SHIFT = 36
_DEEPEST = 15
# A place in a queue is kept for this period and the next, so that a waiter that has been stopped,
# as by Ctrl-Z, holds up nobody for long.
_PERIOD_SECONDS = 4
_TICKET_PID_BITS = 6
# A process that is older may have been a shell for hours, before it became accmon.
_LONGEST_START_SECONDS = 20
# In place of a device's id: the queue of those who have yet to learn which devices there are.
ARRIVING = "arriving"
# Names the claims that a process runs under, also once it is no descendant of their commands.
_VARIABLE = "ACCMON_CLAIMS"


class Owner(Struct, frozen=True):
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


def running_around_us(owners: Collection[Owner]) -> list[Owner]:
    """Those that are this process, or that it descends from. The outermost come first."""
    inherited = os.environ.get(_VARIABLE, "").split()
    found = {owner for owner in owners if owner.key in inherited}
    stat = system.stat(os.getpid()) if owners else None
    while stat:
        found.update(owner for owner in owners if owner.is_process(stat))
        stat = system.stat(stat.parent)
    return sorted(found, key=lambda owner: owner.depth)


def _area(kind: int, *name: object) -> range:
    # Each test's machine has its own ROOT, and so its own areas.
    hash = zlib.crc32(os.fsencode(" ".join(map(str, (ROOT, *name))))) % (1 << _HASH_BITS)
    start = (kind << _HASH_BITS | hash) << _AREA_BITS
    return range(start, start + (1 << _AREA_BITS))


def _claim_areas(device: Device) -> tuple[list[range], list[range]]:
    """Where to mark a claim, and where to look for one.

    A sleeping GPU has its address for an id, so two accmons may know one GPU by different ids.
    """
    by_address = _area(_CLAIMS, device.bus_id, "as its id")
    beside_id = _area(_CLAIMS, device.bus_id, "beside its id")
    if device.bus_id and device.bus_id in device.id:
        return [by_address], [by_address, beside_id]
    by_id = _area(_CLAIMS, device.id)
    return [by_id, beside_id], [by_id, by_address]


def _queue_area(id: str, depth: int, periods_ahead: int = 0) -> range:
    return _area(_QUEUES, id, depth, int(time.time() // _PERIOD_SECONDS) + periods_ahead)


def _span_of(owner: Owner, area: range) -> range:
    # The pid is doubled, since the kernel would join a mark at 1 to the first mark, at 0.
    start = area.start + (owner.depth << _DEPTH_SHIFT) + 2 * owner.pid
    return range(start, start + owner.start_ticks + 1)


def _owner_of(span: range, area: range) -> Owner:
    depth, twice_pid = divmod(span.start - area.start, 1 << _DEPTH_SHIFT)
    return Owner(twice_pid // 2, len(span) - 1, depth)


def new_ticket() -> int:
    """Lower for a process that started earlier, however long each then takes to get this far."""
    seconds, own = system.uptime(), system.stat(os.getpid())
    if own and seconds - own.started_after_boot < _LONGEST_START_SECONDS:
        seconds = own.started_after_boot
    ticks = round(100 * seconds)
    return (ticks << _TICKET_PID_BITS | os.getpid() % (1 << _TICKET_PID_BITS)) % (1 << _AREA_BITS)


class Claims:
    def __init__(self) -> None:
        self._marks = Marks()
        self._places: set[range] = set()

    def are_there_any(self) -> bool:
        """On any device. One question, where asking for each device's owners takes several."""
        every_area = range(_CLAIMS, _QUEUES << (_HASH_BITS + _AREA_BITS))
        return bool(self._marks.of_others(every_area, most=1))

    def owners(self, device: Device) -> list[Owner]:
        """The outermost first."""
        _, areas = _claim_areas(device)
        found = {_owner_of(span, area) for area in areas for span in self._marks.of_others(area)}
        return sorted(found, key=lambda owner: (owner.depth, -owner.pid))

    def waiting_before(self, ticket: int | None, id: str, depth: int, most: int) -> int:
        """How many wait for the device, up to `most`. Without a ticket, everybody is before us."""
        return len(self._marks.of_others(_queue_area(id, depth)[:ticket], most))

    def stand_in_line(self, ticket: int, ids: Sequence[str], depth: int) -> None:
        """For just these devices. It must be called again within a few seconds."""
        areas = (_queue_area(id, depth, ahead) for id in ids for ahead in (0, 1))
        places = {area[ticket : ticket + 1] for area in areas}
        for place in places - self._places:
            self._marks.add(place)
        for place in self._places - places:
            self._marks.remove(place)
        self._places = places

    def close(self) -> None:
        self._marks.close()


class Claim:
    """Some devices, for a command that is about to be started."""

    def __init__(
        self, devices: Sequence[Device], depth: int, variables: dict[str, str | None]
    ) -> None:
        """`variables` are the changes to the command's environment. `on_start` adds one."""
        if depth > _DEEPEST:
            raise Failure(f"`run --gpus` is nested more than {_DEEPEST + 1} deep")
        self._devices, self._first = devices, Owner(0, 0, depth)
        self._areas = [area for device in devices for area in _claim_areas(device)[0]]
        self._marks, self._variables = Marks(), variables

    def take(self, enclosing: Collection[Owner]) -> bool:
        """False where somebody else has or wants one of the devices.

        Each marks first and looks afterwards, so of two at the same moment, at least one gives way.
        """
        if not all(self._marks.add(_span_of(self._first, area)) for area in self._areas):
            self._marks.close()
            raise Failure(f"no GPU can be claimed, since {Marks.REFUSAL}")
        areas = (area for device in self._devices for area in _claim_areas(device)[1])
        others = (_owner_of(span, area) for area in areas for span in self._marks.of_others(area))
        if any(owner not in enclosing for owner in others):
            self._marks.close()
            return False
        try:
            self._marks.prepare_to_outlast_us()
        except OSError as error:
            raise Failure(
                f"no process can be started to keep the claim: {error.strerror}"
            ) from None
        return True

    def on_start(self, pid: int) -> None:
        """From now on, the claim lasts as long as that process, or what it leaves running."""
        stat = system.stat(pid)
        owner = Owner(pid, stat.start_ticks if stat else 0, self._first.depth)
        self._variables[_VARIABLE] = f"{os.environ.get(_VARIABLE, '')} {owner.key}".lstrip()
        self._marks.last_as_long_as(owner.pid, owner.start_ticks, (_VARIABLE, owner.key))
        for area in self._areas:
            self._marks.add(_span_of(owner, area))
            self._marks.remove(_span_of(self._first, area))

    def end(self) -> None:
        """Once the command has ended."""
        self._marks.let_go()
