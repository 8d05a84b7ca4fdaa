"""Starts the live view over any source."""

import math
import os
import sys
from argparse import Namespace
from contextlib import closing, suppress
from functools import partial

from accmon import system
from accmon.accounts.watch import Watch
from accmon.cli.console import needs_ascii, settle
from accmon.cli.sources import filters_of
from accmon.errors import Failure
from accmon.sources.base import Source
from accmon.tui.app import Monitor
from accmon.tui.state import Preferences


def _recorded_past(hosts: tuple[str, ...]) -> list[Watch]:
    """Graphs and finished jobs from the default recording. A bad one is no reason to fail."""
    from accmon.recording.location import default_path

    watches = []
    if os.path.isfile(path := default_path()):
        from accmon.recording.opening import open_recording

        with suppress(Failure), closing(open_recording(path, _ignore, _ignore)) as recording:
            for host in set(hosts) & set(recording.hosts()):
                watch, *_ = recording.watch_at(host, math.inf)
                if not watch.ledger.simulated:
                    watch.as_background()
                    watches.append(watch)
    return watches


def _ignore(_: str) -> None:
    pass


def show(source: Source, options: Namespace) -> int:
    preferences = Preferences(
        filters_of(options),
        readonly=options.readonly,
        ascii=needs_ascii(options.ascii, sys.stdout),
        color=not os.environ.get("NO_COLOR"),
    )
    live = not options.demo and source.playback is None
    hosts = source.hosts or (system.host_name(),)
    app = Monitor(source, preferences, partial(_recorded_past, hosts) if live else list)
    settle()
    return app.run_to_end()
