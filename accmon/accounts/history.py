"""Percentages over the last day, for graphs: the mean of each period, and its peak.

A graph's cells are in three tiers, which each keep a longer time more coarsely. A cell is one
byte: 0 where nothing is known, and otherwise the percentage plus 1. That makes max() the way to
join peaks. A second has one value, which is both its mean and its peak.
"""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Iterable
from functools import lru_cache
from math import ceil
from operator import itemgetter
from typing import NamedTuple

from msgspec import Struct, field

# Seconds a cell, and cells kept: 15 minutes, 2 hours and a day.
TIERS = ((1, 900), (15, 490), (180, 490))
_TIER_SECONDS = [step * kept for step, kept in TIERS]
# A series with this before its `what` has the peaks within each tick, and raises the other's.
BURSTS = "bursts of "
# A trace of means has this before its `what`. Older recordings have only the peaks.
_MEANS = "mean "
_CELLS = [bytes([cell]) for cell in range(102)]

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
        self._series: defaultdict[Key, _Series] = defaultdict(_Series)
        self._last_second = 0

    def add(self, now: float, seconds: float, values: Iterable[tuple[Key, float | None]]) -> None:
        """`values` hold for the `seconds` before `now`."""
        second = int(now)
        if second < self._last_second - 2:
            # After the clock has gone back, what is kept would be drawn in the future.
            self._series.clear()
        self._last_second = second
        first = min(int(now - seconds) + 1, second)
        for key, value in values:
            if value is not None:
                cell = _CELLS[101 if value >= 100 else 1 if value <= 0 else ceil(value) + 1]
                self._series[key].put_seconds(first, cell * (second - first + 1))

    def columns(self, key: Key, now: float, window: int, count: int) -> Columns:
        """The last `window` seconds as `count` cells."""
        if key not in self._series:
            return Columns(bytes(count), bytes(count))
        tier, first, end, edges = _grid(int(now), window, count)
        means, peaks = self._series[key].get(tier, first, end)
        if bursts := self._series.get((BURSTS + key[0], key[1])):
            higher = zip(peaks, bursts.get(tier, first, end).peaks, strict=True)
            peaks = bytes([a if a > b else b for a, b in higher])
        if count > window // TIERS[tier][0]:
            # No column has more than one cell, so there is nothing to sum up.
            pick = itemgetter(*edges[:-1])
            picked = bytes(pick(means))
            return Columns(picked, picked if peaks == means else bytes(pick(peaks)))
        spans = _spans(edges)
        return Columns(_summaries(_mean, means, spans), _summaries(_peak, peaks, spans))

    def keep_only(self, wanted: Callable[[Key], bool]) -> None:
        for key in [key for key in self._series if not wanted(key)]:
            del self._series[key]

    def traces(self, tier: int) -> list[Trace]:
        tracks = {}
        for (what, id), series in self._series.items():
            tracks[what, id] = series.peaks[tier]
            if tier:
                series.summarise_newest()
                tracks[_MEANS + what, id] = series.means[tier]
        return [
            Trace(key, tier, track.first, bytes(track.cells))
            for key, track in tracks.items()
            if track.cells
        ]

    def absorb(self, traces: Iterable[Trace]) -> None:
        for trace in traces:
            what, id = trace.key
            series = self._series[what.removeprefix(_MEANS), id]
            if trace.tier:
                tracks = series.means if what.startswith(_MEANS) else series.peaks
                tracks[trace.tier].put(trace.first, trace.cells)
            else:
                series.put_seconds(trace.first, trace.cells)


