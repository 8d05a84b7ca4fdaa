"""`accmon report`."""

import math
from argparse import Namespace

from accmon.cli import moments
from accmon.cli.console import complain, emit, terminal_width
from accmon.cli.recordings import open_named
from accmon.cli.sources import filters_of
from accmon.errors import UsageError
from accmon.model.times import local
from accmon.model.wire import encode
from accmon.outputs.report import Report


def main(options: Namespace) -> int:
    since = moments.moment("--since", options.since, -math.inf)
    until = moments.moment("--until", options.until, math.inf)
    if since > until:
        raise UsageError("--since is later than --until")
    recording, hosts = open_named(options)
    spans = [span for host in hosts if (span := recording.span(host))]
    first = min((start for start, _ in spans), default=0)
    last = max((end for _, end in spans), default=0)
    report = Report(max(since, first), min(until, last), filters_of(options))
    for host in hosts:
        report.add(host, recording.ledger(host, since, until), recording.events(host, since, until))
    if options.json:
        emit(encode(report.as_json()) + "\n")
    elif options.csv:
        emit(report.as_csv(options.table), options.ascii)
    elif report.devices or report.jobs:
        emit(report.as_text(terminal_width()), options.ascii)
    if report.devices:
        return 0
    covers = f"It covers {local(first)} to {local(last)}." if spans else "It holds no snapshot."
    lacks = "no such device" if options.device else "no readings"
    complain(f"{recording.path} has {lacks} in that time. {covers}")
    return 1
