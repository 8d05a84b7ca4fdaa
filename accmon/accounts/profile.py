"""A figure over time, as recordings store it and as summaries and reports draw it."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable
from operator import attrgetter

from msgspec import Struct

_POINTS = 64
# Stored times are rounded, so two points this close are neighbours.
_ROUNDING_SECONDS = 0.005


class Point(Struct, array_like=True, frozen=True, order=True, gc=False):
    """The mean of a period is `total / weight`. Recordings store it by position."""

    start: float
    end: float
    # The seconds that were measured.
    weight: float
    total: float


class Profile(Struct, gc=False):
    points: list[Point] = []

    def add(self, end: float, seconds: float, percent: float) -> None:
        self.extend([Point(end - seconds, end, seconds, percent * seconds)])

    def extend(self, points: Iterable[Point]) -> None:
        """It stays within a bounded number of points, which are enough for a sparkline."""
        self.points += points
        if len(self.points) > 4 * _POINTS:
            self.points = self.thinned(2 * _POINTS)

    def thinned(self, count: int) -> list[Point]:
        """About `count` points at most, with neighbours joined."""
        if len(self.points) <= count:
            return self.points
        points = sorted(self.points)
        step = (points[-1].end - points[0].start) / count or 1.0
        joined: dict[int, Point] = {}
        for point in points:
            at = int((point.start - points[0].start) / step)
            joined[at] = _joined(joined[at], point) if at in joined else point
        return list(joined.values())

    def unbroken(self) -> "Profile":
        """One point for each period without a gap. Its points must be in order of time."""
        periods: list[Point] = []
        for point in self.points:
            follows = periods and point.start - periods[-1].end < _ROUNDING_SECONDS
            periods.append(_joined(periods.pop(), point) if follows else point)
        return Profile(periods)

    def touching(self, start: float, end: float) -> list[Point]:
        """Its points that touch that time. They must be in order of time."""
        first = bisect_left(self.points, start, key=attrgetter("end"))
        return self.points[first : bisect_right(self.points, end, key=attrgetter("start"))]

    def within(self, start: float, end: float) -> "Profile":
        """Of the points that are `touching`, those that lie wholly in that time."""
        return Profile([p for p in self.touching(start, end) if start <= p.start <= p.end <= end])

    def columns(self, start: float, end: float, count: int) -> list[float | None]:
        """The mean in each of `count` equal periods; None where nothing was measured."""
        step = (end - start) / count or 1.0
        weights, totals = [0.0] * count, [0.0] * count
        for point in self.points:
            low = min(max(int((point.start - start) / step + 1e-6), 0), count - 1)
            high = min(max(int((point.end - start) / step - 1e-6), low), count - 1)
            for column in range(low, high + 1):
                weights[column] += point.weight / (high - low + 1)
                totals[column] += point.total / (high - low + 1)
        return [t / w if w else None for t, w in zip(totals, weights, strict=True)]


def _joined(one: Point, later: Point) -> Point:
    end = max(one.end, later.end)
    return Point(one.start, end, one.weight + later.weight, one.total + later.total)
