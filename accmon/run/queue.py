"""Takes a place in the queue for devices, and then a claim on them.

A waiter has a place in the queue of each device that could serve it, and takes a device only when
nobody is before it there. All queues are in one order, so the earliest waiter is first in each.
system/claims.py has the layout of the locks.
"""

import os
import sys
from collections.abc import Collection, Mapping, Sequence

from msgspec.structs import replace

from accmon import system
from accmon.errors import Failure
from accmon.model.device import Device
from accmon.run.plan import DeviceRequest
from accmon.system import claims
from accmon.system.claims import ClaimOwner, KnownDevice, Share, WaitingRun
from accmon.system.files import read_text
from accmon.system.run_arguments import run_arguments

if sys.platform == "linux" and system.IS_LINUX:
    from accmon.run.survivors import ClaimHolder
else:
    from accmon.run.portable import ClaimHolder  # type: ignore[assignment, unused-ignore]

# A process that is older may have been a shell for hours, before it became accmon. A hundred runs
# that start at once on a busy machine take most of a minute to get as far as the queue.
_LONGEST_START_SECONDS = 120
# The runs of one shell loop have pids at least this close to their neighbours'.
_NEAR_PIDS = 256
# As in `nohup nice accmon run`, before those have made way for accmon.
_MOST_WRAPPER_WORDS = 4
# Names the claims that a process runs under, also once it is no descendant of their commands.
_VARIABLE = "ACCMON_CLAIMS"


class DeviceQueues:
    """The queue of each device, as one request sees them."""

    def __init__(self, ticket: int | None) -> None:
        """Without a ticket, it takes no place, and everybody is before it."""
        self.ticket = ticket
        self._locks = claims.open_locks()
        self._places: set[range] = set()
        self._notices: dict[WaitingRun | KnownDevice, list[range]] = {}

    def stand_in_line(self, ids: Sequence[str], depth: int) -> None:
        """Takes a place for these devices only. It lapses unless renewed within a few seconds."""
        if self.ticket is None:
            return
        areas = (claims.queue_area(id, depth, ahead) for id in ids for ahead in (0, 1))
        places = {area[self.ticket : self.ticket + 1] for area in areas}
        for place in places - self._places:
            self._locks.add(place)
        for place in self._places - places:
            self._locks.remove(place)
        self._places = places

    def announce(self, request: DeviceRequest, depth: int, first_for: Sequence[Device]) -> None:
        """Say what we wait for, and name the devices for which nobody is before us."""
        if self.ticket is None:
            return
        process = _as_owner(os.getpid(), depth)
        own = WaitingRun(self.ticket, process, request.least, request.memory, request.share)
        self._post({own, *map(claims.notice_of, first_for)})

    def leave(self) -> None:
        """Gives up our places and notices. It works in a fork too, which shares the locks."""
        self._post(())
        self.stand_in_line([], 0)

    def _post(self, notices: Collection[WaitingRun | KnownDevice]) -> None:
        for notice in notices:
            if notice not in self._notices:
                self._notices[notice] = claims.post(self._locks, notice)
        for notice in [each for each in self._notices if each not in notices]:
            for span in self._notices.pop(notice):
                self._locks.remove(span)

    def waiting_before(self, id: str, depth: int, most: int) -> int:
        """How many wait for the device before us, up to `most`."""
        return len(self._locks.of_others(claims.queue_area(id, depth)[: self.ticket], most))

    def close(self) -> None:
        self._locks.close()


