"""Sends snapshots through a source, and on to every plain output."""

from prometheus_client import generate_latest

from accmon.model.filters import Filters
from accmon.model.wire import encode
from accmon.output import lines, once, topology
from accmon.output.once_hosts import host_lines
from accmon.output.prometheus import Exporter
from accmon.output.rows import RowTable, csv_lines
from accmon.report.contents import UsageReport
from accmon.report.data import as_csv, as_json
from accmon.report.merge import HostRecord
from accmon.report.text import as_text
from accmon.sources.base import Source, Update


class Given(Source):
    def __init__(self, snapshots):
        super().__init__()
        self.waiting = list(snapshots)

    def receive(self, timeout):
        waiting, self.waiting = self.waiting, []
        return Update(waiting)


def every_output(snapshots):
    source = Given(snapshots)
    exporter = Exporter(source, Filters())
    exporter.update(0)
    (host_state,) = exporter.fleet.host_states.values()
    last, linked = host_state.latest, topology.linked_devices(host_state.latest)
    record = HostRecord(host_state.host, host_state.accounts, [], [])
    report = UsageReport([record], (snapshots[0].timestamp, last.timestamp), Filters())
    devices = RowTable("devices")
    return {
        "text": lines.as_text(once.render(last, host_state.accounts, 100, False)),
        "brief": lines.as_text(host_lines(last, 100)),
        "csv": csv_lines(row.values() for row in devices.rows(last, devices.default_keys)),
        "metrics": generate_latest(exporter).decode(),
        "matrix": "\n".join(topology.matrix(linked)),
        "topo": encode(topology.as_json(last)),
        "report": as_text(report, 100) + as_csv(report, "jobs") + encode(as_json(report)),
    }