class _Track(Struct, gc=False):
    """One tier of a series' peaks or of its means. Its cells are numbered from the epoch."""

    tier: int
    # Makes one of its cells from those of the finer tier.
    summary: Callable[[bytes], int]
    # Makes a cell from its old value and its new one.
    join: Callable[[int, int], int]
    coarser: tuple["_Track", ...] = ()
    first: int = 0
    cells: bytearray = field(default_factory=bytearray)

    def put(self, first: int, cells: bytes) -> None:
        """Into this tier, and their summaries into the coarser ones."""
        if not self.coarser:
            self.write(first, cells)
            return
        end, ratio = first + len(cells), TIERS[self.tier + 1][0] // TIERS[self.tier][0]
        # A mean is taken anew from all of its cells, also those that came earlier.
        before, after = self.get(first - first % ratio, first), self.get(end, end + -end % ratio)
        cells = before + self.write(first, cells) + after
        spans = _even_spans(len(cells), ratio)
        for track in self.coarser:
            track.put(first // ratio, _summaries(track.summary, cells, spans))

    def write(self, first: int, cells: bytes) -> bytes:
        """Return the cells as they were joined with the old ones, even those too old to keep."""
        end, keep = self.first + len(self.cells), TIERS[self.tier][1]
        if first == end:
            self.cells += cells
        elif not self.cells or first - end > keep:
            self.first, self.cells = first, bytearray(cells)
        elif end - (first + len(cells)) <= keep:
            if first < self.first:
                self.cells[:0] = bytes(self.first - first)
                self.first = first
            self.cells += bytes(max(first - end, 0))
            span = slice(first - self.first, first - self.first + len(cells))
            overlap = bytes(map(self.join, self.cells[span].rstrip(b"\0"), cells))
            self.cells[span] = cells = overlap + cells[len(overlap) :]
        if (extra := len(self.cells) - keep) > 0:
            del self.cells[:extra]
            self.first += extra
        return cells

    def get(self, first: int, end: int) -> bytes:
        start, stop = first - self.first, end - self.first
        if start < 0:
            return bytes(min(stop, 0) - start) + self.get(self.first, max(end, self.first))
        return bytes(self.cells[start:stop]).ljust(end - first, b"\0")


class _Series:
    """One graph. Its coarser tiers have all of it, but for the 15 seconds that are under way."""

    __slots__ = "_seconds", "means", "peaks"

    def __init__(self) -> None:
        days_peaks, days_means = _Track(2, _peak, max), _Track(2, _mean, _newer)
        hours_peaks = _Track(1, _peak, max, coarser=(days_peaks,))
        hours_means = _Track(1, _mean, _newer, coarser=(days_means,))
        self._seconds = _Track(0, _peak, max, coarser=(hours_peaks, hours_means))
        # By tier.
        self.peaks = self._seconds, hours_peaks, days_peaks
        self.means = self._seconds, hours_means, days_means

    def put_seconds(self, first: int, cells: bytes) -> None:
        seconds, step = self._seconds, TIERS[1][0]
        end = seconds.first + len(seconds.cells)
        if first // step != end // step:
            self.summarise_newest()
            seconds.put(first, cells)
        elif first // step != (first + len(cells)) // step:
            seconds.put(first, cells)
        elif first == end:
            # Summaries take ten times as long as this, and each process has two graphs.
            # The next of them drops the oldest cells.
            seconds.cells += cells
        else:
            seconds.write(first, cells)

    def summarise_newest(self) -> None:
        if cells := self._seconds.cells:
            self._seconds.put(self._seconds.first + len(cells) - 1, bytes(cells[-1:]))

    def get(self, tier: int, first: int, end: int) -> Columns:
        if tier:
            self.summarise_newest()
            return Columns(self.means[tier].get(first, end), self.peaks[tier].get(first, end))
        cells = self._seconds.get(first, end)
        return Columns(cells, cells)


def _newer(old: int, new: int) -> int:
    return new or old


# A column keeps its cells as it scrolls, so all but the newest are met again on the next tick.
@lru_cache(maxsize=2048)
def _mean(cells: bytes) -> int:
    known = len(cells) - cells.count(0)
    return (2 * sum(cells) + known) // (2 * known) if known else 0


@lru_cache(maxsize=2048)
def _peak(cells: bytes) -> int:
    return max(cells)


def _summaries(summary: Callable[[bytes], int], cells: bytes, spans: list[slice]) -> bytes:
    if cells.count(cells[:1]) == len(cells):
        # A flat graph, as those of memory and of idle devices mostly are.
        return cells[:1] * len(spans)
    return bytes(map(summary, map(cells.__getitem__, spans)))


@lru_cache(maxsize=16)
def _even_spans(length: int, size: int) -> list[slice]:
    return [slice(at, at + size) for at in range(0, length, size)]


def _grid(second: int, window: int, count: int) -> tuple[int, int, int, tuple[int, ...]]:
    """The tier, its first cell and its end, and from there the edges of the columns.

    Columns are tied to the clock rather than to now, so that a graph scrolls without shimmering.
    """
    tier = min(bisect_left(_TIER_SECONDS, window), len(TIERS) - 1)
    step = TIERS[tier][0]
    cells, newest = max(window // step, 1), second // step
    last = ((newest + 1) * count - 1) // cells
    first, offset = divmod((last - count + 1) * cells, count)
    edges = _edges(offset, cells, count)
    return tier, first, first + max(edges[-1], edges[-2] + 1), edges


# The same offsets come round again, within a minute for the usual window.
@lru_cache(maxsize=256)
def _edges(offset: int, cells: int, count: int) -> tuple[int, ...]:
    return tuple([each // count for each in range(offset, offset + (count + 1) * cells, cells)])


@lru_cache(maxsize=16)
def _spans(edges: tuple[int, ...]) -> list[slice]:
    return list(map(slice, edges, edges[1:]))
