"""Which events a stream of snapshots holds."""

import json

import pytest
from msgspec.structs import replace

from accmon.accounts.events import EventFinder
from accmon.accounts.host_accounts import HostAccounts
from accmon.accounts.hosts import HostState
from accmon.cli.main import main
from accmon.model.device import SLOWDOWNS
from accmon.model.events import KINDS
from accmon.model.snapshot import FINDING_KINDS, Backend, Job, status_snapshot
from accmon.model.times import instant
from tests import traces
from tests.snapshots import GIB, START, gpu, process, snapshot, task, write_recording

JOBS = ("job_started", "job_ended")


def found(snapshots, kinds=KINDS, **more):
    accounts, finder = HostAccounts(), EventFinder(kinds=frozenset(kinds), **more)
    events = [event for each in snapshots for event in finder.add(accounts.add(each), accounts)]
    return [event for event in events if event.kind in kinds]


def told(snapshots, kinds=JOBS, **more):
    return [
        (round(each.time - START), each.kind, each.job.id if each.job else each.device)
        for each in found(snapshots, kinds, **more)
    ]


def tick(second, *rows, **more):
    load = sum(row.utilization_percent or 0 for row in rows)
    return snapshot(second, [gpu(0, load, memory_used_bytes=GIB * len(rows))], rows, **more)


def unread(second, *rows, **more):
    device = gpu(0, None, state="unresponsive", hidden_processes=True)
    return snapshot(second, [device], rows, **more)


def unreachable(second, state="unreachable"):
    return replace(status_snapshot("node", state, "no route", 1), time=instant(START + second))


OLD, NEW = process("old", 50), process("new", 30, started=instant(START + 1))


def test_a_job_starts_and_ends_on_the_tick_that_shows_it_unless_it_was_there_first():
    ticks = [tick(0, OLD), tick(1, OLD), tick(2, OLD, NEW), tick(3, NEW), tick(4), tick(5)]
    assert told(ticks) == [
        (2, "job_started", "new"),
        (3, "job_ended", "old"),
        (4, "job_ended", "new"),
    ]
    assert found(ticks, JOBS)[1].text == (
        "old (old-user, GPU 0) ended after 1m 42s, used the GPU, mean 50%, peak memory 1.0 GiB"
    )


def test_an_older_process_starts_as_a_job_only_if_it_was_seen_not_to_be_on_the_device():
    assert told([tick(0), tick(1, OLD)]) == [(1, "job_started", "old")]
    assert told([unread(0), tick(1, OLD)]) == []
    assert told([unreachable(0), tick(1, OLD)]) == []


def test_a_batch_job_that_is_found_late_or_renamed_does_not_start():
    given = Job("slurm:7", "slurm", "7", started=instant(START - 60), assigned_devices=("GPU-0",))
    assert told([tick(0), tick(1, tasks=[given])]) == []
    claimed = replace(NEW, job="claimed")
    ticks = [tick(0), tick(2, NEW), tick(3, claimed, tasks=[task("claimed")]), tick(4)]
    assert told(ticks) == [(2, "job_started", "new"), (4, "job_ended", "claimed")]


def test_no_job_ends_because_nobody_could_look():
    ticks = [tick(0, OLD), unreachable(1), unread(2, stream="b"), unread(3, stream="b")]
    assert told([*ticks, tick(4, OLD, stream="b")]) == []
    assert told([*ticks, tick(4, stream="b")]) == [(4, "job_ended", "old")]
    # Within one stream, the collector lists a job until it has seen its processes end.
    assert told([tick(0, OLD), unread(1, OLD), unread(2)]) == [(2, "job_ended", "old")]


def test_a_boinc_task_ends_once_with_its_status_and_not_when_suspended_or_unheard_of():
    running = task("t", started=instant(START + 1))
    finished = replace(running, state="finished", exit_status=195)
    ticks = [
        tick(0, tasks=[replace(finished, id="earlier")]),
        tick(1, tasks=[running, replace(finished, id="earlier")]),
        tick(2, tasks=[replace(running, state="suspended")]),
        tick(3, job_sources=(Backend("boinc", "failed"),)),
        tick(4, tasks=[running]),
        tick(5, tasks=[finished]),
        tick(6, tasks=[finished]),
        tick(7),
    ]
    assert told(ticks) == [(1, "job_started", "t"), (5, "job_ended", "t")]
    assert "exit 195" in found(ticks, JOBS)[1].text


