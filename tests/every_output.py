"""Sends snapshots through a source, and on to every plain output."""

from prometheus_client import generate_latest

from accmon.model.encoding import encode
from accmon.model.filters import Filters
from accmon.outputs import spreadsheet, topology
from accmon.outputs.once import text
from accmon.outputs.once.hosts import host_lines
from accmon.outputs.prometheus import Exporter
from accmon.outputs.report.contents import Report
from accmon.outputs.report.text import as_text
from accmon.outputs.rows import Table
from accmon.outputs.screen import Screen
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
    (watch,) = exporter.fleet.watches.values()
    last, linked = watch.latest, topology.linked_devices(watch.latest)
    report = Report(snapshots[0].timestamp, last.timestamp, Filters())
    report.add(watch.host, watch.ledger, [])
    devices = Table("devices")
    return {
        "text": text.render(last, watch.ledger, Screen(100), False),
        "brief": "\n".join(host_lines(last, Screen(100))),
        "csv": spreadsheet.rows(row.values() for row in devices.rows(last, devices.default_keys)),
        "metrics": generate_latest(exporter).decode(),
        "matrix": "\n".join(topology.matrix(linked)),
        "topo": encode(topology.as_json(last)),
        "report": as_text(report, 100) + report.as_csv("jobs") + encode(report.as_json()),
    }
