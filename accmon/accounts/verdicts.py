"""A job's verdict in plain words."""

from collections.abc import Sequence
from typing import Literal

from accmon.accounts.job import JobAccount
from accmon.formatting import units
from accmon.model.outcome import outcome_of
from accmon.model.snapshot import Finding
from accmon.model.text import clean
from accmon.model.times import epoch

Tone = Literal["good", "plain", "warn", "bad"]

# Some tasks install packages for a quarter of an hour before they touch the GPU.
_MAY_OPEN_UNTIL = 20 * 60
_MAY_IDLE_UNTIL = 2 * 60
_HOLDING_SECONDS = 3 * 60
# A pause between two batches is not worth a change of words.
_STILL_USING_SECONDS = 30
# A healthy driver has given its first reading by then.
_TOO_QUICK_SECONDS = 2
# For kinds that do not read well as they are: in a job's verdict, and as a flag on a device.
_FINDING_WORDS = {
    "unused_device": ("leaves a device unused", "unused"),
    "stalled": ("likely stalled", "stalled?"),
    "memory_growth": ("memory grows", "memory grows"),
}


def in_words(account: JobAccount, current: bool | None, device: str = "GPU") -> tuple[str, Tone]:
    """`current` is None for a job that was running when its host was last heard from."""
    words, tone = _verdict(account, bool(current), device)
    job = account.job
    outcome = outcome_of(job)
    if outcome.kind == "succeeded":
        return f"{words}, {outcome.words}", tone
    if outcome.kind != "unknown":
        # After "failed", "cannot tell" would seem to be about the failure.
        words = outcome.words if account.verdict == "unknown" else f"{outcome.words}, {words}"
        return words, "bad" if outcome.is_failure else "plain"
    if not current:
        return f"{words}, {'no news' if current is None else 'ended'}", tone
    if job.state == "suspended":
        return f"suspended, {words}" if account.ticks else "suspended", "plain"
    return words, tone


def _verdict(account: JobAccount, current: bool, device: str) -> tuple[str, Tone]:
    verdict, lived = account.verdict, account.duration_seconds
    if current and account.holding_seconds >= _HOLDING_SECONDS:
        return f"holds memory, idle {units.duration(account.holding_seconds)}", "warn"
    if current and verdict == "used" and account.job.state == "running":
        working = account.last_seen - (account.last_used or 0) < _STILL_USING_SECONDS
        return f"{'uses' if working else 'has used'} the {device}", "good"
    if current and verdict == "idle" and lived < _MAY_IDLE_UNTIL:
        return "opened it, no work yet", "plain"
    if current and verdict == "never_opened" and lived < _MAY_OPEN_UNTIL:
        return f"not yet on the {device}", "plain"
    return in_retrospect(verdict, lived, account.watched_seconds, device)


def in_retrospect(verdict: str, lived: float, watched: float, device: str) -> tuple[str, Tone]:
    if verdict == "used":
        return f"used the {device}", "good"
    if verdict == "idle":
        return "opened it, no work seen", "plain"
    if verdict == "never_opened":
        whole = watched >= 0.9 * lived - 2
        return f"never opened the {device}" if whole else f"not seen on the {device}", "warn"
    return "cannot tell", "plain"


def findings_in_words(account: JobAccount, findings: Sequence[Finding]) -> str:
    """Takes the verdict's place while they stand."""
    words = []
    for each in findings:
        if each.kind == "idle":
            idle = max(account.holding_seconds, account.last_seen - epoch(each.since))
            words.append(f"holds memory, idle {units.duration(idle)}")
        else:
            words.append(_words_of(each)[0])
    return ", ".join(words)


def findings_in_brief(findings: Sequence[Finding]) -> str:
    return ", ".join(dict.fromkeys(_words_of(each)[1] for each in findings))


def _words_of(finding: Finding) -> tuple[str, str]:
    plain = clean(finding.kind).replace("_", " ")
    return _FINDING_WORDS.get(finding.kind) or (plain, plain)


def why_unknown(account: JobAccount) -> str | None:
    if account.verdict != "unknown":
        return None
    if account.opened:
        return "the driver does not say how much of the device's work is this job's"
    if "verdict" in account.job.missing:
        return account.job.detail
    if not account.ticks:
        has_ended = account.job.state == "finished"
        if has_ended and account.duration_seconds < _TOO_QUICK_SECONDS:
            return "it ended too quickly to measure"
        return "no reading came while it ran" if has_ended else "no reading has come yet"
    return "a device could not be read, or had memory or work that no listed process explains"
