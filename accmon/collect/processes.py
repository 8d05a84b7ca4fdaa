"""Adds what /proc knows to the pids that the drivers name."""

import pwd
import re
import time
from collections.abc import Iterable
from functools import partial

from msgspec.structs import replace

from accmon import system
from accmon.model.snapshot import Job, Process
from accmon.model.times import Instant, instant
from accmon.system.lanes import Guard
from accmon.vendors.backend import Client

MAX_COMMAND_BYTES = 32 << 10
# With thousands of processes each gets less, so that a snapshot stays within its line limit.
_ALL_COMMANDS_BYTES = 6 << 20
_REREAD_SECONDS = 60.0
_UNATTENDED_SECONDS = 4.9
# Well within the usual limit of 1024 descriptors.
_MOST_FILES_KEPT = 600
_FROM_PROC = ("user", "command", "started", "cpu_percent", "host_memory_bytes")
_BLANK = Process(0, "", "C")
# The volunteer clients take their account keys as options.
_ACCOUNT_KEY = re.compile(r"(--(?:attach_project \S+|passkey|account-token)[ =])\S+")


RANK_VARIABLES = ("LOCAL_RANK", "OMPI_COMM_WORLD_RANK", "PMI_RANK")
# All that is ever kept of a process's environment.
_VARIABLES = (*RANK_VARIABLES, "SLURM_JOB_ID", "SLURM_JOB_NAME", "HOSTNAME")

# Its arguments and variables. Reading either blocks while the process is stuck in the kernel.
Texts = tuple[list[str], dict[str, str]]


class Known:
    """One live process. What seldom changes is read once in a while."""

    def __init__(self, stat: system.Stat, user_names: dict[int, str]) -> None:
        self.stat = stat
        self._user_names = user_names
        self.sampled_at = 0.0
        self.reread_at = 0.0
        self.cpu_percent: float | None = None
        self.uid: int | None = None
        self.arguments: list[str] = []
        self.variables: dict[str, str] = {}
        self.command: str | None = None
        self.started: Instant | None = None
        self.ancestors: list[Known] = []
        self.parents: tuple[str, ...] = ()
        self.job: Job | None = None

    @property
    def user(self) -> str | None:
        """The user id stands in until a slow directory server has given the name."""
        return None if self.uid is None else self._user_names.get(self.uid) or str(self.uid)


