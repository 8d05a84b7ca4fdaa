"""`accmon record`, `accmon report` and `accmon replay`."""

import gc
import math
import os
import re
import time
from argparse import Namespace
from collections.abc import Callable, Collection
from contextlib import closing

from accmon import system
from accmon.accounts.hosts import Fleet, HostState
from accmon.accounts.job import JobAccount
from accmon.cli.console import (
    Progress,
    StopRequest,
    complain,
    emit,
    has_terminal,
    terminal_width,
    wants_colour,
)
from accmon.cli.sources import filters_of, hosts_of, open_source
from accmon.errors import Failure, UsageError
from accmon.formatting import units
from accmon.model.times import local
from accmon.model.wire import encode
from accmon.output.wording import why_none_listed
from accmon.recording import database
from accmon.recording.location import default_path
from accmon.recording.opening import open_for_report, open_recording, scratch_recording
from accmon.recording.query import Recording
from accmon.recording.recorder import Recorder
from accmon.report.contents import UsageReport
from accmon.report.data import as_csv, as_json
from accmon.report.merge import combine, spans_of
from accmon.report.price import parse_price
from accmon.report.runs import accounts_in, with_runs
from accmon.report.text import as_text
from accmon.sources.replay import ReplaySource
from accmon.system.whole_file import may_replace, write_whole

# With the time between flushes, this keeps what a crash can cost under 5 s. It is over a second,
# so that at the usual interval only a snapshot ends the wait.
_LONGEST_WAIT = 1.1
_SPARE_DESCRIPTORS = 100
# A report keeps nearly all that it makes, so at the default of 700 gc takes an eighth of it.
_OBJECTS_BETWEEN_COLLECTIONS = 100_000
_PAGE_START = rb"\s*<!DOCTYPE html>(\s*<(html|head|meta)[^>]*>)*\s*<title>[^<]* accmon report<"


def record(options: Namespace) -> int:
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
        closing(open_source(options)) as source,
        closing(_open_recorder(path, options.keep, stop)) as recorder,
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


def report(options: Namespace) -> int:
    since = -math.inf if options.since is None else options.since
    until = math.inf if options.until is None else options.until
    if since > until:
        raise UsageError("--since is later than --until")
    if options.table and not options.csv:
        complain("--table applies only to --csv, so the report is given whole")
    if options.arguments and options.html is None:
        complain("--arguments applies only to --html; the text always has them")
    price = None if options.price is None else parse_price(options.price)
    if options.html == "-" and (options.json or options.csv):
        raise UsageError("--html - and --json or --csv would both print; give --html a file")
    if options.html is not None:
        _refuse_other_file(options.html)
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    with closing(Progress()) as progress:
        recordings, runs = _open_all(options, progress)
        spans = spans_of(recordings, _chosen(recordings, hosts_of(options)))
        wanted_runs = [
            each for each in runs if since <= each.last_seen and each.first_seen <= until
        ]
        records = with_runs(combine(spans, since, until, progress.show), wanted_runs)
    times = [(each.first, each.last) for each in spans]
    times += [(each.first_seen, each.last_seen) for each in runs]
    first, last = min(times, default=(0, 0))[0], max((end for _, end in times), default=0)
    # Runs are known to cover only their own time.
    asked = (since, min(until, time.time())) if spans and options.since is not None else None
    covered = max(since, first), min(until, last)
    contents = UsageReport(records, covered, filters_of(options), price, asked)
    has_readings = bool(contents.devices or wanted_runs)
    if options.html and has_readings:
        # Jinja2 is slow to import, and only the page needs it.
        from accmon.report.html import as_html

        _write_page(options.html, as_html(contents, options.arguments))
    if options.json:
        emit(encode(as_json(contents)) + "\n")
    elif options.csv:
        emit(as_csv(contents, options.table or "jobs"), options.ascii, is_data=True)
    elif not options.html and (has_readings or contents.jobs):
        emit(as_text(contents, terminal_width(), wants_colour(options)), options.ascii)
    if has_readings:
        return 0
    paths = set(options.files if runs else (each.path for each in recordings))
    subject = "It covers" if len(paths) == 1 else "They cover"
    covers = f"{subject} {local(first)} to {local(last)}." if times else "No snapshot is there."
    lacks = "no such device" if options.device or options.vendor else "no readings"
    complain(f"{_files_have(paths)} {lacks} in that time. {covers}")
    return 1


