"""Parses /proc/PID/fdinfo/FD for a descriptor on /dev/dri."""

import re

from msgspec import Struct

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


class Client(Struct, frozen=True):
    """One opening of a node. Every copy of its descriptor shows the same one."""

    id: int
    # By engine, nanoseconds of work, or cycles of it where `total_cycles` has the engine too.
    busy: dict[str, int]
    total_cycles: dict[str, int]
    capacity: dict[str, int]
    # Resident bytes by region.
    memory: dict[str, int]


def parse(text: str) -> Client | None:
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
