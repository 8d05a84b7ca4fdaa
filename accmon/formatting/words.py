"""Small pieces of sentences."""

from collections.abc import Iterable
from typing import Protocol

from accmon.model.text import clean


class _Numbered(Protocol):
    """A device, or its account."""

    @property
    def kind(self) -> str: ...
    @property
    def index(self) -> int: ...


def plural(count: int, noun: str) -> str:
    ending = "" if count == 1 else "es" if noun.endswith("s") else "s"
    return f"{count} {noun}{ending}"


def ordinal(number: int) -> str:
    """Such as "3rd"."""
    last = 0 if 11 <= number % 100 <= 13 else number % 10
    return f"{number}{({1: 'st', 2: 'nd', 3: 'rd'}).get(last, 'th')}"


def ranges(numbers: list[int]) -> str:
    """0,1,2,5 as 0-2,5."""
    runs: list[list[int]] = []
    for number in sorted(numbers):
        if runs and runs[-1][1] == number - 1:
            runs[-1][1] = number
        else:
            runs.append([number, number])
    return ",".join(str(first) if first == last else f"{first}-{last}" for first, last in runs)


def named(devices: Iterable[_Numbered]) -> str:
    """Such as "GPU 0-2,5"."""
    indices: dict[str, list[int]] = {}
    for device in devices:
        indices.setdefault(device.kind.upper(), []).append(device.index)
    return clean(" and ".join(f"{kind} {ranges(numbers)}" for kind, numbers in indices.items()))


def capitalized(text: str) -> str:
    """Unlike str.capitalize, this leaves the rest as it is."""
    return text[:1].upper() + text[1:]
