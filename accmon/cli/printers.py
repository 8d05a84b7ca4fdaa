"""The forms in which snapshots are printed. Each imports only what it needs."""

from argparse import Namespace
from collections.abc import Callable
from typing import NamedTuple

from accmon.cli.console import emit
from accmon.model.snapshot import Snapshot
from accmon.model.wire import encode
from accmon.sources.base import Source


class Printer(NamedTuple):
    add: Callable[[Snapshot], None]
    finish: Callable[[], None] = lambda: None
    # Whether it goes on after the first snapshot.
    streams: bool = True
    # Whether the user sees in its output why a host lists no device.
    shows_complaints: bool = False


def printer_for(source: Source, options: Namespace) -> Printer:
    if options.json:
        return Printer(lambda snapshot: emit(encode(snapshot) + "\n"))
    from accmon.outputs.rows import Table

    table = Table(options.table or "devices")
    table.require(options.fields, "--fields")
    if options.format is not None:
        from accmon.outputs.template import Template

        template = Template(options.format, table)
        return Printer(lambda snapshot: emit(template.lines(snapshot), options.ascii, is_data=True))
    if options.csv:
        from accmon.outputs import spreadsheet

        keys = options.fields or table.default_keys
        if not options.no_header:
            emit(spreadsheet.rows([keys]))

        def add(snapshot: Snapshot) -> None:
            rows = ([row[key] for key in keys] for row in table.rows(snapshot, keys))
            emit(spreadsheet.rows(rows), options.ascii, is_data=True)

        return Printer(add)
    from accmon.cli.once import Once

    once = Once(source, options, table)
    return Printer(once.add, once.finish, False, once.shows_complaints)
