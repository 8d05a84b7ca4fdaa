"""How a host's GPUs are connected: as nvidia-smi's matrix, in words, and as JSON."""

from collections.abc import Sequence
from itertools import combinations
from operator import attrgetter
from typing import Any

from accmon.formatting import units
from accmon.formatting.text import ranges
from accmon.model.snapshot import SCHEMA, Device, Snapshot
from accmon.model.text import clean
from accmon.outputs.columns import column
from accmon.outputs.tables import table

LEGEND = {
    "NV": "NV#   over that many NVLinks, directly or through NVSwitch",
    "PIX": "PIX   through one PCIe switch",
    "PXB": "PXB   through several PCIe switches",
    "PHB": "PHB   through a CPU's PCIe host bridge",
    "NODE": "NODE  between the host bridges of one NUMA node",
    "SYS": "SYS   between NUMA nodes, over the link between CPUs",
    "?": "?     the driver does not say",
}


def is_mapped(snapshot: Snapshot) -> bool:
    return all(gpu.missing.get("links") != "pending" for gpu in snapshot.gpus)


def link(one: Device, other: Device) -> str:
    if one is other:
        return "X"
    return clean(one.links[other.index]) if one.links and 0 <= other.index < len(one.links) else "?"


def matrix(gpus: Sequence[Device]) -> list[str]:
    columns = [column("", lambda gpu: f"GPU{gpu.index}", units.text, 0)]
    for other in gpus:
        columns.append(column(f"GPU{other.index}", lambda g, o=other: link(g, o), units.text, 0))  # type: ignore[misc]
    columns.append(column("CPU Affinity", attrgetter("cpu_affinity"), units.text, 0))
    columns.append(column("NUMA", attrgetter("numa_affinity"), units.text, 0))
    return table(columns, gpus)


def legend(gpus: Sequence[Device]) -> list[str]:
    used = {link(one, other).rstrip("0123456789") for one, other in combinations(gpus, 2)}
    return [text for name, text in LEGEND.items() if name in used]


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
    gpus = snapshot.gpus
    if not gpus:
        return "TPU chips are joined by their own interconnect, which the host does not describe."
    if len(gpus) == 1:
        return "Only one GPU is listed, so there is no link to show."
    pairs: dict[str, list[tuple[int, int]]] = {}
    for one, other in combinations(gpus, 2):
        name = link(one, other)
        route = {"PIX": "switch", "PXB": "switch", "PHB": "cpu", "NODE": "cpu", "SYS": "cpu"}
        way = "nvlink" if name.startswith("NV") else route.get(name, "unknown")
        pairs.setdefault(way, []).append((one.index, other.index))
    only = len(pairs) == 1
    clauses = []
    if "nvlink" in pairs:
        clauses.append(f"NVLink joins {'every pair' if only else _groups(pairs['nvlink'])}")
    elif "unknown" not in pairs:
        clauses.append("There is no NVLink")
    if "switch" in pairs:
        clauses.append(f"a PCIe switch joins {'every pair' if only else _groups(pairs['switch'])}")
    if "unknown" in pairs:
        clauses.append(
            f"the path is not known for {'any pair' if only else _groups(pairs['unknown'])}"
        )
    if "cpu" in pairs:
        clauses.append(
            "every pair goes through the CPU" if only else "the other pairs go through the CPU"
        )
    sentence = "; ".join(clauses)
    return f"{sentence[0].upper()}{sentence[1:]}."


def as_json(snapshot: Snapshot) -> dict[str, Any]:
    gpus = snapshot.gpus
    keys = "id", "kind", "index", "name", "bus_id", "cpu_affinity", "numa_affinity"
    return {
        "schema": SCHEMA,
        "host": snapshot.host.name,
        "simulated": snapshot.simulated,
        "devices": [{key: getattr(device, key) for key in keys} for device in snapshot.devices],
        "matrix": [[None if (name := link(a, b)) == "?" else name for b in gpus] for a in gpus],
        "summary": in_words(snapshot) if snapshot.devices else None,
    }
