"""One graph's cells, in three tiers that each keep a longer time more coarsely.

A cell is one byte: 0 where nothing is known, and otherwise the percentage plus 1. That makes
max() the way to join peaks. A second has one value, which is both its mean and its peak.
"""

from collections.abc import Callable, Iterator
from operator import attrgetter

from msgspec import Struct, field

# Seconds a cell, and cells kept: 15 minutes, 2 hours and a day.
TIERS = ((1, 900), (15, 490), (180, 490))
_NO_LIMIT = 1 << 40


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
            overlap = bytes(map(join, self.cells[span].rstrip(b"\0"), cells))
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


class Series(Struct, gc=False):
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


def new_series() -> Series:
    seconds = _Track()
    peaks = _Tiers((seconds, _Track(), _Track()), is_mean=False)
    return Series(seconds, peaks, _Tiers((seconds, _Track(), _Track()), is_mean=True))
