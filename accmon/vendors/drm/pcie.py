"""A card's link to its slot, and the paths between cards. Reading a link wakes a sleeping card."""

import os
import re

from accmon.model.metrics import UNSUPPORTED, Missing
from accmon.vendors.drm.files import INVALID, OFTEN, RARELY, Files

# By tenths of a GT/s.
GENERATIONS = {25: 1, 50: 2, 80: 3, 160: 4, 320: 5, 640: 6}
WIDTHS = (1, 2, 4, 8, 12, 16, 32)
KEYS = ("pcie_generation", "pcie_width", "pcie_generation_max", "pcie_width_max")

_ADDRESS = re.compile(r"[0-9a-f]{4,8}:[0-9a-f]{2}:[0-9a-f]{2}\.[0-7]")


def parent(function: str) -> str | None:
    """The bridge above a PCI function, both as folders. A virtual machine may show none."""
    above = os.path.dirname(function)
    return above if _ADDRESS.fullmatch(os.path.basename(above)) else None


def _generation(files: Files[object], path: str, keep: float) -> int | Missing:
    text = files.text(path, keep)
    if isinstance(text, Missing) or text.startswith("Unknown"):
        return text if isinstance(text, Missing) else UNSUPPORTED
    speed = re.match(r"([0-9]{1,2}(?:\.[0-9])?) GT/s", text)
    return GENERATIONS.get(round(10 * float(speed[1])), INVALID) if speed else INVALID


def _width(files: Files[object], path: str, keep: float) -> int | Missing:
    lanes = files.number(path, keep)
    return lanes if isinstance(lanes, Missing) or lanes in WIDTHS else UNSUPPORTED


def current_link(files: Files[object], port: str) -> tuple[int | Missing, int | Missing]:
    """The generation and the lanes. `port` is the card's end of the link."""
    return (
        _generation(files, f"{port}/current_link_speed", OFTEN),
        _width(files, f"{port}/current_link_width", OFTEN),
    )


def best_link(files: Files[object], port: str) -> tuple[int | Missing, int | Missing]:
    """What both the card and its slot can do."""
    if (slot := parent(port)) is None:
        return UNSUPPORTED, UNSUPPORTED
    return (
        _lesser(*(_generation(files, f"{each}/max_link_speed", RARELY) for each in (port, slot))),
        _lesser(*(_width(files, f"{each}/max_link_width", RARELY) for each in (port, slot))),
    )


def _lesser(one: int | Missing, other: int | Missing) -> int | Missing:
    if isinstance(one, Missing):
        return one
    return other if isinstance(other, Missing) else min(one, other)


def path_between(one: str, other: str, numa_nodes: tuple[object, object]) -> str:
    """In the terms of nvidia-smi topo, from the folders of the two cards' outermost ports."""
    common = os.path.commonpath([one, other])
    if _ADDRESS.fullmatch(os.path.basename(common)):
        # A switch is an upstream port, and a downstream port for each card.
        hops = (os.path.relpath(each, common).count("/") for each in (one, other))
        return "PIX" if max(hops) <= 1 else "PXB"
    if re.fullmatch("pci[0-9a-f]+:[0-9a-f]+", os.path.basename(common)):
        return "PHB"
    if not all(isinstance(each, int) for each in numa_nodes):
        return "?"
    return "NODE" if numa_nodes[0] == numa_nodes[1] else "SYS"
