"""Starts the live view over any source."""

import os
import sys
from argparse import Namespace
from functools import partial

from accmon import system
from accmon.cli.console import needs_ascii
from accmon.cli.sources import filters_of
from accmon.sources.base import Source
from accmon.sources.default_recording import recorded_past
from accmon.tui.column_config import check_columns
from accmon.tui.feed import PastLoader
from accmon.tui.state import Preferences
from accmon.tui.terminal import run_view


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
        load_past = partial(recorded_past, source.hosts or (system.host_name(),))
    run_view(source, preferences, load_past)
    return 0