def replay(options: Namespace) -> int:
    if options.file == "-":
        raise UsageError("replay reads its keys from stdin; give it a file, or <(command)")
    recording, source = _replay_source(options)
    with closing(source):
        if not has_terminal():
            raise Failure("replay needs a terminal; `accmon report` prints a recording instead")
        from accmon.cli.live import show

        # The view shows a warning only for a moment, so each is said again when it ends.
        warnings: list[str] = []

        def pass_warnings_to(say: Callable[[str], None]) -> list[HostState]:
            def warn(text: str) -> None:
                warnings.append(text)
                say(text)

            recording.damage.warn = warn
            return []

        status = show(source, options, pass_warnings_to)
    for warning in warnings:
        complain(warning)
    return status


def _open_recorder(path: str, keep: float | None, stop: StopRequest) -> Recorder:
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


def _demo_week(files: object) -> Recording:
    if files:
        raise UsageError("--demo shows a simulated week, so it takes no FILE")
    from accmon.demo import week

    hosts = week.snapshots_by_host(time.time() // 60 * 60)
    return scratch_recording("the simulated week", hosts, week.CHUNK_SNAPSHOTS)


def _replay_source(options: Namespace) -> tuple[Recording, ReplaySource]:
    wanted = hosts_of(options)
    if options.demo:
        recording = _demo_week(options.file)
    else:
        with closing(Progress()) as progress:
            path = options.file or default_path()
            recording = open_recording(path, progress.warn, progress.show, may_take_long=True)
    source = ReplaySource(recording, _chosen([recording], wanted), options.since or 0)
    if options.demo and options.since is None:
        from accmon.demo import week

        source.speed = week.FINE_INTERVAL
        source.seek(source.end - week.FINE_SECONDS / 2)
    return recording, source


def _open_all(options: Namespace, progress: Progress) -> tuple[list[Recording], list[JobAccount]]:
    """The recordings, each once, and the runs in the files of `run --report`."""
    if options.demo:
        return [_demo_week(options.files)], []
    stdin = "-" if system.IS_WINDOWS else "/dev/stdin"
    paths = [stdin if name == "-" else name or default_path() for name in options.files or [""]]
    # A pipe can be read only once, and opening a database again would drop its locks.
    distinct = {os.path.realpath(path): path for path in paths}
    # Each recording stays open, and the usual limit of 1024 or 256 is only a soft one.
    system.allow_descriptors(2 * len(distinct) + _SPARE_DESCRIPTORS)
    recordings: list[Recording] = []
    runs: list[JobAccount] = []
    for path in distinct.values():
        opened = open_for_report(path, progress.warn, progress.show)
        if isinstance(opened, str):
            runs += accounts_in(path, opened)
        else:
            recordings += opened
    return recordings, runs


def _chosen(recordings: list[Recording], wanted: Collection[str]) -> list[str]:
    hosts = list(dict.fromkeys(host for each in recordings for host in each.hosts()))
    chosen = list(filter(set(wanted).__contains__, hosts)) if wanted else hosts
    if hosts and not chosen:
        files = _files_have({each.path for each in recordings})
        raise Failure(f"{files} none of those hosts, only {', '.join(hosts)}")
    return chosen


def _files_have(paths: set[str]) -> str:
    """The start of a sentence about what they hold."""
    return f"{paths.pop()} has" if len(paths) == 1 else f"the {len(paths)} files have"


def _refuse_other_file(path: str) -> None:
    """In `report --html a.db b.db`, the page's name was forgotten."""
    if not path:
        raise UsageError("--html needs the name of a file")
    if path != "-" and not may_replace(path, _is_page):
        raise UsageError(
            f"--html would overwrite {path}, which is not a page of accmon's; name another file"
        )


def _write_page(path: str, page: str) -> None:
    """Whole or not at all, and over nothing but an earlier page."""
    try:
        write_whole(1 if path == "-" else path, page.encode(), _is_page)
    except BrokenPipeError:
        raise
    except OSError as error:
        raise Failure(f"cannot write the page to {path}: {error.strerror}") from None


def _is_page(start: bytes) -> bool:
    """From the start of a file, which any version may have written."""
    return bool(re.match(_PAGE_START, start))
