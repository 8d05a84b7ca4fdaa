"""Chooses devices for `free`, `run --gpus` and the Python API, and waits for them if asked to."""

import math
import os
import random
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing

from msgspec import Struct
from msgspec.structs import replace

from accmon.accounts.hosts import Fleet
from accmon.errors import Failure
from accmon.formatting import units
from accmon.formatting.words import named, plural
from accmon.model.device import Device
from accmon.model.settings import Settings
from accmon.model.snapshot import Job, Snapshot
from accmon.output.wording import why_no_device, why_no_match
from accmon.run.plan import DeviceRequest
from accmon.run.pool import Pool
from accmon.run.queue import Claim, DeviceQueues, new_ticket, running_around_us
from accmon.sources.base import Source
from accmon.sources.local import LocalSource
from accmon.system.child import Start
from accmon.system.claims import ARRIVING, ClaimOwner, Claims

_POLL_SECONDS, _EARLY_POLL_SECONDS, _FAR_BACK_POLL_SECONDS = 0.5, 0.05, 2.0
_FAR_BACK = 4
# Twenty waiters that start at once can keep a collector from answering.
_FIRST_ANSWER_SECONDS = 30.0
# Those who came just before us are given this long to take their devices and leave the queue.
_EARLY_SECONDS = 2.0
# No device is chosen on readings that are older.
_FRESH_SECONDS = 3.0
# A waiter that has no turn looks this often, where a GPU that is lost or mended would matter.
_RECHECK_SECONDS = 20.0
_RETELL_SECONDS = 60.0
_MOST_COUNTED = 1000
# It keeps two that gave way to each other from meeting again. The caller may have seeded `random`.
_RANDOM = random.SystemRandom()


class Shortage(Failure):
    """Too few devices can be had, as against a failure to look."""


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
    # At over 2 s, the collector holds its first snapshot back until the links are mapped.
    several = request.least > 1
    interval = 2.5 if several else 1.0
    settings = replace(settings, interval=interval, topology=several, chooser=os.getpid())
    return choose(request, LocalSource(settings, start), tell)


def choose(request: DeviceRequest, source: Source, tell: Callable[[str], None]) -> Choice:
    """Closes the source. Raises Failure, with the reasons."""
    # Whoever claims nothing would hold up the queue for nothing, and so comes after all of it.
    ticket = new_ticket() if request.wait and request.for_command else None
    with closing(source), closing(Claims()) as claims, closing(DeviceQueues(ticket)) as queues:
        return _Chooser(request, source, claims, queues, tell).choose()


