"""`accmon` itself: the live view where there is a terminal, and otherwise printed snapshots.

The collector starts first, and works while this process imports the rest. Each form of output
imports only what it needs.
"""

import math
import os
import time
from argparse import Namespace
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from functools import partial
from typing import TYPE_CHECKING

from accmon import system
from accmon.cli.console import complain, emit, has_terminal, terminal_width, wants_colour
from accmon.cli.options import wants_one_table
from accmon.cli.sources import filters_of, open_source, why_devices_lack
from accmon.model.snapshot import Snapshot
from accmon.model.wire import encode
from accmon.sources.base import Source

if TYPE_CHECKING:
    from accmon.accounts.hosts import Fleet
    from accmon.output.rows import RowTable

# Hosts that answer within this time come out in the order in which they were named.
_ORDER_SECONDS = 3.0
_HEARTBEAT_SECONDS = 2.0


def monitor(options: Namespace) -> int:
    is_asked = options.once or _is_for_scripts(options) or wants_one_table(options)
    printing = is_asked or not has_terminal()
    once = options.once or options.count == 1 or (printing and not _is_for_scripts(options))
    with closing(open_source(options, for_view=not printing, once=once)) as source:
        if not printing:
            from accmon.cli.live import show

            return show(source, options)
        status = _print_snapshots(source, options)
        if not is_asked:
            _hint_at_a_terminal()
        return status


def take(
    source: Source,
    fleet: "Fleet",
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


def _is_for_scripts(options: Namespace) -> bool:
    """These forms go on after the first snapshot."""
    return bool(options.json or options.csv or options.format is not None)


def _print_snapshots(source: Source, options: Namespace) -> int:
    from accmon.accounts.hosts import Fleet
    from accmon.sources.default_recording import running_recorders_past

    fleet, filters = Fleet(source.hosts), filters_of(options)
    is_text = not _is_for_scripts(options)
    count = 1 if options.once or is_text else options.count or math.inf
    # Each host's own lines then say why it lists no device.
    shows_complaints = (
        is_text and len(source.hosts) > 1 and not wants_one_table(options) and os.isatty(1)
    )
    complaints: dict[str, str | None] = {}
    listed = False

    def filtered() -> Iterator[Snapshot]:
        nonlocal listed
        if source.is_local:
            fleet.restore(running_recorders_past(complain))
        for whole in take(source, fleet, count, heartbeat=options.heartbeat):
            snapshot, host = filters.apply(whole), whole.host.name
            listed = listed or bool(snapshot.devices)
            yield snapshot
            complaint = why_devices_lack(whole, filters, bool(source.hosts))
            if complaint and complaint != complaints.get(host) and not shows_complaints:
                complain(f"{host}: {complaint}" if source.hosts else complaint)
            complaints[host] = complaint

    if options.json and not wants_one_table(options):
        for snapshot in filtered():
            emit(encode(snapshot) + "\n")
    elif is_text:
        _print_text(filtered(), source, fleet, options)
    else:
        _print_rows(filtered(), options)
    return 0 if listed or not complaints else 1


def _table_of(options: Namespace) -> "RowTable":
    from accmon.output.rows import RowTable

    table = RowTable(options.table or "devices")
    table.require(options.fields, "--fields")
    return table


def _print_rows(snapshots: Iterable[Snapshot], options: Namespace) -> None:
    """--csv, --format, and one table as JSON."""
    from accmon.output.rows import Template, csv_lines

    table = _table_of(options)
    if options.format is not None:
        texts = map(Template(options.format, table).lines, snapshots)
    elif options.json:
        texts = map(partial(table.as_json, keys=options.fields), snapshots)
    else:
        keys = options.fields or table.default_keys
        if not options.no_header:
            emit(csv_lines([keys]))
        texts = map(partial(table.as_csv, keys=keys), snapshots)
    for text in texts:
        emit(text, options.ascii, is_data=True)


def _print_text(
    snapshots: Iterable[Snapshot], source: Source, fleet: "Fleet", options: Namespace
) -> None:
    """One snapshot of each host."""
    from accmon.output import once
    from accmon.output.lines import Line, as_text
    from accmon.output.once_hosts import host_lines

    def show(lines: list[Line]) -> None:
        emit(as_text(lines, colour), options.ascii)

    table, hosts = _table_of(options), len(source.hosts)
    width, colour = terminal_width(), wants_colour(options)
    if not hosts and (not wants_one_table(options) or table.name == "jobs"):
        # The demo then starts with the past that its findings need.
        source.ask_for_past()
    taken = ((each, fleet.state_of(each).accounts) for each in snapshots)
    if not wants_one_table(options):
        for position, (snapshot, accounts) in enumerate(taken):
            if hosts > 1:
                title = once.title(snapshot, width, hosts) if position == 0 else []
                show(title + host_lines(snapshot, width))
            elif snapshot.devices or snapshot.jobs or hosts:
                filtered = filters_of(options).by_owner
                show(once.render(snapshot, accounts, width, filtered))
        return
    # A table's columns are as wide as its widest row, so it waits for every host.
    order = {host: position for position, host in enumerate(source.hosts)}
    in_order = sorted(taken, key=lambda each: order.get(each[0].host.name, 0))
    if keys := options.fields:
        snapshots = [snapshot for snapshot, _ in in_order]
        # Without headers, a row that went on in a second table could not be read.
        width = None if options.no_header else width
        tables = [once.fields_table(snapshots, table, keys, width)]
    else:
        tables = once.usual_tables(in_order, table, width, hosts > 1)
    for lines in tables:
        show(lines[1:] if options.no_header else lines)


def _hint_at_a_terminal() -> None:
    """srun gives a program pipes unless it has --pty, even when it is typed at a terminal."""
    # With a terminal on stdin, it is the user who has sent the output elsewhere.
    if (job := os.environ.get("SLURM_JOB_ID")) and not os.isatty(0):
        complain(
            "the live view needs a terminal: `srun --pty accmon`, or, beside a running job, "
            f"`srun --jobid {job} --overlap --pty accmon`"
        )
