"""When to try again after a failure."""

import time
from collections.abc import Callable


class Backoff:
    """Waits twice as long after each failure, and starts over after a minute of success."""

    _HEALTHY_SECONDS = 60.0

    def __init__(
        self, first: float = 1.0, longest: float = 30.0, clock: Callable[[], float] = time.monotonic
    ) -> None:
        self.retry_at = 0.0
        self._first = self._delay = first
        self._longest, self._clock = longest, clock

    def failed(self, started_at: float) -> None:
        """`started_at` is when the attempt began, by the clock."""
        now = self._clock()
        if now - started_at > self._HEALTHY_SECONDS:
            self._delay = self._first
        self.retry_at, self._delay = now + self._delay, min(2 * self._delay, self._longest)
