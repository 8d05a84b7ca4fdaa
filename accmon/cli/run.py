"""`accmon run`. The command starts first, and no fault in the watching reaches it."""

import os
import threading
import time
from argparse import Namespace
from typing import TYPE_CHECKING

from accmon import log
from accmon.cli.console import complain
from accmon.errors import Failure, UsageError
from accmon.model import secrets
from accmon.model.settings import Followed
from accmon.system.supervisor import Supervisor, descriptor_named, end_as_interrupted

if TYPE_CHECKING:
    from accmon.cli.follow import Follower
    from accmon.system.claims import Claim

# A pipe that nobody reads, or a dead file system, holds the command's status back no longer.
_SUMMING_UP_SECONDS = 10.0


def main(options: Namespace) -> int:
    words = options.words[1:] if options.words[:1] == ["--"] else options.words
    if not words:
        raise UsageError("name a command: accmon run -- COMMAND")
    try:
        descriptor = descriptor_named(options.report) if options.report else None
        if options.report and descriptor is None:
            _refuse_other_file(options.report)
        variables, claim = _claim(options)
        began, started = time.monotonic(), time.time()
        kept = () if descriptor is None else (descriptor,)
        command = Supervisor(words, variables, claim.on_start if claim else None, kept)
    except KeyboardInterrupt:
        end_as_interrupted()
    follower = None
    if command.start_error:
        complain(f"cannot run {secrets.hide(words[0])}: {command.start_error}")
    else:
        report = (options.report or None) if descriptor is None else descriptor
        follower = _follow(options, words, Followed(os.getpid(), command.pid, started), report)
    status = command.wait(follower.keep_report_current if follower else lambda: None)
    seconds = time.monotonic() - began
    if claim:
        claim.end()
    if follower:
        _conclude_in_time(follower, status, seconds)
    command.end(status)


def _refuse_other_file(path: str) -> None:
    from accmon.output.own_kinds import is_job_report
    from accmon.system.whole_file import may_replace

    if not may_replace(path, is_job_report):
        raise UsageError(
            f"--report would overwrite {path}, which is not a report of `accmon run`; "
            "name another file. The command was not started."
        )


def _claim(options: Namespace) -> "tuple[dict[str, str | None], Claim | None]":
    if options.given.isdisjoint(("gpus", "memory", "wait", "timeout")):
        return {}, None
    from accmon.cli.free import choose_for_command

    choice = choose_for_command(options)
    return choice.variables, choice.claim


def _follow(
    options: Namespace, words: list[str], followed: Followed, report: str | int | None
) -> "Follower | None":
    try:
        from accmon.cli.follow import Follower

        return Follower(options, words, followed, report)
    except Exception as error:
        log.exception("starting to watch", error)
        complain(f"the command runs, but cannot be watched: {error!r}")
        return None


def _conclude_in_time(follower: "Follower", status: int, seconds: float) -> None:
    def conclude() -> None:
        try:
            follower.conclude(status, seconds)
        except Exception as error:
            log.exception("summing up", error)
            complain(str(error) if isinstance(error, Failure) else f"no summary: {error!r}")

    thread = threading.Thread(target=conclude, daemon=True)
    try:
        thread.start()
    except RuntimeError as error:
        log.exception("starting a thread to sum up", error)
        conclude()
    else:
        thread.join(_SUMMING_UP_SECONDS)
