"""How the GPUs are connected to each other and to the CPUs, in the terms of nvidia-smi topo."""

from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from itertools import combinations

import pynvml as nvml
from msgspec import Struct

from accmon.backoff import Backoff
from accmon.formatting.words import ranges
from accmon.model.metrics import Missing
from accmon.system import pci, tasks
from accmon.system.tasks import HUNG_SECONDS, Failed, Task
from accmon.vendors.nvidia import codes
from accmon.vendors.nvidia.reader.gpu import NvidiaGpu
from accmon.vendors.nvidia.reader.library import DriverError, Function, Handle, Value
from accmon.vendors.nvidia.reader.schedule import Field, read_fields

_KEYS = ("cpu_affinity", "numa_affinity", "links")
_UNKNOWN_PATH = "?"

# By nvmlGpuTopologyLevel_t.
_PCI_PATHS = {0: "PIX", 10: "PIX", 20: "PXB", 30: "PHB", 40: "NODE", 50: "SYS"}
_MAX_LINKS = 36
# NVML_NVLINK_STATE_ACTIVE and _SLEEP. State 3 is active, yet carries no traffic.
_USABLE_LINK_STATES = (1, 2)
_NVSWITCH_CLASS = "0x0680"
# Room for 4096 CPUs: the host may have more than this process is allowed to see.
_MASK_WORDS = 64
# Most hosts are mapped within this, which saves them a tick.
_BRIEF_WAIT_SECONDS = 0.1


class Mapper:
    """Maps them in the background, and again if some of it was left out."""

    def __init__(self, gpus: Sequence[NvidiaGpu]) -> None:
        self.task = Task("nvidia/topology", self._map)
        self._gpus = gpus
        self._included: set[int] = set()
        self._layouts: dict[int, dict[str, object]] = {}
        self._has_holes = False
        self._backoff = Backoff(first=10, longest=600)

    def keep_up(self, wait: bool) -> None:
        usable = {gpu.index for gpu in self._gpus if gpu.reading}
        is_retry_due = self._has_holes and self._backoff.is_due
        if self.task.in_flight or not usable or (usable <= self._included and not is_retry_due):
            return
        # It counts as failed until it has come back whole.
        self._included, self._has_holes = usable, True
        self._backoff.failed()
        if wait:
            tasks.run_all([self.task])
        else:
            self.task.start()
            self.task.wait(_BRIEF_WAIT_SECONDS)

    def _map(self) -> None:
        nodes = {
            gpu.index: _node(opened.handle.for_reading("links"), gpu.bus_id)
            for gpu in self._gpus
            if (opened := gpu.opened) and gpu.index in self._included
        }
        links = _links(nodes, len(self._gpus))
        self._layouts |= {
            index: {**_affinities(node), "links": tuple(links[index])}
            for index, node in nodes.items()
        }
        self._has_holes = any(_UNKNOWN_PATH in links[index] for index in nodes)
        if not self._has_holes:
            self._backoff.succeeded()

    def readings_of(self, gpu: NvidiaGpu) -> dict[str, object]:
        if gpu.index in self._layouts:
            return self._layouts[gpu.index]
        outcome, reason = self.task.outcome, "pending"
        is_slow_only = self.task.in_flight and self.task.stalled_seconds < HUNG_SECONDS
        if isinstance(outcome, Failed) and not is_slow_only:
            reason = outcome.reason
        return dict.fromkeys(_KEYS, Missing(reason))


class _NvLinks(Struct):
    by_peer: Counter[str]
    to_switch: int = 0


class _LinkedGpu(Struct, frozen=True):
    handle: Handle
    bus_id: str
    # None where a query failed, so that the GPU may have links that were not seen.
    nvlinks: _NvLinks | None


def _links(nodes: dict[int, _LinkedGpu], count: int) -> list[list[str]]:
    """The path between each two of `count` GPUs. `nodes` are those that are open, by index."""
    matrix = [["X" if a == b else _UNKNOWN_PATH for b in range(count)] for a in range(count)]
    for a, b in combinations(nodes, 2):
        path = _unless_error(partial(_path, nodes[b], nodes[a]))
        matrix[a][b] = matrix[b][a] = path or _UNKNOWN_PATH
    return matrix


def _unless_error(read: Callable[[], Value]) -> Value | None:
    try:
        return read()
    except DriverError:
        return None


