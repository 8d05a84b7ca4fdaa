"""The fold from snapshots to each job's account, and the history behind the graphs."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from accmon.accounts.events import EventFinder
from accmon.accounts.history import History
from accmon.accounts.host_accounts import HostAccounts
from accmon.accounts.totals import totals_by
from accmon.accounts.verdicts import in_words
from accmon.model.device import Xid
from accmon.model.times import instant
from accmon.model.wire import decode, encode
from tests.snapshots import GIB, START, eventful, fold, gpu, process, snapshot, task


def test_an_account_adds_up():
    loads = [0, 0, 0, 40, 80, 0]
    ticks = (
        snapshot(
            second,
            [gpu(0, load, throttle_reasons=("power limit",) * (load == 80))],
            [process("a", load, device_memory_bytes=second * GIB)],
        )
        for second, load in enumerate(loads)
    )
    summary = fold(ticks).jobs["a"].summary()
    expected = {
        "verdict": "used",
        "duration_seconds": 105,
        "watched_seconds": 5,
        "first_use_seconds": 103,
        "utilization_mean_percent": 24,
        "utilization_peak_percent": 80,
        "active_percent": 39.99,
        "device_memory_peak_bytes": 5 * GIB,
        "energy_joules": 500,
        "energy_estimated": False,
        "throttled_seconds": 1,
    }
    assert {key: summary[key] for key in expected} == expected


def test_a_neighbours_load_and_energy_are_not_credited():
    jobs = fold(
        snapshot(s, [gpu(0, 90)], [process("a", 0), process("b", 90)]) for s in range(3)
    ).jobs
    assert (jobs["a"].verdict, jobs["a"].mean_percent, jobs["a"].joules) == ("idle", 0, 0)
    assert (jobs["b"].verdict, jobs["b"].joules, jobs["b"].joules_estimated) == ("used", 200, True)


@pytest.mark.parametrize(
    ("device", "others", "verdict", "mean"),
    [
        (gpu(0, 60), [], "used", 60),
        (gpu(0, 0), [], "idle", 0),
        (gpu(0, 60), [process("b")], "unknown", None),
        (gpu(0, 60, hidden_processes=True), [], "unknown", None),
        (gpu(0, None), [], "unknown", None),
        (gpu(0, 0, utilization_mean_percent=10, utilization_peak_percent=90), [], "used", 10),
    ],
)
def test_without_its_own_figure_a_job_gets_the_devices_only_if_alone(device, others, verdict, mean):
    account = fold(snapshot(s, [device], [process("a"), *others]) for s in range(3)).jobs["a"]
    assert (account.verdict, account.mean_percent) == (verdict, mean and pytest.approx(mean))


def test_the_tail_of_a_neighbour_that_just_left_is_not_credited():
    ticks = [
        snapshot(0, [gpu(0, 90)], [process("a"), process("b")]),
        snapshot(1, [gpu(0, 70)], [process("a")]),
    ]
    assert fold(ticks).jobs["a"].verdict == "unknown"


def test_samples_from_before_a_process_began_are_not_its_own():
    device = gpu(0, 0, utilization_mean_percent=50, utilization_peak_percent=100)
    young = process("a", started=instant(START - 1))
    assert fold([snapshot(0, [device], [young])]).jobs["a"].verdict == "idle"


@pytest.mark.parametrize(
    ("devices", "verdict"),
    [
        ([gpu(0, 0)], "never_opened"),
        ([gpu(0, None, state="asleep")], "never_opened"),
        ([gpu(), gpu(1, hidden_processes=True)], "unknown"),
        ([gpu(0, None, state="lost")], "unknown"),
        ([], "unknown"),
    ],
)
def test_never_opened_needs_every_process_list(devices, verdict):
    ticks = [snapshot(0, [gpu()], tasks=[task("t")]), snapshot(1, devices, tasks=[task("t")])]
    assert fold(ticks).jobs["t"].verdict == verdict


@pytest.mark.parametrize(
    ("loads", "listed", "kind", "verdict"),
    [
        ([0, 90], [], "boinc", "unknown"),
        ([90, 90], [], "boinc", "unknown"),
        ([0, 90], [process("other", 90)], "process", "never_opened"),
        ([0, 90], [process("xorg", 0, type="G")], "process", "unknown"),
        ([0, 5], [process("xorg", 0, type="G")], "process", "never_opened"),
        ([0, 90], [process("xorg", 0, type="G")], "boinc", "unknown"),
        ([90, 90], [process("other", 20)], "process", "unknown"),
        ([20, 90], [process("other", 20)], "process", "never_opened"),
        ([90, 90], [process("unmeasured")], "process", "never_opened"),
    ],
)
def test_work_that_no_listed_process_explains_may_be_the_jobs(loads, listed, kind, verdict):
    tasks = [replace(task("t"), kind=kind)]
    ticks = (snapshot(s, [gpu(0, load)], listed, tasks) for s, load in enumerate(loads))
    assert fold(ticks).jobs["t"].verdict == verdict


@pytest.mark.parametrize(
    ("told", "verdict", "reason"),
    [
        ({"pid": None, "detail": "its process cannot be identified"}, "unknown", "unreported"),
        ({"missing": {"verdict": "work_of_others"}, "detail": "why"}, "unknown", "work_of_others"),
        ({"detail": "a remark"}, "never_opened", None),
        ({"pid": None}, "never_opened", None),
    ],
)
def test_a_job_in_doubt_gets_no_verdict_also_from_a_snapshot_of_0_2(told, verdict, reason):
    sent = snapshot(0, [gpu()], tasks=[task("t", **told)])
    (job,) = HostAccounts().add(decode(encode(sent))).jobs
    assert (job.verdict, job.missing.get("verdict")) == (verdict, reason)


def test_time_on_a_device_that_cannot_be_read_is_not_watched():
    lost = gpu(0, None, state="lost", hidden_processes=True, power_watts=None)
    ticks = [snapshot(s, [gpu(0, 50)], [process("a", 50)]) for s in range(3)]
    ticks += [snapshot(s, [lost], [process("a")]) for s in range(3, 9)]
    accounts = fold(ticks)
    job, device = accounts.jobs["a"], accounts.devices["GPU-0"]
    assert (job.watched_seconds, device.watched_seconds, job.mean_percent) == (2, 2, 50)
    assert (accounts.is_current(job), job.joules_estimated) == (True, False)


def test_a_task_keeps_its_account_across_suspension_and_a_new_pid():
    ticks = [
        *(
            snapshot(s, [gpu()], [process("t", 50, pid=1)], [task("t", user="boinc")])
            for s in range(3)
        ),
        *(snapshot(s, [gpu()], [], [task("t", state="suspended", pid=None)]) for s in range(3, 9)),
        *(snapshot(s, [gpu()], [process("t", 20, pid=2)], [task("t")]) for s in range(9, 10)),
    ]
    account = fold(ticks).jobs["t"]
    assert (account.watched_seconds, account.pids, account.job.user) == (3, (1, 2), "boinc")
    assert account.mean_percent == pytest.approx(40, abs=0.01)


@pytest.mark.parametrize(
    ("later", "stream"), [(3600, ""), (-3600, ""), (2, "another collector")], ids=str
)
def test_a_gap_is_not_watched_and_uses_no_energy(later, stream):
    rows = [process("a", 50)]
    ticks = [snapshot(s, [gpu()], rows) for s in (0, 1)]
    ticks += [snapshot(later + s, [gpu()], rows, stream=stream) for s in (0, 1)]
    accounts, finder = fold(ticks), EventFinder()
    assert (accounts.jobs["a"].watched_seconds, accounts.devices["GPU-0"].joules) == (2, 200)
    assert [event.kind for each in ticks for event in finder.add(each)] == ["gap"]


@pytest.mark.parametrize(
    ("counts", "joules"),
    [([1000, 1250, 5, 305], 250 + 100 + 300), ([1000, 1000, 1200], 200), ([0, 0, 0], 200)],
    ids=["reset", "slower than the ticks", "dead"],
)
def test_energy_comes_from_the_counter_where_that_works(counts, joules):
    accounts = fold(snapshot(s, [gpu(energy_joules=count)]) for s, count in enumerate(counts))
    assert accounts.devices["GPU-0"].joules == joules


def held_and_busy(each):
    return each.device_seconds_held, each.device_seconds_busy


def test_device_seconds_add_up_over_devices_and_heat_is_the_peak():
    rows = [process("a", 50, device=n) for n in range(4)]
    accounts = fold(
        snapshot(s, [gpu(n, 50, temperature_celsius=70 + n - s) for n in range(5)], rows)
        for s in range(0, 11, 2)
    )
    summary = accounts.jobs["a"].summary()
    assert (summary["device_seconds_held"], summary["device_seconds_busy"]) == (40, 20)
    assert (summary["temperature_peak_celsius"], accounts.devices["GPU-4"].peak_celsius) == (73, 74)


@pytest.mark.parametrize(
    ("shares", "second_user", "job", "user"),
    [
        ((20, 30), "ann", (10, 2), (10, 5)),
        ((20, 30), "bob", (10, 2), (10, 2)),
        ((70, 70), "ann", (10, 7), (10, 10)),
        ((None, None), "ann", (10, None), (10, 5)),
        ((None, None), "bob", (10, None), (10, None)),
    ],
)
def test_a_users_two_jobs_on_one_gpu_hold_it_once(shares, second_user, job, user):
    rows = [process("a", shares[0], user="ann"), process("b", shares[1], user=second_user)]
    jobs = fold(snapshot(s, [gpu(0, 50)], rows) for s in range(11)).jobs
    ann = next(each for each in totals_by("user", jobs.values()) if each.name == "ann")
    assert held_and_busy(jobs["a"]) == pytest.approx(job)
    assert held_and_busy(ann) == pytest.approx(user)
    assert held_and_busy(totals_by("user", [jobs["a"]])[0]) == pytest.approx(job)


def test_a_device_that_was_given_is_held_while_the_job_runs():
    given = {"assigned_devices": ("GPU-0", "GPU-1")}
    tasks = [task("a", **given), task("b", **given), task("c", state="suspended", **given)]
    devices = [gpu(0, 50), gpu(1), gpu(2)]
    jobs = fold(snapshot(s, devices, [process("a", 50)], tasks) for s in range(11)).jobs
    assert [held_and_busy(jobs[id]) for id in "ab"] == [(20, 5), (20, 0)]
    assert jobs["c"].device_seconds_held == 0
    assert held_and_busy(totals_by("project", jobs.values())[0]) == (20, 5)


def test_verdicts_in_words():
    def words(seconds, rows=(), tasks=()):
        ticks = (snapshot(s, [gpu()], rows, tasks) for s in range(0, seconds, 5))
        return in_words(next(iter(fold(ticks).jobs.values())), current=True)

    assert words(10, tasks=[task("t", elapsed_seconds=600)]) == ("not yet on the GPU", "plain")
    assert words(10, tasks=[task("t", elapsed_seconds=7200)]) == ("not seen on the GPU", "warn")
    assert words(1300, tasks=[task("t")]) == ("never opened the GPU", "warn")
    assert words(10, [process("a", 0)]) == ("opened it, no work yet", "plain")
    assert words(305, [process("a", 0)]) == ("holds memory, idle 5m", "warn")
    assert words(305, [process("a", 0, type="G")]) == ("opened it, no work seen", "plain")


def test_a_short_pause_does_not_change_the_words_and_an_end_does():
    def words(pause, current=True):
        ticks = (snapshot(s, [gpu()], [process("a", 0 if s else 50)]) for s in range(pause + 1))
        return in_words(fold(ticks).jobs["a"], current)[0]

    assert (words(5), words(60)) == ("uses the GPU", "has used the GPU")
    assert (words(5, False), words(5, None)) == ("used the GPU, ended", "used the GPU, no news")


@settings(max_examples=15)
@given(st.lists(st.integers(1, 127), max_size=4, unique=True))
def test_the_accounts_of_consecutive_stretches_merge_into_the_whole(cuts):
    merged, edges = HostAccounts(), [0, *sorted(cuts), len(TICKS)]
    for start, end in zip(edges, edges[1:], strict=False):  # noqa: RUF007
        part = HostAccounts(TICKS[start - 1] if start else None)
        for each in TICKS[start:end]:
            part.add(each)
        merged.merge(part)
    for id, account in WHOLE.jobs.items():
        assert merged.jobs[id].summary() == account.summary()
        assert merged.jobs[id].holding_seconds == account.holding_seconds


TICKS = list(eventful(700, step=5))
WHOLE = fold(TICKS)


def test_events_are_reported_once():
    xid = Xid(instant(START + 1), 79, "GPU has fallen off the bus")
    slowed = gpu(throttle_reasons=("power limit",))
    devices = [
        slowed,
        gpu(),
        slowed,
        gpu(xids=(xid,)),
        gpu(xids=(xid,), state="lost"),
        gpu(xids=(xid,)),
    ]
    finder = EventFinder()
    texts = [
        event.text for s, each in enumerate(devices) for event in finder.add(snapshot(s, [each]))
    ]
    assert texts == [
        "GPU 0: slowed by its power limit",
        "GPU 0: Xid 79, GPU has fallen off the bus",
        "GPU 0: lost",
        "GPU 0: back",
    ]


@pytest.mark.parametrize("window", [600, 3600, 6 * 3600, 24 * 3600])
def test_a_one_second_spike_stays_visible_in_every_window(window):
    history, key = History(), ("utilization", "a")
    for second in range(window):
        history.add(START + second, 1, [(key, 100 if second == window // 2 else 0)])
    cells = history.columns(key, START + window - 1, window, 40).peaks
    assert set(cells[1:]) == {1, 101}
    assert cells.index(101) in (19, 20)


def test_history_has_gaps_where_nothing_is_known_and_none_between_slow_ticks():
    history, key = History(), ("utilization", "a")
    for second, seconds, value in [(0, 0, 7), (3, 3, 0.2), (4, 1, None), (5, 1, 0), (8, 0, 250)]:
        history.add(START + second, seconds, [(key, value)])
    assert list(history.columns(key, START + 8, 10, 10).means) == [0, 8, 2, 2, 2, 0, 1, 0, 0, 101]