class Claim:
    """Some devices, for a command that is about to be started."""

    def __init__(
        self,
        devices: Sequence[Device],
        depth: int,
        variables: dict[str, str | None],
        shares: Sequence[Share] = (),
        queues: DeviceQueues | None = None,
    ) -> None:
        """`variables` are the changes to the command's environment. `on_start` adds one.

        `shares` lack only their owner. Our place in `queues` is kept until the command starts, so
        that the next waiter's does not start first.
        """
        if depth > claims.DEEPEST:
            raise Failure(f"`run --gpus` is nested more than {claims.DEEPEST + 1} deep")
        self.variables, self._shares, self._queues = variables, shares, queues
        self._devices, self._first = devices, ClaimOwner(0, 0, depth)
        self._areas = [area for device in devices for area in claims.claim_areas(device)[0]]
        self._holder = ClaimHolder()

    def take(self, expected: Mapping[str, Collection[ClaimOwner]]) -> bool:
        """Claims the devices. False where somebody else has or wants one of them.

        `expected` are the claims, by device id, that the choice has allowed for.
        Each locks first and looks afterwards, so of two at the same moment, at least one gives way.
        """
        locks = self._holder.locks
        if not all(locks.add(claims.span_of(self._first, area)) for area in self._areas):
            locks.close()
            raise Failure(f"no GPU can be claimed, since {locks.REFUSAL}")
        owners = claims.Claims(locks).owners_of(self._devices)
        if any(owner not in expected.get(id, ()) for id in owners for owner in owners[id]):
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
        owner = _as_owner(pid, self._first.depth)
        self.variables[_VARIABLE] = f"{os.environ.get(_VARIABLE, '')} {owner.key}".lstrip()
        self._holder.last_as_long_as(owner.pid, owner.start_ticks, (_VARIABLE, owner.key))
        locks = self._holder.locks
        for share in self._shares:
            claims.post(locks, replace(share, owner=owner))
        for device in self._devices:
            claims.post(locks, claims.notice_of(device))
        for area in self._areas:
            locks.add(claims.span_of(owner, area))
            locks.remove(claims.span_of(self._first, area))
        if self._queues:
            self._queues.leave()

    def end(self) -> None:
        """Releases the claim, once the command has ended."""
        self._holder.let_go()
        if self._queues:
            self._queues.close()


def _as_owner(pid: int, depth: int) -> ClaimOwner:
    stat = system.stat(pid)
    return ClaimOwner(pid, stat.start_ticks if stat else 0, depth)


def new_ticket() -> tuple[int, list[int]]:
    """Our place in line. It goes by when the process started, however slow its start-up was.

    Also gives the pids of the runs that began just before us, and are still starting.
    """
    pid, now = os.getpid(), system.uptime()
    own = system.stat(pid)
    if not own or now - own.started_after_boot >= _LONGEST_START_SECONDS:
        return claims.ticket_of(pid, now), []
    near = (each for each in system.all_pids() if pid - _NEAR_PIDS <= each < pid)
    earlier = [
        each
        for each in map(system.stat, near)
        if each
        and (each.parent == own.parent or each.name == own.name)
        and now - each.started_after_boot < _LONGEST_START_SECONDS
        and each.start_ticks <= own.start_ticks
    ]
    ticket = claims.ticket_of(pid, own.started_after_boot)
    # A loop starts several within one tick of the clock, and a ticket has only a pid's last bits.
    siblings = (each for each in earlier if each.parent == own.parent)
    if any(claims.ticket_of(each.pid, each.started_after_boot) > ticket for each in siblings):
        ticket += claims.TICKETS_A_TICK
    return ticket, [each.pid for each in earlier if is_starting(each.pid) and _will_wait(each.pid)]


def is_starting(pid: int) -> bool:
    """False once a run is seen asleep, which it never is before it has its place. Only on Linux."""
    state = (read_text(f"/proc/{pid}/stat") or "").rpartition(") ")[2][:1]
    return state in ("R", "D")


def _will_wait(pid: int) -> bool:
    words = system.arguments(pid) or []
    runs = (run_arguments(words[at:]) for at in range(_MOST_WRAPPER_WORDS))
    return any(run and "--wait" in run.options for run in runs)


def running_around_us(owners: Collection[ClaimOwner]) -> list[ClaimOwner]:
    """Those that are this process, or that it descends from. The outermost come first."""
    inherited = os.environ.get(_VARIABLE, "").split()
    found = {owner for owner in owners if owner.key in inherited}
    stat = system.stat(os.getpid()) if owners else None
    while stat:
        found.update(owner for owner in owners if owner.is_process(stat))
        stat = system.stat(stat.parent)
    return sorted(found, key=lambda owner: owner.depth)
