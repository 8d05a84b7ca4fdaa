"""Several files as one report."""

import json
import shutil

import pytest
from msgspec.structs import replace

from accmon.cli.main import main
from accmon.model.snapshot import Host
from accmon.model.times import instant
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


def test_two_watchers_out_of_step_count_once_to_within_an_interval(tmp_path, report):
    def watcher(name, seconds):
        ticks = (snapshot(n, [gpu(0, 50)], [process("train", 50)], stream=name) for n in seconds)
        return write_lines(tmp_path / name, ticks)

    found = report(watcher("a", range(0, 61, 2)), watcher("b", range(31, 102, 2)))
    assert [job["watched_seconds"] for job in found["jobs"]] == [pytest.approx(101, abs=2)]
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
    assert watched == [pytest.approx(30, abs=1), 10]


def test_a_file_that_is_no_recording_is_refused_by_name(tmp_path, capsys):
    good, notes = write_lines(tmp_path / "good", WHOLE[:3]), tmp_path / "notes.txt"
    notes.write_text("GPU 3 is loud\n")
    assert main(["report", str(good), str(notes)]) == 1
    printed = capsys.readouterr()
    assert printed.out == ""
    assert f"{notes} is neither an accmon recording" in printed.err
