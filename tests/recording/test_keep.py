"""`record --keep`: the file remembers it, and no step of the clock deletes anything."""

import shutil
import sqlite3
import time
from contextlib import closing

import pytest

from accmon.recording.chunks import chunk_block
from accmon.recording.recorder import Recorder
from tests.machine import line_with
from tests.recording.test_record import snapshots_in
from tests.snapshots import FIXTURES, START, StillClocks, gpu, snapshot, write_recording

HOUR, DAY, YEAR = 3600, 86400, 365 * 86400


def hours(first, count):
    return [snapshot(first + n * HOUR, [gpu()], interval_seconds=HOUR) for n in range(count)]


def times(snapshots):
    return [each.timestamp for each in snapshots]


@pytest.fixture
def run(tmp_path):
    """Records with the clock at the first snapshot. Gives the times that the file then holds."""
    path = tmp_path / "a.db"

    def run(snapshots, keep=None):
        clocks = StillClocks(snapshots[0].timestamp - START)
        with closing(Recorder(str(path), keep, clocks=clocks)) as recorder:
            for each in snapshots:
                recorder.add(each)
                recorder.flush()
                recorder.tend()
        # A recorder deletes as it starts, and then only every ten minutes.
        clocks.seconds = snapshots[-1].timestamp - START
        Recorder(str(path), keep, clocks=clocks).close()
        with closing(sqlite3.connect(path)) as db:
            rows = db.execute("SELECT id, snapshots FROM chunks ORDER BY id")
            return [each for row in rows for each in chunk_block(*row).times]

    return run


def test_a_plain_record_goes_by_the_files_keep(machine):
    old = hours(time.time() - START - 60 * DAY, 3)
    path = write_recording(machine.directory / "a.db", old, keep=YEAR)
    recorder = machine.start("record", "--demo", path)
    assert "keeping 365d" in line_with("recording to", recorder)
    recorder.terminate()
    assert recorder.wait() == 0
    assert snapshots_in(path, "node") == old


def test_a_new_file_keeps_30_days(tmp_path):
    for _ in range(2):
        with closing(Recorder(str(tmp_path / "a.db"), None)) as recorder:
            assert recorder.keep == 30 * DAY


def test_the_remembered_keep_deletes_what_has_had_that_much_recording_after_it(run):
    first, second = hours(0, 8), hours(3 * DAY, 8)
    assert run(first, keep=10 * HOUR) == times(first)
    # Seven hours of the second, and three of the first.
    assert run(second) == times(first[4:] + second)


@pytest.mark.parametrize("keep", [None, DAY])
@pytest.mark.parametrize("step", [YEAR, -YEAR])
def test_starts_with_a_wrong_clock_delete_nothing(run, step, keep):
    written = run(hours(0, 3), keep=DAY)
    for first in step, step + 4 * HOUR, 10 * HOUR:
        written += times(hours(first, 3))
        assert run(hours(first, 3), keep) == written


@pytest.mark.parametrize("step", [YEAR, -YEAR])
def test_a_step_while_recording_deletes_nothing_that_is_not_due(run, step):
    written = hours(0, 20) + hours(step, 3) + hours(23 * HOUR, 3)
    assert set(run(written, keep=10 * HOUR)) >= set(times(written[-13:]))


def test_a_recorder_that_runs_on_deletes_as_it_goes(tmp_path):
    path, clocks, written = tmp_path / "a.db", StillClocks(), hours(0, 12)
    with closing(Recorder(str(path), 4 * HOUR, clocks=clocks)) as recorder:
        for each in written:
            clocks.seconds = each.timestamp - START
            recorder.add(each)
            recorder.tend()
    assert snapshots_in(path) == written[6:]


def test_a_longer_keep_is_remembered_too(run):
    run(hours(0, 3), keep=4 * HOUR)
    run(hours(3 * HOUR, 1), keep=DAY)
    assert run(hours(4 * HOUR, 12)) == times(hours(0, 16))


def test_a_first_keep_with_the_clock_a_year_ahead_goes_by_the_files_last_date(run):
    run(hours(0, 8), keep=YEAR)
    assert run(hours(YEAR, 1), keep=3 * HOUR) == times(hours(4 * HOUR, 4) + hours(YEAR, 1))


@pytest.mark.parametrize("name", ["format-1-findings.db", "format-2.db"])
def test_an_earlier_releases_file_loses_nothing_until_its_owner_says_so(machine, name):
    path = shutil.copy(FIXTURES / name, machine.directory)
    old = snapshots_in(path)
    assert old[0].jobs[0].id == "train"
    write_recording(path, hours(40 * DAY, 31 * 24), keep=None)
    recorder = machine.start("record", "--demo", path)
    assert "deleting nothing until you give --keep" in line_with("recording to", recorder)
    recorder.terminate()
    assert recorder.wait() == 0
    assert snapshots_in(path, "node")[: len(old)] == old
    Recorder(str(path), 30 * DAY).close()
    assert "train" not in [job["id"] for job in machine.json("report", path, status=None)["jobs"]]


def test_a_damaged_keep_deletes_nothing(run, tmp_path):
    run(hours(0, 3), keep=4 * HOUR)
    with closing(sqlite3.connect(tmp_path / "a.db", isolation_level=None)) as db:
        db.execute("UPDATE settings SET value = x'00'")
    assert run(hours(3 * HOUR, 9)) == times(hours(0, 12))
