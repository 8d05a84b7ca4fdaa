"""A recording that holds format 1 is converted once, and is never harmed on the way."""

import json
import math
import os
import re
import shutil
import sqlite3
import subprocess
import sys
import time
from contextlib import closing
from pathlib import Path

import pytest
from msgspec.structs import replace

from accmon.errors import Failure
from accmon.recording import database, migration
from accmon.recording.location import copies_folder
from accmon.recording.opening import open_recording
from accmon.recording.recorder import Recorder
from tests.machine import REPOSITORY, can_unshare
from tests.recording.test_record import is_whole, snapshots_in
from tests.recording.test_record_harm import append, held, pending
from tests.releases import source_of
from tests.snapshots import FIXTURES, START, eventful, fold, write_lines

FORMAT_1 = "fcc648f"
# With any release's own recorder. Its clock stands at the last snapshot, for its --keep.
WRITER = """
import sys, time
from accmon.model import wire
from accmon.recording.recorder import Recorder
path, lines, keep, stage = sys.argv[1:]
snapshots = [wire.decode(line) for line in open(lines, "rb")]
time.time = lambda: snapshots[-1].timestamp
if stage == "killed":
    Recorder._seal_leftovers = Recorder._take_over = lambda _: sys.exit()
recorder = Recorder(path, float(keep))
for count, each in enumerate(snapshots, 1):
    recorder.add(each)
    if count % 20 == 0:
        recorder.flush()
        recorder.tend()
recorder.close()
"""


def write_with(commit, path, snapshots, keep=1e10, stage="whole"):
    lines = write_lines(path.with_name("lines"), snapshots)
    command = sys.executable, "-c", WRITER, path, lines, str(keep), stage
    subprocess.run(command, cwd=source_of(commit), check=True)
    lines.unlink()
    return path


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / ".cache"))


@pytest.fixture
def old(tmp_path):
    """It has 66 chunks, of three hosts."""
    return Path(shutil.copy(FIXTURES / "format-1.db", tmp_path))


@pytest.fixture
def short(tmp_path):
    return Path(shutil.copy(FIXTURES / "format-1-findings.db", tmp_path))


@pytest.fixture
def other(tmp_path):
    """Another short one."""
    return Path(shutil.copy(FIXTURES / "format-1-faults.db", tmp_path))


def is_unchanged(path):
    return path.read_bytes() == (FIXTURES / path.name).read_bytes()


def read(path, progress=None, warn=pytest.fail):
    """The jobs, and how many chunks were converted to find them."""
    told = []
    with closing(open_recording(str(path), warn, progress or told.append, True)) as recording:
        return summaries(recording.accounts("node", -math.inf, math.inf)), len(told)


def summaries(accounts):
    return {id: each.summary() for id, each in accounts.jobs.items()}


def in_stream(name, snapshots):
    return [replace(each, stream=name) for each in snapshots]


def test_it_is_converted_once_and_reading_never_changes_it(old):
    jobs, converted = read(old)
    # Now even a caller that cannot wait opens it.
    open_recording(str(old), pytest.fail, pytest.fail).close()
    assert jobs["steady"]["device_seconds_held"] == jobs["steady"]["watched_seconds"] > 3600
    assert converted > 60
    assert read(old) == (jobs, 0)
    assert is_unchanged(old)
    (copy,) = Path(copies_folder()).iterdir()
    assert copy.stat().st_mode & 0o777 == 0o600

    mode = old.stat().st_mode
    Recorder(str(old), None, pytest.fail, pytest.fail).close()
    assert (old.read_bytes()[63], old.stat().st_mode, copy.exists()) == (2, mode, False)
    assert read(old) == (jobs, 0)
    assert is_whole(old)


def test_an_interrupted_conversion_goes_on_from_there(old):
    def interrupt(text):
        if re.search(r" 5.%", text):
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        Recorder(str(old), None, pytest.fail, interrupt)
    assert is_unchanged(old)
    jobs, converted = read(old)
    shutil.rmtree(copies_folder())
    expected, whole = read(old)
    assert (jobs, whole / 2 <= converted <= whole / 2 + 10) == (expected, True)


def test_a_caller_that_cannot_wait_is_told_what_converts_it(old, short):
    with pytest.raises(Failure, match="older accmon; `accmon record` converts it"):
        open_recording(str(old), pytest.fail, print)
    with closing(open_recording(str(short), pytest.fail, print)) as recording:
        assert "node" in recording.hosts()


@pytest.mark.parametrize("upgrader", ["6210ce2", "fd0348a"])
def test_a_file_that_was_upgraded_in_place_has_the_hours_of_both_parts(tmp_path, upgrader):
    first, second = list(eventful(400)), in_stream("again", eventful(404))[400:]
    path = write_with(upgrader, write_with(FORMAT_1, tmp_path / "a.db", first), second)
    assert path.read_bytes()[63] == 2
    expected = summaries(fold(first + second))
    assert expected["steady"]["device_seconds_held"] == 399 + 3
    assert read(path)[0] == expected
    Recorder(str(path), None).close()
    assert (read(path), snapshots_in(path)) == ((expected, 0), first + second)


