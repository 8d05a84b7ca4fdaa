"""`accmon topo`."""

import time
from argparse import Namespace

from accmon.cli.console import complain, emit
from accmon.cli.snapshots import take
from accmon.cli.sources import filters_of, open_source, why_none_listed
from accmon.formatting.text import wrap
from accmon.model.snapshot import Snapshot
from accmon.model.text import clean
from accmon.model.wire import encode
from accmon.outputs import topology
from accmon.outputs.phrases import SIMULATED

_PATIENCE_SECONDS = 4.0


def _render(snapshot: Snapshot, with_host: bool) -> str:
    gpus = snapshot.gpus
    title = [clean(snapshot.host.name)] * with_host + [SIMULATED] * snapshot.simulated
    sections = [
        ["  ".join(title)] if title else [],
        topology.matrix(gpus) if gpus else [],
        wrap(topology.in_words(snapshot), 100),
        topology.legend(gpus),
    ]
    return "\n\n".join("\n".join(lines) for lines in sections if lines) + "\n" + "\n" * with_host


def main(options: Namespace) -> int:
    filters, listed = filters_of(options), False
    first_heard: dict[str, float] = {}

    def is_ready(snapshot: Snapshot) -> bool:
        waited = time.monotonic() - first_heard.setdefault(snapshot.host.name, time.monotonic())
        return topology.is_mapped(snapshot) or waited > _PATIENCE_SECONDS

    source = open_source(options, interval=0.1)
    try:
        for whole in take(source, 1, is_ready):
            snapshot = filters.apply(whole)
            listed = listed or bool(snapshot.devices)
            if options.json:
                emit(encode(topology.as_json(snapshot)) + "\n")
            elif snapshot.devices:
                emit(_render(snapshot, bool(source.hosts)), options.ascii)
            if not snapshot.devices:
                complain(
                    f"{whole.host.name}: " * bool(source.hosts) + why_none_listed(whole, filters)
                )
    finally:
        source.close()
    return 0 if listed else 1
