"""What a report leads with, as text and as a page: the waste, the energy and the findings."""

from collections.abc import Iterable

from msgspec import Struct

from accmon.accounts.job import JobAccount
from accmon.accounts.totals import device_seconds
from accmon.formatting import units
from accmon.formatting.text import DASH
from accmon.formatting.words import plural
from accmon.model.snapshot import Finding
from accmon.model.text import clean
from accmon.output.columns import JobRow
from accmon.output.wording import device_noun, energy_of
from accmon.report.contents import UsageReport

_WORST_JOBS = 5
# A job that kept its devices this busy is not named for the rest, however large it is.
_WELL_USED = 0.8
# Nor is one that has less than this share of all that went unused.
_NOTABLE_SHARE = 0.01


class Summary(Struct, frozen=True):
    # Such as "GPU-hours".
    unit: str
    # Device-seconds in which the load is known. None where there is no such job.
    held: float | None
    busy: float | None
    # What the figures above leave out, as a sentence.
    caveat: str | None
    worst: list[JobRow]
    energy: str
    cost: str | None
    # Whose energy it is, as in "8 GPUs".
    energy_of: str
    # Those of the jobs that held most come first.
    findings: list[tuple[JobRow, Finding]]

    @property
    def unused(self) -> float | None:
        return None if self.held is None or self.busy is None else max(self.held - self.busy, 0)

    @property
    def unused_percent(self) -> float | None:
        return 100 * self.unused / self.held if self.held and self.unused is not None else None


def hours(seconds: float | None) -> str:
    """Device-seconds as a number of hours."""
    if seconds is None:
        return DASH
    value = seconds / 3600
    if 0 < value < 0.005:
        return "<0.01"
    return f"{value:.{0 if value >= 100 or not value else 1 if value >= 10 else 2}f}"


def unused_seconds(account: JobAccount) -> float | None:
    own, busy = account.device_time.own, account.device_seconds_busy
    return None if busy is None else max(own.held - own.unmeasured - busy, 0)


def by_importance(rows: Iterable[JobRow]) -> list[JobRow]:
    """Jobs with findings first, and then those that held most."""

    def importance(row: JobRow) -> tuple[bool, float, float]:
        account = row.account
        return bool(account.findings), account.device_seconds_held, account.watched_seconds

    return sorted(rows, key=importance, reverse=True)


def summarize(report: UsageReport) -> Summary:
    kinds = {row.account.kind for row in report.devices}
    noun = clean(device_noun(kinds)) if len(kinds) <= 1 else "device"
    measured = [row for row in report.jobs if unused_seconds(row.account) is not None]
    held, busy = _held_and_busy(measured)
    if report.filters.by_owner:
        energies = [row.account.joules for row in report.jobs]
        estimated, whose = any(row.account.joules_estimated for row in report.jobs), "job"
    else:
        energies, estimated, whose = [row.account.joules for row in report.devices], False, noun
    joules, known = _sum(energies), sum(1 for each in energies if each is not None)
    of_all = plural(len(energies), whose)
    troubled = by_importance(row for row in report.jobs if row.account.findings)
    return Summary(
        f"{noun}-hours",
        held,
        busy,
        _caveat(report.jobs),
        _worst(measured),
        energy_of(joules, estimated),
        report.price.cost_text(joules, estimated) if report.price else None,
        f"{known} of {of_all}" if 0 < known < len(energies) else of_all,
        [(row, finding) for row in troubled for finding in row.account.findings],
    )


def _sum(values: Iterable[float | None]) -> float | None:
    known = [each for each in values if each is not None]
    return sum(known) if known else None


def _held_and_busy(rows: list[JobRow]) -> tuple[float | None, float | None]:
    by_user: dict[str | None, list[JobAccount]] = {}
    for row in rows:
        by_user.setdefault(row.account.job.user, []).append(row.account)
    users = [device_seconds("user", accounts) for accounts in by_user.values()]
    held = _sum(max(each.held - each.unmeasured, 0) for each in users)
    # Users who share a device each hold it, yet together for no longer than it was watched.
    watched = {
        (row.accounts, id): row.accounts.devices[id].watched_seconds
        for row in rows
        for id in row.account.devices + (row.account.job.assigned_devices or ())
        if id in row.accounts.devices
    }
    busy = _sum(each.busy for each in users)
    return held and min(held, sum(watched.values())), busy


def _worst(rows: list[JobRow]) -> list[JobRow]:
    unused = [(unused_seconds(row.account) or 0, row) for row in rows]
    least = _NOTABLE_SHARE * sum(seconds for seconds, _ in unused)
    notable = [
        (seconds, row)
        for seconds, row in unused
        if seconds > max(least, (1 - _WELL_USED) * (row.account.device_seconds_held))
        and not _shared_well_used_devices(row)
    ]
    return [row for _, row in sorted(notable, key=lambda pair: -pair[0])[:_WORST_JOBS]]


def _shared_well_used_devices(row: JobRow) -> bool:
    """What such a job left unused, its neighbours used."""
    devices = [row.accounts.devices[id] for id in row.account.devices if id in row.accounts.devices]
    well_used = all((each.mean_percent or 0) >= 100 * _WELL_USED for each in devices)
    return row.account.joules_estimated and well_used


def _caveat(rows: list[JobRow]) -> str | None:
    blind, whole, partly = [], 0.0, 0.0
    for account in (row.account for row in rows):
        own = account.device_time.own
        whole += own.held
        if own.held and unused_seconds(account) is None:
            blind.append(own.held)
        else:
            partly += own.unmeasured
    left_out = []
    if blind:
        held = units.duration(sum(blind))
        left_out.append(f"{plural(len(blind), 'job')} of unknown load ({held} held)")
    if partly > _NOTABLE_SHARE * whole:
        left_out.append(f"{units.duration(partly)} held in which a job's load was unknown")
    return f"Not counted: {', and '.join(left_out)}." if left_out else None
