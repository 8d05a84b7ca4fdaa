"""Jobs added up by user or by project."""

from collections.abc import Iterable

from msgspec import Struct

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


def totals_by(key: str, accounts: Iterable[JobAccount]) -> list[Total]:
    """`key` is a field of Job. The busiest comes first."""
    totals: dict[str | None, Total] = {}
    for account in accounts:
        name = getattr(account.job, key)
        total = totals.setdefault(name, Total(name))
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
    return sorted(totals.values(), key=lambda each: (-(each.active_seconds or 0), each.name or ""))
