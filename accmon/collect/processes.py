"""Adds what /proc knows to the pids that the drivers name."""

import pwd
import re
import time
from collections.abc import Iterable
from functools import partial
from typing import Any

from accmon.collect.backend import Client
from accmon.collect.lanes import Guard
from accmon.model.snapshot import Job, Process
from accmon.model.times import Instant, instant
from accmon.system import procfs

MAX_COMMAND_BYTES = 32 << 10
# With thousands of processes each gets less, so that a snapshot stays within its line limit.
_ALL_COMMANDS_BYTES = 6 << 20
_REREAD_SECONDS = 30.0
_FROM_PROC = ("user", "command", "started", "cpu_percent", "host_memory_bytes")
# The volunteer clients take their account keys as options.
_ACCOUNT_KEY = re.compile(r"(--(?:attach_project \S+|passkey|account-token)[ =])\S+")


class Known:
    """One live process. What seldom changes is read once in a while."""

    def __init__(self, stat: procfs.Stat) -> None:
        self.stat = stat
        self.sampled_at = 0.0
        self.reread_at = 0.0
        self.cpu_percent: float | None = None
        self.user: str | None = None
        self.arguments: list[str] = []
        self.command: str | None = None
        self.started: Instant | None = None
        self.ancestors: list[Known] = []
        self.parents: tuple[str, ...] = ()
        self.job: Job | None = None


class ProcessTable:
    def __init__(self) -> None:
        self._guard = Guard("proc")
        self._known: dict[int, Known] = {}
        self._seen: dict[int, Known | None] = {}
        self._users: dict[int, str] = {}
        self._boot_time = 0
        self._clock_offset = 0.0
        self._uptime = 0.0
        self._command_limit = MAX_COMMAND_BYTES

    def begin_tick(self, process_count: int) -> None:
        self._known = {pid: known for pid, known in self._seen.items() if known}
        self._seen = {}
        self._uptime = time.clock_gettime(time.CLOCK_BOOTTIME)
        self._command_limit = min(MAX_COMMAND_BYTES, _ALL_COMMANDS_BYTES // (process_count + 1))
        offset = time.time() - self._uptime
        if abs(offset - self._clock_offset) > 0.01:
            # A step of the clock moves the boot time, and every start time with it.
            self._clock_offset, self._boot_time = offset, procfs.boot_time()
            for known in self._known.values():
                known.reread_at = 0.0

    def get(self, pid: int) -> Known | None:
        if pid in self._seen:
            return self._seen[pid]
        stat = procfs.stat(pid)
        if stat is None:
            self._seen[pid] = None
            return None
        known = self._known.get(pid)
        if known is None or known.stat.start_ticks != stat.start_ticks:
            known = Known(stat)
        self._seen[pid] = known
        changed = known.stat.name != stat.name or known.stat.parent != stat.parent
        self._sample_cpu(known, stat)
        if changed or self._uptime >= known.reread_at:
            self._reread(known)
        return known

    def environment(self, known: Known, names: tuple[str, ...]) -> dict[str, str]:
        pid = known.stat.pid
        return self._guard.call(pid, partial(procfs.environment, pid, names)) or {}

    def age(self, known: Known) -> float:
        return self._uptime - known.stat.start_ticks / procfs.TICKS_PER_SECOND

    def _sample_cpu(self, known: Known, stat: procfs.Stat) -> None:
        if known.sampled_at:
            ticks, seconds = stat.cpu_ticks - known.stat.cpu_ticks, self._uptime - known.sampled_at
        else:
            ticks, seconds = stat.cpu_ticks, self.age(known)
        if seconds > 0:
            known.cpu_percent = round(100 * ticks / procfs.TICKS_PER_SECOND / seconds, 1)
        known.stat, known.sampled_at = stat, self._uptime

    def _reread(self, known: Known) -> None:
        stat, limit = known.stat, self._command_limit
        # A young process is the likeliest to exec or retitle itself.
        known.reread_at = self._uptime + min(max(self.age(known), 1.0), _REREAD_SECONDS)
        known.started = instant(self._boot_time + stat.start_ticks / procfs.TICKS_PER_SECOND)
        if uids := procfs.status_numbers(stat.pid, "Uid"):
            known.user = self._user_name(uids[0])
        arguments = self._guard.call(stat.pid, partial(procfs.arguments, stat.pid, limit))
        if arguments is not None:
            known.arguments = arguments
            command = _ACCOUNT_KEY.sub(r"\1***", " ".join(arguments)) or f"[{stat.name}]"
            known.command = command + "…" if len(command) >= limit else command
        parent = self.get(stat.parent) if stat.parent else None
        known.ancestors = [parent, *parent.ancestors[:63]] if parent else []
        known.parents = tuple(f"{each.stat.pid} {each.stat.name}" for each in known.ancestors[:12])

    def _user_name(self, uid: int) -> str:
        if uid not in self._users:
            # The look-up may go to a directory server that is down.
            name = self._guard.call("users", partial(_look_up_user, uid))
            if name is None:
                return str(uid)
            self._users[uid] = name
        return self._users[uid]


def _look_up_user(uid: int) -> str:
    try:
        return pwd.getpwuid(uid).pw_name
    except KeyError:
        return str(uid)


def describe(client: Client, known: Known | None, job: str | None) -> Process:
    if known is None:
        return undescribed([client], "gone")[0]
    values: dict[str, Any] = {
        "user": known.user,
        "command": known.command,
        "started": known.started,
        "cpu_percent": known.cpu_percent,
        "host_memory_bytes": known.stat.resident_bytes,
    }
    missing = client.missing
    if None in values.values():
        reasons = {"user": "gone", "command": "timeout", "cpu_percent": "pending"}
        missing = missing | {key: why for key, why in reasons.items() if values[key] is None}
    return Process(
        client.pid, parents=known.parents, job=job, missing=missing, **values, **client.values
    )


def undescribed(clients: Iterable[Client], reason: str) -> list[Process]:
    return [
        Process(
            client.pid,
            missing=client.missing
            | dict.fromkeys(_FROM_PROC, reason if client.confirmed else "other_namespace"),
            **client.values,
        )
        for client in clients
    ]
