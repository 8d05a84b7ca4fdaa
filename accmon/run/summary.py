"""The few lines that `accmon run` prints when its command has ended."""

from accmon.accounts import verdicts
from accmon.accounts.host_accounts import HostAccounts
from accmon.accounts.job import JobAccount, JobOnDevice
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
) -> str:
    """`problem` is what kept the command from being watched."""
    row = JobRow(account, False, "", accounts)
    lived = account.duration_seconds
    facts = [
        ("time", f"{units.duration(lived)}, watched for {units.duration(account.watched_seconds)}")
    ]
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
            *device_lines(account, accounts),
            ("energy", energy_of(account.joules, account.joules_estimated) + estimate),
            _throttling(account),
        ]
    if why := verdicts.why_unknown(account):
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
        own, load = on_devices[device.id], account.load_on(device.id)
        if own.opened:
            mean, peak = map(units.percent, load or (None, None))
            text = f"mean {mean + ',':<5} peak {peak + ',':<5} peak memory {_peak_memory(own)}"
        else:
            text = "given to it, and not seen in use"
        lines.append((clean(device.label), text))
    return lines


def _throttling(account: JobAccount) -> tuple[str, str]:
    time = units.duration(account.throttled_seconds)
    if account.was_only_capped:
        return "power limit", f"reached for {time}, which is normal under load"
    return "throttled", time


def _peak_memory(own: JobOnDevice) -> str:
    peak, capacity = own.peak_memory_bytes, own.capacity_bytes
    if peak is None or not capacity:
        return units.size(peak)
    return f"{units.size(peak)} of {units.size(capacity)} ({units.percent(100 * peak / capacity)})"


def _indented(text: str) -> str:
    return ("\n" + " " * 15).join(wrap(text, 64))
