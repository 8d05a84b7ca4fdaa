"""The file of `run --report`.

`run` imports it before its command starts, so it imports nothing slow.
"""

import threading
import time
from collections.abc import Callable
from typing import TYPE_CHECKING

from accmon import log
from accmon.errors import Failure, UsageError
from accmon.model.snapshot import SCHEMA
from accmon.model.wire import encode
from accmon.system.whole_file import is_stream, may_replace, write_whole

if TYPE_CHECKING:
    from accmon.run.tracker import TrackedJob

# After a warning the file is rewritten this often, and whenever its verdict or peak changes.
_REWRITE_SECONDS = 10.0
# A report of any version has these.
_TELLING_KEYS = {"schema", "id", "verdict", "watched_seconds"}


class ReportFile:
    def __init__(self, path: str, descriptor: int | None) -> None:
        """`descriptor` is the inherited one that `path` leads to. Raises UsageError."""
        if descriptor is None and not may_replace(path, _is_report):
            raise UsageError(
                f"--report would overwrite {path}, which is not a report of `accmon run`; "
                "name another file. The command was not started."
            )
        self._path, self._target = path, path if descriptor is None else descriptor
        self._is_warned = self._is_final = False
        self._rewrite_at = 0.0
        self._written: object = None
        self._writing = threading.Lock()

    def keep_current(self) -> None:
        """From now on `refresh` writes it, since we may be killed before the command ends."""
        self._is_warned, self._rewrite_at = True, 0.0

    def refresh(self, so_far: Callable[[], "TrackedJob"]) -> None:
        with self._writing:
            # A pipe takes one report, the last.
            if not self._is_warned or self._is_final or is_stream(self._target):
                return
            job = so_far()
            state = job.account.verdict, job.account.peak_memory_bytes
            if state != self._written or time.monotonic() >= self._rewrite_at:
                self._written, self._rewrite_at = state, time.monotonic() + _REWRITE_SECONDS
                try:
                    self._write(job)
                except OSError as error:
                    log.exception("writing the report early", error)

    def finish(self, job: "TrackedJob") -> None:
        """Raises Failure."""
        with self._writing:
            self._is_final = True
            try:
                self._write(job)
            except OSError as error:
                cause = error.strerror
                raise Failure(f"cannot write the report to {self._path}: {cause}") from None

    def _write(self, job: "TrackedJob") -> None:
        report = encode({"schema": SCHEMA} | job.record())
        write_whole(self._target, f"{report}\n".encode(), _is_report)


def _is_report(start: bytes) -> bool:
    """From the start of a file. Several in one file are somebody's collection."""
    # msgspec refuses the lone surrogate that a command's name may hold.
    import json

    try:
        report = json.loads(start)
    except (ValueError, RecursionError):
        return False
    return isinstance(report, dict) and report.keys() >= _TELLING_KEYS
