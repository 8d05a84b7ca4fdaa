"""Names several devices in few words."""

from collections.abc import Iterable

from accmon.formatting.words import ranges
from accmon.model.device import Device
from accmon.model.text import clean


def named(devices: Iterable[Device]) -> str:
    """Such as "GPU 0-2,5"."""
    indices: dict[str, list[int]] = {}
    for device in devices:
        indices.setdefault(device.kind.upper(), []).append(device.index)
    return clean(" and ".join(f"{kind} {ranges(numbers)}" for kind, numbers in indices.items()))