def test_a_job_that_is_first_seen_finished_starts_before_it_ends():
    brief = task("t", started=instant(START + 0.5), state="finished", exit_status=0)
    assert [kind for _, kind, _ in told([tick(0), tick(1, tasks=[brief])])] == list(JOBS)


def occupied(seconds, is_taken):
    return [tick(second, *[OLD] * is_taken(second)) for second in range(seconds)]


@pytest.mark.parametrize(
    ("is_taken", "times"),
    [
        (lambda t: t < 10, [15]),
        (lambda t: False, []),
        (lambda t: t % 10 < 6, []),
        (lambda t: t < 200 and t % 30 < 15, [20, 225]),
    ],
    ids=["once", "from the start", "brief pauses", "a sweep"],
)
def test_a_device_comes_free_without_flapping(is_taken, times):
    assert [at for at, *_ in told(occupied(290, is_taken), ["device_free"])] == times


def test_a_free_device_is_told_at_the_start_on_request_and_never_after_mere_ignorance():
    empty = occupied(20, lambda t: False)
    assert told(empty, ["device_free"], with_already_free=True) == [(5, "device_free", "GPU-0")]
    assert told([*empty[:3], unread(3), *empty[4:]], ["device_free"]) == []
    # The time between two streams was not watched, and so is no time of being free.
    later = [tick(second, stream="b") for second in range(60, 70)]
    assert told([tick(0, OLD), tick(1), *later], ["device_free"]) == [(65, "device_free", "GPU-0")]


@pytest.mark.parametrize(
    ("celsius", "times"),
    [
        (lambda t: 84 + t // 10 % 2, [10]),
        (lambda t: 84, []),
        (lambda t: None, []),
        (lambda t: 90 if t % 200 < 100 else 50, [0]),
        (lambda t: 82 if 100 < t < 800 else 86, [0]),
        (lambda t: 60 if 100 < t < 800 else 86, [0, 800]),
    ],
    ids=["wavers", "warm", "unknown", "brief rests", "never cools", "cools"],
)
@pytest.mark.parametrize("interval", [5, 10])
def test_heat_is_told_once_until_the_device_has_cooled(celsius, times, interval):
    ticks = [
        snapshot(t, [gpu(temperature_celsius=celsius(t))], interval_seconds=interval)
        for t in range(0, 1000, interval)
    ]
    assert [at for at, *_ in told(ticks, ["hot"])] == times


def test_heat_is_told_once_at_an_interval_of_an_hour():
    hot = [gpu(temperature_celsius=90)]
    assert len(found(snapshot(3600 * n, hot, interval_seconds=3600) for n in range(4))) == 1


def test_a_finding_that_clears_and_returns_is_told_once():
    events = found(traces.troubled(), FINDING_KINDS)
    assert [each.kind for each in events] == ["starved", "idle", "throttled"]
    assert {each.job.id for each in events} == {"train"}
    assert "(train-user, pid 500, GPU 0-1) is flagged idle: Holds 40.0 GiB" in events[1].text


def test_a_host_that_stays_out_of_reach_is_told_once():
    ticks = [tick(0), unreachable(1), unreachable(2, "starting"), unreachable(3), tick(9)]
    assert told(ticks, KINDS) == [(1, "state", None), (9, "gap", None)]


def test_of_all_slowdowns_only_heat_and_brakes_are_news():
    events = found([snapshot(0, [gpu(throttle_reasons=tuple(sorted(SLOWDOWNS)))])])
    assert [each.text.partition("its ")[2] for each in events if not each.is_routine] == [
        *("hardware slowdown", "hardware thermal slowdown", "power brake", "thermal limit")
    ]


def test_the_view_lists_faults_but_no_job_or_power_cap_and_reports_keep_theirs(tmp_path, capsys):
    def at(second):
        reasons = ("power limit",) if second < 1500 else ("power limit", "power brake")
        rows = [process(f"job{second}", 90, pid=second + 1)]
        device = gpu(0, 90, throttle_reasons=reasons * (second % 500 == 0))
        return snapshot(second, [device], rows, interval_seconds=50)

    ticks, host_state = [at(second) for second in range(0, 1600, 50)], HostState("node")
    for each in ticks:
        host_state.add(each)
    assert [each.text for each in host_state.events] == ["GPU 0: slowed by its power brake"]
    path = str(write_recording(tmp_path / "a.db", ticks))
    assert main(["report", path, "--json"]) == 0
    events = json.loads(capsys.readouterr().out)["events"]
    assert [(each["kind"], each["job"]) for each in events] == [("throttle", None)] * 5
