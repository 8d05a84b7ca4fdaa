"""Jobs added up by user or by project."""

from collections.abc import Iterable
from typing import Literal

from msgspec import Struct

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
    totals: dict[str | None, Total] = {}
    members: dict[str | None, list[JobAccount]] = {}
    for account in accounts:
        name = getattr(account.job, key)
        total = totals.setdefault(name, Total(name))
        members.setdefault(name, []).append(account)
        total.jobs += 1
        if account.verdict == "used":
            total.jobs_used += 1
        total.watched_seconds += account.watched_seconds
        if account.is_measured:
            active = min(account.active_seconds, account.watched_seconds)
            total.active_seconds = (total.active_seconds or 0.0) + active
        if account.joules is not None:
            total.energy_joules = (total.energy_joules or 0.0) + account.joules
        total.energy_estimated = total.energy_estimated or account.joules_estimated
    for name, total in totals.items():
        _add_device_time(total, key, members[name])
    return sorted(totals.values(), key=lambda each: (-(each.active_seconds or 0), each.name or ""))


def _add_device_time(total: Total, key: str, accounts: list[JobAccount]) -> None:
    parts = Seconds()
    for account in accounts:
        if account.device_time is None:
            return
        parts = parts.plus(getattr(account.device_time, key))
    held, busy = parts.held, parts.busy
    if len(accounts) == 1:
        # A filter may have left out the jobs that it divided its devices with.
        held, busy = accounts[0].device_seconds_held or 0.0, accounts[0].device_seconds_busy
    elif not held and any(each.device_seconds_busy is not None for each in accounts):
        busy = 0.0
    total.device_seconds_held, total.device_seconds_busy = held, busy
