"""The report on a process that was followed: the file of `run --report`, and `track`'s record."""

import threading
import time

import msgspec
from msgspec.structs import replace

from accmon import log
from accmon.accounts.job import JobAccount
from accmon.accounts.verdicts import why_unknown
from accmon.model.encoding import encode
from accmon.model.filters import Filters
from accmon.model.job_report import JobReport
from accmon.model.snapshot import SCHEMA, Snapshot
from accmon.output.own_kinds import is_job_report
from accmon.output.wording import why_no_device, why_none_listed
from accmon.run.tracker import Following
from accmon.system.whole_file import is_stream, write_whole

# After a warning the report is rewritten this often, and whenever its verdict or peak changes.
_REWRITE_SECONDS = 10.0


class ReportFile:
    def __init__(self, target: str | int, started: float) -> None:
        """`target` is a path or a descriptor."""
        self._target, self._started = target, started
        self._is_warned = self._is_final = False
        self._rewrite_at = 0.0
        self._written: object = None
        self._writing = threading.Lock()

    def keep_current(self) -> None:
        """From now on, `refresh` writes it."""
        self._is_warned, self._rewrite_at = True, 0.0

    def refresh(self, following: Following) -> None:
        with self._writing:
            # A pipe takes one report, the last.
            if not self._is_warned or self._is_final or is_stream(self._target):
                return
            account = following.account_so_far(time.time() - self._started)
            state = account.verdict, account.peak_memory_bytes
            if state != self._written or time.monotonic() >= self._rewrite_at:
                self._written, self._rewrite_at = state, time.monotonic() + _REWRITE_SECONDS
                try:
                    self._write(account)
                except OSError as error:
                    log.exception("writing the report early", error)

    def finish(self, account: JobAccount) -> None:
        """Raises OSError."""
        with self._writing:
            self._is_final = True
            self._write(account)

    def _write(self, account: JobAccount) -> None:
        report = encode({"schema": SCHEMA} | account.summary())
        write_whole(self._target, f"{report}\n".encode(), is_job_report)


def as_record(following: Following, account: JobAccount) -> JobReport:
    job = msgspec.convert(msgspec.to_builtins(account.summary()), JobReport)
    if (latest := following.latest) and not latest.devices:
        return replace(job, detail=" ".join(map(str.strip, why_no_device(latest))))
    detail = following.failure or job.detail or following.unwatched or why_unknown(account)
    return replace(job, detail=detail)


def problem_of(following: Following, filters: Filters) -> str | None:
    """What kept the process from being watched, for the summary of `run`."""
    return following.failure or _why_no_device(following.latest, filters) or following.unwatched


def _why_no_device(whole: Snapshot | None, filters: Filters) -> str | None:
    if whole is None or filters.apply(whole).devices:
        return None
    if whole.devices or whole.host.state != "ok":
        return why_none_listed(whole, filters)
    failures = [each.detail for each in whole.backends if each.state == "failed"]
    return next(filter(None, failures), "no accelerator was found; `accmon doctor` says more")
