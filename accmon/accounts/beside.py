"""Joins the accounts that two watchers kept of one machine, over the same time."""

from collections import defaultdict
from collections.abc import Set

from msgspec.structs import replace

from accmon.accounts.device_time import Seconds
from accmon.accounts.host_accounts import HostAccounts
from accmon.accounts.job import JobAccount, added, larger


def _places(account: JobAccount, accounts: HostAccounts) -> set[str]:
    """The job's devices, of those that this watcher saw."""
    return {*account.devices, *(account.job.assigned_devices or ())} & accounts.devices.keys()


def straddlers(other: HostAccounts, new: Set[str]) -> set[str]:
    """The jobs that were on some of the `new` devices, and on others too."""
    places = {id: _places(account, other) for id, account in other.jobs.items()}
    return {id for id, each in places.items() if each & new and each - new}


def lacking(known: HostAccounts, other: HostAccounts, new: Set[str]) -> HostAccounts:
    """The `new` devices of `other`, their jobs, and the jobs that `known` could not see."""
    on_device: defaultdict[str, list[JobAccount]] = defaultdict(list)
    for account in known.jobs.values():
        for id in _places(account, known):
            on_device[id].append(account)
    found = other.only(new, ())
    for id, account in other.jobs.items():
        places = _places(account, other)
        if places and places <= new:
            found.jobs[id] = account
        elif id not in known.jobs:
            beside = [j for each in places for j in on_device[each] if _overlap(j, account) > 0]
            if not any(_may_be_same(each, account) for each in beside):
                found.jobs[id] = _less_users_time(account, beside)
    return found


def _overlap(one: JobAccount, other: JobAccount) -> float:
    return min(one.last_seen, other.last_seen) - max(one.first_seen, other.first_seen)


def _may_be_same(known: JobAccount, other: JobAccount) -> bool:
    """A job has another id inside its container. One that had its device alone is the same too."""
    is_like = known.command == other.command or None in (known.command, other.command)
    return is_like or not known.joules_estimated


def _less_users_time(account: JobAccount, beside: list[JobAccount]) -> JobAccount:
    """A user's two jobs on one device hold it once, though neither watcher saw both."""
    overlaps = [_overlap(each, account) for each in beside if each.job.user == account.job.user]
    if not overlaps:
        return account
    time = account.device_time
    alone = max(1 - sum(overlaps) / (account.last_seen - account.first_seen), 0)
    user = Seconds(time.user.held * alone, time.user.busy, time.user.unmeasured * alone)
    return replace(account, device_time=replace(time, user=user))


def add_beside(total: HostAccounts, more: HostAccounts) -> None:
    """`more` has none of the devices of `total`. A job that is in both was on those of both."""
    total.until = max(total.until, more.until)
    total.devices |= more.devices
    for id, account in more.jobs.items():
        total.jobs[id] = _on_both(total.jobs[id], account) if id in total.jobs else account


def _on_both(one: JobAccount, other: JobAccount) -> JobAccount:
    """Device-seconds and energy add up, as they do over time. The job's own seconds do not."""
    both = replace(one)
    both.merge(other)
    both.first_seen = min(one.first_seen, other.first_seen)
    both.last_seen = max(one.last_seen, other.last_seen)
    both.watched_seconds = max(one.watched_seconds, other.watched_seconds)
    both.measured_seconds = max(one.measured_seconds, other.measured_seconds)
    both.active_seconds = max(one.active_seconds, other.active_seconds)
    both.holding_seconds = min(one.holding_seconds, other.holding_seconds)
    both.throttled_seconds = larger(one.throttled_seconds, other.throttled_seconds)
    memory = added(one.peak_memory_bytes, other.peak_memory_bytes)
    both.peak_memory_bytes = None if memory is None else int(memory)
    # Its load is the mean over its devices.
    counts = [(len(each.on_devices or ()) or 1, each) for each in (one, other)]
    weight = sum(count * each.measured_seconds for count, each in counts)
    total = sum(count * each.percent_seconds for count, each in counts)
    both.percent_seconds = weight and total * both.measured_seconds / weight
    return both
