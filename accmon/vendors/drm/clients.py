"""Each process's memory and share of each card, from the fdinfo of its descriptors on /dev/dri."""

import os
import re
import time
from collections import Counter
from collections.abc import Mapping

from msgspec import Struct, field

from accmon import system
from accmon.model.metrics import UNSUPPORTED, Missing
from accmon.system.files import link_target, system_path
from accmon.system.open_devices import OpenDevices, Opening, SearchPace
from accmon.vendors.drm.access import node_name
from accmon.vendors.drm.files import PENDING, Files
from accmon.vendors.drm.gpu import DrmGpu

_DRI, _KFD = "/dev/dri/", "/dev/kfd"
_PACE = SearchPace(longest_wait_seconds=5.0, budget=0.002)
# ROCm opens every GPU that it can see, and keeps less than this on those that it does not use.
_IN_USE_BYTES = 16 << 20
# These keep a copy of the descriptor that they opened for the desktop.
_SESSION_MANAGERS = ("systemd", "systemd-logind", "elogind", "elogind-daemon", "seatd")
_COMPUTE_ENGINES = {"compute", "ccs"}
_COMPUTE_RUNTIMES = ("/libze_intel_gpu.", "/libigdrcl.", "/libRusticlOpenCL.", "/libMesaOpenCL.")
_GRAPHICS_ENGINES = {"gfx", "render", "rcs"}
# How often to read a client that ROCm has opened and does not use. On the host, KFD tells sooner.
_UNUSED_SECONDS, _UNUSED_IN_CONTAINER_SECONDS = 14.9, 1.9
# Over a shorter time, a counter that the driver updates in steps gives no sensible rate.
_SHORTEST_SECONDS = 0.05

# A real file has under 2 KiB.
MOST_CHARACTERS = 1 << 16
# The longer prefixes come first: drm-engine-capacity-* is no engine, and drm-total-* no time.
_LINE = re.compile(
    r"^drm-(client-id|(?:engine-capacity|engine|total-cycles|cycles|resident|memory)(?=-))"
    r"-?([\w-]{0,40}):[ \t]*([0-9]{1,20})(?: (ns|KiB|MiB))?[ \t]*\n",
    re.M | re.A,
)
_SHIFTS = {"": 0, "KiB": 10, "MiB": 20}
_MOST_BYTES = 1 << 50

# A card's address, and a client's id.
_Key = tuple[str, int]


class Client(Struct, frozen=True):
    """One opening of a node. Every copy of its descriptor shows the same one."""

    id: int
    # By engine, nanoseconds of work, or cycles of it where `total_cycles` has the engine too.
    busy: dict[str, int]
    total_cycles: dict[str, int]
    capacity: dict[str, int]
    # Resident bytes by region.
    memory: dict[str, int]


class DrmHolder(Struct, frozen=True):
    stat: system.Stat
    # By descriptor, the node's name in /dev/dri.
    nodes: dict[str, str]
    has_kfd: bool
    # As in an Opening.
    opened_after: float | None


class CardUse(Struct):
    """One process on one card, over all of its clients there."""

    holder: DrmHolder
    nodes: set[str] = field(default_factory=set)
    memory_bytes: int | Missing = 0
    # By engine, in percent.
    shares: Counter[str] | Missing = field(default_factory=Counter)
    engines_used: set[str] = field(default_factory=set)

    @property
    def percent(self) -> int | Missing:
        """Of its busiest engine. Any work at all counts as 1."""
        if isinstance(self.shares, Missing):
            return self.shares
        share = min(max(self.shares.values(), default=0), 100)
        return max(round(share), 1) if share else 0

    @property
    def computes(self) -> bool:
        return not self.engines_used.isdisjoint(_COMPUTE_ENGINES)

    @property
    def draws(self) -> bool:
        return not self.engines_used.isdisjoint(_GRAPHICS_ENGINES)


