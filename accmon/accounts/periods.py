"""Sets of time, as lists of periods that are in order and do not overlap."""

from collections.abc import Iterable

# A start and an end, in seconds since 1970.
Period = tuple[float, float]

# Stored times are rounded, so two periods this close are one.
_ROUNDING_SECONDS = 0.01


def union(periods: Iterable[Period]) -> list[Period]:
    joined: list[Period] = []
    for start, end in sorted(periods):
        if joined and start <= joined[-1][1] + _ROUNDING_SECONDS:
            joined[-1] = joined[-1][0], max(joined[-1][1], end)
        elif start < end:
            joined.append((start, end))
    return joined


def without(periods: list[Period], others: list[Period]) -> list[Period]:
    left, at = [], 0
    for start, end in periods:
        while at < len(others) and others[at][0] < end:
            left.append((start, others[at][0]))
            start = max(start, others[at][1])
            if start > end:
                # It may cover the next period too.
                break
            at += 1
        left.append((start, end))
    return [(start, end) for start, end in left if end - start > _ROUNDING_SECONDS]


def length(periods: Iterable[Period]) -> float:
    return sum((end - start for start, end in periods), 0.0)
