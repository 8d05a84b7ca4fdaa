"""Reports on the command that `accmon run` started."""

import os
import shlex
import sys
import time
from argparse import Namespace

from msgspec.structs import replace

from accmon.cli.console import needs_ascii, tell
from accmon.cli.sources import filters_of, settings_of
from accmon.errors import Failure
from accmon.formatting.text import shorten, to_ascii
from accmon.model import secrets
from accmon.model.settings import Followed, Settings
from accmon.run.report_file import ReportFile, problem_of
from accmon.run.summary import summary
from accmon.run.tracker import Following
from accmon.system.supervisor import cpu_seconds_left, has_left_processes

_CPU_SECONDS_KEPT = 0.3


class Follower:
    def __init__(
        self, options: Namespace, words: list[str], followed: Followed, report: str | int | None
    ) -> None:
        """`report` is the path or the descriptor for --report."""
        self._options, self._started, self._pid = options, followed.started, followed.leader
        self._report = None if report is None else ReportFile(report, followed.started)
        words = secrets.hide_in_arguments(words)
        name = shorten(shlex.join([os.path.basename(words[0]), *words[1:]]), 60)
        settings = settings_of(options)
        if "interval" not in options.given:
            # The config file's interval is for watching a machine, and could outlast the command.
            settings = replace(settings, interval=min(settings.interval, Settings().interval))
        self._following = Following(
            settings, followed, filters_of(options), name, "fork", self._after_update
        )

    def keep_report_current(self) -> None:
        """From now on, since we may be killed before the command ends."""
        if self._report:
            self._report.keep_current()
            self._following.look_now()

    def _after_update(self, following: Following) -> None:
        if cpu_seconds_left() < _CPU_SECONDS_KEPT:
            raise Failure("accmon has reached the limit on CPU time")
        if self._report:
            self._report.refresh(following)

    def conclude(self, status: int, seconds: float) -> None:
        following, options = self._following, self._options
        account = following.finish(status, seconds)
        if account.verdict != "used" and has_left_processes(self._pid, time.time() - self._started):
            account.miss(account.ticks or 1)
            following.unwatched = "it has left processes running, which may yet use a GPU"
        # First the report, since whoever reads stderr may have stopped reading.
        try:
            if self._report:
                self._report.finish(account)
        except OSError as error:
            cause = error.strerror
            raise Failure(f"cannot write the report to {options.report}: {cause}") from None
        finally:
            problem = problem_of(following, filters_of(options))
            text = summary(account, following.accounts, following.profile, self._started, problem)
            tell(to_ascii(text) if needs_ascii(options.ascii, sys.stderr) else text)
