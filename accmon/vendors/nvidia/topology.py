"""How one GPU is connected to the others and to the CPUs, in the terms of nvidia-smi topo."""

from collections import Counter
from typing import Any, NamedTuple

import pynvml as nvml

from accmon.formatting.text import ranges
from accmon.system import pci
from accmon.vendors.nvidia import library
from accmon.vendors.nvidia.library import Handle, optional

FIELDS = ("cpu_affinity", "numa_affinity", "links")

_PCI_PATHS = {0: "PIX", 10: "PIX", 20: "PXB", 30: "PHB", 40: "NODE", 50: "SYS"}
_MAX_LINKS = 36
_SWITCH_LINKS_FIELD, _LINK_STATE_FIELD = 147, 165
_REMOTE_IS_SWITCH, _P2P_NVLINK = 2, 2
# Room for 4096 CPUs: the host may have more than this process is allowed to see.
_MASK_WORDS = 64


class Ports(NamedTuple):
    """What one GPU knows by itself."""

    handle: Handle
    bus_id: str | None
    links_by_peer: Counter[str]
    switch_links: int
    affinities: dict[str, str]


def read_ports(handle: Handle, bus_id: str | None) -> Ports:
    peers: Counter[str] = Counter()
    to_switch = 0
    for link in range(_MAX_LINKS):
        if not _is_up(handle, link):
            continue
        remote = optional(nvml.nvmlDeviceGetNvLinkRemotePciInfo, handle, link)
        peer = remote and optional(getattr, remote, "busId")
        if optional(nvml.nvmlDeviceGetNvLinkRemoteDeviceType, handle, link) == _REMOTE_IS_SWITCH:
            to_switch += 1
        elif not peer or peer.upper().startswith("FFFFFFFF") or _is_switch(peer):
            # Drivers before 470 have no call for the remote type.
            to_switch += 1
        else:
            peers[peer.upper()] += 1
    counted = optional(library.field_values, handle, _SWITCH_LINKS_FIELD)
    cpus = _members(optional(nvml.nvmlDeviceGetCpuAffinity, handle, _MASK_WORDS))
    nodes = _members(optional(nvml.nvmlDeviceGetMemoryAffinity, handle, _MASK_WORDS, 0))
    if bus_id:
        cpus = cpus or pci.at(bus_id).read("local_cpulist")
        nodes = nodes or pci.at(bus_id).read("numa_node")
    known = {"cpu_affinity": cpus, "numa_affinity": nodes}
    affinities = {key: value for key, value in known.items() if value and value != "-1"}
    return Ports(handle, bus_id, peers, (counted and counted[0]) or to_switch, affinities)


def _is_up(handle: Handle, link: int) -> bool:
    state = optional(nvml.nvmlDeviceGetNvLinkState, handle, link)
    if state is None:
        fields = optional(lambda: library.field_values(handle, _LINK_STATE_FIELD, scope=link))
        state = fields and fields[0]
    return bool(state)


def _is_switch(bus_id: str) -> bool:
    return (pci.at(bus_id).read("class") or "").startswith("0x0680")


def _members(mask: Any) -> str | None:
    bits = int.from_bytes(bytes(mask or b""), "little")
    return ranges([bit for bit in range(bits.bit_length()) if bits >> bit & 1]) or None


def links_between(gpus: list[Ports | None]) -> list[tuple[str, ...]]:
    """The matrix, a row for each GPU. A pair that cannot be asked about is '?'."""
    matrix = [["X" if a == b else "?" for b in range(len(gpus))] for a in range(len(gpus))]
    for a, one in enumerate(gpus):
        for b, other in enumerate(gpus[:a]):
            if one and other:
                matrix[a][b] = matrix[b][a] = _path(one, other)
    return [tuple(row) for row in matrix]


def _path(one: Ports, other: Ports) -> str:
    links = one.links_by_peer[(other.bus_id or "").upper()]
    if not links and (switched := min(one.switch_links, other.switch_links)):
        # Both reach a switch, but perhaps not the same one. 0 is NVML's "OK".
        status = optional(nvml.nvmlDeviceGetP2PStatus, one.handle, other.handle, _P2P_NVLINK)
        links = 0 if status else switched
    if links:
        return f"NV{links}"
    level = optional(nvml.nvmlDeviceGetTopologyCommonAncestor, one.handle, other.handle)
    return _PCI_PATHS.get(level, "?")