class ProcessTable:
    def __init__(self, unattended: bool) -> None:
        self._period = _UNATTENDED_SECONDS if unattended else 0.0
        self._guard = Guard("proc")
        self._known: dict[int, Known] = {}
        self._seen: dict[int, Known | None] = {}
        self._texts: dict[int, Texts] = {}
        self._users: dict[int, str] = {}
        self._nameless: set[int] = set()
        self._boot_time = 0.0
        self._clock_offset = 0.0
        self._uptime = 0.0
        self._command_limit = MAX_COMMAND_BYTES

    def begin_tick(self, pids: set[int]) -> None:
        self._known = {pid: known for pid, known in self._seen.items() if known}
        self._seen = {}
        self._uptime = time.clock_gettime(time.CLOCK_BOOTTIME)
        self._command_limit = min(MAX_COMMAND_BYTES, _ALL_COMMANDS_BYTES // (len(pids) + 1))
        offset = time.time() - self._uptime
        if abs(offset - self._clock_offset) > 0.01:
            # A step of the clock moves the boot time, and every start time with it.
            self._clock_offset, self._boot_time = offset, system.boot_time()
            for known in self._known.values():
                known.reread_at = 0.0
        self._read_ahead(pids - self._known.keys())
        for uid in list(self._nameless):
            self._look_up_user(uid)

    def _read_ahead(self, pids: set[int]) -> None:
        """One hand-over to the guard for all new processes, instead of one for each."""
        texts: dict[int, Texts] = {}

        def read() -> None:
            for pid in pids:
                texts[pid] = _read_texts(pid, self._command_limit)

        if len(pids) > 1:
            self._guard.call("new processes", read)
        self._texts = dict(texts)

    def get(self, pid: int) -> Known | None:
        if pid in self._seen:
            return self._seen[pid]
        known = self._known.get(pid)
        if known and self._uptime < min(known.sampled_at + self._period, known.reread_at):
            self._seen[pid] = known
            return known
        stat = self._stat(pid)
        if stat is None:
            self._seen[pid] = None
            return None
        if known is None or known.stat.start_ticks != stat.start_ticks:
            known = Known(stat, self._users)
        self._seen[pid] = known
        last = known.stat
        self._sample_cpu(known, stat)
        if not known.reread_at or last.name != stat.name or last.parent != stat.parent:
            self._read_identity(known)
        elif self._uptime >= known.reread_at:
            self._read_command(known)
        return known

    def _stat(self, pid: int) -> system.Stat | None:
        return system.stat(pid)

    def age(self, known: Known) -> float:
        return self._uptime - known.stat.start_ticks / system.TICKS_PER_SECOND

    def _sample_cpu(self, known: Known, stat: system.Stat) -> None:
        if stat is known.stat and known.sampled_at:
            known.cpu_percent, known.sampled_at = 0.0, self._uptime
            return
        if known.sampled_at:
            ticks, seconds = (
                stat.cpu_seconds - known.stat.cpu_seconds,
                self._uptime - known.sampled_at,
            )
        else:
            ticks, seconds = stat.cpu_seconds, self.age(known)
        if seconds > 0:
            known.cpu_percent = round(100 * ticks / seconds, 1)
        known.stat, known.sampled_at = stat, self._uptime

    def _read_identity(self, known: Known) -> None:
        stat = known.stat
        known.started = instant(self._boot_time + stat.start_ticks / system.TICKS_PER_SECOND)
        if (uid := system.user_id(stat.pid)) is not None:
            known.uid = uid
            self._look_up_user(known.uid)
        self._read_command(known)
        parent = self.get(stat.parent) if stat.parent else None
        known.ancestors = [parent, *parent.ancestors[:63]] if parent else []
        known.parents = tuple(f"{each.stat.pid} {each.stat.name}" for each in known.ancestors[:12])

    def _read_command(self, known: Known) -> None:
        stat, limit = known.stat, self._command_limit
        # A young process is the likeliest to retitle itself.
        known.reread_at = self._uptime + min(max(4 * self.age(known), 1.0), _REREAD_SECONDS)
        texts = self._texts.pop(stat.pid, None)
        texts = texts or self._guard.call(stat.pid, partial(_read_texts, stat.pid, limit))
        if texts is None:
            known.reread_at = self._uptime + 1
            return
        arguments, known.variables = texts
        if arguments != known.arguments or known.command is None:
            known.arguments = arguments
            command = _ACCOUNT_KEY.sub(r"\1***", " ".join(arguments)) or f"[{stat.name}]"
            known.command = command[:limit] + "…" if len(command) >= limit else command

    def _look_up_user(self, uid: int) -> None:
        def look_up() -> None:
            try:
                self._users[uid] = pwd.getpwuid(uid).pw_name
            except KeyError:
                self._users[uid] = str(uid)
            self._nameless.discard(uid)

        if uid not in self._users:
            self._nameless.add(uid)
            # It may go to a directory server that is slow or down.
            self._guard.call("users", look_up)


def _read_texts(pid: int, limit: int) -> Texts:
    return system.arguments(pid) or [], system.environment(pid, _VARIABLES) or {}


def describe(client: Client, known: Known | None, job: str | None) -> Process:
    if known is None:
        return undescribed([client], "gone")[0]
    missing = client.missing
    if known.uid is None or known.command is None or known.cpu_percent is None:
        reasons = {"user": "gone", "command": "timeout", "cpu_percent": "pending"}
        missing = missing | {
            key: why for key, why in reasons.items() if getattr(known, key) is None
        }
    return replace(
        _BLANK,
        **client.values,
        pid=client.pid,
        user=known.user,
        command=known.command,
        started=known.started,
        cpu_percent=known.cpu_percent,
        host_memory_bytes=known.stat.resident_bytes,
        parents=known.parents,
        job=job,
        missing=missing,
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
