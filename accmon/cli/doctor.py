"""`accmon doctor`."""

import time
from argparse import Namespace
from contextlib import closing

from accmon import __version__, system
from accmon.cli.console import emit, terminal_width
from accmon.cli.sources import filters_of, open_source, why_none_listed
from accmon.doctor import checks, layout
from accmon.errors import UsageError
from accmon.model.snapshot import SCHEMA, Snapshot, status_snapshot
from accmon.model.wire import encode
from accmon.outputs import topology
from accmon.outputs.phrases import SIMULATED
from accmon.sources.base import Source

# With the checks' own patience, these keep the whole command within 10 s on a hung driver.
_STARTUP_SECONDS = 5.0
_SNAPSHOT_SECONDS = 7.0


def _examine(source: Source) -> Snapshot:
    """The first snapshot with the topology in it, or else the last one that came in time."""
    deadline = time.monotonic() + _SNAPSHOT_SECONDS
    best = status_snapshot(system.host_name(), "failed", "The collector did not answer.", 1)
    while (left := deadline - time.monotonic()) > 0:
        for snapshot in source.read(left):
            best = snapshot
            waiting = any(each.state == "ok" and not each.is_read for each in best.devices)
            if best.host.state != "starting" and topology.is_mapped(best) and not waiting:
                return best
    return best


def main(options: Namespace) -> int:
    with closing(open_source(options, interval=0.1, startup_limit=_STARTUP_SECONDS)) as source:
        whole = _examine(source)
    filters = filters_of(options)._replace(pids=())
    snapshot = filters.apply(whole)
    if whole.devices and not snapshot.devices:
        raise UsageError(why_none_listed(whole, filters))
    findings = checks.of_snapshot(snapshot)
    if source.is_local:
        findings += checks.of_this_machine(whole, options.pid)
    findings = checks.gravest_first(findings)
    if options.json:
        listed = [finding._asdict() for finding in findings]
        emit(encode({"schema": SCHEMA, "simulated": whole.simulated, "checks": listed}) + "\n")
    else:
        width = min(max(terminal_width() or 100, 40), 100)
        lines = [f"accmon doctor {__version__}" + f"  {SIMULATED}" * whole.simulated, ""]
        for finding in findings:
            lines += layout.lines_of(finding, width) + [""] * (finding.status in ("fail", "warn"))
        emit("\n".join([*lines, "", layout.tally(findings), ""]), options.ascii)
    return int(any(finding.status == "fail" for finding in findings))
