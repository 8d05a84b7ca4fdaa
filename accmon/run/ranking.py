"""Which of the devices that could be had are the best."""

from collections.abc import Collection, Sequence
from itertools import combinations

from accmon.model.device import Device
from accmon.output.topology import link

# From the nearest to the farthest. A vendor's own link, such as NV12 or XGMI, beats them all.
_PCI_PATHS = ("PIX", "PXB", "PHB", "NODE", "SYS", "?")
# Divided by the number of devices, it is how many sets are kept at each size: all, for 8 devices.
_SEARCH_WIDTH = 560


def in_order(devices: Sequence[Device], occupied: Collection[str]) -> list[Device]:
    """The best first. `occupied` has the ids of those with a process, if only a desktop's."""
    return sorted(
        devices,
        key=lambda each: (
            each.availability != "free",
            each.id in occupied,
            # In whole GiB, so that like cards stay in the order of their indices.
            -round((each.memory_free_bytes or 0) / (1 << 30)),
            each.index,
        ),
    )


def best_set(devices: Sequence[Device], count: int, occupied: Collection[str]) -> list[Device]:
    """`count` of one vendor's devices, or none where no vendor has as many."""
    ranked = in_order(devices, occupied)
    distances = [[_distance(one, other) for other in ranked] for one in ranked]

    def cost(positions: tuple[int, ...]) -> tuple[int, ...]:
        members = [ranked[position] for position in positions]
        paths = [distances[one][other] for one, other in combinations(positions, 2)]
        return (
            sum(each.availability != "free" for each in members),
            len({each.name for each in members}),
            sum(each.id in occupied for each in members),
            # The slowest link sets the pace of an all-reduce.
            max(paths, default=0),
            sum(paths),
            *positions,
        )

    vendors = [each.vendor for each in ranked]
    sets: list[tuple[int, ...]] = [
        (position,) for position, vendor in enumerate(vendors) if vendors.count(vendor) >= count
    ]
    for _ in range(count - 1):
        grown = {
            tuple(sorted((*members, position)))
            for members in sets
            for position, vendor in enumerate(vendors)
            if position not in members and vendor == vendors[members[0]]
        }
        if not grown:
            return []
        sets = sorted(grown, key=cost)[: max(_SEARCH_WIDTH // len(ranked), 1)]
    return [ranked[position] for position in min(sets, key=cost, default=())]


def _distance(one: Device, other: Device) -> int:
    path = link(one, other)
    if path in _PCI_PATHS:
        return 100 * (1 + _PCI_PATHS.index(path))
    lanes = path[len(path.rstrip("0123456789")) :]
    return -int(lanes or 1)
