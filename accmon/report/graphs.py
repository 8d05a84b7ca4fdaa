"""Means over time for a report's page, and their shapes as SVG paths."""

import math
from collections import defaultdict
from collections.abc import Collection, Iterable
from datetime import datetime, timedelta
from itertools import groupby

from msgspec import Struct

from accmon.accounts.host_accounts import HostAccounts
from accmon.accounts.job import JobAccount
from accmon.accounts.profile import Point, Profile

# By column. None where nothing was measured.
_Values = list[float | None]

# A device's points at a job's two ends are left out, and must be a small part of its life.
_ENOUGH_POINTS = 8
_MOST_TICKS = 7
_DAY = 86400
_TICK_STEPS = (1, 5, 10, 30, 60, 120, 300, 600, 900, 1800, 3600, 7200, 14400, 21600, 43200, _DAY)


class Axis(Struct, frozen=True):
    """A stretch of time, divided into equal columns."""

    since: float
    until: float
    columns: int

    def percent(self, moment: float) -> float:
        share = (moment - self.since) / (self.until - self.since or 1)
        return round(100 * min(max(share, 0), 1), 2)

    def column(self, moment: float) -> int:
        return min(int(self.percent(moment) * self.columns / 100), self.columns - 1)

    def means(self, profile: Profile) -> _Values:
        return profile.columns(self.since, self.until, self.columns)

    def ticks(self) -> list[tuple[float, str]]:
        """Round local times, each with its place in percent."""
        least = (self.until - self.since) / _MOST_TICKS
        step = next((each for each in _TICK_STEPS if each >= least), math.ceil(least / _DAY) * _DAY)
        began = datetime.fromtimestamp(self.since)
        midnight = began.replace(hour=0, minute=0, second=0, microsecond=0)
        first = math.ceil((began - midnight).total_seconds() / min(step, _DAY)) * min(step, _DAY)
        ticks = []
        for number in range(_MOST_TICKS + 1):
            moment = midnight + timedelta(seconds=first + number * step)
            clock = f"{moment:%H:%M:%S}" if step < 60 else f"{moment:%H:%M}"
            if moment.timestamp() <= self.until:
                label = f"{moment.day} {moment:%b}" if clock == "00:00" else clock
                ticks.append((self.percent(moment.timestamp()), label))
        return ticks


class Graph(Struct, frozen=True):
    """SVG paths in a box that is `columns` wide and 100 high."""

    columns: int
    area: str
    measured: str
    lines: list[str] = []


class MachineGraphs:
    """Draws one machine's devices and jobs, from the pieces of its accounts."""

    def __init__(self, pieces: Iterable[HostAccounts]) -> None:
        # By id. Points are appended directly, since `Profile.extend` would thin them.
        self._device_use: defaultdict[str, Profile] = defaultdict(Profile)
        self._job_use: defaultdict[str, Profile] = defaultdict(Profile)
        self._job_memory: defaultdict[str, Profile] = defaultdict(Profile)
        for piece in pieces:
            for id, device in piece.devices.items():
                self._device_use[id].points += device.profile.points
            for id, job in piece.jobs.items():
                span = min(job.first_seen, job.last_seen - job.watched_seconds), job.last_seen
                if job.is_measured:
                    use = Point(*span, job.measured_seconds, job.percent_seconds)
                    self._job_use[id].points.append(use)
                if job.peak_memory_bytes is not None:
                    self._job_memory[id].points.append(Point(*span, 1, job.peak_memory_bytes))
        for profile in self._device_use.values():
            # The clock may have gone back.
            profile.points.sort()
        self._measured = {id: each.unbroken() for id, each in self._device_use.items()}

    def device_graph(self, id: str, axis: Axis) -> Graph:
        return _graph(axis.means(self._device_use[id]))

    def job_graphs(
        self, job: JobAccount, devices: Collection[str], columns: int
    ) -> tuple[Graph | None, Graph | None]:
        """Its utilisation, and its memory as a share of its peak. None if too little is known."""
        axis, ids = Axis(job.first_seen, job.last_seen, columns), set(devices) & set(job.devices)
        measured = (self._measured[id] for id in ids if id in self._measured)
        points = [point for each in measured for point in each.touching(axis.since, axis.until)]
        of_devices = axis.means(Profile(points))

        def own(profile: Profile, full: float) -> Graph | None:
            # One figure, drawn over the job's whole life, would say that it never changed.
            if len(profile.points) < 2:
                return None
            values = [None if each is None else 100 * each / full for each in axis.means(profile)]
            if points:
                # A piece may span a gap, which the devices' finer points show.
                pairs = zip(values, of_devices, strict=True)
                values = [None if seen is None else value for value, seen in pairs]
            return _graph(values)

        use = self._use_by_device(job, sorted(ids), axis) or own(self._job_use[job.job.id], 100)
        return use, own(self._job_memory[job.job.id], job.peak_memory_bytes or 1)

    def _use_by_device(self, job: JobAccount, ids: list[str], axis: Axis) -> Graph | None:
        """The devices' points are finer than the job's, and are its own if it had them alone."""
        if not job.is_measured or job.joules_estimated:
            return None
        by_device = [self._device_use[id].within(axis.since, axis.until) for id in ids]
        points = [point for each in by_device for point in each.points]
        held_throughout = job.device_seconds_held >= 0.98 * sum(each.weight for each in points)
        if not held_throughout or len(points) <= _ENOUGH_POINTS * len(by_device):
            return None
        inner = Axis(min(p.start for p in points), max(p.end for p in points), axis.columns)
        lines = [_line(inner.means(each)) for each in by_device] if len(by_device) > 1 else []
        return _graph(inner.means(Profile(points)), lines)


def bands(columns: Iterable[int]) -> str:
    """A path that fills those columns from top to bottom."""
    runs = groupby(enumerate(sorted(columns)), key=lambda pair: pair[1] - pair[0])
    spans = ([column for _, column in run] for _, run in runs)
    return "".join(f"M{span[0]} 0h{len(span)}v100H{span[0]}z" for span in spans)


def _graph(values: _Values, lines: list[str] | None = None) -> Graph:
    area = "".join(f"M{start} 100{steps}V100z" for start, _, steps in _runs(values))
    measured = bands(column for column, value in enumerate(values) if value is not None)
    return Graph(len(values), area, measured, lines or [])


def _line(values: _Values) -> str:
    return "".join(f"M{start} {top}{steps}" for start, top, steps in _runs(values))


def _runs(values: _Values) -> Iterable[tuple[int, int, str]]:
    """For each run without a gap: its first column, its first height, and its steps."""
    for is_gap, run in groupby(enumerate(values), key=lambda pair: pair[1] is None):
        if not is_gap:
            columns, known = zip(*run, strict=True)
            tops = [100 - min(round(value), 100) for value in known]
            steps = "".join(f"V{top}h{len(list(same))}" for top, same in groupby(tops))
            yield columns[0], tops[0], steps
