"""Starts the live view over any source."""

import math
import os
import sys
from argparse import Namespace
from collections.abc import Callable
from contextlib import closing
from functools import partial

from accmon import log, system
from accmon.accounts.watch import Watch
from accmon.cli.console import needs_ascii
from accmon.cli.sources import filters_of
from accmon.errors import Failure
from accmon.recording.location import default_path
from accmon.sources.base import Source
from accmon.tui.choices import check_columns
from accmon.tui.feed import PastLoader
from accmon.tui.state import Preferences
from accmon.tui.terminal import TerminalMonitor


def _recorded_past(hosts: tuple[str, ...], warn: Callable[[str], None]) -> list[Watch]:
    """Graphs and finished jobs from the default recording. A bad one is no reason to fail."""
    if not os.path.isfile(path := default_path()):
        return []
    # Most machines have no recording, and are spared the import of SQLite.
    from accmon.recording.opening import open_recording

    watches = []
    try:
        with closing(open_recording(path, warn, log.note)) as recording:
            for host in set(hosts) & set(recording.hosts()):
                watch, *_ = recording.watch_at(host, math.inf, quickly=True)
                if not watch.ledger.simulated:
                    watch.as_background()
                    watches.append(watch)
    except Exception as error:
        log.exception("reading the default recording", error)
        warn(f"No history: {error if isinstance(error, Failure) else f'{path} cannot be read'}")
    return watches


def show(source: Source, options: Namespace, load_past: PastLoader | None = None) -> int:
    config = options.config
    check_columns(config)
    preferences = Preferences(
        filters_of(options),
        readonly=options.readonly,
        ascii=needs_ascii(options.ascii, sys.stdout),
        color=config.color and not os.environ.get("NO_COLOR"),
        view=config.view,
    )
    if load_past is None and not options.demo:
        load_past = partial(_recorded_past, source.hosts or (system.host_name(),))
    TerminalMonitor(source, preferences, load_past).run_to_end()
    return 0
