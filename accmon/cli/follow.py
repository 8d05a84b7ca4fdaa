"""Reports on the command that `accmon run` started."""

import os
import shlex
import sys
import threading
import time
from argparse import Namespace

from accmon import log
from accmon.accounts.job import JobAccount
from accmon.cli.console import needs_ascii, tell
from accmon.cli.sources import filters_of, settings_of
from accmon.errors import Failure
from accmon.formatting.text import shorten, to_ascii
from accmon.model import secrets
from accmon.model.encoding import encode
from accmon.model.settings import Followed
from accmon.model.snapshot import SCHEMA
from accmon.outputs.phrases import why_none_listed
from accmon.outputs.run_summary import summary
from accmon.sources.following import Following
from accmon.system.supervisor import cpu_seconds_left
from accmon.system.whole_file import is_stream, write_whole

# After a warning the report is rewritten this often, and whenever its verdict or peak changes.
_REWRITE_SECONDS = 10.0
_CPU_SECONDS_KEPT = 0.3


class Follower:
    def __init__(
        self, options: Namespace, words: list[str], followed: Followed, report: str | int | None
    ) -> None:
        """`report` is the path or the descriptor for --report."""
        self._options, self._started, self._report = options, followed.started, report
        self._filters = filters_of(options)
        self._is_warned = False
        self._rewrite_at = 0.0
        self._written: object = None
        self._writing = threading.Lock()
        words = secrets.hide_in_arguments(words)
        name = shorten(shlex.join([os.path.basename(words[0]), *words[1:]]), 60)
        self._following = Following(
            settings_of(options), followed, self._filters, name, True, self._after_update
        )

    def keep_report_current(self) -> None:
        """From now on, since we may be killed before the command ends."""
        if self._report is not None:
            self._is_warned, self._rewrite_at = True, 0.0
            self._following.look_now()

    def _after_update(self, following: Following) -> None:
        if cpu_seconds_left() < _CPU_SECONDS_KEPT:
            raise Failure("accmon has reached the limit on CPU time")
        with self._writing:
            # A pipe takes one report, the last.
            if not self._is_warned or self._report is None or is_stream(self._report):
                return
            account = following.account_so_far(time.time() - self._started)
            state = account.verdict, account.peak_memory_bytes
            if state != self._written or time.monotonic() >= self._rewrite_at:
                self._written, self._rewrite_at = state, time.monotonic() + _REWRITE_SECONDS
                try:
                    write_whole(self._report, _report_of(account))
                except OSError as error:
                    log.exception("writing the report early", error)

    def conclude(self, status: int, seconds: float) -> None:
        following = self._following
        account = following.finish(status, seconds)
        # First the report, since whoever reads stderr may have stopped reading.
        try:
            with self._writing:
                report, self._report = self._report, None
                if report is not None:
                    write_whole(report, _report_of(account))
        except OSError as error:
            path = self._options.report
            raise Failure(f"cannot write the report to {path}: {error.strerror}") from None
        finally:
            problem = following.failure or self._why_no_device() or following.unwatched
            text = summary(account, following.ledger, following.profile, self._started, problem)
            tell(to_ascii(text) if needs_ascii(self._options.ascii, sys.stderr) else text)

    def _why_no_device(self) -> str | None:
        whole = self._following.latest
        if whole is None or self._filters.apply(whole).devices:
            return None
        if whole.devices or whole.host.state != "ok":
            return why_none_listed(whole, self._filters)
        failures = [each.detail for each in whole.backends if each.state == "failed"]
        return next(filter(None, failures), "no accelerator was found; `accmon doctor` says more")


def _report_of(account: JobAccount) -> bytes:
    return f"{encode({'schema': SCHEMA} | account.summary())}\n".encode()
