"""`accmon why`. Slow imports are deferred, so that a command starts at once."""

import os
import shlex
import sys
from argparse import Namespace
from contextlib import closing
from typing import TYPE_CHECKING, NoReturn

from msgspec.structs import replace

from accmon.cli.console import (
    StopRequest,
    complain,
    emit,
    needs_ascii,
    terminal_width,
    wants_colour,
)
from accmon.cli.sources import open_source, settings_of
from accmon.errors import Failure, UsageError
from accmon.formatting import units
from accmon.formatting.text import to_ascii
from accmon.model import secrets
from accmon.why import DEFAULT_SECONDS

if TYPE_CHECKING:
    from accmon.model.snapshot import Job, Snapshot
    from accmon.why.answer import Answer

# The rule needs a few readings, and the fold keeps only a job's last minutes.
_SHORTEST_SECONDS, _LONGEST_SECONDS = 2, 600
_LEAST_READINGS = 8
_INTERRUPTED = 130
_DEMO_SECONDS = 60
_LARGEST_PID = (1 << 31) - 1


def why(options: Namespace) -> int:
    seconds = options.seconds or DEFAULT_SECONDS
    if not _SHORTEST_SECONDS <= seconds <= _LONGEST_SECONDS:
        raise UsageError(f"--for takes {_SHORTEST_SECONDS}s to {_LONGEST_SECONDS // 60}m")
    options.interval = min(seconds / _LEAST_READINGS, 1.0)
    if options.words[:1] == ["--"]:
        _start(options.words[1:], options, seconds)
    pid = _pid_in(options.words)
    answers, status = (_of_demo(pid, options), 0) if options.demo else _watch(pid, options, seconds)
    if options.json:
        _print_json(answers)
    else:
        from accmon.output.lines import as_text
        from accmon.why.layout import as_lines

        texts = (
            as_text(as_lines(each, terminal_width()), wants_colour(options)) for each in answers
        )
        emit("\n".join(texts), options.ascii)
    return status


def _pid_in(words: list[str]) -> int | None:
    if not words:
        return None
    if not (words[0].isascii() and words[0].isdigit()):
        command = shlex.join(secrets.hide_in_arguments(words))
        raise UsageError(f"name a pid, or start the command with: accmon why -- {command}")
    if len(words) > 1:
        raise UsageError("name one pid, or none for all of your jobs, or a command after --")
    if len(words[0]) > 10 or not 0 < int(words[0]) <= _LARGEST_PID:
        raise UsageError(f"{words[0][:20]} is not a pid")
    return int(words[0])


def _jobs(pid: int | None, snapshot: "Snapshot") -> list["Job"]:
    from accmon.why.choice import jobs_of_caller, jobs_of_pid

    return jobs_of_pid(pid, snapshot) if pid else jobs_of_caller(snapshot)


def _watch(pid: int | None, options: Namespace, seconds: float) -> tuple[list["Answer"], int]:
    """The answers and the exit status. Ctrl-C ends the window early, and still answers."""
    with closing(open_source(options, topology=False)) as source:
        from accmon.accounts.hosts import Fleet
        from accmon.cli.monitor import take
        from accmon.why.watch import Watch

        if (first := next(take(source, Fleet(), 1), None)) is None:
            raise BrokenPipeError
        if first.host.state != "ok":
            raise Failure(first.host.detail or "the devices cannot be read")
        watch = Watch(_jobs(pid, first), first, lambda timeout: source.receive(timeout).snapshots)
        stop = StopRequest()
        if os.isatty(2):
            complain(f"watching for {units.duration(seconds)}")
        return watch.answers(seconds, lambda: stop.made), _INTERRUPTED if stop.made else 0


def _of_demo(pid: int | None, options: Namespace) -> list["Answer"]:
    """From the machine's simulated past, with no wait."""
    from accmon.accounts.hosts import Fleet
    from accmon.why.answer import answer_for, rows_of
    from accmon.why.demo import SimulatedProbe

    source, fleet = open_source(options), Fleet()
    if source.hosts:
        raise UsageError("`why` watches one host, and that demo has several")
    complain("this machine is simulated")
    source.ask_for_past()
    (snapshot,) = fleet.take(source.receive(0))
    accounts, answers = fleet.state_of(snapshot).accounts, []
    for job in _jobs(pid, snapshot):
        probe = SimulatedProbe(job, rows_of(job, snapshot))
        probe.sample_stacks()
        answers.append(answer_for(job, accounts, snapshot, probe.gathered(), _DEMO_SECONDS))
    return answers


def _start(words: list[str], options: Namespace, seconds: float) -> NoReturn:
    from accmon.why.command import launch

    if not words:
        raise UsageError("name a command: accmon why -- COMMAND")
    if options.demo:
        raise UsageError("a command needs a real machine, and not --demo")

    def show(answer: "Answer") -> None:
        """On stderr, since stdout is the command's."""
        from accmon.output.lines import as_text
        from accmon.why.layout import as_lines

        text = as_text(as_lines(answer, None)).rstrip()
        complain(to_ascii(text) if needs_ascii(options.ascii, sys.stderr) else text)

    settings = replace(settings_of(options), topology=False)
    launch(words, settings, seconds, complain, show, _print_json if options.json else None)


def _print_json(answers: list["Answer"]) -> None:
    from accmon.why.answer import as_json

    emit(as_json(answers))
