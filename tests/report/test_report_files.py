"""Several files as one report."""

import json
import random
import shutil
import tracemalloc
from contextlib import closing

import pytest
from msgspec.structs import replace

from accmon.accounts.host_accounts import HostAccounts
from accmon.cli.main import main
from accmon.model.filters import Filters
from accmon.model.snapshot import Host
from accmon.model.times import instant
from accmon.recording.opening import open_recording
from tests.recording.test_record import snapshots_in
from tests.snapshots import START, eventful, gpu, process, snapshot, write_lines, write_recording


def throttled_only_at_first(each):
    """A watcher that starts during throttling gives an event, which an older one would not."""
    if each.timestamp < START + 40:
        return each
    return replace(each, devices=tuple(replace(d, throttle_reasons=()) for d in each.devices))


WHOLE = list(map(throttled_only_at_first, eventful(700, step=5)))


def between(first, last):
    return [each for each in WHOLE if first <= each.timestamp - START <= last]


def unreachable(first, last):
    down = Host("node", "unreachable")
    return [replace(snapshot(n, []), host=down) for n in range(first, last, 5)]


@pytest.fixture
def report(capsys):
    def run(*words):
        assert main(["report", "--json", *map(str, words)]) == 0
        return json.loads(capsys.readouterr().out)

    return run


@pytest.mark.parametrize(
    ("one", "other"),
    [
        (WHOLE, WHOLE),
        (between(0, 400), between(200, 700)),
        (between(0, 300), between(300, 700)),
        (between(100, 200), WHOLE),
        (between(0, 495), between(560, 700)),
        (between(0, 100) + between(300, 700), between(50, 350)),
        (between(0, 520) + between(650, 700), between(560, 660)),
    ],
    ids=["same", "overlap", "touch", "inside", "apart", "gap filled", "gap partly filled"],
)
def test_files_that_overlap_give_the_report_of_their_union(tmp_path, report, one, other):
    expected = report(write_lines(tmp_path / "whole", WHOLE))
    paths = write_recording(tmp_path / "a.db", one), write_lines(tmp_path / "b.jsonl", other)
    assert report(*paths) == expected
    assert report(*reversed(paths)) == expected


def test_a_host_that_was_out_of_reach_is_taken_from_its_own_file(tmp_path, report):
    remote = unreachable(-20, 100) + between(100, 200) + unreachable(205, 720)
    own = write_lines(tmp_path / "own", WHOLE)
    found, expected = report(write_lines(tmp_path / "remote", remote), own), report(own)
    assert (found["jobs"], found["devices"]) == (expected["jobs"], expected["devices"])


def test_a_file_given_twice_counts_once_in_any_stretch(tmp_path, report):
    path = write_recording(tmp_path / "a.db", WHOLE)
    copy = shutil.copy(path, tmp_path / "copy.db")
    bounds = "--since", instant(START + 92), "--until", instant(START + 612)
    assert report(path, *bounds, path, copy) == report(path, *bounds)


def test_two_watchers_out_of_step_count_once(tmp_path, report):
    def watcher(name, seconds):
        ticks = (snapshot(n, [gpu(0, 50)], [process("train", 50)], stream=name) for n in seconds)
        return write_lines(tmp_path / name, ticks)

    found = report(watcher("a", range(0, 61, 2)), watcher("b", range(31, 102, 2)))
    assert [job["watched_seconds"] for job in found["jobs"]] == [101]
    assert [each["energy_joules"] for each in found["devices"]] == [100 * 101]
    assert found["events"] == []


def test_hosts_add_up_and_so_do_machines_that_share_a_name(tmp_path, report):
    def machine(name, host, index):
        rows = [process("train", 50, device=index)]
        ticks = (snapshot(n, [gpu(index, 50)], rows, host=host) for n in range(11))
        return write_lines(tmp_path / name, ticks)

    paths = machine("a", "one", 0), machine("b", "two", 0), machine("c", "two", 1)
    found = report(*paths)
    assert [each["host"] for each in found["devices"]] == ["one", "two", "two"]
    assert [(each["jobs"], each["energy_joules"]) for each in found["users"]] == [(3, 3000)]
    assert [each["host"] for each in report(*paths, "--host", "one")["jobs"]] == ["one"]


def test_a_file_narrowed_to_one_device_gives_way_to_a_whole_one(tmp_path, report):
    narrow = write_lines(tmp_path / "narrow", (snapshot(n, [gpu(0)]) for n in range(31)))
    wide = write_lines(tmp_path / "wide", (snapshot(n, [gpu(0), gpu(1)]) for n in range(10, 21)))
    watched = [each["watched_seconds"] for each in report(narrow, wide)["devices"]]
    assert watched == [30, 10]


