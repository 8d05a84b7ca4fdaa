"""The two tables of `accmon queue`."""

import time
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from operator import attrgetter

from accmon.formatting import units
from accmon.formatting.commands import differences
from accmon.formatting.words import ordinal, plural
from accmon.model.outcome import outcome_of
from accmon.model.text import clean
from accmon.model.times import local
from accmon.output import lines
from accmon.output.lines import BAD, BOLD, DIM, EMPTY, GOOD, PLAIN, Line, span
from accmon.output.table import Column, column, table_lines
from accmon.run.listing import ListedRun
from accmon.system.command_lines import unwrapped
from accmon.system.job_names import job_name

_OUTCOME_STYLES = {"succeeded": GOOD, "failed": BAD, "killed": BAD}
_UNUSED = {"never_opened": "it never opened a GPU", "idle": "it opened a GPU, but did no work"}
# Within this time a weekday names one day.
_WEEK_SECONDS = 6 * 86_400


def as_lines(runs: Sequence[ListedRun], earlier: int, width: int | None) -> list[Line]:
    """`earlier` is how many finished runs have been left out."""
    differing = _differing_arguments(runs)
    live = [each for each in runs if each.job.state != "finished"]
    finished = [each for each in runs if each.job.state == "finished"]
    found = _live(live, differing, width) if live else [span("No run is waiting or running.")]
    if finished:
        found += [EMPTY, *_finished(finished, differing, width)]
    if earlier:
        note = f"{plural(earlier, 'run')} ended earlier. --since 30d goes further back."
        found += lines.wrapped(note, width or len(note), DIM)
    return found


def _live(runs: Sequence[ListedRun], differing: Mapping[str, str], width: int | None) -> list[Line]:
    waiting = sum(each.job.state == "waiting" for each in runs)
    columns = [
        _text("PLACE", _place),
        _text("USER", attrgetter("job.user"), 8),
        column("PID", attrgetter("job.pid"), units.number),
        column("TIME", attrgetter("job.duration_seconds"), units.duration),
        _text("GPUS", attrgetter("devices"), 8),
        *_name_columns(runs, differing),
    ]
    title = f"{len(runs) - waiting} running, {waiting} waiting"
    return [span(title, BOLD), *table_lines(columns, runs, width)]


def _place(run: ListedRun) -> str:
    if run.job.state != "waiting":
        return "running"
    return ordinal(run.job.queue_position) if run.job.queue_position else "passed over"


def _finished(
    runs: Sequence[ListedRun], differing: Mapping[str, str], width: int | None
) -> list[Line]:
    age = time.time() - min(each.started for each in runs)
    is_today = local(time.time() - age, "%j %Y") == local(time.time(), "%j %Y")
    clock = "%H:%M:%S" if is_today else "%a %H:%M" if age < _WEEK_SECONDS else "%b %d %H:%M"
    columns = [
        _text("OUTCOME", lambda run: outcome_of(run.job).words)._replace(
            style=lambda run: _OUTCOME_STYLES.get(outcome_of(run.job).kind, PLAIN)
        ),
        _text("STARTED", lambda run: local(run.started, clock), spare=1),
        _text("ENDED", lambda run: local(run.ended, clock) if run.ended else None, spare=2),
        column("TIME", lambda run: run.ended and run.job.duration_seconds, units.duration, spare=3),
        column("UTIL", attrgetter("job.utilization_mean_percent"), units.percent),
        column("PEAK MEM", attrgetter("job.device_memory_peak_bytes"), units.size),
        *_name_columns(runs, differing),
    ]
    header, *rows = table_lines(columns, runs, width)
    title = f"Your finished runs: {_tally(runs)}"
    found = [*lines.wrapped(title, width or len(title), BOLD), header]
    for run, row in zip(runs, rows, strict=True):
        found.append(row)
        if note := _note_on(run):
            found += lines.indented(lines.wrapped(note, (width or len(note) + 2) - 2, DIM), 2)
    return found


def _tally(runs: Sequence[ListedRun]) -> str:
    counts = Counter[str](outcome_of(each.job).kind for each in runs)
    kinds = ("failed", "killed", "cancelled", "succeeded", "unknown")
    words = (f"{counts[kind]} {kind}" for kind in kinds if counts[kind])
    return ", ".join(words).replace("unknown", "with no known status")


def _note_on(run: ListedRun) -> str | None:
    """A failure's likely cause, or that a success did not use its GPU."""
    if run.job.detail:
        return clean(run.job.detail)
    return _UNUSED.get(run.job.verdict) if outcome_of(run.job).kind == "succeeded" else None


def _name_columns(
    runs: Sequence[ListedRun], differing: Mapping[str, str]
) -> list[Column[ListedRun]]:
    def arguments(run: ListedRun) -> str:
        return differing.get(run.job.command or "", "")

    name = _text("NAME", attrgetter("job.name"), 16)
    return [name, _text("ARGUMENTS", arguments, 24)] if any(map(arguments, runs)) else [name]


def _differing_arguments(runs: Sequence[ListedRun]) -> dict[str, str]:
    """By command, what tells it from the others of its program."""
    by_program: defaultdict[str, dict[str, str]] = defaultdict(dict)
    for command in {each.job.command for each in runs if each.job.command}:
        by_program[job_name(command.split())][command] = " ".join(unwrapped(command.split()))
    found: dict[str, str] = {}
    for bare in by_program.values():
        told = differences(bare.values())
        # The wrapper may be all that differs, as with `env SEED=1`.
        found |= {c: told[bare[c]] for c in bare} if len(told) == len(bare) else differences(bare)
    return found


def _text(
    title: str, value: Callable[[ListedRun], str | None], width: int = 0, spare: int = 0
) -> Column[ListedRun]:
    return column(title, value, units.text, width, spare)
