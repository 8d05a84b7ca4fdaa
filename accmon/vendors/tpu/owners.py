"""Which processes hold the chips. Looking through every descriptor is slow, so it has a lane."""

import os
import re
import time
from contextlib import suppress
from typing import NamedTuple

import psutil

from accmon import system
from accmon.system.files import link_target, read_system
from accmon.system.lanes import Guard
from accmon.vendors.tpu.chips import Chip

PORTS_VARIABLE = "TPU_RUNTIME_METRICS_PORTS"
_MAX_PORTS = 32
_FIRST_HUMAN_UID = 1000
# systemd's dynamic users, and nobody. Google's OS Login gives people ids far above them.
_SERVICE_UIDS = range(61184, 65536)
# A process opens its chips early in life, so young ones are looked at on every pass.
_YOUNG_SECONDS = 120.0
# The full search takes no more than this share of a core.
_SEARCH_BUDGET = 0.01
_MIN_SEARCH_PERIOD = 3.0


class Owner(NamedTuple):
    pid: int
    start_ticks: int
    chips: frozenset[int]
    # Ports named in its environment, and ports that it is seen to listen on.
    named_ports: frozenset[int]
    listening: frozenset[int]

    @property
    def age(self) -> float:
        return _age(self.start_ticks)


class Survey(NamedTuple):
    # Oldest first.
    owners: tuple[Owner, ...]
    # Chips that sysfs says are in use.
    claimed: frozenset[int]
    # Processes whose descriptors this user may not read, and whether any is another person's.
    unreadable: int
    unreadable_people: bool


def ports_in(text: str) -> frozenset[int]:
    numbers = [int(cell) for cell in re.split(r"[,\s]+", text) if re.fullmatch("[0-9]{1,5}", cell)]
    return frozenset(number for number in numbers[:_MAX_PORTS] if 0 < number < 65536)


def _age(start_ticks: int) -> float:
    return time.clock_gettime(time.CLOCK_BOOTTIME) - start_ticks / system.TICKS_PER_SECOND


class OwnerSearch:
    def __init__(self, chips: list[Chip]) -> None:
        self._chips = chips
        self._chip_of = {node: chip.index for chip in chips for node in chip.nodes}
        self._guard = Guard("tpu/owners")
        self._owners: dict[int, Owner] = {}
        self._links: dict[int, dict[str, str]] = {}
        self._births: dict[int, int] = {}
        self._unreadable: dict[int, int] = {}
        self._search_at = 0.0

    def search_soon(self) -> None:
        self._search_at = 0.0

    def survey(self) -> Survey:
        began = time.monotonic()
        everything = began >= self._search_at
        self._births = {pid: self._births.get(pid) or _birth(pid) for pid in system.all_pids()}
        self._unreadable = {p: uid for p, uid in self._unreadable.items() if p in self._births}
        self._owners = {pid: each for pid, each in self._owners.items() if self._still_holds(pid)}
        self._links = {pid: self._links[pid] for pid in self._owners}
        cpu = time.thread_time()
        for pid, birth in self._births.items():
            if birth > 0 and (everything or _age(birth) < _YOUNG_SECONDS):
                self._inspect(pid)
        if everything:
            cost = time.thread_time() - cpu
            self._search_at = began + max(cost / _SEARCH_BUDGET, _MIN_SEARCH_PERIOD)
        claims = self._sysfs_claims()
        return Survey(
            tuple(sorted(self._owners.values(), key=lambda each: (each.start_ticks, each.pid))),
            frozenset(claims),
            len(self._unreadable),
            any(map(is_another_person, self._unreadable.values())),
        )

    def _still_holds(self, pid: int) -> bool:
        return all(link_target(link) == node for link, node in self._links[pid].items())

    def _inspect(self, pid: int) -> None:
        files = system.open_files(pid)
        if files is None:
            self._unreadable[pid] = system.user_id(pid) or 0
            return
        links = {link: node for link, node in files.items() if node in self._chip_of}
        if links and (stat := system.stat(pid)):
            chips = frozenset(self._chip_of[node] for node in links.values())
            self._links[pid] = links
            self._owners[pid] = Owner(pid, stat.start_ticks, chips, self._named(pid), _ports(pid))

    def _named(self, pid: int) -> frozenset[int]:
        names = (PORTS_VARIABLE, "LIBTPU_INIT_ARGS")
        values = self._guard.call(pid, lambda: system.environment(pid, names)) or {}
        moved = re.findall(r"runtime_metric_service_port=(\d+)", values.get(names[1], ""))
        return ports_in(",".join([values.get(PORTS_VARIABLE, ""), *moved]))

    def _sysfs_claims(self) -> set[int]:
        """On v4 the driver names the owner itself, also to users who cannot read its files."""
        claimed = set()
        for chip in self._chips:
            if chip.generation.vfio:
                continue
            directory = f"/sys/class/accel/{os.path.basename(chip.nodes[0])}"
            if read_system(f"{directory}/is_device_owned") != "1":
                continue
            claimed.add(chip.index)
            pid = read_system(f"{directory}/device_owner") or ""
            if pid.isdigit() and int(pid) in self._unreadable and (stat := system.stat(int(pid))):
                nothing: frozenset[int] = frozenset()
                owner = self._owners.get(stat.pid) or Owner(
                    stat.pid, stat.start_ticks, nothing, nothing, nothing
                )
                self._owners[stat.pid] = owner._replace(chips=owner.chips | {chip.index})
                # No link can vouch for it, so the next pass starts from sysfs again.
                self._links[stat.pid] = {"": "sysfs"}
        return claimed


def is_another_person(uid: int) -> bool:
    """Every login has unreadable processes of its own user, such as sshd's and ssh-agent."""
    return uid >= _FIRST_HUMAN_UID and uid not in _SERVICE_UIDS and uid != os.getuid()


def _birth(pid: int) -> int:
    """-1 for a kernel thread, which has no descriptors."""
    stat = system.stat(pid)
    return max(stat.start_ticks, 1) if stat else -1


def _ports(pid: int) -> frozenset[int]:
    with suppress(psutil.Error, OSError):
        sockets = psutil.Process(pid).net_connections("tcp")
        return frozenset(each.laddr.port for each in sockets if each.status == psutil.CONN_LISTEN)
    return frozenset()
