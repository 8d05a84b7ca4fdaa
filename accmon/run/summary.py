"""The few lines that `accmon run` prints when its command has ended."""

from collections.abc import Iterable

from accmon.accounts import verdicts
from accmon.accounts.host_accounts import HostAccounts
from accmon.accounts.job import JobAccount, JobOnDevice
from accmon.accounts.limit import wording as limit_words
from accmon.accounts.profile import Profile
from accmon.formatting import units
from accmon.formatting.text import wrap
from accmon.model.filters import Filters
from accmon.model.snapshot import Snapshot
from accmon.model.text import clean
from accmon.model.times import epoch
from accmon.output.columns import JobRow
from accmon.output.wording import energy_of, why_none_listed

_SPARKLINE_CELLS = 40


def summary(
    account: JobAccount,
    accounts: HostAccounts,
    profile: Profile,
    started: float,
    problem: str | None,
    notes: Iterable[tuple[str, str | None]] = (),
) -> str:
    """`problem` is what kept the command from being watched. `notes`, with labels, come first."""
    row = JobRow(account, False, "", accounts)
    lived = account.duration_seconds
    facts = [(label, _indented(text)) for label, text in notes if text]
    watched = units.duration(account.watched_seconds)
    facts.append(("time", f"{units.duration(lived)}, watched for {watched}"))
    if account.opened:
        cells = max(min(_SPARKLINE_CELLS, account.ticks, int(2 * lived)), 1)
        graph = units.sparkline(profile.columns(started, started + lived, cells)).rstrip()
        mean, peak = units.percent(account.mean_percent), units.percent(account.known_peak_percent)
        first_use = account.age_at_first_use
        estimate = " (an estimate: the device was shared)" if account.joules_estimated else ""
        facts += [
            (
                "first use",
                "none seen" if first_use is None else f"after {units.duration(first_use)}",
            ),
            ("utilisation", f"mean {mean}, peak {peak}  {graph}".rstrip()),
            *_how_well(account),
            *device_lines(account, accounts),
            ("energy", energy_of(account.joules, account.joules_estimated) + estimate),
            _throttling(account),
        ]
    if why := verdicts.why_unknown(account):
        if account.job.exit_status:
            # The first line then has no verdict, and "why" would seem to be about the failure.
            facts.append(("GPU use", _indented(f"cannot tell: {problem or why}")))
        else:
            facts.append(("why", _indented(problem or why)))
    for finding in account.findings:
        after = units.duration(max(epoch(finding.since) - started, 0))
        facts.append(("finding", _indented(f"{finding.kind}, from {after} in. {finding.summary}")))
    lines = [f"{clean(account.job.name)}: {row.verdict}"]
    return "\n".join(lines + [f"  {name:<12} {text}" for name, text in facts])


def why_none_was_read(whole: Snapshot | None, filters: Filters) -> str | None:
    """None where a device was. `whole` is the newest snapshot, from before the filters."""
    if whole is None or filters.apply(whole).devices:
        return None
    if whole.devices or whole.host.state != "ok":
        return why_none_listed(whole, filters)
    failures = [each.detail for each in whole.backends if each.state == "failed"]
    return next(filter(None, failures), "no accelerator was found; `accmon doctor` says more")


def device_lines(account: JobAccount, accounts: HostAccounts) -> list[tuple[str, str]]:
    """Each device's label, and the job's use of it. Empty where a recording does not hold that."""
    on_devices = account.on_devices or {}
    devices = [accounts.devices[id] for id in on_devices if id in accounts.devices]
    lines = []
    for device in sorted(devices, key=lambda each: (each.kind, each.index)):
        own, utilization = on_devices[device.id], account.utilization_on(device.id)
        if own.opened:
            mean, peak = map(units.percent, utilization or (None, None))
            text = f"mean {mean + ',':<5} peak {peak + ',':<5} peak memory {_peak_memory(own)}"
        else:
            text = "given to it, and not seen in use"
        lines.append((clean(device.label), text))
    return lines


def _how_well(account: JobAccount) -> list[tuple[str, str]]:
    """The lines on how much of the chip was used, and what limited the job."""
    uses = {
        "compute": account.compute_mean_percent,
        "memory bandwidth": account.bandwidth_mean_percent,
    }
    known = [f"{name} {units.percent(mean)}" for name, mean in uses.items() if mean is not None]
    lines = [("chip in use", ", ".join(known))] if known else []
    if account.main_limit:
        limit, percent = account.main_limit
        text = f"{limit_words.in_words(limit)}, {units.percent(percent)} of the time"
        if limit == "unknown":
            text = "cannot tell; `accmon why` looks closer while a job runs"
        elif limit in limit_words.HEALTHY_LIMITS:
            text += "; nothing is wrong"
        lines.append(("limit", _indented(text)))
    return lines


def _throttling(account: JobAccount) -> tuple[str, str]:
    time = units.duration(account.throttled_seconds)
    if account.was_only_capped:
        return "power limit", f"reached for {time}, which is normal for a busy GPU"
    return "throttled", time


def _peak_memory(own: JobOnDevice) -> str:
    peak, capacity = own.peak_memory_bytes, own.capacity_bytes
    if peak is None or not capacity:
        return units.size(peak)
    return f"{units.size(peak)} of {units.size(capacity)} ({units.percent(100 * peak / capacity)})"


def _indented(text: str) -> str:
    return ("\n" + " " * 15).join(wrap(text, 64))
