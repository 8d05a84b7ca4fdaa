"""--once, --json, --csv and --format."""

import math
import time
from argparse import Namespace
from collections import Counter
from collections.abc import Callable, Iterator
from typing import NamedTuple

from accmon import system
from accmon.accounts.hosts import Fleet
from accmon.cli.console import complain, emit
from accmon.cli.sources import filters_of
from accmon.model.encoding import encode
from accmon.model.filters import Filters
from accmon.model.snapshot import Snapshot
from accmon.sources.base import Source
from accmon.sources.default_recording import running_recorders_past

# Hosts that answer within this time come out in the order in which they were named.
_ORDER_SECONDS = 3.0
_HEARTBEAT_SECONDS = 2.0


def take(
    source: Source,
    fleet: Fleet,
    count: float,
    accept: Callable[[Snapshot], bool] = lambda _: True,
    heartbeat: bool = False,
) -> Iterator[Snapshot]:
    """`count` accepted snapshots from each host."""
    taken: Counter[str] = Counter()
    order = {host: position for position, host in enumerate(source.hosts)}
    ordered_until = time.monotonic() + (_ORDER_SECONDS if count == 1 else 0)
    held: list[Snapshot] = []
    announced = done = False
    beat_at = 0.0 if heartbeat else math.inf
    while not done and not system.reader_has_left():
        if time.monotonic() >= beat_at:
            beat_at = time.monotonic() + _HEARTBEAT_SECONDS
            emit("#alive\n")
        for snapshot in fleet.take(source.receive(1.0)):
            if snapshot.host.state == "starting":
                if source.is_local and not announced:
                    complain(snapshot.host.detail or "starting")
                announced = True
            elif taken[snapshot.host.name] < count and accept(snapshot):
                taken[snapshot.host.name] += 1
                held.append(snapshot)
        done = taken.total() >= count * max(len(order), 1)
        if done or time.monotonic() >= ordered_until:
            yield from sorted(held, key=lambda each: order.get(each.host.name, 0))
            held = []


class _Printer(NamedTuple):
    add: Callable[[Snapshot], None]
    finish: Callable[[], None] = lambda: None
    # Whether it goes on after the first snapshot.
    streams: bool = True
    # Whether the user sees in its output why a host lists no device.
    shows_complaints: bool = False


def _printer_for(source: Source, fleet: Fleet, options: Namespace) -> _Printer:
    """Each form imports only what it needs."""
    if options.json:
        return _Printer(lambda snapshot: emit(encode(snapshot) + "\n"))
    from accmon.output.rows import Table

    table = Table(options.table or "devices")
    table.require(options.fields, "--fields")
    if options.format is not None:
        from accmon.output.template import Template

        template = Template(options.format, table)
        return _Printer(
            lambda snapshot: emit(template.lines(snapshot), options.ascii, is_data=True)
        )
    if options.csv:
        from accmon.output import spreadsheet

        keys = options.fields or table.default_keys
        if not options.no_header:
            emit(spreadsheet.rows([keys]))

        def add(snapshot: Snapshot) -> None:
            rows = ([row[key] for key in keys] for row in table.rows(snapshot, keys))
            emit(spreadsheet.rows(rows), options.ascii, is_data=True)

        return _Printer(add)
    from accmon.cli.once import Once

    once = Once(source, fleet, options, table)
    return _Printer(once.add, once.finish, False, once.shows_complaints)


def _why_none_listed(whole: Snapshot, filters: Filters) -> str:
    # Imported late, since JSON of a machine with devices needs no phrase.
    from accmon.output.wording import why_none_listed

    return why_none_listed(whole, filters)


def print_snapshots(source: Source, options: Namespace) -> int:
    fleet = Fleet(source.hosts)
    filters, printer = filters_of(options), _printer_for(source, fleet, options)
    count = 1 if options.once or not printer.streams else options.count or math.inf
    if source.is_local:
        fleet.restore(running_recorders_past(complain))
    complaints: dict[str, str | None] = {}
    listed = False
    for whole in take(source, fleet, count, heartbeat=options.heartbeat):
        host = whole.host.name
        snapshot = filters.apply(whole)
        listed = listed or bool(snapshot.devices)
        printer.add(snapshot)
        # Across hosts, it is no surprise that some lack one of the devices that were named.
        all_found = snapshot.devices and (source.hosts or not filters.unmatched(whole))
        complaint = None if all_found else _why_none_listed(whole, filters)
        if complaint and complaint != complaints.get(host) and not printer.shows_complaints:
            complain(f"{host}: {complaint}" if source.hosts else complaint)
        complaints[host] = complaint
    printer.finish()
    return 0 if listed or not complaints else 1