class Clients:
    def __init__(self, files: Files[object]) -> None:
        self.holders = OpenDevices((_DRI, _KFD), _holder_of, _PACE)
        self._files = files
        self._counters: dict[_Key, _Counters] = {}
        # By pid and descriptor, when to read again one that is unused, and its client.
        self._unused: dict[tuple[int, str], tuple[float, _Key]] = {}
        self._uses: dict[tuple[int, DrmGpu], CardUse] = {}
        on_host = system.sees_host_pids()
        self._unused_seconds = _UNUSED_SECONDS if on_host else _UNUSED_IN_CONTAINER_SECONDS

    def read(self, gpus: Mapping[str, DrmGpu], thorough: bool) -> dict[tuple[int, DrmGpu], CardUse]:
        """`gpus` are by the names of their nodes."""
        self.holders.update(sweep=thorough)
        now = time.monotonic()
        uses: dict[tuple[int, DrmGpu], CardUse] = {}
        counters: dict[_Key, _Counters] = {}
        unused = {} if thorough else {k: v for k, v in self._unused.items() if v[0] > now}
        taken: set[_Key] = set()
        # A client that several processes hold counts once, for the one that most likely opened it.
        for holder in sorted(self.holders.by_pid.values(), key=_precedence):
            pid = holder.stat.pid
            for descriptor, node in holder.nodes.items():
                if skipped := unused.get((pid, descriptor)):
                    taken.add(skipped[1])
                if skipped or (gpu := gpus.get(node)) is None:
                    continue
                client = gpu.why_clients_are_unread or self._client(pid, descriptor)
                if isinstance(client, Missing):
                    if _is_still_open(pid, descriptor) and not _manages_sessions(holder):
                        use = uses.setdefault((pid, gpu), CardUse(holder))
                        use.memory_bytes = use.shares = client
                        use.engines_used |= self._engines_unread(pid, gpu)
                    continue
                key, size = (gpu.card.address, client.id), gpu.memory_of(client.memory)
                is_small = isinstance(size, int) and size < _IN_USE_BYTES
                is_unused = is_small and not any(client.busy.values())
                if holder.has_kfd and (is_unused or key in taken):
                    unused[pid, descriptor] = now + self._unused_seconds, key
                elif key not in taken:
                    counters[key] = self._counters.get(key) or _Counters(holder.opened_after)
                    counters[key].add(client, time.monotonic())
                    has_times = client.busy or gpu.omits_unused_engines
                    shares = counters[key].shares if has_times else UNSUPPORTED
                    _add(uses.setdefault((pid, gpu), CardUse(holder)), node, client, size, shares)
                taken.add(key)
        # The counters of a card that is left unread go on from where they were.
        unread = {gpu.card.address for gpu in gpus.values() if gpu.why_clients_are_unread}
        self._counters = {k: v for k, v in self._counters.items() if k[0] in unread} | counters
        self._unused, self._uses = unused, uses
        return uses

    def _engines_unread(self, pid: int, gpu: DrmGpu) -> set[str]:
        """With none, an idle job on a sleeping card would pass for the desktop, and it for free."""
        if earlier := self._uses.get((pid, gpu)):
            return earlier.engines_used
        mapped = "".join(system.mapped_files(pid))
        return {"compute"} if any(name in mapped for name in _COMPUTE_RUNTIMES) else set()

    def _client(self, pid: int, descriptor: str) -> Client | Missing:
        data = self._files.data(system_path(f"/proc/{pid}/fdinfo/{descriptor}"))
        if isinstance(data, Missing):
            return data
        return parse_fdinfo(data.decode(errors="replace")) or UNSUPPORTED


class _Counters:
    """Kept for each client, so that one which closes makes no negative rate."""

    def __init__(self, opened_after: float | None) -> None:
        self._at = opened_after
        self._busy: dict[str, int] = {}
        self._totals: dict[str, int] = {}
        self.shares: dict[str, float] | Missing = PENDING

    def add(self, client: Client, now: float) -> None:
        if self._at is not None and now - self._at < _SHORTEST_SECONDS:
            return
        has_worked = any(client.busy.values())
        if self._at is None and has_worked:
            self._busy = dict(client.busy)
        elif client.total_cycles and not self._totals and has_worked:
            # All of its work is new, and is credited once there is a span of cycles for it.
            self.shares = PENDING
        else:
            self.shares = {engine: self._share(client, engine, now) for engine in client.busy}
        self._at, self._totals = now, client.total_cycles

    def _share(self, client: Client, engine: str, now: float) -> float:
        # A counter may step back for a while.
        before = self._busy.get(engine, 0)
        self._busy[engine] = max(before, client.busy[engine])
        if engine in client.total_cycles:
            span: float = client.total_cycles[engine] - self._totals.get(engine, 0)
        else:
            span = (now - (self._at or now)) * 1e9
        span *= client.capacity.get(engine) or 1
        return 100 * (self._busy[engine] - before) / span if span > 0 else 0


def parse_fdinfo(text: str) -> Client | None:
    """None for any other file, and under a kernel that keeps no figures for clients."""
    found: dict[str, dict[str, int]] = {}
    for key, name, digits, unit in _LINE.findall(text, 0, MOST_CHARACTERS):
        if key in ("resident", "memory"):
            if unit in _SHIFTS and (size := int(digits) << _SHIFTS[unit]) < _MOST_BYTES:
                found.setdefault(key, {})[name] = size
        elif unit == ("ns" if key == "engine" else ""):
            found.setdefault(key, {})[name] = int(digits)
    if "" not in found.get("client-id", {}):
        return None
    totals = found.get("total-cycles", {})
    cycles = {name: count for name, count in found.get("cycles", {}).items() if name in totals}
    return Client(
        found["client-id"][""],
        found.get("engine", {}) | cycles,
        {name: totals[name] for name in cycles},
        found.get("engine-capacity", {}),
        # Later kernels give the same memory under both names.
        found.get("memory", {}) | found.get("resident", {}),
    )


def _holder_of(opening: Opening) -> DrmHolder:
    nodes = {
        os.path.basename(link): node_name(link, os.path.basename(path))
        for link, path in opening.nodes.items()
        if path.startswith(system_path(_DRI))
    }
    has_kfd = system_path(_KFD) in opening.nodes.values()
    return DrmHolder(opening.stat, nodes, has_kfd, opening.opened_after)


def _add(
    use: CardUse,
    node: str,
    client: Client,
    size: int | Missing,
    shares: dict[str, float] | Missing,
) -> None:
    use.nodes.add(node)
    use.engines_used.update(engine for engine, busy in client.busy.items() if busy)
    if not isinstance(use.memory_bytes, Missing):
        use.memory_bytes = size if isinstance(size, Missing) else use.memory_bytes + size
    if isinstance(shares, Missing):
        use.shares = shares
    elif not isinstance(use.shares, Missing):
        use.shares.update(shares)


def _manages_sessions(holder: DrmHolder) -> bool:
    return holder.stat.name in _SESSION_MANAGERS


def _precedence(holder: DrmHolder) -> tuple[bool, int, int]:
    return _manages_sessions(holder), holder.stat.start_ticks, holder.stat.pid


def _is_still_open(pid: int, descriptor: str) -> bool:
    target = link_target(f"/proc/{pid}/fd/{descriptor}") or ""
    return target.startswith(system_path(_DRI))