def test_a_file_that_is_no_recording_is_refused_by_name(tmp_path, capsys):
    good, notes = write_lines(tmp_path / "good", WHOLE[:3]), tmp_path / "notes.txt"
    notes.write_text("GPU 3 is loud\n")
    assert main(["report", str(good), str(notes)]) == 1
    printed = capsys.readouterr()
    assert printed.out == ""
    assert f"{notes} is neither an accmon recording" in printed.err


def watcher(name, seconds, indices=(0,), host="node", jobs=None, id="GPU-{}"):
    """`record --device` on four GPUs at half load. `jobs` has each job's GPUs."""
    jobs = jobs or {f"job{n}": [n] for n in range(4)}
    devices = [replace(gpu(n, 50), id=id.format(n)) for n in range(4)]
    rows = [
        replace(process(job, 50, user="ml01"), device=id.format(n))
        for job, places in jobs.items()
        for n in places
    ]
    accounts, only = HostAccounts(), Filters(tuple(map(str, indices)))
    ticks = (snapshot(n, devices, rows, host=host, stream=name) for n in seconds)
    return [only.apply(accounts.add(each)) for each in ticks]


def held(found):
    (user,) = found["users"]
    assert sum(job["device_seconds_held"] for job in found["jobs"]) == user["device_seconds_held"]
    assert sum(each["watched_seconds"] for each in found["devices"]) == user["device_seconds_held"]
    return user["device_seconds_held"]


def test_files_of_different_devices_both_count_though_a_third_has_one_of_each(tmp_path, report):
    a = write_recording(tmp_path / "a", watcher("a", range(99), (0, 1)))
    b = write_recording(tmp_path / "b", watcher("b", range(99), (2, 3)))
    c = write_recording(tmp_path / "c", watcher("c", range(86400, 86499), (1, 2)))
    assert (held(report(a, b)), held(report(c))) == (392, 196)
    assert held(report(a, b, c)) == held(report(c, b, a)) == 392 + 196
    assert [each["kind"] for each in report(a, b, c)["events"]] == ["gap"]


@pytest.mark.parametrize("others", [(2, 3), (1, 2, 3)])
def test_a_job_on_the_devices_of_two_files_is_one_job(tmp_path, report, others):
    def file(name, indices):
        ticks = watcher(name, range(150), indices, jobs={"ddp": range(4)})
        with_pid = (replace(each, jobs=(replace(each.jobs[0], pid=7),)) for each in ticks)
        return write_recording(tmp_path / name, with_pid)

    paths, expected = (file("a", (0, 1)), file("b", others)), report(file("all", range(4)))
    found = report(*paths)
    assert held(found) == 4 * 149
    for key in "jobs", "devices", "users":
        assert found[key] == expected[key]
    assert main(["report", *map(str, paths), "--html", str(tmp_path / "page")]) == 0
    assert (tmp_path / "page").read_text().count('class="timeline"') == 4


@pytest.mark.parametrize("seed", range(25))
def test_each_second_of_each_device_counts_once(tmp_path, report, seed):
    chance, seen, paths, lines = random.Random(seed), set(), [], []
    jobs = chance.choice([None, {"ddp": range(4)}, {"a": [0], "b": [1, 2], "c": [3]}])
    for n in range(chance.randint(2, 5)):
        indices, ticks = chance.sample(range(4), chance.randint(1, 4)), []
        for start in chance.randrange(8), chance.randrange(20, 28):
            seconds = range(start, start + chance.randint(2, 9))
            ticks += watcher(f"{n}/{start}", seconds, indices, jobs=jobs)
            seen |= {(index, second) for index in indices for second in seconds[1:]}
        paths.append(write_lines(tmp_path / str(n), ticks))
        lines += ticks
    chance.shuffle(lines)
    for found in report(*paths), report(write_lines(tmp_path / "mixed", lines)):
        assert held(found) == len(seen)
        assert found["users"][0]["energy_joules"] == 100 * len(seen)


UUID = "GPU-5eed0000-0000-4000-8000-00000000000{}"


