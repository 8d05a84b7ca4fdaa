"""When to try again after a failure."""

import time
from collections.abc import Callable


class Backoff:
    """Waits twice as long after each failure, and starts over after a success."""

    _HEALTHY_SECONDS = 60.0

    def __init__(
        self, first: float = 1.0, longest: float = 30.0, clock: Callable[[], float] = time.monotonic
    ) -> None:
        # By `clock`.
        self.retry_at = 0.0
        self._first = self._delay = first
        self._longest, self._clock = longest, clock

    @property
    def is_due(self) -> bool:
        return self._clock() >= self.retry_at

    def failed(self, started_at: float | None = None) -> None:
        """Work that goes on until it fails gives its start. A minute of it counts as a success."""
        now = self._clock()
        if started_at is not None and now - started_at > self._HEALTHY_SECONDS:
            self.succeeded()
        self.retry_at, self._delay = now + self._delay, min(2 * self._delay, self._longest)

    def succeeded(self) -> None:
        self.retry_at, self._delay = 0.0, self._first
