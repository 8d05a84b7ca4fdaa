"""`accmon record`."""

import math
import os
from argparse import Namespace
from contextlib import closing

from accmon.accounts.hosts import Fleet
from accmon.cli import moments
from accmon.cli.console import StopRequest, complain
from accmon.cli.progress import Progress
from accmon.cli.sources import filters_of, open_source
from accmon.errors import UsageError
from accmon.formatting import units
from accmon.output.wording import why_none_listed
from accmon.recording import database
from accmon.recording.location import default_path
from accmon.recording.recorder import Recorder

# With the time between flushes, this keeps what a crash can cost under 5 s. It is over a second,
# so that at the usual interval only a snapshot ends the wait.
_LONGEST_WAIT = 1.1


def main(options: Namespace) -> int:
    keep = None if options.keep is None else moments.length("--keep", options.keep)
    filters = filters_of(options)
    path = options.file or default_path()
    if path == "-":
        raise UsageError("a recording needs a file; `accmon --json` writes snapshots to stdout")
    if not options.file:
        if options.demo:
            raise UsageError("name a FILE for --demo, so that it stays out of your real recording")
        with database.explained(path):
            os.makedirs(os.path.dirname(path), 0o700, exist_ok=True)
    stop = StopRequest()
    complaints: dict[str, str | None] = {}
    listed = False
    with (
        closing(open_source(options, unattended=True)) as source,
        closing(_open(path, keep, stop)) as recorder,
    ):
        stop.also = source.interrupt
        complain(f"recording to {path}, {_keeping(recorder.keep)}; Ctrl-C ends it")
        fleet, stopping = Fleet(source.hosts), False
        while not stopping:
            # What has come in by the request to stop is still to be taken.
            stopping = stop.made
            update = source.receive(0 if stopping else _LONGEST_WAIT)
            # The recorder folds what it stores. Only what a filter drops must be judged before.
            for whole in fleet.take(update) if any(filters) else update.snapshots:
                if whole.host.state == "starting":
                    continue
                snapshot, host = filters.apply(whole), whole.host.name
                recorder.add(snapshot)
                listed = listed or bool(snapshot.devices)
                complaint = None if snapshot.devices else why_none_listed(whole, filters)
                if complaint and not complaints.get(host):
                    complain(f"{host}: {complaint}")
                complaints[host] = complaint
            recorder.tend()
    return 0 if listed or not complaints else 1


def _open(path: str, keep: float | None, stop: StopRequest) -> Recorder:
    def show(text: str) -> None:
        if stop.made:
            raise KeyboardInterrupt
        progress.show(text)

    with closing(Progress()) as progress:
        return Recorder(path, keep, progress.warn, show)


def _keeping(keep: float) -> str:
    if keep == math.inf:
        return "and deleting nothing until you give --keep, as an older accmon did not store that"
    return f"and keeping {units.duration(keep)} of it"