def test_so_has_one_whose_upgrade_was_killed_before_it_had_a_chunk(tmp_path):
    written = list(eventful(45))
    path = write_with(FORMAT_1, tmp_path / "a.db", written)
    write_with("6210ce2", path, written, stage="killed")
    assert (path.read_bytes()[63], snapshots_in(path)) == (2, written)


def test_a_job_that_has_outlived_its_chunks_of_format_1_is_no_damage(tmp_path):
    written = list(eventful(490))
    path = write_with(FORMAT_1, tmp_path / "a.db", written[:130])
    write_with("fd0348a", path, written[130:480])
    write_with("fd0348a", path, written[480:], keep=300)
    with closing(open_recording(str(path), pytest.fail, pytest.fail)) as recording:
        assert (
            recording.state_at("node", START + 400)[0].accounts.jobs["steady"].first_seen == START
        )


def test_the_copy_follows_an_old_recorder_that_appends_and_deletes(tmp_path):
    written = list(eventful(490))
    path = write_with(FORMAT_1, tmp_path / "a.db", written[:300])
    assert read(path)[1] == 5
    write_with(FORMAT_1, path, written[300:], keep=320)
    assert (read(path)[1], snapshots_in(path)) == (3, written[120:])


def test_another_file_under_the_same_name_is_converted_anew(other, short):
    expected = read(short)
    read(other)
    assert read(Path(shutil.copy(short, other))) == expected


def test_a_reader_of_the_old_file_delays_the_upgrade_and_costs_nothing(short):
    before, later = snapshots_in(short), list(eventful(40, "later"))
    with closing(sqlite3.connect(short, isolation_level=None)) as reader:
        with held(short):
            recorder = Recorder(str(short), None)
            append(recorder, later[:20])
            recorder.tend()
            assert (is_unchanged(short), snapshots_in(short, "later")) == (True, later[:20])
        with closing(recorder):
            append(recorder, later[20:])
        assert database.version_of(reader) == 2
    assert not pending(short).exists()
    assert (snapshots_in(short, "node"), snapshots_in(short, "later")) == (before, later)


KILLED_IN_THE_UPGRADE = """
import os, sqlite3, sys
from accmon.recording import database, recorder

class Connection(sqlite3.Connection):
    def backup(self, target, **_):
        target.execute("PRAGMA cache_size = 1")
        super().backup(target, pages=15, progress=lambda *_: os._exit(9))

connect = sqlite3.connect
sqlite3.connect = lambda *words, **options: connect(*words, **options, factory=Connection)
recorder.Recorder(sys.argv[1], None)
"""


def test_a_kill_while_the_copy_takes_its_place_leaves_the_original(short):
    command = sys.executable, "-c", KILLED_IN_THE_UPGRADE, short
    assert subprocess.run(command, cwd=REPOSITORY).returncode == 9
    assert not is_unchanged(short)
    jobs, converted = read(short)
    assert (is_unchanged(short), converted) == (True, 0)
    Recorder(str(short), None).close()
    assert read(short) == (jobs, 0)


@pytest.mark.skipif(not can_unshare("-U"), reason="needs a user namespace")
@pytest.mark.parametrize("has_cache", [True, False])
def test_it_is_read_from_a_folder_that_cannot_be_written(machine, has_cache):
    path = machine.write("/archive/a.db", (FIXTURES / "format-1-findings.db").read_bytes())
    machine.env["XDG_CACHE_HOME"] = str((machine.root if has_cache else path.parent) / "cache")
    path.chmod(0o444)
    path.parent.chmod(0o555)
    # There even root is held to a file's mode.
    done = machine.accmon("report", "--json", path, before=["unshare", "-U"])
    assert json.loads(done.stdout)["jobs"][0]["device_seconds_held"] == 2980
    assert ("converted anew each time" not in done.stderr) == has_cache
    assert os.listdir(path.parent) == ["a.db"]


def test_reports_at_the_same_time_agree(machine, old):
    reports = [machine.start("report", "--json", old) for _ in range(3)]
    outputs = {each.communicate()[0] for each in reports}
    assert ([each.returncode for each in reports], len(outputs)) == ([0, 0, 0], 1)


def test_a_copy_that_has_long_been_unused_is_deleted(other, short):
    read(short)
    (unused,), mine = Path(copies_folder()).iterdir(), Path(copies_folder(), "mine.db")
    mine.touch()
    for each in unused, mine:
        os.utime(each, (time.time() - 31 * 86400,) * 2)
    migration._delete_unused_copies.cache_clear()
    read(other)
    assert (unused.exists(), mine.exists()) == (False, True)
