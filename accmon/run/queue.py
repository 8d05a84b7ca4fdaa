"""Takes a place in the queue for devices, and then a claim on them.

A waiter has a place in the queue of each device that could serve it, and takes a device only when
nobody is before it there. All queues are in one order, so the earliest waiter is first in each.
system/claims.py has the layout of the locks.
"""

import os
import sys
from collections.abc import Collection, Sequence

from accmon import system
from accmon.errors import Failure
from accmon.model.device import Device
from accmon.system import claims
from accmon.system.claims import ClaimOwner

if sys.platform == "linux" and system.IS_LINUX:
    from accmon.run.survivors import ClaimHolder
else:
    from accmon.run.portable import ClaimHolder  # type: ignore[assignment, unused-ignore]

# A process that is older may have been a shell for hours, before it became accmon.
_LONGEST_START_SECONDS = 20
# Names the claims that a process runs under, also once it is no descendant of their commands.
_VARIABLE = "ACCMON_CLAIMS"


class DeviceQueues:
    """The queue of each device, as one request sees them."""

    def __init__(self, ticket: int | None) -> None:
        """Without a ticket, it takes no place, and everybody is before it."""
        self.ticket = ticket
        self._locks = claims.open_locks()
        self._places: set[range] = set()

    def stand_in_line(self, ids: Sequence[str], depth: int) -> None:
        """For just these devices. It must be called again within a few seconds."""
        if self.ticket is None:
            return
        areas = (claims.queue_area(id, depth, ahead) for id in ids for ahead in (0, 1))
        places = {area[self.ticket : self.ticket + 1] for area in areas}
        for place in places - self._places:
            self._locks.add(place)
        for place in self._places - places:
            self._locks.remove(place)
        self._places = places

    def waiting_before(self, id: str, depth: int, most: int) -> int:
        """How many wait for the device before us, up to `most`."""
        return len(self._locks.of_others(claims.queue_area(id, depth)[: self.ticket], most))

    def close(self) -> None:
        self._locks.close()


class Claim:
    """Some devices, for a command that is about to be started."""

    def __init__(
        self, devices: Sequence[Device], depth: int, variables: dict[str, str | None]
    ) -> None:
        """`variables` are the changes to the command's environment. `on_start` adds one."""
        if depth > claims.DEEPEST:
            raise Failure(f"`run --gpus` is nested more than {claims.DEEPEST + 1} deep")
        self.variables = variables
        self._devices, self._first = devices, ClaimOwner(0, 0, depth)
        self._areas = [area for device in devices for area in claims.claim_areas(device)[0]]
        self._holder = ClaimHolder()

    def take(self, enclosing: Collection[ClaimOwner]) -> bool:
        """False where somebody else has or wants one of the devices.

        Each locks first and looks afterwards, so of two at the same moment, at least one gives way.
        """
        locks = self._holder.locks
        if not all(locks.add(claims.span_of(self._first, area)) for area in self._areas):
            locks.close()
            raise Failure(f"no GPU can be claimed, since {locks.REFUSAL}")
        areas = (area for device in self._devices for area in claims.claim_areas(device)[1])
        others = (claims.owner_of(span, area) for area in areas for span in locks.of_others(area))
        if any(owner not in enclosing for owner in others):
            locks.close()
            return False
        try:
            self._holder.start()
        except OSError as error:
            raise Failure(
                f"no process can be started to keep the claim: {error.strerror}"
            ) from None
        return True

    def on_start(self, pid: int) -> None:
        """From now on, the claim lasts as long as that process, or what it leaves running."""
        stat = system.stat(pid)
        owner = ClaimOwner(pid, stat.start_ticks if stat else 0, self._first.depth)
        self.variables[_VARIABLE] = f"{os.environ.get(_VARIABLE, '')} {owner.key}".lstrip()
        self._holder.last_as_long_as(owner.pid, owner.start_ticks, (_VARIABLE, owner.key))
        for area in self._areas:
            self._holder.locks.add(claims.span_of(owner, area))
            self._holder.locks.remove(claims.span_of(self._first, area))

    def end(self) -> None:
        """Once the command has ended."""
        self._holder.let_go()


def new_ticket() -> int:
    """Lower for a process that started earlier, however long each then takes to get this far."""
    seconds, own = system.uptime(), system.stat(os.getpid())
    if own and seconds - own.started_after_boot < _LONGEST_START_SECONDS:
        seconds = own.started_after_boot
    return claims.ticket_of(os.getpid(), seconds)


def running_around_us(owners: Collection[ClaimOwner]) -> list[ClaimOwner]:
    """Those that are this process, or that it descends from. The outermost come first."""
    inherited = os.environ.get(_VARIABLE, "").split()
    found = {owner for owner in owners if owner.key in inherited}
    stat = system.stat(os.getpid()) if owners else None
    while stat:
        found.update(owner for owner in owners if owner.is_process(stat))
        stat = system.stat(stat.parent)
    return sorted(found, key=lambda owner: owner.depth)
