"""`accmon doctor` and `accmon topo`, which examine a machine once."""

import time
from argparse import Namespace
from contextlib import closing
from functools import partial

from accmon.accounts.hosts import Fleet
from accmon.cli.console import complain, emit, terminal_width
from accmon.cli.monitor import take
from accmon.cli.sources import filters_of, hosts_of, open_source, why_devices_lack
from accmon.errors import UsageError
from accmon.formatting.text import wrap
from accmon.model.snapshot import Snapshot
from accmon.model.text import clean
from accmon.model.wire import encode
from accmon.output import topology
from accmon.output.wording import SIMULATED

# For ssh to connect, and the doctor there to start and run.
_HOST_SECONDS = 30.0
# At over 2 s, the collector holds its first snapshot back for the map, so a healthy driver
# answers at once. Faster ticks would also take a slow driver's time from the mapping.
_MAP_INTERVAL_SECONDS = 2.5
# The collector marks a stalled mapping itself. This limit is for one that crawls.
_MAPPING_SECONDS = 45.0


def doctor(options: Namespace) -> int:
    # `topo` is spared the checks, which are slow to import.
    from accmon.doctor import examining, lab, layout

    if hosts := hosts_of(options):
        seconds = _HOST_SECONDS + examining.seconds_for_frameworks(options.python)
        found = lab.examine(hosts, _words_for_hosts(options), options.remote_command, seconds)
    else:
        opening = partial(open_source, options)
        found = examining.examine(opening, filters_of(options), options.python, complain)
    if options.json:
        emit(encode(found) + "\n")
    else:
        emit(layout.as_text(found, terminal_width(), bool(options.python)), options.ascii)
    return 1 if any(entry.status == "fail" for entry in found.checks) else 0


def topo(options: Namespace) -> int:
    filters, listed = filters_of(options), False
    first_heard: dict[str, float] = {}

    def is_ready(snapshot: Snapshot) -> bool:
        waited = time.monotonic() - first_heard.setdefault(snapshot.host.name, time.monotonic())
        return topology.is_mapped(snapshot) or waited > _MAPPING_SECONDS

    with closing(open_source(options, interval=_MAP_INTERVAL_SECONDS)) as source:
        for whole in take(source, Fleet(source.hosts), 1, is_ready):
            snapshot = filters.apply(whole)
            listed = listed or bool(snapshot.devices)
            if options.json:
                emit(encode(topology.as_json(snapshot)) + "\n")
            elif snapshot.devices:
                emit(_map_of(snapshot, bool(source.hosts)), options.ascii)
            where = f"{whole.host.name}: " if source.hosts else ""
            if complaint := why_devices_lack(whole, filters, bool(source.hosts)):
                complain(where + complaint)
            if snapshot.devices and not topology.is_mapped(snapshot):
                complain(f"{where}the driver has not given every link in {_MAPPING_SECONDS:.0f} s")
    return 0 if listed else 1


def _words_for_hosts(options: Namespace) -> list[str]:
    if options.pid:
        raise UsageError("--pid names a process of this machine, so it cannot go with --host")
    words = [f"--device={each}" for each in options.device]
    words += [f"--vendor={each}" for each in options.vendor]
    words += [f"--tpu-address={each}" for each in options.tpu_address]
    if options.python:
        words.append(f"--python={options.python}")
    return words


def _map_of(snapshot: Snapshot, with_host: bool) -> str:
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
