"""Finds the hosts that have room, for `free --host`."""

import math
import time
from collections.abc import Callable, Mapping

from msgspec import Struct

from accmon.accounts.hosts import Fleet
from accmon.errors import Failure
from accmon.formatting import units
from accmon.formatting.words import named, plural
from accmon.model.snapshot import Snapshot
from accmon.output.wording import why_no_device, why_no_match
from accmon.run.chooser import RETELL_SECONDS, Choice, Shortage
from accmon.run.gaps import Gaps
from accmon.run.plan import DeviceRequest
from accmon.run.pool import Pool
from accmon.sources.base import Source

_POLL_SECONDS = 0.5
# These share a device with whoever else wants it.
_VOLUNTEER_KINDS = ("boinc", "fah")


class _Host(Struct, frozen=True):
    pool: Pool
    # None where it has too little.
    choice: Choice | None = None
    why_not: str = ""
    # How many of its devices would do.
    room: int = 0
    # Whether waiting could help.
    may_have_room: bool = True

    @property
    def has_answered(self) -> bool:
        return self.pool.snapshot.host.state == "ok"


def choose_on_hosts(
    request: DeviceRequest, source: Source, tell: Callable[[str], None]
) -> list[Choice]:
    """One for each host that has enough, the best first. Raises Failure, with the reasons."""
    fleet, gaps = Fleet(source.hosts), {name: Gaps() for name in source.hosts}
    found: dict[str, _Host] = {}
    began = time.monotonic()
    deadline = began + (math.inf if request.timeout is None else request.timeout)
    told, told_at = "", -math.inf
    while True:
        for snapshot in fleet.take(source.receive(_POLL_SECONDS)):
            name = snapshot.host.name
            if snapshot.host.state != "starting":
                found[name] = _judge(snapshot, request, gaps[name])
        now = time.monotonic()
        if len(found) < len(source.hosts) and now < deadline:
            continue
        hosts = {name: found.get(name) for name in source.hosts}
        if any(each.choice for each in found.values()):
            if unread := {name: h for name, h in hosts.items() if not (h and h.has_answered)}:
                tell(f"some hosts could not be asked:{_reasons(unread)}")
            ranked = sorted(filter(None, hosts.values()), key=_cost)
            return [each.choice for each in ranked if each.choice]
        answered = [each for each in found.values() if each.has_answered]
        wanted = request.in_words(answered[0].pool.kind if answered else "GPU")
        why = _reasons(hosts)
        if not answered and not told:
            raise Failure(f"no host could be asked:{why}")
        if now >= deadline:
            raise Shortage(
                f"gave up after waiting {units.duration(now - began)} for {wanted}:{why}"
            )
        if not any(each.may_have_room for each in found.values()):
            raise Shortage(f"{wanted} can never be had on these hosts:{why}")
        if not request.wait:
            raise Shortage(f"cannot find {wanted} on any one host:{why}")
        if why != told and now - told_at >= RETELL_SECONDS:
            tell(f"waiting for {wanted}:{why}")
            told, told_at = why, now


def _judge(snapshot: Snapshot, request: DeviceRequest, gaps: Gaps) -> _Host:
    pool = Pool(snapshot, request, None)
    if not snapshot.devices:
        is_bare = snapshot.host.state == "ok" and all(
            b.state == "absent" for b in snapshot.backends
        )
        return _Host(pool, why_not=why_no_device(snapshot)[0], may_have_room=not is_bare)
    if not pool.devices:
        unmatched = request.filters.devices
        why = why_no_match(snapshot, unmatched) if unmatched else "none is of that vendor"
        return _Host(pool, why_not=why, may_have_room=False)
    holders = (job for job in snapshot.jobs if job.kind not in _VOLUNTEER_KINDS)
    claimed = {id for job in holders if job.state == "running" for id in job.assigned_devices or ()}
    in_gap = gaps.devices_in_gap(pool, claimed) if request.wait else ()
    reasons = dict.fromkeys(in_gap, "was in use a moment ago")
    if any(job.queue_position for job in snapshot.jobs):
        # A snapshot says which idle devices are kept for a waiter, and not which others it wants.
        in_use = (each.id for each in pool.eligible if each.availability != "free")
        reasons |= dict.fromkeys(in_use, "kept for an earlier request")
    reasons |= dict.fromkeys(claimed, "reserved") | pool.not_now | pool.never
    ready = [each for each in pool.eligible if each.id not in reasons]
    if chosen := pool.best(ready):
        return _Host(pool, Choice(chosen, pool), room=len(ready))
    if not pool.if_enough(pool.eligible):
        facts = f"{plural(len(pool.eligible), pool.kind)} could be used", pool.explain(pool.never)
        return _Host(pool, why_not="; ".join(filter(None, facts)), may_have_room=False)
    facts = f"only {named(ready)} would do" if ready else "", pool.explain(reasons)
    return _Host(pool, why_not="; ".join(filter(None, facts)))


def _cost(host: _Host) -> tuple[int, ...]:
    """Free devices before those in use, then the most of them, then the most memory to spare."""
    devices = host.choice.devices if host.choice else ()
    free = sum(each.availability == "free" for each in devices)
    spare = max((each.memory_free_bytes or 0 for each in devices), default=0)
    return -free, -host.room, -round(spare / (1 << 30))


def _reasons(hosts: Mapping[str, _Host | None]) -> str:
    whys = {name: host.why_not if host else "has not answered" for name, host in hosts.items()}
    return "".join(f"\n  {name}: {why}" for name, why in whys.items())
