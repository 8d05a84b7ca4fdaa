"""Utilisation over time, in a bounded number of points, for one sparkline of a whole run."""

from msgspec import Struct

_POINTS = 64


class Profile(Struct, gc=False):
    """Each point is [start, end, seconds measured, percent times seconds]."""

    points: list[list[float]] = []

    def add(self, end: float, seconds: float, percent: float) -> None:
        self.extend([[end - seconds, end, seconds, percent * seconds]])

    def extend(self, points: list[list[float]]) -> None:
        self.points += points
        if len(self.points) > 4 * _POINTS:
            self.points = self.thinned(2 * _POINTS)

    def thinned(self, count: int) -> list[list[float]]:
        """About `count` points at most, with neighbours joined."""
        if len(self.points) <= count:
            return self.points
        points = sorted(self.points)
        step = (points[-1][1] - points[0][0]) / count or 1.0
        joined: dict[int, list[float]] = {}
        for start, end, seconds, total in points:
            into = joined.setdefault(int((start - points[0][0]) / step), [start, end, 0.0, 0.0])
            into[1:] = max(into[1], end), into[2] + seconds, into[3] + total
        return list(joined.values())

    def columns(self, start: float, end: float, count: int) -> list[float | None]:
        """The mean in each of `count` equal stretches; None where nothing was measured."""
        step = (end - start) / count or 1.0
        weights, totals = [0.0] * count, [0.0] * count
        for first, last, seconds, total in self.points:
            low, high = int((first - start) / step + 1e-6), int((last - start) / step - 1e-6)
            if 0 <= low == high < count:
                # Nearly all of the points behind a day's page lie within one column.
                weights[low] += seconds
                totals[low] += total
                continue
            low = min(max(low, 0), count - 1)
            high = min(max(high, low), count - 1)
            for column in range(low, high + 1):
                weights[column] += seconds / (high - low + 1)
                totals[column] += total / (high - low + 1)
        return [t / w if w else None for t, w in zip(totals, weights, strict=True)]
