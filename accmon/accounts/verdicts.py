"""A job's verdict in plain words."""

from typing import Literal

from accmon.accounts.job import JobAccount
from accmon.model import units

Tone = Literal["good", "plain", "warn"]

# Some tasks install packages for a quarter of an hour before they touch the GPU.
_MAY_OPEN_UNTIL = 20 * 60
_MAY_IDLE_UNTIL = 2 * 60
HOLDING_SECONDS = 3 * 60


def in_words(account: JobAccount, current: bool, device: str = "GPU") -> tuple[str, Tone]:
    words, tone = _verdict(account, current, device)
    job = account.job
    if job.state == "finished" and job.exit_status is not None:
        return f"{words}, exit {job.exit_status}", "warn" if job.exit_status else tone
    if current and job.state == "suspended":
        return f"suspended, {words}" if account.ticks else "suspended", "plain"
    return words, tone


def _verdict(account: JobAccount, current: bool, device: str) -> tuple[str, Tone]:
    verdict, lived = account.verdict, account.duration_seconds
    if current and account.holding_seconds >= HOLDING_SECONDS:
        return f"holds memory, idle {units.duration(account.holding_seconds)}", "warn"
    if verdict == "used":
        working = current and account.job.state == "running" and not account.holding_seconds
        return f"{'uses' if working else 'used'} the {device}", "good"
    if verdict == "idle":
        young = current and lived < _MAY_IDLE_UNTIL
        return ("opened it, no work yet" if young else "opened it, no work seen"), "plain"
    if verdict == "never_opened":
        if current and lived < _MAY_OPEN_UNTIL:
            return f"not yet on the {device}", "plain"
        whole = account.watched_seconds >= 0.9 * lived - 2
        return f"never opened the {device}" if whole else f"not seen on the {device}", "warn"
    return "cannot tell", "plain"


def why_unknown(account: JobAccount) -> str | None:
    if account.verdict != "unknown":
        return None
    if account.opened:
        return "the driver gives no figure for it, and the device's own is absent or not its alone"
    if not account.ticks:
        return "it was not watched while it ran"
    return "not every device's process list could be read, or trusted to be whole"
