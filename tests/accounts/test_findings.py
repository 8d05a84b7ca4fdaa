"""The rules of the findings, over synthetic traces."""

from random import Random

import pytest
from msgspec import json
from msgspec.structs import replace

from accmon.accounts.findings.rules import RULES
from accmon.accounts.host_accounts import HostAccounts
from accmon.model.filters import Filters
from accmon.model.snapshot import FINDING_KINDS
from accmon.model.times import epoch
from tests import traces
from tests.snapshots import GIB, START, fold, gpu, process, snapshot, task
from tests.traces import (
    ONSET,
    RESTING,
    SATURATED,
    SPINNING,
    WORKING,
    Rank,
    after_onset,
    first_found,
    trace,
)


def standing(snapshots):
    accounts = HostAccounts()
    *_, last = map(accounts.add, snapshots)
    return {finding.kind: finding for finding in last.jobs[0].findings}


def steady(devices, rows, tasks=()):
    return [snapshot(s, devices, rows, tasks, interval_seconds=60) for s in range(0, 901, 60)]


def changed(snapshots, device=(), row=()):
    for each in snapshots:
        devices = tuple(replace(d, **dict(device)) for d in each.devices)
        rows = tuple(replace(p, **dict(row)) for p in each.processes)
        yield replace(each, devices=devices, processes=rows)


@pytest.mark.parametrize("family", traces.FAMILIES)
def test_a_sick_job_is_found_in_time_and_a_healthy_one_is_not_accused(family):
    # A glance every ten seconds seldom falls on a short burst.
    cases = (0, 10, family is traces.trickles), (1, 30, True), (2, 120, True)
    assert [traces.outcome(family, *case) for case in cases] == ["right"] * 3


@pytest.mark.parametrize(
    ("kind", "rank_at", "devices", "words"),
    [
        ("idle", lambda t, n: RESTING, "01", "Holds 40.0 GiB on GPU 0-1"),
        ("imbalance", lambda t, n: Rank(30) if n else WORKING, "1", "30% on GPU 1, and at 92%"),
        ("starved", traces.bursts(20, 0.25), "01", "75% of the time. What it waits for was not"),
        ("starved", traces.bursts(20, 0.25, loader=SATURATED), "01", "Try more loader workers"),
        ("stalled", lambda t, n: SPINNING, "01", "likely a hung collective"),
        ("memory_growth", lambda t, n: Rank(gib=19 + n * t / 150 + 1 - 4 * n), "1", "full in 30m"),
        ("throttled", lambda t, n: Rank(92, 20, False, 700, ("power brake",)), "01", "700 MHz in"),
        ("orphaned", lambda t, n: Rank(parents=("1 systemd",)), "01", "pid 600 601"),
    ],
)
def test_a_finding_says_where_since_when_and_how_much(kind, rank_at, devices, words):
    found = standing(trace(after_onset(rank_at), ranks=2))
    assert list(found) == [kind]
    assert found[kind].devices == tuple(f"GPU-{n}" for n in devices)
    assert abs(epoch(found[kind].since) - START - ONSET) <= 180
    assert words in found[kind].summary


@pytest.mark.parametrize("family", traces.SICK[:1] + traces.SICK[2:])
def test_a_finding_clears_and_stays_in_the_account(family):
    sick = family(Random(0))
    accounts = fold(trace(lambda t, n: sick(t, n) if t < 1500 else WORKING, 60, 2100))
    account = accounts.jobs["train"]
    assert accounts.standing_findings(account) == ()
    assert [each.kind for each in account.summary()["findings"]] == [family.__name__]


NO_LOAD = dict.fromkeys(f"utilization_{n}percent" for n in ("", "mean_", "peak_"))


@pytest.mark.parametrize(
    ("family", "device", "row"),
    [
        *((family, NO_LOAD, {}) for family in traces.SICK[:5]),
        (traces.idle, {"memory_used_bytes": None}, {"device_memory_bytes": None}),
        (traces.starved, {"hidden_processes": True}, {}),
        (traces.stalled, {"power_watts": None}, {}),
        (traces.stalled, {"memory_bandwidth_percent": None}, {}),
        (traces.memory_growth, {"hidden_processes": True}, {"device_memory_bytes": None}),
        (traces.throttled, {"sm_clock_hertz": None}, {}),
        (traces.throttled, {"throttle_reasons": None}, {}),
        (traces.orphaned, {}, {"parents": ()}),
    ],
)
def test_an_unknown_reading_supports_no_finding(family, device, row):
    snapshots = list(trace(family(Random(0)), 60))
    assert family.__name__ in first_found(snapshots)
    assert family.__name__ not in first_found(changed(snapshots, device, row))


