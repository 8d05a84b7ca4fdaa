"""The likely cause of a command's failure, from what was seen of the devices and the kernel.

The command's output is never read.
"""

import re
from collections import deque
from collections.abc import Collection
from typing import NamedTuple

from accmon import system
from accmon.formatting import units
from accmon.model.device import Device, Instance
from accmon.model.snapshot import Job, Process, Snapshot
from accmon.model.times import epoch
from accmon.system.cgroups import cgroup_folders
from accmon.system.files import read_system

# What is older than this at the command's end is no evidence. A launcher gives its other ranks
# 30 s to end.
_RECENT_SECONDS = 45.0
# The request that fails is for more than is left, so memory never quite fills.
_FULL_SHARE = 0.95
# 45 follows any kill. 63 and 92 tell of errors that were corrected.
_HARMLESS_XIDS = (45, 63, 92)
# KILL, also as a shell or another wrapper passes it on.
_KILLED_STATUS = 137
# HUP, INT, QUIT, KILL and TERM come from outside, whatever a device did.
_OUTSIDE_STATUSES = (129, 130, 131, _KILLED_STATUS, 143)
_OOM_POLL_SECONDS = 10.0
# Of cgroups version 2, and of version 1.
_COUNT_FILES = "memory.events", "memory.oom_control"
_LIMIT_FILES = "memory.max", "memory.limit_in_bytes"


class _Full(NamedTuple):
    """A device whose memory was all but used up."""

    since: float
    until: float
    text: str


class _OomKills(NamedTuple):
    """The kernel's counts of the processes that its OOM killer has ended."""

    time: float
    in_cgroup: int | None
    on_host: int | None


class Evidence:
    def __init__(self, started: float, given: Collection[str]) -> None:
        """`given` are the ids of the devices that were claimed for the command."""
        self._started, self._given = started, given
        # The ids of those that it has opened.
        self._opened: set[str] = set()
        self._devices: dict[str, Device] = {}
        self._full: dict[str, _Full] = {}
        # Our own, which the command has inherited.
        self._cgroups = cgroup_folders(None, "memory")
        self._kills = deque([self._count_kills(started)])

    def add(self, snapshot: Snapshot, jobs: Collection[str]) -> None:
        """`jobs` has the id of the command's job, where that is listed."""
        now = snapshot.timestamp
        rows = [row for row in snapshot.processes if row.job in jobs]
        self._opened.update(row.device for row in rows)
        for device in snapshot.devices:
            if device.id in (self._opened or self._given):
                self._devices[device.id] = device
                self._note_memory(device, [row for row in rows if row.device == device.id], now)
        if now - self._kills[-1].time >= _OOM_POLL_SECONDS:
            self._kills.append(self._count_kills(now))
            while now - self._kills[1].time >= _RECENT_SECONDS - _OOM_POLL_SECONDS:
                self._kills.popleft()

    def likely_cause(self, job: Job, ended: float) -> str | None:
        """Of a job that has just failed."""
        killer = self._oom_killer(job, ended)
        if job.exit_status in _OUTSIDE_STATUSES:
            return self._lost_device() if killer is None else killer
        return self._lost_device() or self._xid(ended) or self._full_device(ended) or killer

    def _lost_device(self) -> str | None:
        lost = (each for each in self._devices.values() if each.state in ("lost", "failing"))
        return next((f"{each.label} is {each.state}" for each in lost), None)

    def _xid(self, ended: float) -> str | None:
        """The first, since later ones follow from it."""
        since = max(self._started, ended - _RECENT_SECONDS)
        found = [
            (xid.time, f"{device.label} reported Xid {xid.code}, {xid.meaning}")
            for device in self._devices.values()
            for xid in device.xids
            if epoch(xid.time) >= since and xid.code not in _HARMLESS_XIDS
        ]
        return min(found)[1] if found else None

    def _note_memory(self, device: Device, rows: list[Process], now: float) -> None:
        # Once it has left a device, whoever fills that is no cause.
        if not rows and self._opened:
            return
        instances = (each for each in device.instances if any(r.instance == each.id for r in rows))
        memory: Device | Instance = next(instances, device)
        used, total = memory.memory_used_bytes, memory.memory_total_bytes
        if used is None or not total or used < _FULL_SHARE * total:
            return
        text = f"{device.label} had {units.size(used)} of {units.size(total)} in use"
        sizes = [row.device_memory_bytes for row in rows]
        if None not in sizes and (own := sum(filter(None, sizes))) < 0.9 * used:
            text += f", {units.size(used - own)} of it by others"
        earlier = self._full.get(device.id)
        is_same = earlier and now - earlier.until < _RECENT_SECONDS
        self._full[device.id] = _Full(earlier.since if earlier and is_same else now, now, text)

    def _full_device(self, ended: float) -> str | None:
        recent = [each for each in self._full.values() if ended - each.until < _RECENT_SECONDS]
        if not recent:
            return None
        full = max(recent)
        # Some frameworks take nearly all of the memory at their start, and run well so.
        doubt = "likely" if ended - full.since < 2 * _RECENT_SECONDS else "perhaps"
        return f"{doubt} out of memory: {full.text}"

    def _count_kills(self, now: float) -> _OomKills:
        return _OomKills(now, _oom_kills_of(self._cgroups), _oom_kills_in("/proc/vmstat"))

    def _oom_killer(self, job: Job, ended: float) -> str | None:
        before, after = self._kills[0], self._count_kills(ended)
        # The watching has failed since, and the count could be of any time.
        if ended - before.time > 2 * _RECENT_SECONDS:
            return None
        in_cgroup = _has_risen(before.in_cgroup, after.in_cgroup)
        # A wrapper, such as `docker run`, may have had its work in another cgroup.
        may_be_elsewhere = after.in_cgroup is None or job.exit_signal is None
        on_host = may_be_elsewhere and _has_risen(before.on_host, after.on_host)
        if job.exit_status == _KILLED_STATUS and (in_cgroup or on_host):
            text = "likely out of host memory: the OOM killer struck just then"
        elif in_cgroup and job.exit_status not in _OUTSIDE_STATUSES:
            # That may have been a worker of its own, or another command of the same login.
            text = "perhaps out of host memory: the OOM killer ended a process in its cgroup"
        else:
            return None
        limit = _memory_limit_of(self._cgroups) if in_cgroup else None
        return f"{text}, under a limit of {units.size(limit)}" if limit else text


def _oom_kills_of(cgroups: list[str]) -> int | None:
    """The count of the innermost that keeps one."""
    counts = (_oom_kills_in(f"{each}/{name}") for each in cgroups for name in _COUNT_FILES)
    return next((each for each in counts if each is not None), None)


def _memory_limit_of(cgroups: list[str]) -> int | None:
    """The lowest, if it is below the host's memory."""
    texts = (read_system(f"{each}/{name}") or "" for each in cgroups for name in _LIMIT_FILES)
    lowest = min((int(each) for each in texts if each.isdecimal()), default=None)
    return lowest if lowest and lowest < system.host_memory()[1] else None


def _oom_kills_in(path: str) -> int | None:
    found = re.search(r"(?m)^oom_kill (\d+)$", read_system(path) or "")
    return int(found[1]) if found else None


def _has_risen(before: int | None, after: int | None) -> bool:
    return before is not None and after is not None and after > before