@pytest.mark.parametrize(
    ("id", "names", "start", "hosts"),
    [
        (UUID, ["gpu01.lab.example", "gpu01"], 0, ["gpu01"]),
        (UUID, ["10.0.0.7", "gpu01"], 0, ["gpu01"]),
        ("TPU-0000:00:0{}.0", ["vm.c.internal", "vm"], 0, ["vm"]),
        ("TPU-0000:00:0{}.0", ["vm1", "vm2"], 0, ["vm1", "vm2"]),
        ("TPU-0000:00:0{}.0", ["vm.east", "vm.west"], 0, ["vm.east", "vm.west"]),
        (UUID, ["moved-from", "moved-to"], 500, ["moved-from", "moved-to"]),
    ],
)
def test_one_device_under_two_host_names(tmp_path, report, id, names, start, hosts):
    one = watcher("a", range(100), host=names[0], id=id)
    other = watcher("b", range(start, start + 100), host=names[1], id=id)
    apart = write_recording(tmp_path / "a", one), write_recording(tmp_path / "b", other)
    for found in report(*apart), report(write_recording(tmp_path / "both", one + other)):
        assert ([each["host"] for each in found["devices"]], held(found)) == (
            hosts,
            99 * len(hosts),
        )


def sharer(tmp_path, host, jobs, user="root", hidden=True):
    """A watcher of one GPU, which sees only these jobs, by their ids and commands."""
    device = replace(gpu(0, 60, hidden_processes=hidden), id=UUID.format(0))
    rows = [
        replace(process(id, 30, user=user, command=command), device=device.id)
        for id, command in jobs.items()
    ]
    ticks = (snapshot(n, [device], rows, host=host, stream=host) for n in range(100))
    return write_lines(tmp_path / host, ticks)


@pytest.mark.parametrize(("user", "hours"), [("root", [99]), ("ml01", [99, 99])])
def test_two_pods_on_one_gpu_each_keep_their_job(tmp_path, report, user, hours):
    found = report(sharer(tmp_path, "p1", {"a": "x"}), sharer(tmp_path, "p2", {"b": "y"}, user))
    assert [job["device_seconds_held"] for job in found["jobs"]] == [99, 99]
    assert [each["watched_seconds"] for each in found["devices"]] == [99]
    assert [each["device_seconds_held"] for each in found["users"]] == hours


@pytest.mark.parametrize("outside", [{"container": "first"}, {"container": "x", "other": "y"}])
def test_a_job_that_was_also_recorded_inside_its_container_counts_once(tmp_path, report, outside):
    host, inside = sharer(tmp_path, "h", outside, hidden=False), sharer(tmp_path, "c", {"in": "x"})
    assert [job["id"] for job in report(host, inside)["jobs"]] == list(outside)


@pytest.mark.parametrize("other", ["a", "b"], ids=["one watcher", "two"])
def test_lines_that_were_joined_with_cat_count_once_and_replay_in_order(tmp_path, report, other):
    path = write_lines(tmp_path / "a", watcher("a", range(79)) + watcher(other, range(21, 100)))
    found = report(path)
    assert (held(found), found["events"]) == (99, [])
    assert [each.timestamp - START for each in snapshots_in(path)] == list(range(100))


def test_two_watchers_that_append_to_one_file_count_once(tmp_path, report):
    pairs = zip(watcher("a", range(100)), watcher("b", [n + 0.4 for n in range(100)]), strict=True)
    lines = [each for pair in pairs for each in pair]
    assert held(report(write_lines(tmp_path / "a", lines[:-1]))) == 99
    assert held(report(write_lines(tmp_path / "a", lines))) == 99.4


def test_files_outside_the_time_asked_for_are_no_further_hosts(tmp_path, capsys):
    paths = [str(write_lines(tmp_path / str(n), watcher("a", (n, n + 1)))) for n in (0, 100, 200)]
    assert main(["report", *paths, "--since", instant(START + 150)]) == 0
    assert capsys.readouterr().out.startswith("accmon report  node ")


def test_importing_lines_takes_no_more_memory_for_more_hosts(tmp_path):
    def peak(hosts):
        ticks = (snapshot(n, [gpu()], host=f"h{host}") for n in range(30) for host in range(hosts))
        path = write_lines(tmp_path / "a", ticks)
        tracemalloc.start()
        with closing(open_recording(str(path), pytest.fail, lambda _: None)):
            most = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return most

    peak(1)
    assert peak(30) < 1.5 * peak(3)


def test_more_files_than_the_soft_limit_on_descriptors(machine):
    first = write_recording(machine.directory / "a.db", watcher("a", range(3)))
    copies = [shutil.copy(first, machine.directory / f"{n}.db") for n in range(40)]
    assert held(machine.json("report", *copies, before=["prlimit", "--nofile=30:500"])) == 2
