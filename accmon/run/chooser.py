"""Chooses devices for `free`, `run --gpus` and the Python API, and waits for them if asked to."""

import math
import os
import random
import signal
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, nullcontext

from msgspec import Struct
from msgspec.structs import replace

from accmon import system
from accmon.accounts.hosts import Fleet
from accmon.errors import Failure
from accmon.formatting import units
from accmon.formatting.words import named, plural
from accmon.model.device import Device
from accmon.model.settings import Settings
from accmon.model.snapshot import Job, Snapshot
from accmon.output.wording import why_no_device, why_no_match
from accmon.run.gaps import Gaps
from accmon.run.plan import Cancelled, DeviceRequest
from accmon.run.pool import Pool
from accmon.run.queue import Claim, DeviceQueues, is_starting, new_ticket, running_around_us
from accmon.sources.base import Source
from accmon.sources.local import LocalSource
from accmon.system.child import Start
from accmon.system.claims import ARRIVING, ClaimOwner, Claims, Share, address_of, shares_on
from accmon.system.waiters import place_in_words, read_waiters

_POLL_SECONDS, _EARLY_POLL_SECONDS, _FAR_BACK_POLL_SECONDS = 0.5, 0.05, 2.0
_FAR_BACK = 4
# Twenty waiters that start at once can keep a collector from answering.
_FIRST_ANSWER_SECONDS = 30.0
# Runs that came just before us get this long to take their devices and leave the queue.
_EARLY_SECONDS = 2.0
# And this long to get their first readings, which takes seconds when a loop starts many at once.
_ARRIVAL_SECONDS, _QUIET_SECONDS = 60.0, 15.0
# No device is chosen on readings that are older.
_FRESH_SECONDS = 3.0
# A device is `unknown` for a tick after a job's end, while the driver's samples name a process that
# is gone. One that stays so for this long is taken to be hidden from us.
_UNKNOWN_SECONDS = 4.0
# A waiter that has no turn looks this often, where a GPU that is lost or back would matter.
_RECHECK_SECONDS = 20.0
RETELL_SECONDS = 60.0
_MOST_COUNTED = 1000
# For jitter, so that two runs that collided do not retry together. The caller may seed `random`.
_RANDOM = random.SystemRandom()


class Shortage(Failure):
    """Too few devices are available. A plain Failure means that they could not be read."""


class Choice(Struct, frozen=True):
    # The best first.
    devices: Sequence[Device]
    pool: Pool
    # Only for a command.
    claim: Claim | None = None


def choose_here(
    request: DeviceRequest,
    settings: Settings,
    start: Start,
    tell: Callable[[str], None] = lambda _: None,
) -> Choice:
    """Among this machine's devices. `start` is how to start the collector."""
    interval, several = interval_for(request), request.least > 1
    settings = replace(settings, interval=interval, topology=several, chooser=os.getpid())
    return choose(request, lambda: LocalSource(settings, start), tell)


def interval_for(request: DeviceRequest) -> float:
    """At over 2 s, the collector holds its first snapshot back until the links are mapped."""
    return 2.5 if request.least > 1 else 1.0


def choose(
    request: DeviceRequest, open_source: Callable[[], Source], tell: Callable[[str], None]
) -> Choice:
    """The devices for a request, claimed if it is for a command. Raises Failure, with reasons."""
    # `free` claims nothing, so it takes no place in line, and comes after every waiter.
    ticket, starting = new_ticket() if request.wait and request.for_command else (None, [])
    with ExitStack() as unless_claimed:
        queues = unless_claimed.enter_context(closing(DeviceQueues(ticket)))
        queues.stand_in_line([ARRIVING], 0)
        queues.announce(request, 0, ())
        with (
            closing(open_source()) as source,
            closing(Claims()) as claims,
            _saying_if_cancelled(tell) if ticket else nullcontext(),
        ):
            choice = _Chooser(request, source, claims, queues, starting, tell).choose()
        if choice.claim:
            unless_claimed.pop_all()
        return choice


@contextmanager
def _saying_if_cancelled(tell: Callable[[str], None]) -> Iterator[None]:
    began = time.monotonic()

    def message(by: str) -> str:
        waited = units.duration(time.monotonic() - began)
        return f"cancelled ({by}) after waiting {waited}; the command has not run"

    def cancel(number: int, _: object) -> None:
        # It must not print: the signal may have come in the middle of a write to stderr.
        by = signal.Signals(number)
        raise KeyboardInterrupt if by == signal.SIGINT else Cancelled(message(by.name), by)

    heeded = (each for each in system.STOP_SIGNALS if signal.getsignal(each) != signal.SIG_IGN)
    before = {each: signal.signal(each, cancel) for each in heeded}
    try:
        yield
    except KeyboardInterrupt:
        tell(message("Ctrl-C"))
        raise
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


