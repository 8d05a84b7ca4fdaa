"""Percentages over the last day, for graphs: the mean of each stretch, and its peak.

series.py says what a cell is.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable
from functools import lru_cache
from itertools import pairwise
from math import ceil
from typing import NamedTuple

from msgspec import Struct

from accmon.accounts.series import TIERS, Series, mean_of, new_series

# Together these are less than the first tier keeps.
_SETTLE_SECONDS, _LONGEST_APPEND = 600, 120
# A trace of means has this before its `what`. Older recordings have only the peaks.
_MEANS = "mean "
# A series with this before its `what` has the peaks within each tick, and raises the other's.
BURSTS = "bursts of "
_CELLS = [bytes([cell]) for cell in range(102)]
# A column keeps its cells as it scrolls, so all but the newest are met again on the next tick.
_column_mean = lru_cache(maxsize=2048)(mean_of)
_column_peak: Callable[[bytes], int] = lru_cache(maxsize=2048)(max)

# What is measured, and of which device, job or process.
Key = tuple[str, str]


class Trace(Struct, frozen=True, gc=False):
    """A piece of one series, as a recording stores it."""

    key: Key
    tier: int
    first: int
    cells: bytes


class Columns(NamedTuple):
    """Cells, from the oldest. A mean may be unknown where its peak is known."""

    means: bytes
    peaks: bytes


class History:
    def __init__(self) -> None:
        self._series: dict[Key, Series] = {}
        # By a trace's own key, those that are not in their series yet. A seek in a recording
        # absorbs 6,000, and the page then draws a fifth of them.
        self._absorbed: defaultdict[Key, list[Trace]] = defaultdict(list)
        self._last_second: int | None = None
        self._settled_second = 0

    def add(self, now: float, seconds: float, values: Iterable[tuple[Key, float | None]]) -> None:
        """`values` hold for the `seconds` before `now`."""
        second = int(now)
        if self._last_second is not None and second < self._last_second - 2:
            # After the clock has gone back, what is kept would be drawn in the future.
            self._series.clear()
            self._absorbed.clear()
        if self._last_second is None:
            self._settled_second = second
        if abs(second - self._settled_second) >= _SETTLE_SECONDS:
            self._settled_second = second
            for series in self._all_series().values():
                series.settle()
        first = min(int(now - seconds) + 1, second)
        count, keep = second - first + 1, TIERS[0][1]
        self._last_second = second
        known = self._series
        for key, value in values:
            if value is None:
                continue
            series = known.get(key) or known.setdefault(key, new_series())
            cells = _CELLS[101 if value >= 100 else 1 if value <= 0 else ceil(value) + 1] * count
            if count > _LONGEST_APPEND:
                series.put_seconds(first, cells)
                continue
            track = series.seconds
            if first == track.first + len(track.cells):
                # The usual case. The next settling trims the track.
                track.cells += cells
            else:
                track.put(first, cells, keep)
            if series.unsettled is None:
                series.unsettled = first

    def columns(self, key: Key, now: float, window: int, count: int) -> Columns:
        """The last `window` seconds as `count` cells."""
        if self._series_of(key) is None or count <= 0:
            return Columns(bytes(max(count, 0)), bytes(max(count, 0)))
        tier, first, end, spans = _grid(int(now), window, count)
        means, peaks = self._cells(key, tier, first, end)
        if count >= end - first:
            starts = [each.start for each in spans]
            return Columns(bytes([means[at] for at in starts]), bytes([peaks[at] for at in starts]))
        if means == peaks and means.count(means[0]) == len(means):
            # A flat graph, as those of idle devices mostly are.
            return Columns(means[:count], means[:count])
        return Columns(
            bytes(map(_column_mean, map(means.__getitem__, spans))),
            bytes(map(_column_peak, map(peaks.__getitem__, spans))),
        )

    def peaks(self, key: Key, now: float, window: int, count: int) -> bytes:
        """Those of `columns`, at half the cost, for a series that has no bursts."""
        tier, first, end, spans = _grid(int(now), window, count)
        if not (cells := self._own_cells(key, tier, first, end)[1]):
            return bytes(count)
        if cells.count(cells[0]) == len(cells):
            return cells[:1] * count
        return bytes(map(_column_peak, map(cells.__getitem__, spans)))

    def _cells(self, key: Key, tier: int, first: int, end: int) -> tuple[bytes, bytes]:
        """Its means, and its peaks with those of its bursts."""
        means, peaks = self._own_cells(key, tier, first, end)
        if bursts := self._own_cells((BURSTS + key[0], key[1]), tier, first, end)[1]:
            peaks = bytes([a if a > b else b for a, b in zip(peaks, bursts, strict=True)])
        return means, peaks

    def _own_cells(self, key: Key, tier: int, first: int, end: int) -> tuple[bytes, bytes]:
        series = self._series_of(key)
        if series is None:
            return b"", b""
        if tier:
            series.settle()
        means = series.means.tracks[tier].get(first, end)
        return means, series.peaks.tracks[tier].get(first, end) if tier else means

    def keep_only(self, wanted: Callable[[Key], bool]) -> None:
        self._series = {key: series for key, series in self._series.items() if wanted(key)}
        for key in [key for key in self._absorbed if not wanted(_series_key(key))]:
            del self._absorbed[key]

    def traces(self, tier: int) -> list[Trace]:
        tracks = {}
        for (what, id), series in self._all_series().items():
            tracks[what, id] = series.peaks.tracks[tier]
            if tier:
                series.settle()
                tracks[_MEANS + what, id] = series.means.tracks[tier]
        return [
            Trace(key, tier, track.first, bytes(track.cells))
            for key, track in tracks.items()
            if track.cells
        ]

    def absorb(self, traces: Iterable[Trace]) -> None:
        for trace in traces:
            self._absorbed[trace.key].append(trace)

    def _series_of(self, key: Key) -> Series | None:
        """With all that has been absorbed for it."""
        if not self._absorbed:
            return self._series.get(key)
        traces = self._absorbed.pop(key, []) + self._absorbed.pop((_MEANS + key[0], key[1]), [])
        for trace in traces:
            series = self._series.get(key) or self._series.setdefault(key, new_series())
            if trace.tier:
                tiers = series.peaks if trace.key == key else series.means
                tiers.put(trace.tier, trace.first, trace.cells)
            else:
                series.put_seconds(trace.first, trace.cells)
        return self._series.get(key)

    def _all_series(self) -> dict[Key, Series]:
        for key in list(self._absorbed):
            self._series_of(_series_key(key))
        return self._series


def _series_key(of_trace: Key) -> Key:
    return of_trace[0].removeprefix(_MEANS), of_trace[1]


def _tier_of(window: int) -> int:
    fitting = (tier for tier, (step, kept) in enumerate(TIERS) if step * kept >= window)
    return next(fitting, len(TIERS) - 1)


@lru_cache(maxsize=16)
def _grid(second: int, window: int, count: int) -> tuple[int, int, int, list[slice]]:
    """The tier, its cells and each column's share of them.

    Columns are tied to the clock rather than to now, so that a graph scrolls without shimmering.
    """
    tier = _tier_of(window)
    step = TIERS[tier][0]
    cells, newest = max(window // step, 1), second // step
    last = ((newest + 1) * count - 1) // cells
    edges = [each // count for each in range((last - count + 1) * cells, (last + 2) * cells, cells)]
    first = edges[0]
    starts = [edge - first for edge in edges]
    spans = [slice(low, high if high > low else low + 1) for low, high in pairwise(starts)]
    return tier, first, first + spans[-1].stop, spans
