"""Percentages over the last day, for graphs. Each cell keeps a peak, so that spikes survive.

A cell is one byte: 0 where nothing is known, and otherwise the percentage plus 1. That makes
max() the way to join cells.
"""

from collections.abc import Callable, Iterable
from functools import lru_cache
from itertools import pairwise
from math import ceil
from typing import NamedTuple

from msgspec import Struct, field

# Seconds a cell, and cells kept: 15 minutes, 2 hours and a day.
TIERS = ((1, 900), (15, 490), (180, 490))
_SETTLE_SECONDS = 120

# What is measured, and of which device, job or process.
Key = tuple[str, str]


class Trace(NamedTuple):
    """A piece of one series, as a recording stores it."""

    key: Key
    tier: int
    first: int
    cells: bytes


class _Track(Struct, gc=False):
    first: int = 0
    cells: bytearray = field(default_factory=bytearray)

    def put(self, first: int, cells: bytes, keep: int) -> None:
        end, new_end = self.first + len(self.cells), first + len(cells)
        if first == end:
            self.cells += cells
        elif not self.cells or first - end > keep:
            self.first, self.cells = first, bytearray(cells)
        elif end - new_end <= keep:
            if first < self.first:
                self.cells[:0] = bytes(self.first - first)
                self.first = first
            self.cells += bytes(max(first - end, 0))
            span = slice(first - self.first, new_end - self.first)
            overlap = bytes(map(max, self.cells[span], cells))
            self.cells[span] = overlap + cells[len(overlap) :]
        if (extra := len(self.cells) - keep) > 0:
            del self.cells[:extra]
            self.first += extra

    def get(self, first: int, end: int) -> bytes:
        before = min(max(self.first - first, 0), end - first)
        known = self.cells[max(first - self.first, 0) : max(end - self.first, 0)]
        return (bytes(before) + known).ljust(end - first, b"\0")


class _Series(Struct, gc=False):
    tracks: tuple[_Track, ...] = field(default_factory=lambda: (_Track(), _Track(), _Track()))
    # The first second that the coarser tiers do not have yet.
    unsettled: int | None = None
    # Traces that the coarser tiers do not have yet. Most series are never drawn that wide.
    recalled: list[Trace] = []

    def put(self, tier: int, first: int, cells: bytes) -> None:
        """Into that tier and the coarser ones."""
        self.tracks[tier].put(first, cells, TIERS[tier][1])
        self._coarsen(tier, first, cells)

    def _coarsen(self, tier: int, first: int, cells: bytes) -> None:
        if tier + 1 < len(TIERS):
            ratio = TIERS[tier + 1][0] // TIERS[tier][0]
            padded = bytes(first % ratio) + cells
            peaks = bytes([max(padded[at : at + ratio]) for at in range(0, len(padded), ratio)])
            self.put(tier + 1, first // ratio, peaks)

    def recall(self, trace: Trace) -> None:
        self.tracks[trace.tier].put(trace.first, trace.cells, TIERS[trace.tier][1])
        self.recalled.append(trace)

    def settle(self) -> None:
        while self.recalled:
            self._coarsen(*self.recalled.pop(0)[1:])
        if self.unsettled is not None:
            track, first, self.unsettled = self.tracks[0], self.unsettled, None
            first = max(first, track.first)
            self.put(0, first, track.get(first, max(track.first + len(track.cells), first)))


class History:
    def __init__(self) -> None:
        self._series: dict[Key, _Series] = {}
        self._last_second: int | None = None
        self._settled_second = 0

    def add(self, now: float, seconds: float, values: Iterable[tuple[Key, float | None]]) -> None:
        """`values` hold for the `seconds` before `now`."""
        second = int(now)
        if self._last_second is not None and second < self._last_second - 2:
            # After the clock has gone back, what is kept would be drawn in the future.
            self._series.clear()
        if self._last_second is None:
            self._settled_second = second
        if abs(second - self._settled_second) >= _SETTLE_SECONDS:
            self._settled_second = second
            for series in self._series.values():
                series.settle()
        first = min(int(now - seconds) + 1, second)
        count, keep = second - first + 1, TIERS[0][1]
        self._last_second = second
        known = self._series
        for key, value in values:
            if value is None:
                continue
            series = known.get(key) or known.setdefault(key, _Series())
            cell = 101 if value >= 100 else 1 if value <= 0 else ceil(value) + 1
            if count > _SETTLE_SECONDS:
                series.put(0, first, bytes([cell]) * count)
                continue
            track = series.tracks[0]
            if count == 1 and first == track.first + len(track.cells):
                # The usual case. The next settling trims the track.
                track.cells.append(cell)
            else:
                track.put(first, bytes([cell]) * count, keep)
            if series.unsettled is None:
                series.unsettled = first

    def columns(self, key: Key, now: float, window: int, count: int) -> bytes:
        """The last `window` seconds as `count` cells."""
        series = self._series.get(key)
        if series is None or count <= 0:
            return bytes(max(count, 0))
        tier, first, end, spans = _grid(int(now), window, count)
        if tier:
            series.settle()
        cells = series.tracks[tier].get(first, end)
        return bytes(map(max, map(cells.__getitem__, spans)))

    def keep_only(self, wanted: Callable[[Key], bool]) -> None:
        self._series = {key: series for key, series in self._series.items() if wanted(key)}

    def traces(self, tier: int) -> list[Trace]:
        for series in self._series.values():
            series.settle()
        tracks = ((key, series.tracks[tier]) for key, series in self._series.items())
        return [
            Trace(key, tier, track.first, bytes(track.cells))
            for key, track in tracks
            if track.cells
        ]

    def absorb(self, traces: Iterable[Trace]) -> None:
        for trace in traces:
            if trace.key not in self._series:
                self._series[trace.key] = _Series()
            self._series[trace.key].recall(trace)


@lru_cache(maxsize=8)
def _grid(second: int, window: int, count: int) -> tuple[int, int, int, list[slice]]:
    """The tier, its cells and each column's share of them.

    Columns are tied to the clock rather than to now, so that a graph scrolls without shimmering.
    """
    tier = next(
        (n for n, (step, kept) in enumerate(TIERS) if step * kept >= window), len(TIERS) - 1
    )
    step = TIERS[tier][0]
    cells, newest = max(window // step, 1), second // step
    last = ((newest + 1) * count - 1) // cells
    edges = [column * cells // count for column in range(last - count + 1, last + 2)]
    first = edges[0]
    spans = [slice(low - first, max(high, low + 1) - first) for low, high in pairwise(edges)]
    return tier, first, first + spans[-1].stop, spans
