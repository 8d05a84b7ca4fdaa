"""A device's timeline on a report's page: its load, its jobs and its events."""

from msgspec import Struct

from accmon.model.events import Event
from accmon.output.columns import JobRow
from accmon.report.contents import DeviceRow
from accmon.report.graphs import Axis, Graph, Series, bands

_MOST_LANES = 4
_NARROWEST_BAR_PERCENT = 0.8


class Bar(Struct, frozen=True):
    row: JobRow
    # In percent of the axis.
    left: float
    width: float


class Mark(Struct, frozen=True):
    left: float
    event: Event


class Timeline(Struct, frozen=True):
    device: DeviceRow
    load: Graph
    lanes: list[list[Bar]]
    # The jobs that are too short or too many for a bar each: how many, and a path over them.
    others: int
    others_path: str
    marks: list[Mark]
    # A device at its power limit has hundreds of these events, so they are a path too.
    throttled_path: str


def timeline(
    device: DeviceRow, jobs: list[JobRow], events: list[Event], series: Series, axis: Axis
) -> Timeline:
    """`jobs` and `events` are those of the device's machine, in order of time."""
    id = device.account.id
    lanes: list[list[Bar]] = []
    others, covered = 0, set[int]()
    for row in jobs:
        account = row.account
        if id not in account.devices and id not in (account.job.assigned_devices or ()):
            continue
        left = axis.percent(account.first_seen)
        bar = Bar(row, left, round(axis.percent(account.last_seen) - left, 2))
        if bar.width < _NARROWEST_BAR_PERCENT or not _place(bar, lanes):
            others += 1
            first, last = axis.column(account.first_seen), axis.column(account.last_seen)
            covered.update(range(first, last + 1))
    own = [each for each in events if each.device in (id, None) and each.kind != "gap"]
    throttled = {axis.column(each.time) for each in own if each.kind == "throttle"}
    by_column = {axis.column(each.time): each for each in own if each.kind != "throttle"}
    marks = [Mark(axis.percent(each.time), each) for each in by_column.values()]
    load = series.device_load(id, axis)
    return Timeline(device, load, lanes, others, bands(covered), marks, bands(throttled))


def _place(bar: Bar, lanes: list[list[Bar]]) -> bool:
    for lane in lanes:
        if lane[-1].row.account.last_seen <= bar.row.account.first_seen:
            lane.append(bar)
            return True
    if len(lanes) == _MOST_LANES:
        return False
    lanes.append([bar])
    return True