class _Chooser:
    def __init__(
        self,
        request: DeviceRequest,
        source: Source,
        claims: Claims,
        queues: DeviceQueues,
        starting: list[int],
        tell: Callable[[str], None],
    ) -> None:
        """`starting` are the pids of earlier runs that may not have reached the queue yet."""
        self._request, self._source, self._tell = request, source, tell
        self._claims, self._queues, self._starting = claims, queues, starting
        self._began = time.monotonic()
        self._deadline = self._began + (math.inf if request.timeout is None else request.timeout)
        self._environment = os.environ if source.is_local else {}
        self._problem: str | None = None
        self._told, self._retell_at = "", -math.inf
        # The devices that have been claimed since the snapshot, which may so be wrong about them.
        self._outdated: set[str] = set()
        self._fleet = Fleet()
        # The batch job that we run in.
        self._allocation: Job | None = None
        self._snapshot = self._first_snapshot()
        self._pool: Pool | None = None
        self._enclosing: list[ClaimOwner] = []
        # As of the last look: by device id, everybody's claims; and those that we could fit beside.
        self._owners: dict[str, list[ClaimOwner]] = {}
        self._shares: list[Share] = []
        self._gaps = Gaps()
        self._in_gap: set[str] = set()
        # By the id of each device that cannot be seen to be free, until when that may pass.
        self._unknown_until: dict[str, float] = {}

    def _receive(self, seconds: float) -> Iterator[Snapshot]:
        """New snapshots, in which the devices of our own batch job count as free."""
        update = self._source.receive(seconds)
        for snapshot in update.snapshots:
            own = next((job for job in snapshot.jobs if job.id == update.choosers_job), None)
            if snapshot.devices:
                self._allocation = own
            jobs = (replace(j, assigned_devices=None) if j is own else j for j in snapshot.jobs)
            yield self._fleet.add(replace(snapshot, jobs=tuple(jobs)))

    def _first_snapshot(self) -> Snapshot:
        has_told = False
        while True:
            self._queues.stand_in_line([ARRIVING], 0)
            for snapshot in self._receive(1.0):
                if snapshot.devices:
                    return snapshot
                state, now = snapshot.host.state, time.monotonic()
                is_patient = self._request.wait and now < self._began + _FIRST_ANSWER_SECONDS
                if state == "ok" or (state == "failed" and not is_patient):
                    is_seen = {each.state for each in snapshot.backends} == {"absent"}
                    raise (Shortage if is_seen else Failure)("\n".join(why_no_device(snapshot)))
                if now >= self._deadline:
                    raise Failure(f"{self._gave_up()}: {snapshot.host.detail}")
                if snapshot.host.detail and not has_told:
                    self._tell(snapshot.host.detail)
                    has_told = True

    def choose(self) -> Choice:
        """Polls until enough devices are free and nobody is before us, and then takes them."""
        self._refuse_if_impossible(self._look()[0])
        early_until = time.monotonic() + _EARLY_SECONDS
        while True:
            is_early = time.monotonic() < early_until
            # Asked first, since one that stops arriving is by then in the devices' queues.
            gives_way = self._is_behind_an_arrival()
            pool, claimed, queued = self._look()
            unclaimed = [each for each in pool.eligible if each.id not in claimed]
            in_use = {*pool.not_now, *self._in_gap}
            ready = [each for each in unclaimed if each.id not in in_use]
            chosen = pool.best([each for each in ready if each.id not in queued])
            if chosen and not gives_way and (choice := self._take(chosen, pool)):
                return choice
            our_turn = [each for each in unclaimed if each.id not in queued]
            likely = [each for each in our_turn if each in ready or self._may_clear(each)]
            is_enough = pool.if_enough(likely) or (is_early and pool.if_enough(ready))
            is_soon = is_enough and not self._problem
            # Our place is not known until the earlier ones have theirs.
            if not (is_soon or gives_way) or time.monotonic() >= self._deadline:
                self._go_on_waiting(pool, claimed, queued)
            elif gives_way and not self._told and time.monotonic() > self._began + _QUIET_SECONDS:
                self._told = "waiting for an earlier run, which is slow to start"
                self._tell(self._told)
            # Reading the drivers is the costly part, so a waiter does it only when it has its turn.
            seconds = self._poll_seconds(pool, is_early or bool(chosen)) * _RANDOM.uniform(0.5, 1)
            if pool.if_enough(our_turn) or self._must_look_again(pool, claimed, queued):
                self._read(seconds)
            else:
                self._source.pause()
                time.sleep(seconds)

    def _must_look_again(self, pool: Pool, claimed: set[str], queued: set[str]) -> bool:
        if self._problem or not pool.if_enough(pool.eligible):
            return True
        if time.time() - pool.snapshot.timestamp < _RECHECK_SECONDS:
            return False
        # Unclaimed devices stand idle for us, in vain if another that we need has been lost.
        first_for = {each.id for each in pool.eligible} - queued
        may_be_mended = any(each.availability == "unusable" for each in pool.devices)
        return bool(first_for - claimed or (first_for and may_be_mended))

    def _is_behind_an_arrival(self) -> bool:
        """Whether a waiter that started before us still lacks its first readings."""
        until = min(self._began + _ARRIVAL_SECONDS, self._deadline - _POLL_SECONDS)
        if self._queues.ticket is None or time.monotonic() >= until:
            return False
        self._starting = list(filter(is_starting, self._starting))
        return bool(self._starting or self._queues.waiting_before(ARRIVING, 0, 1))

    def _poll_seconds(self, pool: Pool, is_early: bool) -> float:
        # At first each of those before us may be about to take a device.
        far = _FAR_BACK + (len(pool.eligible) if is_early else 0)
        if min((self._waiters_before(each, far) for each in pool.eligible), default=0) >= far:
            return _FAR_BACK_POLL_SECONDS
        return _EARLY_POLL_SECONDS if is_early else _POLL_SECONDS

    def _read(self, seconds: float) -> None:
        for snapshot in self._receive(seconds):
            if snapshot.devices:
                self._snapshot, self._pool, self._problem = snapshot, None, None
                self._outdated.clear()
            elif snapshot.host.state != "starting":
                self._problem = " ".join(line.strip() for line in why_no_device(snapshot))

    def _look(self) -> tuple[Pool, set[str], set[str]]:
        """The pool, the ids of the devices that others have claimed, and of those that others are
        in line for before us. It also renews our place in line.
        """
        devices = self._snapshot.devices if self._source.is_local else ()
        self._owners = owners = self._claims.owners_of(devices)
        enclosing = running_around_us({owner for each in owners.values() for owner in each})
        depth = enclosing[-1].depth + 1 if enclosing else 0
        shares = self._claims.notices(Share) if self._request.share else []
        shares = sorted((each for each in shares if each.owner.depth == depth), key=hash)
        if self._pool is None or (enclosing, shares) != (self._enclosing, self._shares):
            within = [id for id in owners if enclosing and enclosing[-1] in owners[id]]
            self._pool = Pool(
                self._snapshot, self._request, self._environment, within, self._allocation, shares
            )
            self._enclosing, self._shares = enclosing, shares
        pool = self._pool
        # A claim that we run inside of is not in our way.
        others = {id: {each for each in owners[id] if each.depth >= depth} for id in owners}
        if self._request.wait:
            self._in_gap = self._gaps.devices_in_gap(pool, [id for id in others if others[id]])
        claimed = {each.id for each in devices if self._is_claimed_by(others[each.id], each, pool)}
        self._outdated |= claimed
        self._unknown_until = {
            each.id: self._unknown_until.get(each.id, time.monotonic() + _UNKNOWN_SECONDS)
            for each in pool.eligible
            if each.availability == "unknown" and each.id in pool.not_now.keys() - self._outdated
        }
        queued = {each.id for each in devices if self._waiters_before(each, 1)}
        self._stand_in_line(pool, queued)
        return pool, claimed, queued

    def _is_claimed_by(self, owners: set[ClaimOwner], device: Device, pool: Pool) -> bool:
        sharers = {each.owner for each in shares_on(device, self._shares)}
        return bool(owners) and not (owners <= sharers and pool.has_room_to_share(device))

    def _may_clear(self, device: Device) -> bool:
        return time.monotonic() < self._unknown_until.get(device.id, -math.inf)

    def _stand_in_line(self, pool: Pool, queued: set[str]) -> None:
        # Others must not wait for us to take a device that we cannot see to be free.
        seen = [
            each
            for each in pool.eligible
            if each.id not in self._unknown_until or self._may_clear(each)
        ]
        hoped_for = [] if self._problem else pool.if_enough(seen)
        self._queues.stand_in_line([each.id for each in hoped_for], self._depth)
        first_for = [each for each in hoped_for if each.id not in queued]
        self._queues.announce(self._request, self._depth, first_for)

    @property
    def _depth(self) -> int:
        return self._enclosing[-1].depth + 1 if self._enclosing else 0

    def _waiters_before(self, device: Device, most: int) -> int:
        return self._queues.waiting_before(device.id, self._depth, most)

    def _refuse_if_impossible(self, pool: Pool) -> None:
        request = self._request
        if unmatched := request.filters.unmatched(pool.snapshot):
            raise Failure(why_no_match(pool.snapshot, unmatched))
        if not (possible := pool.best(pool.eligible)):
            count = len(pool.eligible)
            facts = [f"{plural(count, pool.kind)} could be used", pool.explain(pool.never)]
            if count >= request.least:
                facts[0] += ", but of different vendors"
            why = "; ".join(filter(None, facts if count or not pool.never else facts[1:]))
            raise Shortage(f"{request.in_words(pool.kind)} can never be had here: {why}")
        if request.for_command:
            pool.selector_of(possible[0]).variables_for(possible)

    def _take(self, chosen: list[Device], pool: Pool) -> Choice | None:
        """None where newer readings are needed, or somebody else was quicker."""
        is_old = abs(time.time() - pool.snapshot.timestamp) > _FRESH_SECONDS
        if is_old or any(each.id in self._outdated for each in chosen):
            return None
        if not self._request.for_command:
            return Choice(chosen, pool)
        variables = pool.selector_of(chosen[0]).variables_for(chosen)
        nobody, memory = ClaimOwner(0, 0, 0), self._request.memory or 0
        shares = [
            Share(address_of(each), nobody, memory, pool.memory_of(each).untraced_bytes)
            for each in chosen
            if self._request.share
        ]
        claim = Claim(chosen, self._depth, variables, shares, self._queues)
        if not claim.take(self._owners):
            return None
        if self._told:
            self._tell(f"got {named(chosen)} after {self._waited()}")
        return Choice(chosen, pool, claim)

    def _go_on_waiting(self, pool: Pool, claimed: set[str], queued: set[str]) -> None:
        """Says what for, or raises Failure where there is to be no more waiting."""
        now = time.monotonic()
        is_over = not self._request.wait or now >= self._deadline
        if not is_over and now < self._retell_at:
            return
        why, wanted = self._why_not(pool, claimed, queued), self._request.in_words(pool.kind)
        if is_over:
            start = f"{self._gave_up()} for" if self._request.wait else "cannot find"
            raise Shortage(f"{start} {wanted}: {why}{self._others_first(pool, queued)}")
        place = self._place(pool)
        line = f"waiting for {wanted}: {why}"
        line = f"{place}; {line}" if place else line + self._others_first(pool, queued)
        if line != self._told:
            self._tell(line)
        # Finding one's place costs more in a long queue, and matters less far back in it.
        before = self._waiters_before(pool.eligible[0], _MOST_COUNTED) if pool.eligible else 0
        self._told, self._retell_at = line, now + RETELL_SECONDS * max(before / 10, 1)

    def _why_not(self, pool: Pool, claimed: set[str], queued: set[str]) -> str:
        reasons = dict.fromkeys(self._in_gap, "was in use a moment ago")
        reasons |= dict.fromkeys(queued, "kept for an earlier request")
        reasons |= dict.fromkeys(claimed, "reserved for another run") | pool.not_now | pool.never
        return self._problem or pool.explain(reasons) or "the drivers are slow to answer"

    def _others_first(self, pool: Pool, queued: set[str]) -> str:
        waited_for = (each for each in pool.eligible if each.id in queued)
        before = max((self._waiters_before(each, _MOST_COUNTED) for each in waited_for), default=0)
        return f"; {plural(before, 'request')} came first" if before else ""

    def _place(self, pool: Pool) -> str | None:
        if self._queues.ticket is None:
            return None
        waiters = read_waiters(self._claims, [each.id for each in pool.eligible])
        return place_in_words(self._queues.ticket, waiters)

    def _waited(self) -> str:
        return units.duration(time.monotonic() - self._began)

    def _gave_up(self) -> str:
        return f"gave up after waiting {self._waited()}"
