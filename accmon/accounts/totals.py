"""Jobs added up by user or by project."""

from collections.abc import Iterable
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from accmon.accounts.device_time import Seconds
from accmon.accounts.job import JobAccount


class Total(Struct):
    """The field names are public, in `report --json`."""

    name: str | None
    jobs: int = 0
    jobs_used: int = 0
    watched_seconds: float = 0.0
    active_seconds: float | None = None
    energy_joules: float | None = None
    energy_estimated: bool = False
    device_seconds_held: float | None = None
    device_seconds_busy: float | None = None


def totals_by(key: Literal["user", "project"], accounts: Iterable[JobAccount]) -> list[Total]:
    """The busiest comes first."""
    members: dict[str | None, list[JobAccount]] = {}
    for account in accounts:
        members.setdefault(getattr(account.job, key), []).append(account)
    totals = [_total(name, key, each) for name, each in members.items()]
    return sorted(totals, key=lambda each: (-(each.active_seconds or 0), each.name or ""))


def _total(name: str | None, key: str, accounts: list[JobAccount]) -> Total:
    active = [min(a.active_seconds, a.watched_seconds) for a in accounts if a.is_measured]
    joules = [each.joules for each in accounts if each.joules is not None]
    seconds = device_seconds(key, accounts)
    return Total(
        name,
        len(accounts),
        [each.verdict for each in accounts].count("used"),
        sum([each.watched_seconds for each in accounts], 0.0),
        sum(active, 0.0) if active else None,
        sum(joules, 0.0) if joules else None,
        any(each.joules_estimated for each in accounts),
        seconds.held,
        seconds.busy,
    )


def device_seconds(key: str, accounts: list[JobAccount]) -> Seconds:
    """Of all the jobs of one user or one project."""
    if len(accounts) == 1:
        # A filter may have left out the jobs that it divided its devices with.
        return replace(accounts[0].device_time.own, busy=accounts[0].device_seconds_busy)
    parts = Seconds()
    for account in accounts:
        parts = parts.plus(getattr(account.device_time, key))
    if not parts.held and any(each.device_seconds_busy is not None for each in accounts):
        parts.busy = 0.0
    return parts
