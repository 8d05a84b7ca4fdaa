"""`run --share`, and the gap between two trials of a sweep that does not queue."""

import os

import pytest
from msgspec.structs import replace

from accmon import system
from accmon.model.snapshot import Process
from accmon.model.times import instant
from accmon.run import gaps
from accmon.run.plan import DeviceRequest
from accmon.run.pool import Pool
from accmon.system.claims import ClaimOwner, Share
from tests.run.test_free import card, refusal
from tests.run.test_queue import Run
from tests.run.test_run import after
from tests.snapshots import snapshot
from tests.standins.nvml import GIB, bus, uuid

SHARE = 1, "--memory", "15G", "--share"
OURS, NOBODYS = os.getpid(), 1 << 30


def row(pid, gibibytes, index=0, job="job"):
    started = instant(0) if pid != NOBODYS else None
    size = gibibytes * GIB
    return Process(pid, uuid(index), "C", started=started, device_memory_bytes=size, job=job)


def pool_of(devices, rows=(), shares=(), at=0, **request):
    whole = replace(snapshot(at, list(devices)), processes=tuple(rows))
    return Pool(whole, DeviceRequest(count=1, **request), {}, shares=shares)


def share_of(pid, index=0, untraced=0):
    stat = system.stat(pid)
    owner = ClaimOwner(pid, stat.start_ticks if stat else 1, 0)
    return Share(bus(index), owner, 15 * GIB, untraced * GIB)


def test_two_fit_on_a_card_the_third_waits_and_a_whole_claim_is_not_starved(machine):
    machine.gpus(1)
    first, second = Run(machine, *SHARE, "--wait"), Run(machine, *SHARE, "--wait")
    assert first.starts().gpus == second.starts().gpus == "0"
    whole = Run(machine, 1, "--wait").waits()
    third = Run(machine, *SHARE, "--wait").waits()
    assert "15.0 GiB of 1 shared GPU" in third.reason
    first.finish()
    # There is room for the third by now, but the whole claim came first.
    assert "2 requests came first" in refusal(machine, "run", "--gpus", *SHARE, "--", "true")
    assert not whole.has_output and not third.has_output
    second.finish()
    whole.starts().finish()
    assert third.starts().gpus == "0"


def test_every_share_of_a_gpu_is_a_job_and_counts(machine):
    machine.gpus(1)
    small = 1, "--memory", "9G", "--share"
    runs = [Run(machine, *small, "--wait") for _ in range(4)]
    pids = {each.starts().pid for each in runs}
    assert {job["pid"] for job in machine.snapshot()["jobs"]} == pids
    assert "only 3.4 GiB to spare" in refusal(machine, "run", "--gpus", *small, "--", "true")


def test_a_share_needs_its_size(machine):
    words = "run", "--gpus", 1, "--share", "--", "true"
    assert "needs --memory" in refusal(machine, *words, status=2)


@pytest.mark.parametrize(
    ("share", "rows", "spare"),
    [
        # It has yet to open the card, has taken part, and has taken more than it claimed.
        (share_of(OURS), [], 24),
        (share_of(OURS), [row(OURS, 10)], 24),
        (share_of(OURS), [row(OURS, 20)], 19),
        # A child's memory is the share's, and a stranger's is not.
        (share_of(os.getppid()), [row(OURS, 10)], 24),
        (share_of(OURS), [row(os.getppid(), 10)], 14),
        # Under hidepid, memory that came after the share is its own, and what was there is not.
        (share_of(NOBODYS), [row(NOBODYS, 10)], 24),
        (share_of(NOBODYS, untraced=10), [row(NOBODYS, 10)], 14),
    ],
)
def test_memory_is_counted_once_whether_it_is_claimed_or_in_use(share, rows, spare):
    used = sum(each.device_memory_bytes for each in rows)
    gpu = card(0, memory_used_bytes=used, memory_free_bytes=39 * GIB - used)
    pool = pool_of([gpu], rows, [share], memory=30 * GIB, share=True)
    assert pool.not_now == {uuid(0): f"only {spare}.0 GiB to spare"}


def test_shares_keep_together_where_the_compute_mode_allows():
    def chosen(**facts):
        shares = [share_of(OURS, 1)]
        pool = pool_of([card(0), card(1, **facts)], (), shares, memory=GIB, share=True)
        return pool.best([each for each in pool.eligible if each.id not in pool.not_now])[0].index

    assert (chosen(), chosen(compute_mode="exclusive process")) == (1, 0)


def look(watch, monkeypatch, at, working=(), claimed=()):
    cards = [card(each, availability="busy" if each in working else "free") for each in (0, 1)]
    pool = pool_of(cards, [row(OURS, 1, each) for each in working], at=at)
    monkeypatch.setattr(gaps.time, "time", lambda: pool.snapshot.timestamp)
    return sorted(watch.devices_in_gap(pool, list(map(uuid, claimed))))


def test_a_gpu_that_a_stranger_has_left_is_watched_for_a_while(monkeypatch):
    watch = gaps.Gaps()
    for at, working in ((0, [0]), (1, []), (3, []), (4, [0]), (5, []), (9, [])):
        assert look(watch, monkeypatch, at, working) == [uuid(0)]
    assert look(watch, monkeypatch, 10) == []


def test_a_run_that_arrives_in_a_gap_learns_of_it_from_the_samples():
    cards = [card(0, utilization_peak_percent=90), card(1, utilization_peak_percent=5)]
    watch = gaps.Gaps()
    found = [watch.devices_in_gap(pool_of(cards, at=at), ()) for at in (0, 4, 5)]
    assert found == [{uuid(0)}, {uuid(0)}, set()]


def test_the_next_run_of_a_loop_does_not_wait_for_the_last_ones_gpu(machine, driver, monkeypatch):
    machine.accmon("run", "--gpus", 1, "--device", 1, "true")
    monkeypatch.setenv("XDG_STATE_HOME", str(machine.directory / ".local" / "state"))
    monkeypatch.setattr(gaps, "_LONGEST_GAP_SECONDS", 600)
    cards = [card(each, utilization_peak_percent=90) for each in (0, 1)]
    assert gaps.Gaps().devices_in_gap(pool_of(cards), ()) == {uuid(0)}


def test_a_gpu_that_a_claim_has_left_is_not_though_its_process_is_listed_late(monkeypatch):
    watch = gaps.Gaps()
    for at, working, claimed in ((0, [0], [0]), (1, [0], []), (2, [], [])):
        assert look(watch, monkeypatch, at, working, claimed) == []


def test_only_the_first_waiter_watches_the_gpus_that_one_job_has_left(monkeypatch):
    watch = gaps.Gaps()
    assert len(look(watch, monkeypatch, 0, working=[0, 1])) == 2
    assert look(watch, monkeypatch, 9, claimed=[0]) == []


def test_a_waiter_lets_the_next_trial_have_the_gpu(machine):
    driver = machine.gpus(1)
    driver.run(0, (machine.sleeper(), GIB, 90))
    talkative = after("from accmon.run import chooser; chooser.RETELL_SECONDS = 0")
    waiter = Run(machine, 1, "--wait", before=talkative).waits()
    driver.run(0)
    while "was in use a moment ago" not in waiter.waits().reason:
        pass
    driver.run(0, (machine.sleeper(), GIB, 90))
    assert "busy" in waiter.waits().reason and not waiter.has_output
