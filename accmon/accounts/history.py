"""Percentages over the last day, for graphs: the mean of each stretch, and its peak.

A cell is one byte: 0 where nothing is known, and otherwise the percentage plus 1. That makes
max() the way to join peaks. A second has one value, which is both its mean and its peak.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from functools import lru_cache
from itertools import pairwise
from math import ceil
from operator import attrgetter
from typing import NamedTuple

from msgspec import Struct, field

# Seconds a cell, and cells kept: 15 minutes, 2 hours and a day.
TIERS = ((1, 900), (15, 490), (180, 490))
# Together these are less than the first tier keeps.
_SETTLE_SECONDS, _LONGEST_APPEND = 600, 120
# A trace of means has this before its `what`. Older recordings have only the peaks.
_MEANS = "mean "
# A series with this before its `what` has the peaks within each tick, and raises the other's.
BURSTS = "bursts of "
_NO_LIMIT = 1 << 40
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


class Range(NamedTuple):
    """In percent. `most` is the highest peak."""

    least: int
    mean: int
    most: int


def mean_of(cells: bytes) -> int:
    known = len(cells) - cells.count(0)
    return (2 * sum(cells) + known) // (2 * known) if known else 0


def _newer(old: int, new: int) -> int:
    return new or old


class _Track(Struct, gc=False):
    first: int = 0
    cells: bytearray = field(default_factory=bytearray)

    @property
    def end(self) -> int:
        return self.first + len(self.cells)

    def put(
        self, first: int, cells: bytes, keep: int, join: Callable[[int, int], int] = max
    ) -> None:
        end, new_end = self.end, first + len(cells)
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
            overlap = bytes(map(join, self.cells[span], cells))
            self.cells[span] = overlap + cells[len(overlap) :]
        if (extra := len(self.cells) - keep) > 0:
            del self.cells[:extra]
            self.first += extra

    def get(self, first: int, end: int) -> bytes:
        start, stop = first - self.first, end - self.first
        if 0 <= start <= stop:
            return bytes(self.cells[start:stop]).ljust(end - first, b"\0")
        before = min(max(self.first - first, 0), end - first)
        known = self.cells[max(first - self.first, 0) : max(end - self.first, 0)]
        return (bytes(before) + known).ljust(end - first, b"\0")


def _runs(pieces: list[_Track], ratio: int) -> Iterator[_Track]:
    """Joins the pieces that may share a cell of the next tier."""
    run = None
    for piece in sorted(pieces, key=attrgetter("first")):
        if run and piece.first < run.end + ratio:
            run.put(piece.first, bytes(piece.cells), _NO_LIMIT)
            continue
        if run:
            yield run
        run = piece
    if run:
        yield run


class _Tiers(Struct, gc=False):
    """The peaks of one series, or its means."""

    tracks: tuple[_Track, ...]
    is_mean: bool
    # By tier, what the coarser tiers do not have yet. Most series are never drawn that wide.
    pending: dict[int, list[_Track]] = {}

    def put(self, tier: int, first: int, cells: bytes) -> None:
        join = _newer if self.is_mean and tier else max
        self.tracks[tier].put(first, cells, TIERS[tier][1], join)
        self.note(tier, first, cells)

    def note(self, tier: int, first: int, cells: bytes) -> None:
        if tier + 1 < len(TIERS):
            self.pending.setdefault(tier, []).append(_Track(first, bytearray(cells)))

    def settle(self) -> None:
        summary = mean_of if self.is_mean else max
        while self.pending:
            tier = min(self.pending)
            ratio = TIERS[tier + 1][0] // TIERS[tier][0]
            for run in _runs(self.pending.pop(tier), ratio):
                # A mean is taken anew from all of its cells, also those that came earlier.
                first, end = run.first - run.first % ratio, run.end + -run.end % ratio
                before = self.tracks[tier].get(first, run.first)
                cells = before + run.cells + self.tracks[tier].get(run.end, end)
                groups = (cells[at : at + ratio] for at in range(0, len(cells), ratio))
                self.put(tier + 1, first // ratio, bytes(map(summary, groups)))


class _Series(Struct, gc=False):
    # The finest tier of both the peaks and the means.
    seconds: _Track
    peaks: _Tiers
    means: _Tiers
    # The first second that was appended since the last settling.
    unsettled: int | None = None

    def put_seconds(self, first: int, cells: bytes) -> None:
        self.peaks.put(0, first, cells)
        self.means.note(0, first, cells)

    def settle(self) -> None:
        if self.unsettled is not None:
            first, self.unsettled = max(self.unsettled, self.seconds.first), None
            cells = self.seconds.get(first, max(self.seconds.end, first))
            self.seconds.put(self.seconds.end, b"", TIERS[0][1])
            self.peaks.note(0, first, cells)
            self.means.note(0, first, cells)
        self.peaks.settle()
        self.means.settle()


def _new_series() -> _Series:
    seconds = _Track()
    peaks = _Tiers((seconds, _Track(), _Track()), is_mean=False)
    return _Series(seconds, peaks, _Tiers((seconds, _Track(), _Track()), is_mean=True))


class History:
    def __init__(self) -> None:
        self._series: dict[Key, _Series] = {}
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
            series = known.get(key) or known.setdefault(key, _new_series())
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
            # A flat graph, as those of memory and of idle devices mostly are.
            return Columns(means[:count], means[:count])
        return Columns(
            bytes([mean_of(means[each]) for each in spans]),
            bytes([max(peaks[each]) for each in spans]),
        )

    def range_of(self, key: Key, now: float, window: int) -> Range | None:
        """Over the last `window` seconds. None where no mean is known."""
        tier = _tier_of(window)
        end = int(now) // TIERS[tier][0] + 1
        span = tier, end - window // TIERS[tier][0], end
        means, peaks = self._own_cells(key, *span)
        if not (known := means.replace(b"\0", b"")):
            return None
        _, bursts = self._own_cells((BURSTS + key[0], key[1]), *span)
        return Range(min(known) - 1, mean_of(known) - 1, max(peaks + bursts) - 1)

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

    def _series_of(self, key: Key) -> _Series | None:
        """With all that has been absorbed for it."""
        if not self._absorbed:
            return self._series.get(key)
        traces = self._absorbed.pop(key, []) + self._absorbed.pop((_MEANS + key[0], key[1]), [])
        for trace in traces:
            series = self._series.get(key) or self._series.setdefault(key, _new_series())
            if trace.tier:
                tiers = series.peaks if trace.key == key else series.means
                tiers.put(trace.tier, trace.first, trace.cells)
            else:
                series.put_seconds(trace.first, trace.cells)
        return self._series.get(key)

    def _all_series(self) -> dict[Key, _Series]:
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
