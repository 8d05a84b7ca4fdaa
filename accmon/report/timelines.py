"""A device's timeline on the page: its utilisation, who held it, and its events."""

from collections import defaultdict
from collections.abc import Sequence

from msgspec import Struct

from accmon.model.events import Event
from accmon.report.contents import ReportedJob
from accmon.report.graphs import Axis, Graph, MachineGraphs, bands
from accmon.report.names import Owner
from accmon.report.notices import MINOR_KINDS
from accmon.report.summary import DeviceUse, HostUse

_MOST_LANES = 3
_NARROWEST_BAR_PERCENT = 1.5


class Bar(Struct, frozen=True):
    job: ReportedJob
    # In percent of the axis.
    left: float
    right: float


class Timeline(Struct, frozen=True):
    device: DeviceUse
    utilization: Graph
    lanes: list[list[Bar]]
    # For each owner, a path over its jobs that are too short or too many for a bar each.
    others: dict[Owner, str]
    # The grave events, each with its place in percent.
    marks: list[tuple[float, Event]]
    # A path over the times at which heat or throttling began, of which there may be hundreds.
    slowed: str


def timelines_of(host: HostUse, graphs: MachineGraphs, axis: Axis) -> list[Timeline]:
    events = [each for each in host.machine.events if each.kind != "gap" and not each.is_routine]
    return [
        _timeline(device, host.use.jobs, events, graphs, axis) for device in host.capacity.devices
    ]


def _timeline(
    device: DeviceUse,
    jobs: Sequence[ReportedJob],
    events: list[Event],
    graphs: MachineGraphs,
    axis: Axis,
) -> Timeline:
    id = device.account.id
    holds = [(period, job) for job in jobs for period in job.holding.periods.get(id, ())]
    lanes: list[list[Bar]] = []
    covered: defaultdict[Owner, set[int]] = defaultdict(set)
    for (start, end), job in sorted(holds, key=lambda hold: hold[0]):
        bar = Bar(job, axis.percent(start), axis.percent(end))
        if bar.right - bar.left < _NARROWEST_BAR_PERCENT or not _place(bar, lanes):
            covered[job.owner].update(range(axis.column(start), axis.column(end) + 1))
    own = [each for each in events if each.device in (id, None)]
    grave = {axis.column(each.time): each for each in own if each.kind not in MINOR_KINDS}
    return Timeline(
        device,
        graphs.device_graph(id, axis),
        lanes,
        {owner: bands(columns) for owner, columns in covered.items()},
        [(axis.percent(each.time), each) for each in grave.values()],
        bands({axis.column(each.time) for each in own if each.kind in MINOR_KINDS}),
    )


def _place(bar: Bar, lanes: list[list[Bar]]) -> bool:
    for lane in lanes:
        if lane[-1].right <= bar.left:
            lane.append(bar)
            return True
    if len(lanes) == _MOST_LANES:
        return False
    lanes.append([bar])
    return True