def _node(handle: Handle, bus_id: str | None) -> _LinkedGpu:
    return _LinkedGpu(handle, (bus_id or "").upper(), _unless_error(partial(_nvlinks, handle)))


def _is_absence(error: DriverError) -> bool:
    """A link number past the card's last is an invalid argument."""
    return error.is_unsupported or error.code == codes.INVALID_ARGUMENT


def _about_link(handle: Handle, function: Function, link: int) -> object:
    """None where the card or the driver has no such thing. Any other error is raised."""
    try:
        return handle.ask(function, link)
    except DriverError as error:
        if _is_absence(error):
            return None
        raise


def _nvlinks(handle: Handle) -> _NvLinks:
    states = [Field(nvml.NVML_FI_DEV_NVLINK_GET_STATE, link) for link in range(_MAX_LINKS)]
    switch_count = Field(nvml.NVML_FI_DEV_NVSWITCH_CONNECTED_LINK_COUNT)
    to_switch, *field_states = read_fields(handle, [switch_count, *states])
    if isinstance(to_switch, int) and to_switch:
        return _NvLinks(Counter(), to_switch)
    links = _NvLinks(Counter())
    for link, state in enumerate(field_states):
        if isinstance(state, DriverError):
            is_up = _about_link(handle, nvml.nvmlDeviceGetNvLinkState, link)
            if is_up is None and not _is_absence(state):
                raise state
        else:
            is_up = state in _USABLE_LINK_STATES
        if not is_up:
            continue
        if peer := _peer_gpu(handle, link):
            links.by_peer[peer] += 1
        else:
            links.to_switch += 1
    return links


def _peer_gpu(handle: Handle, link: int) -> str | None:
    """The bus id at the far end, or None for a switch, which may have any address or none."""
    kind = _about_link(handle, nvml.nvmlDeviceGetNvLinkRemoteDeviceType, link)
    if kind == nvml.NVML_NVLINK_DEVICE_TYPE_SWITCH:
        return None
    remote = _about_link(handle, nvml.nvmlDeviceGetNvLinkRemotePciInfo, link)
    try:
        peer: str = getattr(remote, "busId", "").upper()
    except UnicodeDecodeError:
        return None
    # Drivers before 470 have no call for the remote type.
    if not peer or peer.startswith("FFFFFFFF"):
        return None
    return None if (pci.at(peer).read("class") or "").startswith(_NVSWITCH_CLASS) else peer


def _path(one: _LinkedGpu, other: _LinkedGpu) -> str | None:
    if one.nvlinks is None or other.nvlinks is None:
        return None
    links = one.nvlinks.by_peer[other.bus_id] or other.nvlinks.by_peer[one.bus_id]
    if not links and (switched := min(one.nvlinks.to_switch, other.nvlinks.to_switch)):
        # Both reach a switch, but perhaps not the same one.
        request = other.handle.pointer, nvml.NVML_P2P_CAPS_INDEX_NVLINK
        status = one.handle.ask(nvml.nvmlDeviceGetP2PStatus, *request)
        if status == nvml.NVML_P2P_STATUS_UNKNOWN:
            return None
        links = switched if status == nvml.NVML_P2P_STATUS_OK else 0
    if links:
        return f"NV{links}"
    level = one.handle.ask(nvml.nvmlDeviceGetTopologyCommonAncestor, other.handle.pointer)
    return _PCI_PATHS.get(level)


def _affinities(node: _LinkedGpu) -> dict[str, str | Missing]:
    return {
        "cpu_affinity": _affinity(node, "local_cpulist", nvml.nvmlDeviceGetCpuAffinity),
        "numa_affinity": _affinity(
            node, "numa_node", nvml.nvmlDeviceGetMemoryAffinity, nvml.NVML_AFFINITY_SCOPE_NODE
        ),
    }


def _affinity(node: _LinkedGpu, sysfs_name: str, function: Function, *scope: int) -> str | Missing:
    problem = Missing("unsupported")
    try:
        bits = int.from_bytes(bytes(node.handle.ask(function, _MASK_WORDS, *scope)), "little")
    except DriverError as error:
        bits, problem = 0, error.missing
    if bits:
        return ranges([bit for bit in range(bits.bit_length()) if bits >> bit & 1])
    listed = pci.at(node.bus_id).read(sysfs_name) if node.bus_id else None
    return listed if listed and listed != "-1" else problem
