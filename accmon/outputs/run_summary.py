"""The few lines that `accmon run` prints when its command has ended."""

from accmon.accounts import verdicts
from accmon.accounts.job import JobAccount
from accmon.accounts.ledger import Ledger
from accmon.accounts.profile import Profile
from accmon.formatting import units
from accmon.formatting.text import wrap
from accmon.model.times import epoch
from accmon.outputs.columns import JobRow, energy_of

_SPARKLINE_CELLS = 40


def summary(
    account: JobAccount, ledger: Ledger, profile: Profile, started: float, problem: str | None
) -> str:
    row = JobRow(account, False, "", ledger)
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
            ("on", row.places),
            (
                "first use",
                "none seen" if first_use is None else f"after {units.duration(first_use)}",
            ),
            ("utilisation", f"mean {mean}, peak {peak}  {graph}".rstrip()),
            ("peak memory", units.size(account.peak_memory_bytes)),
            ("energy", energy_of(account.joules, account.joules_estimated) + estimate),
            ("throttled", units.duration(account.throttled_seconds)),
        ]
    if why := verdicts.why_unknown(account):
        facts.append(("why", _indented(problem or why)))
    for finding in account.findings:
        after = units.duration(max(epoch(finding.since) - started, 0))
        facts.append(("finding", _indented(f"{finding.kind}, from {after} in. {finding.summary}")))
    lines = [f"accmon: {account.job.name}: {row.verdict}"]
    return "\n".join(lines + [f"  {name:<13}{text}" for name, text in facts])


def _indented(text: str) -> str:
    return ("\n" + " " * 15).join(wrap(text, 64))
