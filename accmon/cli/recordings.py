"""What `report` and `replay` share: opening the file, and choosing its hosts."""

import os
import sys
from argparse import Namespace

from accmon.cli.console import complain
from accmon.cli.sources import hosts_of
from accmon.errors import Failure
from accmon.model.text import clean
from accmon.recording.location import default_path
from accmon.recording.opening import open_recording
from accmon.recording.reader import Recording

_ERASE_LINE = "\r\x1b[K"
_LOG_EVERY = 5


def open_named(options: Namespace) -> tuple[Recording, list[str]]:
    wanted, shown = hosts_of(options), 0
    path = "/dev/stdin" if options.file == "-" else options.file or default_path()

    def progress(text: str) -> None:
        nonlocal shown
        if os.isatty(2):
            print(f"{_ERASE_LINE}accmon: {clean(text)}\r", end="", file=sys.stderr, flush=True)
        elif shown % _LOG_EVERY == 0:
            complain(text)
        shown += 1

    try:
        recording = open_recording(path, complain, progress)
    finally:
        if shown and os.isatty(2):
            print(_ERASE_LINE, end="", file=sys.stderr, flush=True)
    hosts = recording.hosts()
    chosen = [host for host in hosts if not wanted or host in wanted]
    if hosts and not chosen:
        raise Failure(f"{recording.path} has none of those hosts, only {', '.join(hosts)}")
    return recording, chosen