@pytest.mark.parametrize(
    ("load", "rows", "is_idle"),
    [
        (90, [process("a", 0), process("b", 90)], True),
        (90, [process("a"), process("b")], False),
        (0, [process("a"), process("b")], True),
        (0, [process("a", 0, type="G", device_memory_bytes=4 * GIB)], False),
        (0, [process("a", 0, type="C+G")], False),
        (0, [process("a", 0, device_memory_bytes=30 << 20)], False),
    ],
)
def test_idle_is_about_the_job_and_spares_a_desktop(load, rows, is_idle):
    assert ("idle" in standing(steady([gpu(0, load)], rows))) == is_idle


@pytest.mark.parametrize(
    ("other", "given", "unused"),
    [
        (gpu(1), ("GPU-0", "GPU-1"), ("GPU-1",)),
        (gpu(1, 50, hidden_processes=True), ("GPU-0", "GPU-1"), None),
        (gpu(1), ("GPU-1",), None),
    ],
)
def test_a_device_that_was_given_and_never_opened_is_unused(other, given, unused):
    tasks = [task("a", assigned_devices=given)]
    found = standing(steady([gpu(0, 90), other], [process("a", 90)], tasks))
    assert {kind: each.devices for kind, each in found.items()} == (
        {"unused_device": unused} if unused else {}
    )


@pytest.mark.parametrize(("resting_gib", "found"), [(30, ["starved"]), (12, [])])
@pytest.mark.parametrize(("period", "working"), [(120, 70), (200, 90)])
def test_a_job_that_frees_its_memory_while_it_waits_is_not_starved(
    period, working, resting_gib, found
):
    def rank_at(t, n):
        return Rank(90, 30) if t % period < working else Rank(0, resting_gib)

    assert list(first_found(trace(rank_at, 15, ranks=2))) == found


def test_a_starved_job_that_once_held_more_is_still_found():
    def rank_at(t, n):
        return traces.bursts(20, 0.25, gib=35 if t % 600 < 30 else 12)(t, n)

    assert list(first_found(trace(rank_at, 10, ranks=1))) == ["starved"]


@pytest.mark.parametrize(
    ("traffic", "found"),
    [
        ({}, ["stalled"]),
        ({"pcie_rx_bytes_per_second": None}, ["stalled"]),
        ({"pcie_rx_bytes_per_second": 15 * 10**9}, []),
        ({"pcie_tx_bytes_per_second": 7 * 10**9}, []),
    ],
)
def test_a_job_that_copies_to_or_from_the_host_is_not_hung(traffic, found):
    spinning = trace(lambda t, n: SPINNING, 60, 900, ranks=2)
    assert list(first_found(changed(spinning, traffic))) == found


@pytest.mark.parametrize(
    ("neighbours_share", "advice"),
    [(0, "how the data or the layers are split"), (58, "Other work takes 58% of GPU 1")],
)
def test_a_rank_that_shares_its_gpu_is_told_so(neighbours_share, advice):
    rows = [process("a", 85, 0, 1), process("a", 42, 1, 2), process("b", neighbours_share, 1)]
    found = standing(steady([gpu(0, 85), gpu(1, 42 + neighbours_share)], rows))
    assert advice in found["imbalance"].summary


SPAWNED = "python -c from multiprocessing.spawn import spawn_main; spawn_main(9)"


@pytest.mark.parametrize(
    ("kind", "leader", "parents", "command", "is_orphan"),
    [
        ("process", 5, ("1 systemd",), "python a.py", True),
        ("process", 5, ("8 VLLM::EngineCor", "1 systemd"), "VLLM::Worker_TP0", True),
        ("process", 9, ("1 systemd",), SPAWNED, True),
        ("process", 9, ("1 systemd",), "python nohup.py", False),
        ("process", 1, ("1 python",), SPAWNED, False),
        ("process", 5, ("4 accmon", "1 systemd"), "python daemon.py", False),
        ("container", 5, ("1 systemd",), "python a.py", False),
    ],
)
def test_an_orphan_is_told_from_a_service(kind, leader, parents, command, is_orphan):
    rows = [process("a", 90, pid=9, parents=parents, command=command)]
    jobs = [replace(task("a", pid=leader), kind=kind)]
    assert ("orphaned" in standing(steady([gpu(0, 90)], rows, jobs))) == is_orphan


