"""`accmon topo`."""

import time
from argparse import Namespace

from accmon.accounts.hosts import Fleet
from accmon.cli.console import complain, emit
from accmon.cli.snapshots import take
from accmon.cli.sources import filters_of, open_source
from accmon.formatting.text import wrap
from accmon.model.encoding import encode
from accmon.model.snapshot import Snapshot
from accmon.model.text import clean
from accmon.output import topology
from accmon.output.wording import SIMULATED, why_none_listed

# At over 2 s, the collector holds its first snapshot back for the map, so a healthy driver
# answers at once. Faster ticks would also take a slow driver's time from the mapping.
_INTERVAL_SECONDS = 2.5
# The collector marks a stalled mapping itself. This limit is for one that crawls.
_PATIENCE_SECONDS = 45.0


def _render(snapshot: Snapshot, with_host: bool) -> str:
    devices = topology.linked_devices(snapshot)
    title = [clean(snapshot.host.name)] if with_host else []
    if snapshot.simulated:
        title.append(SIMULATED)
    sections = [
        ["  ".join(title)] if title else [],
        topology.matrix(devices) if devices else [],
        wrap(topology.in_words(snapshot), 100),
        topology.legend(devices),
    ]
    text = "\n\n".join("\n".join(lines) for lines in sections if lines)
    return text + ("\n\n" if with_host else "\n")


def main(options: Namespace) -> int:
    filters, listed = filters_of(options), False
    first_heard: dict[str, float] = {}

    def is_ready(snapshot: Snapshot) -> bool:
        waited = time.monotonic() - first_heard.setdefault(snapshot.host.name, time.monotonic())
        return topology.is_mapped(snapshot) or waited > _PATIENCE_SECONDS

    source = open_source(options, interval=_INTERVAL_SECONDS)
    try:
        for whole in take(source, Fleet(source.hosts), 1, is_ready):
            snapshot = filters.apply(whole)
            listed = listed or bool(snapshot.devices)
            if options.json:
                emit(encode(topology.as_json(snapshot)) + "\n")
            elif snapshot.devices:
                emit(_render(snapshot, bool(source.hosts)), options.ascii)
            where = f"{whole.host.name}: " if source.hosts else ""
            # Across hosts, it is no surprise that some lack one of the devices that were named.
            if not snapshot.devices or (filters.unmatched(whole) and not source.hosts):
                complain(where + why_none_listed(whole, filters))
            if snapshot.devices and not topology.is_mapped(snapshot):
                complain(f"{where}the driver has not given every link in {_PATIENCE_SECONDS:.0f} s")
    finally:
        source.close()
    return 0 if listed else 1
