"""Lengths of time and points in time, as the user types them."""

import re
import time
from datetime import datetime

from accmon.errors import UsageError

_UNIT_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400, "w": 7 * 86400}
_PART = r"([0-9]{1,9}(?:\.[0-9]{1,9})?) ?([smhdw])"


def seconds_in(text: str) -> float | None:
    if not re.fullmatch(f"(?:{_PART} ?){{1,5}}", text):
        return None
    return sum(float(count) * _UNIT_SECONDS[unit] for count, unit in re.findall(_PART, text))


def length(option: str, text: str) -> float:
    if not (seconds := seconds_in(text.strip())):
        raise UsageError(f"{option} {text}: give a length of time, such as 90m, 24h or 30d")
    return seconds


def moment(option: str, text: str | None, default: float) -> float:
    """Seconds since 1970. A date or time without a zone is local, and a date is its midnight."""
    if text is None:
        return default
    if (seconds := seconds_in(text.strip())) is not None:
        return time.time() - seconds
    try:
        return datetime.fromisoformat(re.sub("[Zz]$", "+00:00", text.strip())).timestamp()
    except (ValueError, OverflowError, OSError):
        raise UsageError(
            f"{option} {text}: give a time ago, such as 90m, 24h or 7d, "
            "or an ISO date or time, such as 2026-05-13 or 2026-05-13T16:30"
        ) from None
