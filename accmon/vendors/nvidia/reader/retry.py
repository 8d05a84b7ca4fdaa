"""When a call that has failed is made again. No failure is taken as final."""

import time
from collections.abc import Callable

from accmon.model.metrics import Missing
from accmon.vendors.nvidia.reader.library import Value, attempt

_LONGEST_WAIT = 15.0
# For what has never worked, and has been called unsupported twice.
_UNSUPPORTED_WAIT = 300.0


class Retry:
    def __init__(self) -> None:
        self.problem: Missing | None = None
        self.retry_at = 0.0
        self._failures = 0
        self._has_worked = False

    @property
    def is_due(self) -> bool:
        return self.problem is None or time.monotonic() >= self.retry_at

    def run(self, read: Callable[[], Value]) -> Value | Missing:
        """The value, or else the problem that it had when it was last tried."""
        if self.problem and not self.is_due:
            return self.problem
        value = attempt(read)
        if isinstance(value, Missing):
            self.failed(value)
        else:
            self.succeeded()
        return value

    def succeeded(self) -> None:
        self.problem, self.retry_at, self._failures, self._has_worked = None, 0.0, 0, True

    def failed(self, problem: Missing) -> None:
        if problem.reason == "unsupported" and not self._has_worked:
            wait = _UNSUPPORTED_WAIT if self._failures else _LONGEST_WAIT
        else:
            wait = min(2.0 ** min(self._failures, 4) - 1, _LONGEST_WAIT)
        self.problem, self.retry_at = problem, time.monotonic() + wait
        self._failures += 1
