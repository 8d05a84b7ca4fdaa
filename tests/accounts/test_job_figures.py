"""A job's figures of the moment, its wait in the queue, and the end of its findings."""

import pytest

from accmon.accounts.host_accounts import HostAccounts
from accmon.accounts.job import JobAccount
from accmon.accounts.verdicts import why_unknown
from accmon.model.filters import Filters
from accmon.model.snapshot import Job
from accmon.model.times import instant
from tests.snapshots import GIB, START, fold, gpu, process, snapshot, task


def figures(job):
    keys = "device_memory_bytes", "utilization_percent"
    return tuple(job.missing.get(key, getattr(job, key)) for key in keys)


def in_two_parts(snapshots, cut):
    first = fold(snapshots[:cut])
    later = HostAccounts(first.previous, first.windows)
    for each in snapshots[cut:]:
        later.add(each)
    first.merge(later)
    return first


@pytest.mark.parametrize(
    ("rows", "expected"),
    [
        ([process("a", 80, 0, 1), process("a", 40, 1, 2)], (2 * GIB, 60)),
        ([process("a", 30, 0, 1), process("a", 20, 0, 2), process("b", 30)], (2 * GIB, 50)),
        ([process("a", device_memory_bytes=None)], (GIB, 80)),
        ([process("a", device_memory_bytes=None), process("b")], ("unsupported", "unsupported")),
        ([process("a", 80, 1, 1), process("a", pid=2), process("b")], (2 * GIB, "unsupported")),
    ],
)
def test_a_job_has_its_own_memory_and_share_or_the_reason(rows, expected):
    job = HostAccounts().add(snapshot(0, [gpu(0, 80), gpu(1, 40)], rows)).jobs[0]
    assert figures(job) == expected


@pytest.mark.parametrize(("hidden", "expected"), [(False, 0), (True, "no_device")])
def test_a_job_uses_nothing_only_if_every_user_is_listed(hidden, expected):
    job = HostAccounts().add(snapshot(0, [gpu(hidden_processes=hidden)], [], [task("a")])).jobs[0]
    assert figures(job) == (expected, expected)


def test_a_filter_changes_no_figure_of_a_job():
    rows = [process("a", 80, 0, 1), process("a", 40, 1, 2)]
    judged = HostAccounts().add(snapshot(0, [gpu(0, 80), gpu(1, 40)], rows))
    (job,) = HostAccounts().add(Filters(devices=("1",)).apply(judged)).jobs
    assert figures(job) == (2 * GIB, 60)


@pytest.mark.parametrize("cut", [0, 3, 5])
def test_a_job_that_waits_holds_nothing_and_leaves_no_account(cut):
    queued = task("queued", state="waiting", assigned_devices=("GPU-0",))
    waits = [snapshot(second, [gpu()], [], [queued]) for second in range(5)]
    account = fold(waits).jobs["queued"]
    assert (account.verdict, account.device_seconds_held) == ("unknown", 0)

    both = waits + [snapshot(second, [gpu(0, 90)], [process("a", 90)]) for second in (5, 6)]
    assert list((in_two_parts(both, cut) if cut else fold(both)).jobs) == ["a"]


@pytest.mark.parametrize("cut", [0, 14, 16, 17])
@pytest.mark.parametrize(
    ("then", "until"),
    [([process("a", 90)], instant(START + 900)), ([], instant(START + 900)), (None, None)],
)
def test_a_finding_ends_when_it_clears_or_its_job_ends(then, until, cut):
    def at(second):
        rows = [process("a", 0)] if second <= 900 or then is None else then
        load = sum(row.utilization_percent for row in rows)
        return snapshot(second, [gpu(0, load)], rows, interval_seconds=60)

    snapshots = [at(second) for second in range(0, 1081, 60)]
    accounts = in_two_parts(snapshots, cut) if cut else fold(snapshots)
    assert [(each.kind, each.until) for each in accounts.jobs["a"].findings] == [("idle", until)]


@pytest.mark.parametrize(
    ("state", "seconds", "why"),
    [
        ("finished", 0.1, "it ended too quickly to measure"),
        ("finished", 60, "no reading came while it ran"),
        ("running", 0.1, "no reading has come yet"),
    ],
)
def test_a_job_with_no_reading_is_called_quick_only_if_it_was(state, seconds, why):
    account = JobAccount(Job("a", "process", "a", state=state), START, START + seconds)
    assert why_unknown(account) == why