class _Chooser:
    def __init__(
        self,
        request: DeviceRequest,
        source: Source,
        claims: Claims,
        queues: DeviceQueues,
        tell: Callable[[str], None],
    ) -> None:
        self._request, self._source, self._tell = request, source, tell
        self._claims, self._queues = claims, queues
        self._began = time.monotonic()
        self._deadline = self._began + (math.inf if request.timeout is None else request.timeout)
        self._environment = os.environ if source.is_local else {}
        self._problem: str | None = None
        self._told, self._told_at = "", -math.inf
        # The devices that have been claimed since the snapshot, which may so be wrong about them.
        self._outdated: set[str] = set()
        self._fleet = Fleet()
        # The batch job that we run in.
        self._allocation: Job | None = None
        self._snapshot = self._first_snapshot()
        self._pool: Pool | None = None
        self._enclosing: list[ClaimOwner] = []

    def _receive(self, seconds: float) -> Iterator[Snapshot]:
        """What our own batch job was given is free to us, so the fold must not see it as given."""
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
        self._refuse_if_impossible(self._look()[0])
        early_until = time.monotonic() + _EARLY_SECONDS
        while True:
            is_early = time.monotonic() < early_until
            # Asked first, since one that stops arriving is by then in the devices' queues.
            gives_way = is_early and self._is_behind_an_arrival()
            pool, claimed, queued = self._look()
            unclaimed = [each for each in pool.eligible if each.id not in claimed]
            ready = [each for each in unclaimed if each.id not in pool.not_now]
            chosen = pool.best([each for each in ready if each.id not in queued])
            if chosen and not gives_way and (choice := self._take(chosen, pool)):
                return choice
            is_soon = not self._problem and (chosen or (is_early and pool.if_enough(ready)))
            if not is_soon or time.monotonic() >= self._deadline:
                self._go_on_waiting(pool, claimed, queued)
            # Reading the drivers is what costs, and is of use only where it is our turn.
            has_turn = pool.if_enough([each for each in unclaimed if each.id not in queued])
            seconds = self._poll_seconds(pool, is_early) * _RANDOM.uniform(0.5, 1)
            if has_turn or self._must_look_again(pool, claimed, queued):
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
        if self._queues.ticket is None or time.monotonic() + _POLL_SECONDS >= self._deadline:
            return False
        return bool(self._queues.waiting_before(ARRIVING, 0, 1))

    def _poll_seconds(self, pool: Pool, is_early: bool) -> float:
        if is_early:
            return _EARLY_POLL_SECONDS
        before = (self._before_us(each, _FAR_BACK) for each in pool.eligible)
        return _FAR_BACK_POLL_SECONDS if min(before, default=0) >= _FAR_BACK else _POLL_SECONDS

    def _read(self, seconds: float) -> None:
        for snapshot in self._receive(seconds):
            if snapshot.devices:
                self._snapshot, self._pool, self._problem = snapshot, None, None
                self._outdated.clear()
            elif snapshot.host.state != "starting":
                self._problem = " ".join(line.strip() for line in why_no_device(snapshot))

    def _look(self) -> tuple[Pool, set[str], set[str]]:
        """The pool, and the ids of the devices that others have, and that they wait for first."""
        devices = self._snapshot.devices if self._source.is_local else ()
        owners = {each.id: self._claims.owners(each) for each in devices}
        enclosing = running_around_us({owner for each in owners.values() for owner in each})
        if self._pool is None or enclosing != self._enclosing:
            within = [id for id in owners if enclosing and enclosing[-1] in owners[id]]
            self._pool = Pool(
                self._snapshot, self._request, self._environment, within, self._allocation
            )
            self._enclosing = enclosing
        pool = self._pool
        claimed = {id for id in owners if any(each not in enclosing for each in owners[id])}
        self._outdated |= claimed
        self._stand_in_line(pool)
        return pool, claimed, {each.id for each in devices if self._before_us(each, 1)}

    def _stand_in_line(self, pool: Pool) -> None:
        # Others must not wait for us to take a device that we cannot see to be free.
        seen = [
            each
            for each in pool.eligible
            if each.availability != "unknown"
            or each.id in self._outdated
            or each.id not in pool.not_now
        ]
        hoped_for = [] if self._problem else pool.if_enough(seen)
        self._queues.stand_in_line([each.id for each in hoped_for], self._depth)

    @property
    def _depth(self) -> int:
        return self._enclosing[-1].depth + 1 if self._enclosing else 0

    def _before_us(self, device: Device, most: int) -> int:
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
        claim = Claim(chosen, self._depth, variables)
        if not claim.take(self._enclosing):
            return None
        if self._told:
            self._tell(f"got {named(chosen)} after {self._waited()}")
        return Choice(chosen, pool, claim)

    def _go_on_waiting(self, pool: Pool, claimed: set[str], queued: set[str]) -> None:
        """Says what for, or raises Failure where there is to be no more waiting."""
        now = time.monotonic()
        is_over = not self._request.wait or now >= self._deadline
        if not is_over and now - self._told_at < _RETELL_SECONDS:
            return
        reasons = dict.fromkeys(queued, "kept for an earlier request")
        reasons |= dict.fromkeys(claimed, "allocated by `accmon run`") | pool.not_now | pool.never
        why = self._problem or pool.explain(reasons) or "the drivers are slow to answer"
        waited_for = (each for each in pool.eligible if each.id in queued)
        if before := max((self._before_us(each, _MOST_COUNTED) for each in waited_for), default=0):
            why += f"; {plural(before, 'request')} came first"
        wanted = self._request.in_words(pool.kind)
        if is_over:
            start = f"{self._gave_up()} for" if self._request.wait else "cannot find"
            raise Shortage(f"{start} {wanted}: {why}")
        if why != self._told:
            self._tell(f"waiting for {wanted}: {why}")
        self._told, self._told_at = why, now

    def _waited(self) -> str:
        return units.duration(time.monotonic() - self._began)

    def _gave_up(self) -> str:
        return f"gave up after waiting {self._waited()}"
