"""Time: the clocks, and instants as they stand in JSON, in ISO 8601 and UTC to the millisecond."""

import time
from datetime import datetime
from functools import lru_cache
from typing import NewType, Protocol

Instant = NewType("Instant", str)

# strftime would look at the time zone's file each time.
_ISO = "{}-{:02}-{:02}T{:02}:{:02}:{:02}.{:03}Z"
_YEAR_9000 = 221_845_392_000


class Clocks(Protocol):
    """The module `time`, or what a test passes in its place."""

    def time(self) -> float: ...

    def monotonic(self) -> float: ...


def instant(seconds: float) -> Instant:
    whole, millis = divmod(round(seconds * 1000), 1000)
    return Instant(_ISO.format(*time.gmtime(whole)[:6], millis))


# A snapshot's time is asked for again and again, and each row's start on every tick.
@lru_cache(maxsize=128)
def epoch(text: str) -> float:
    """Seconds since 1970. Raises ValueError for anything but an ISO time with a zone."""
    moment = datetime.fromisoformat(text.replace("Z", "+00:00"))
    if moment.tzinfo is None or not 0 <= (seconds := moment.timestamp()) < _YEAR_9000:
        raise ValueError(f"not a UTC time after 1970: {text}")
    return seconds


def local(seconds: float, pattern: str = "%Y-%m-%d %H:%M:%S") -> str:
    return time.strftime(pattern, time.localtime(seconds))
