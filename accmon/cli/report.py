"""`accmon report`."""

import math
from argparse import Namespace
from contextlib import closing

from accmon.cli import moments
from accmon.cli.console import complain, emit, terminal_width
from accmon.cli.page_file import refuse_other_file, write_page
from accmon.cli.progress import Progress
from accmon.cli.recordings import files_have, open_all
from accmon.cli.sources import filters_of
from accmon.errors import UsageError
from accmon.model.times import local
from accmon.model.wire import encode
from accmon.report.contents import UsageReport
from accmon.report.merge import combine, spans_of
from accmon.report.price import parse_price
from accmon.report.text import as_text


def main(options: Namespace) -> int:
    since = moments.moment("--since", options.since, -math.inf)
    until = moments.moment("--until", options.until, math.inf)
    if since > until:
        raise UsageError("--since is later than --until")
    if "table" in options.given and not options.csv:
        complain("--table applies only to --csv, so the report is given whole")
    if options.arguments and options.html is None:
        complain("--arguments applies only to --html; the text always has them")
    price = None if options.price is None else parse_price(options.price)
    if options.html == "-" and (options.json or options.csv):
        raise UsageError("--html - and --json or --csv would both print; give --html a file")
    if options.html is not None:
        refuse_other_file(options.html)
    with closing(Progress()) as progress:
        recordings, hosts = open_all(options, progress)
        spans = spans_of(recordings, hosts)
        records = combine(spans, since, until, progress.show)
    first = min((each.first for each in spans), default=0)
    last = max((each.last for each in spans), default=0)
    report = UsageReport(max(since, first), min(until, last), filters_of(options), price)
    for record in records:
        report.add(record.host, record.accounts, record.events)
    if options.html and report.devices:
        # Jinja2 is slow to import, and only the page needs it.
        from accmon.report.html import as_html

        write_page(options.html, as_html(report, records, options.arguments))
    if options.json:
        emit(encode(report.as_json()) + "\n")
    elif options.csv:
        emit(report.as_csv(options.table), options.ascii, is_data=True)
    elif not options.html and (report.devices or report.jobs):
        emit(as_text(report, terminal_width()), options.ascii)
    if report.devices:
        return 0
    subject = "It covers" if len({each.path for each in recordings}) == 1 else "They cover"
    covers = f"{subject} {local(first)} to {local(last)}." if spans else "No snapshot is there."
    lacks = "no such device" if options.device or options.vendor else "no readings"
    complain(f"{files_have(recordings)} {lacks} in that time. {covers}")
    return 1
