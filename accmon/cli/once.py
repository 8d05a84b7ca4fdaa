"""Prints one snapshot of each host as text."""

import os
from argparse import Namespace

from accmon.accounts.host_accounts import HostAccounts
from accmon.accounts.hosts import Fleet
from accmon.cli.console import emit, terminal_width
from accmon.cli.options.printing import wants_one_table
from accmon.cli.sources import filters_of
from accmon.model.snapshot import Snapshot
from accmon.output import once
from accmon.output.lines import Line, as_text
from accmon.output.once_hosts import host_lines
from accmon.output.rows import Table
from accmon.sources.base import Source

_NARROWEST = 20


def _width_and_colour(options: Namespace) -> tuple[int | None, bool]:
    # `watch` gives a program a pipe, and says in COLUMNS how wide its screen is.
    exported = os.environ.get("COLUMNS", "")
    is_number = exported.isascii() and exported.isdigit() and len(exported) < 6
    widths = (int(exported) if is_number else 0, terminal_width())
    can_colour = os.isatty(1) and os.environ.get("TERM") != "dumb" and options.config.color
    is_forced = os.environ.get("FORCE_COLOR", "") not in ("", "0")
    return (
        min((max(each, _NARROWEST) for each in widths if each), default=None),
        (can_colour or is_forced) and not os.environ.get("NO_COLOR"),
    )


class Once:
    def __init__(self, source: Source, fleet: Fleet, options: Namespace, table: Table) -> None:
        self._source, self._options, self._table = source, options, table
        self._fleet = fleet
        self._width, self._colour = _width_and_colour(options)
        self._taken: list[tuple[Snapshot, HostAccounts]] = []
        self._is_one_table = wants_one_table(options)
        self._hosts = len(source.hosts)
        if not self._hosts and (not self._is_one_table or table.name == "jobs"):
            # The demo then starts with the past that its findings need.
            source.ask_for_past()
        self.shows_complaints = self._hosts > 1 and not self._is_one_table and os.isatty(1)

    def add(self, snapshot: Snapshot) -> None:
        accounts, width = self._fleet.state_of(snapshot).accounts, self._width
        self._taken.append((snapshot, accounts))
        if self._is_one_table:
            return
        if self._hosts > 1:
            title = once.title(snapshot, width, self._hosts) if len(self._taken) == 1 else []
            self._print(title + host_lines(snapshot, width))
        elif snapshot.devices or snapshot.jobs or self._hosts:
            filtered = filters_of(self._options).by_owner
            self._print(once.render(snapshot, accounts, width, filtered))

    def finish(self) -> None:
        """A table's columns are as wide as its widest row, so it waits for every host."""
        if not self._is_one_table:
            return
        order = {host: position for position, host in enumerate(self._source.hosts)}
        self._taken.sort(key=lambda each: order.get(each[0].host.name, 0))
        if keys := self._options.fields:
            snapshots = [snapshot for snapshot, _ in self._taken]
            # Without headers, a row that went on in a second table could not be read.
            width = None if self._options.no_header else self._width
            tables = [once.fields_table(snapshots, self._table, keys, width)]
        else:
            tables = once.usual_tables(self._taken, self._table, self._width, self._hosts > 1)
        for lines in tables:
            self._print(lines[1:] if self._options.no_header else lines)

    def _print(self, lines: list[Line]) -> None:
        emit(as_text(lines, self._colour), self._options.ascii)