@pytest.mark.parametrize(
    ("job", "peak", "found"),
    [
        ({"kind": "slurm"}, 90, ["starved"]),
        ({"kind": "process"}, 20, ["starved"]),
        ({"kind": "process"}, 90, []),
        ({"kind": "slurm", "server": "vllm"}, 90, []),
    ],
)
def test_a_trickle_of_work_is_found_unless_it_may_be_a_servers(job, peak, found):
    device = gpu(0, 0, utilization_mean_percent=1, utilization_peak_percent=peak)
    findings = standing(steady([device], [process("a")], [replace(task("a"), **job)]))
    assert list(findings) == found
    assert all("on GPU 0 for only 1% of the time" in each.summary for each in findings.values())


def test_a_server_that_rests_between_requests_is_not_starved():
    bursts = list(trace(traces.bursts(20, 0.25), 30, 900, ranks=1))
    served = [replace(each, jobs=(replace(each.jobs[0], server="vllm"),)) for each in bursts]
    assert (list(first_found(bursts)), first_found(served)) == (["starved"], {})


@pytest.mark.parametrize(("megahertz", "found"), [(210, ["throttled"]), (1500, [])])
def test_a_clock_is_judged_by_itself_under_a_power_limit(megahertz, found):
    clocks = {"sm_clock_hertz": megahertz * 10**6, "sm_clock_max_hertz": 3105 * 10**6}
    device = gpu(0, 100, throttle_reasons=("power limit",), **clocks)
    findings = standing(steady([device], [process("a", 100)]))
    assert list(findings) == found
    assert all("210 MHz in place of 3105 MHz" in each.summary for each in findings.values())


@pytest.mark.parametrize(
    ("minutes", "words"),
    [(22, "Held 20.0 GiB on GPU 0 (300 MiB now)"), (2, "Holds 300 MiB on GPU 0,")],
)
def test_an_idle_job_is_quoted_with_what_it_held_for_longest(minutes, words):
    def rank_at(t, n):
        return Rank(0, 20 if t <= 60 * minutes else 300 / 1024)

    assert words in standing(trace(rank_at, 20, 24 * 60, ranks=1))["idle"].summary


def test_a_hang_that_a_runtime_reports_is_found_at_once():
    hung = steady([gpu(0, 0, runtime_state="hung")], [process("a", 0)])
    assert list(standing(hung[:3])) == list(standing(hung)) == ["stalled"]


def test_a_hang_from_before_the_watching_takes_several_devices():
    assert list(first_found(trace(lambda t, n: SPINNING, 60, 900, ranks=2))) == ["stalled"]
    assert first_found(trace(lambda t, n: SPINNING, 60, 900, ranks=1)) == {}


@pytest.mark.parametrize(("gap", "found"), [(120, ["idle"]), (600, [])])
def test_evidence_outlasts_only_a_short_gap(gap, found):
    snapshots = list(trace(lambda t, n: RESTING, 30, 900 + gap, ranks=1))
    assert list(standing(snapshots[:15] + snapshots[15 + gap // 30 :])) == found


def test_a_filter_changes_no_finding():
    whole, narrowed = HostAccounts(), HostAccounts()
    for each in trace(traces.imbalance(Random(0)), 60):
        judged = whole.add(each)
        again = narrowed.add(Filters(devices=("2",)).apply(judged))
        assert again.jobs[0].findings == judged.jobs[0].findings
    assert narrowed.jobs["train"].findings == whole.jobs["train"].findings != ()


def test_what_is_kept_does_not_grow():
    def kept(length):
        rank_at = traces.bursts(2000, 0.4)
        accounts = fold(trace(rank_at, 60, length, ranks=1, has_means=False))
        return len(json.encode([accounts.windows, accounts.jobs["train"].findings]))

    assert kept(24_000) < 1.1 * kept(6000)


def test_each_kind_has_a_rule_which_comes_after_those_that_it_gives_way_to():
    kinds = list(RULES)
    assert sorted(kinds) == sorted(FINDING_KINDS)
    assert all(set(RULES[kind].unless) <= set(kinds[:n]) for n, kind in enumerate(kinds))
