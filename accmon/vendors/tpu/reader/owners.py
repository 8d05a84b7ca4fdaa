"""Which processes hold the chips, and which of a chip's readings are each one's.

One process at a time can use a device node. Its forks merely inherit the descriptor.
"""

import os
import re

from msgspec import Struct
from msgspec.structs import replace

from accmon import system
from accmon.model.device import Device, Instance
from accmon.model.metrics import Missing, with_readings
from accmon.model.snapshot import Process
from accmon.system import tasks
from accmon.system.files import link_target, read_system
from accmon.system.open_devices import OpenDevices, Opening, SearchPace
from accmon.system.tasks import Failed, Task
from accmon.vendors.tpu.reader import Chip

PORTS_VARIABLE = "TPU_RUNTIME_METRICS_PORTS"
_MAX_PORTS = 32
_NODES = "/dev/accel", "/dev/vfio/"
# A chip whose owner is missed passes for free, so this looks sooner and more often than for a GPU.
_PACE = SearchPace(longest_wait_seconds=3.0, budget=0.01, young_seconds=120.0)
# By a process's reading, the chip's or the core's that it is.
_SOURCES = {
    "device_memory_bytes": "memory_used_bytes",
    "utilization_percent": "utilization_percent",
    "utilization_peak_percent": "utilization_percent",
}


class ChipOwner(Struct, frozen=True):
    pid: int
    started_after_boot: float
    chips: frozenset[int] = frozenset()
    # Ports named in its environment, and ports that it is seen to listen on.
    named_ports: frozenset[int] = frozenset()
    listening: frozenset[int] = frozenset()
    # The device nodes that it is seen to have open, by their descriptors' links.
    links: dict[str, str] = {}
    has_own_network: bool = False

    @property
    def nodes(self) -> frozenset[str]:
        """On 7x each core has its own."""
        return frozenset(self.links.values())

    @property
    def age(self) -> float:
        return system.uptime() - self.started_after_boot


class OwnerSurvey(Struct, frozen=True):
    # Oldest first.
    owners: tuple[ChipOwner, ...]
    # The chips that have no owner in `owners`, and that may be held all the same.
    maybe_held: frozenset[int]


class OwnerSearch:
    """Looking through every descriptor is slow, so `survey` is run as a task."""

    def __init__(self, chips: list[Chip]) -> None:
        self._chips = chips
        self._chip_of = {node: chip.index for chip in chips for node in chip.nodes}
        self._open = OpenDevices(_NODES, self._owner_of, _PACE)
        self._environment_readers: dict[int, Task[dict[str, str] | None]] = {}
        self._wants_sweep = False

    def search_soon(self) -> None:
        self._wants_sweep = True

    def survey(self) -> OwnerSurvey:
        for owner in list(self._open.by_pid.values()):
            if any(link_target(link) != node for link, node in owner.links.items()):
                self._open.inspect(owner.pid)
        if self._open.update(self._wants_sweep):
            self._wants_sweep = False
        owners = self._with_owners_from_sysfs()
        owned = {index for owner in owners for index in owner.chips}
        maybe_held = (c.index for c in self._chips if c.index not in owned and self._may_be_held(c))
        return OwnerSurvey(
            tuple(sorted(owners, key=lambda each: (each.started_after_boot, each.pid))),
            frozenset(maybe_held),
        )

    def _owner_of(self, opening: Opening) -> ChipOwner | None:
        links = {link: node for link, node in opening.nodes.items() if node in self._chip_of}
        if not links:
            return None
        pid = opening.stat.pid
        return ChipOwner(
            pid,
            opening.stat.started_after_boot,
            chips=frozenset(self._chip_of[node] for node in links.values()),
            named_ports=self._named_ports(pid),
            listening=system.listening_ports(pid) or frozenset(),
            links=links,
            has_own_network=not system.shares_namespace(pid, "net"),
        )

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

    def _with_owners_from_sysfs(self) -> list[ChipOwner]:
        """On v4 the driver names the owner itself, also to users who cannot read its files."""
        owners = dict(self._open.by_pid)
        for chip in self._chips:
            text = _accel_file(chip, "device_owner") if _is_in_use(chip) else None
            pid = int(text) if text and text.isdecimal() else None
            if pid is not None and pid in self._open.unreadable and (stat := system.stat(pid)):
                owner = owners.get(pid) or ChipOwner(pid, stat.started_after_boot)
                owners[pid] = replace(owner, chips=owner.chips | {chip.index})
        return list(owners.values())

    def _may_be_held(self, chip: Chip) -> bool:
        """For a chip that no readable process holds."""
        in_use = _is_in_use(chip)
        if in_use is not None and not (in_use and chip.uses_vfio):
            return in_use
        return not self._open.sees_everyone


def rows_of(chip: Chip, device: Device, owners: list[ChipOwner]) -> list[Process]:
    """`owners` come oldest first."""
    # On 7x each core has a node of its own, and so may have an owner of its own.
    has_core_nodes = len(device.instances) == len(chip.nodes)
    cores = dict(zip(chip.nodes, device.instances, strict=True)) if has_core_nodes else {}
    rows, unclaimed = [], set(chip.nodes)
    for owner in owners:
        # An owner that only sysfs names has the whole chip.
        nodes = unclaimed & owner.nodes if owner.nodes else set(unclaimed)
        unclaimed -= nodes
        core = cores.get(next(iter(nodes))) if len(nodes) == 1 else None
        row = Process(owner.pid, device.id, "C", core.id if core else None)
        rows.append(with_readings(row, _readings((core or device) if nodes else None)))
    return rows


def ports_in(text: str) -> frozenset[int]:
    numbers = [int(cell) for cell in re.split(r"[,\s]+", text) if re.fullmatch("[0-9]{1,5}", cell)]
    return frozenset(number for number in numbers[:_MAX_PORTS] if 0 < number < 65536)


def _readings(held: Device | Instance | None) -> dict[str, object]:
    if held is None:
        return dict.fromkeys(_SOURCES, Missing("unsupported"))
    return {
        key: Missing(held.missing[source]) if source in held.missing else getattr(held, source)
        for key, source in _SOURCES.items()
    }


def _accel_file(chip: Chip, name: str) -> str | None:
    if chip.uses_vfio:
        return None
    return read_system(f"/sys/class/accel/{os.path.basename(chip.nodes[0])}/{name}")


def _is_in_use(chip: Chip) -> bool | None:
    """As sysfs has it, which anybody may read. vfio-pci enables a device only while it is open."""
    if chip.uses_vfio:
        flags = [function.read("enable") for function in chip.functions]
    else:
        flags = [_accel_file(chip, "is_device_owned")]
    return None if None in flags else any(flag != "0" for flag in flags)
