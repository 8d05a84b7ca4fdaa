"""Reads an option's value, as typed or from the config file. Each raises ArgumentTypeError."""

import math
import re
import time
from argparse import ArgumentTypeError
from datetime import datetime, timedelta
from typing import TYPE_CHECKING

from accmon.config import suggestion
from accmon.model.events import KINDS
from accmon.model.snapshot import FINDING_KINDS, LONGEST_INTERVAL, SHORTEST_INTERVAL
from accmon.model.text import is_port

if TYPE_CHECKING:
    from accmon.output.webhooks import Webhook

LOOPBACK = "127.0.0.1"
_UNIT_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400, "w": 7 * 86400, "y": 365 * 86400}
_DURATION_PART = r"([0-9]{1,9}(?:\.[0-9]{1,9})?) ?([smhdwy])"
_WEEKDAYS = "monday", "tuesday", "wednesday", "thursday", "friday", "saturday", "sunday"
_DAY_AND_CLOCK = r"([a-z]*) *(?:([0-9]{1,2}):([0-9]{2})(?::([0-9]{2}))?)?"


def positive(text: str) -> int:
    if not (text.isascii() and text.strip().isdigit() and len(text) < 19 and int(text) > 0):
        raise ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)


def names_in(text: str) -> list[str]:
    if not (names := [name.strip() for name in text.split(",") if name.strip()]):
        raise ArgumentTypeError("the list is empty")
    return names


def whole(text: str) -> list[str]:
    """For an option whose commas are read later, or are part of a name."""
    return [text]


def pids(text: str) -> list[int]:
    return [positive(name) for name in names_in(text)]


def vendors(text: str) -> list[str]:
    from accmon.vendors import VENDORS

    known = [each.name for each in VENDORS]
    for name in (names := names_in(text.lower())):
        if name not in (*known, "all"):
            raise ArgumentTypeError(f"{name!r} is not {', '.join(known)} or all")
    return names


def tpu_addresses(text: str) -> list[str]:
    for name in (names := names_in(text)):
        port = name.rpartition(":")[2]
        if not (is_port(port) and int(port) > 0) and not name.startswith("unix:"):
            raise ArgumentTypeError(f"{name!r} is not a port, or HOST:PORT")
    return names


def listening_address(text: str) -> tuple[str, int]:
    host, _, port = text.rpartition(":")
    if not is_port(port):
        raise ArgumentTypeError(f"give a port, or an address such as 127.0.0.1:9739, not {text!r}")
    return host.strip("[]") or LOOPBACK, int(port)


def size(text: str) -> int:
    from accmon.run.plan import bytes_in

    try:
        return bytes_in(text)
    except ValueError as error:
        raise ArgumentTypeError(str(error)) from None


def interval(text: str) -> float:
    try:
        seconds = float(text)
    except ValueError:
        seconds = _seconds_in(text) or math.nan
    if not SHORTEST_INTERVAL <= seconds <= LONGEST_INTERVAL:
        raise ArgumentTypeError(f"{text!r} is not a number of seconds from 0.1 to 3600")
    return seconds


def duration(text: str) -> float:
    if not (seconds := _seconds_in(text)):
        raise ArgumentTypeError(f"{text!r} is not a length of time, such as 30s, 5m, 24h or 30d")
    return seconds


def moment(text: str) -> float:
    """Seconds since 1970. A date or time without a zone is local, and a date is its midnight."""
    if (seconds := _seconds_in(text)) is not None:
        return time.time() - seconds
    try:
        named = _latest(text.strip().lower(), datetime.fromtimestamp(time.time()))
        return (
            named or datetime.fromisoformat(re.sub("[Zz]$", "+00:00", text.strip()))
        ).timestamp()
    except (ValueError, OverflowError, OSError):
        raise ArgumentTypeError(
            f"{text!r} is not a time ago, such as 90m, 24h or 7d, "
            "a day or a time of day, such as yesterday, monday or 22:00, "
            "or an ISO date or time, such as 2026-05-13 or 2026-05-13T16:30"
        ) from None


def event_kinds(text: str) -> list[str]:
    meanings: dict[str, tuple[str, ...]] = {kind: (kind,) for kind in (*KINDS, "job_failed")}
    meanings |= {"finding": FINDING_KINDS, "all": KINDS}
    kinds: list[str] = []
    for name in names_in(text):
        if (meant := meanings.get(name.lower().replace("-", "_"))) is None:
            raise ArgumentTypeError(f"no event is called {name!r}; {suggestion(name, meanings)}")
        kinds += meant
    return kinds


def webhooks(text: str) -> list["Webhook"]:
    from accmon.output.webhooks import parse

    try:
        return [] if text == "none" else [parse(text)]
    except ValueError as error:
        raise ArgumentTypeError(str(error)) from None


def shell_command(text: str) -> str:
    if not text.strip():
        raise ArgumentTypeError("the command is empty")
    return text


def _latest(text: str, now: datetime) -> datetime | None:
    """The last time that it was "monday", "22:00" or "yesterday 22:00". Raises ValueError."""
    if not (text and (found := re.fullmatch(_DAY_AND_CLOCK, text))):
        return None
    day, (hour, minute, second) = found[1], (int(each or 0) for each in found.groups()[1:])
    today = now.replace(hour=hour, minute=minute, second=second, microsecond=0)
    if day in ("today", "yesterday"):
        return today - timedelta(days=1 if day == "yesterday" else 0)
    for ago in range(8):
        then = today - timedelta(days=ago)
        weekday = _WEEKDAYS[then.weekday()]
        if then <= now and day in ("", weekday, weekday[:3]):
            return then
    return None


def _seconds_in(text: str) -> float | None:
    if not re.fullmatch(f"(?:{_DURATION_PART} ?){{1,5}}", text.strip()):
        return None
    parts = re.findall(_DURATION_PART, text)
    return sum(float(count) * _UNIT_SECONDS[unit] for count, unit in parts)
