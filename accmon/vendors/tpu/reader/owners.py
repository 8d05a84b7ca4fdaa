"""Which processes hold the chips. Looking through every descriptor is slow, so it is a task."""

import os
import re
import time

from msgspec import Struct
from msgspec.structs import replace

from accmon import system
from accmon.system import tasks
from accmon.system.files import link_target, read_system
from accmon.system.tasks import Failed, Task
from accmon.vendors.tpu.reader.chips import Chip

PORTS_VARIABLE = "TPU_RUNTIME_METRICS_PORTS"
_MAX_PORTS = 32
# A process opens its chips early in life, so young ones are looked at on every pass.
_YOUNG_SECONDS = 120.0
# The full search takes no more than this share of a core.
_SEARCH_BUDGET = 0.01
_MIN_SEARCH_PERIOD = 3.0


class Owner(Struct, frozen=True):
    pid: int
    started_after_boot: float
    chips: frozenset[int] = frozenset()
    # Ports named in its environment, and ports that it is seen to listen on.
    named_ports: frozenset[int] = frozenset()
    listening: frozenset[int] = frozenset()
    # The device nodes that it is seen to have open. On 7x each core has its own.
    nodes: frozenset[str] = frozenset()
    has_own_network: bool = False

    @property
    def age(self) -> float:
        return system.uptime() - self.started_after_boot


class Survey(Struct, frozen=True):
    # Oldest first.
    owners: tuple[Owner, ...]
    # The chips that have no owner in `owners`, and that may be held all the same.
    maybe_held: frozenset[int]


def ports_in(text: str) -> frozenset[int]:
    numbers = [int(cell) for cell in re.split(r"[,\s]+", text) if re.fullmatch("[0-9]{1,5}", cell)]
    return frozenset(number for number in numbers[:_MAX_PORTS] if 0 < number < 65536)


class OwnerSearch:
    def __init__(self, chips: list[Chip]) -> None:
        self._chips = chips
        self._chip_of = {node: chip.index for chip in chips for node in chip.nodes}
        self._owners: dict[int, Owner] = {}
        # By owner, the descriptors' links that showed it to be one.
        self._links: dict[int, dict[str, str]] = {}
        # None for a kernel thread, which has no descriptors.
        self._stats: dict[int, system.Stat | None] = {}
        self._unreadable: set[int] = set()
        self._environment_readers: dict[int, Task[dict[str, str] | None]] = {}
        self._search_at = 0.0

    def search_soon(self) -> None:
        self._search_at = 0.0

    def survey(self) -> Survey:
        began, cpu = time.monotonic(), time.thread_time()
        everything = began >= self._search_at
        known = self._stats
        self._stats = {p: known[p] if p in known else system.stat(p) for p in system.all_pids()}
        self._unreadable &= self._stats.keys()
        self._owners = {pid: each for pid, each in self._owners.items() if self._still_holds(pid)}
        self._links = {pid: self._links[pid] for pid in self._owners}
        young_since = system.uptime() - _YOUNG_SECONDS
        for stat in filter(None, self._stats.values()):
            if everything or stat.started_after_boot > young_since:
                self._inspect(stat.pid)
        if everything:
            cost = time.thread_time() - cpu
            self._search_at = began + max(cost / _SEARCH_BUDGET, _MIN_SEARCH_PERIOD)
        owners = self._with_owners_from_sysfs()
        owned = {index for owner in owners for index in owner.chips}
        maybe_held = (c.index for c in self._chips if c.index not in owned and self._may_be_held(c))
        return Survey(
            tuple(sorted(owners, key=lambda each: (each.started_after_boot, each.pid))),
            frozenset(maybe_held),
        )

    def _still_holds(self, pid: int) -> bool:
        return all(link_target(link) == node for link, node in self._links[pid].items())

    def _inspect(self, pid: int) -> None:
        tasks.note_progress("looking for the chips' owners")
        files = system.open_files(pid)
        if files is None:
            self._unreadable.add(pid)
            return
        self._unreadable.discard(pid)
        links = {link: node for link, node in files.items() if node in self._chip_of}
        if links and (stat := system.stat(pid)):
            chips = frozenset(self._chip_of[node] for node in links.values())
            ports = self._named_ports(pid), system.listening_ports(pid) or frozenset()
            self._links[pid] = links
            nodes, is_apart = frozenset(links.values()), not system.shares_namespace(pid, "net")
            self._owners[pid] = Owner(pid, stat.started_after_boot, chips, *ports, nodes, is_apart)

    def _named_ports(self, pid: int) -> frozenset[int]:
        """Reading an environment blocks while its process is stuck in the kernel."""
        names = (PORTS_VARIABLE, "LIBTPU_INIT_ARGS")
        readers = {p: task for p, task in self._environment_readers.items() if task.in_flight}
        task = readers.setdefault(pid, Task("tpu/owners", lambda: system.environment(pid, names)))
        self._environment_readers = readers
        tasks.run_all([task], patience=0.3)
        values = {} if isinstance(outcome := task.outcome, Failed) else outcome or {}
        moved = re.findall(r"runtime_metric_service_port=(\d+)", values.get(names[1], ""))
        return ports_in(",".join([values.get(PORTS_VARIABLE, ""), *moved]))

    def _with_owners_from_sysfs(self) -> list[Owner]:
        """On v4 the driver names the owner itself, also to users who cannot read its files."""
        owners = dict(self._owners)
        for chip in self._chips:
            pid = _accel_file(chip, "device_owner") if _is_in_use(chip) else None
            stat = self._stats.get(int(pid)) if pid and pid.isdigit() else None
            if stat and stat.pid in self._unreadable:
                owner = owners.get(stat.pid) or Owner(stat.pid, stat.started_after_boot)
                owners[stat.pid] = replace(owner, chips=owner.chips | {chip.index})
        return list(owners.values())

    def _may_be_held(self, chip: Chip) -> bool:
        """For a chip that no readable process holds."""
        in_use = _is_in_use(chip)
        if in_use is not None and not (in_use and chip.generation.vfio):
            return in_use
        # Without pid 1, /proc hides other users' processes altogether.
        return bool(self._unreadable) or 1 not in self._stats or not system.sees_host_pids()


def _accel_file(chip: Chip, name: str) -> str | None:
    if chip.generation.vfio:
        return None
    return read_system(f"/sys/class/accel/{os.path.basename(chip.nodes[0])}/{name}")


def _is_in_use(chip: Chip) -> bool | None:
    """As sysfs has it, which anybody may read. vfio-pci enables a device only while it is open."""
    if chip.generation.vfio:
        flags = [function.read("enable") for function in chip.functions]
    else:
        flags = [_accel_file(chip, "is_device_owned")]
    return None if None in flags else any(flag != "0" for flag in flags)
