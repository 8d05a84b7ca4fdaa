"""How a host's devices are connected: as a matrix, in words, and as JSON."""

from collections.abc import Sequence
from itertools import combinations, permutations

from msgspec import Struct

from accmon import vendors
from accmon.formatting import units
from accmon.formatting.words import capitalized, ranges
from accmon.model.device import Device
from accmon.model.snapshot import SCHEMA, Snapshot
from accmon.model.text import clean
from accmon.output.table import Column, column, table

_LEGEND = {
    "NV": "NV#   over that many NVLinks, directly or through NVSwitch",
    "XGMI": "XGMI  over AMD's Infinity Fabric, in one hive",
    "PIX": "PIX   through one PCIe switch",
    "PXB": "PXB   through several PCIe switches",
    "PHB": "PHB   through a CPU's PCIe host bridge",
    "NODE": "NODE  between the host bridges of one NUMA node",
    "SYS": "SYS   between NUMA nodes, over the link between CPUs",
    "?": "?     the driver does not say",
}
_UNKNOWN = "?"
# What joins a pair, by the name of its link without the count.
_NVLINK, _SWITCH, _CPU = "NVLink", "a PCIe switch", "the CPU"
_ROUTES = {"NV": _NVLINK, "PIX": _SWITCH, "PXB": _SWITCH, "PHB": _CPU, "NODE": _CPU, "SYS": _CPU}


class DevicePlace(Struct):
    """A device in `topo --json`. The field names are public."""

    id: str
    kind: str
    index: int
    name: str
    bus_id: str | None
    cpu_affinity: str | None
    numa_affinity: str | None


class TopologyJson(Struct):
    """What `topo --json` prints. The field names are public."""

    schema: int
    host: str
    simulated: bool
    devices: list[DevicePlace]
    matrix: list[list[str | None]]
    summary: str | None


def linked_devices(snapshot: Snapshot) -> list[Device]:
    """The devices that belong in the matrix."""
    return [d for d in snapshot.devices if d.can_report("links") or d.links is not None]


def is_mapped(snapshot: Snapshot) -> bool:
    return all(device.missing.get("links") != "pending" for device in snapshot.devices)


def link(one: Device, other: Device) -> str:
    if one is other:
        return "X"
    # A driver lists the paths to its own devices only.
    if one.vendor == other.vendor and one.links and 0 <= other.index < len(one.links):
        return clean(one.links[other.index])
    return _UNKNOWN


def _link_type(one: Device, other: Device) -> str:
    return link(one, other).rstrip("0123456789") or _UNKNOWN


def _heading(device: Device) -> str:
    return clean(f"{device.kind.upper()}{device.index}")


def matrix(devices: Sequence[Device]) -> list[str]:
    def links_to(other: Device) -> Column[Device]:
        return column(_heading(other), lambda device: link(device, other), units.text)

    columns: list[Column[Device]] = [
        column("", _heading, units.text),
        *map(links_to, devices),
        column("CPU Affinity", lambda device: device.cpu_affinity, units.text),
        column("NUMA", lambda device: device.numa_affinity, units.text),
    ]
    return table(columns, devices)


def legend(devices: Sequence[Device]) -> list[str]:
    used = {_link_type(one, other) for one, other in permutations(devices, 2)}
    return [text for name, text in _LEGEND.items() if name in used]


def _listed(items: list[str]) -> str:
    return items[0] if len(items) == 1 else f"{', '.join(items[:-1])} and {items[-1]}"


def _groups(pairs: list[tuple[int, int]]) -> str:
    """Pairs, with any set of more than two that are all joined named as one."""
    peers: dict[int, set[int]] = {}
    for one, other in pairs:
        peers.setdefault(one, {one}).add(other)
        peers.setdefault(other, {other}).add(one)
    names: dict[str, None] = {}
    for one, other in pairs:
        whole = len(peers[one]) > 2 and all(peers[each] == peers[one] for each in peers[one])
        names[f"all of {ranges(list(peers[one]))}" if whole else f"{one}-{other}"] = None
    return _listed(list(names))


def in_words(snapshot: Snapshot) -> str:
    devices = linked_devices(snapshot)
    if not devices:
        kinds = " and ".join(sorted({device.kind.upper() for device in snapshot.devices}))
        return clean(f"The host does not describe how its {kinds} chips are joined.")
    if len(devices) == 1:
        return clean(f"Only one {devices[0].kind.upper()} is listed, so there is no link to show.")
    pairs: dict[str, list[tuple[int, int]]] = {}
    for one, other in combinations(devices, 2):
        name = _link_type(one, other)
        pairs.setdefault(_ROUTES.get(name, name), []).append((one.index, other.index))
    alike = len(pairs) == 1
    clauses = []
    if pairs.keys() <= {_SWITCH, _CPU} and (direct := vendors.labels_of(devices[0]).direct_link):
        clauses.append(f"There is no {direct}")
    # A link that is not in _ROUTES, such as another vendor's, goes by its own name.
    for route in [_NVLINK, *sorted(pairs.keys() - {_NVLINK, _CPU, _UNKNOWN})]:
        if route in pairs:
            clauses.append(f"{route} joins {'every pair' if alike else _groups(pairs[route])}")
    if _UNKNOWN in pairs:
        which = "any pair" if alike else _groups(pairs[_UNKNOWN])
        clauses.append(f"the path is not known for {which}")
    if _CPU in pairs:
        clauses.append(f"{'every pair goes' if alike else 'the other pairs go'} through the CPU")
    return capitalized("; ".join(clauses)) + "."


def as_json(snapshot: Snapshot) -> TopologyJson:
    linked = linked_devices(snapshot)
    links = [[link(one, other) for other in linked] for one in linked]
    return TopologyJson(
        SCHEMA,
        snapshot.host.name,
        snapshot.simulated,
        devices=[
            DevicePlace(d.id, d.kind, d.index, d.name, d.bus_id, d.cpu_affinity, d.numa_affinity)
            for d in snapshot.devices
        ],
        matrix=[[None if name == _UNKNOWN else name for name in row] for row in links],
        summary=in_words(snapshot) if snapshot.devices else None,
    )
