"""`accmon record`: nothing is lost, and nothing else is touched."""

import math
import random
import signal
import sqlite3
import subprocess
import sys
import time
from contextlib import closing

import pytest

from accmon.model.times import epoch, instant
from accmon.recording import chunks
from accmon.recording.opening import open_recording
from accmon.recording.recorder import Recorder
from tests.machine import ACCMON, REPOSITORY, can_unshare, descendants, is_gone, line_with
from tests.snapshots import START, StillClocks, eventful, gpu, process, snapshot, write_recording
from tests.standins.nvml import GIB, uuid
from tests.terminal import wait_for


def snapshots_in(path, host=None):
    with closing(open_recording(str(path), pytest.fail, print, may_take_long=True)) as recording:
        host, found = host or recording.hosts()[0], []
        _, block, _ = recording.state_at(host, -math.inf)
        while block:
            found += map(block.snapshot, range(len(block.rows)))
            block = recording.block_after(host, block)
        return found


def is_whole(path):
    with closing(sqlite3.connect(path)) as db:
        return db.execute("PRAGMA integrity_check").fetchall() == [("ok",)]


def record(machine, *arguments):
    """Returns once the file exists. Until then, `report` fails and prints no JSON."""
    recorder = machine.start("record", "--interval", "0.1", *arguments)
    line_with("recording to", recorder)
    return recorder


def report_when(machine, condition, *arguments):
    def attempt():
        report = machine.json("report", *arguments, status=None)
        # Each attempt starts a program, and a recorder writes only every 4 s.
        return report if condition(report) else time.sleep(0.5)

    return wait_for(attempt, "the report")


def test_a_backlog_from_a_stalled_recorder_is_read_back_whole(tmp_path):
    path, backlog = tmp_path / "a.db", [snapshot(n, [gpu()]) for n in range(1100)]
    with closing(Recorder(str(path), 1e10)) as recorder:
        for each in backlog:
            recorder.add(each)
        recorder.tend()
    assert [each.time for each in snapshots_in(path)] == [each.time for each in backlog]


def test_what_has_come_in_is_written_within_four_seconds(tmp_path):
    path, clocks, stored = tmp_path / "a.db", StillClocks(), []
    with closing(Recorder(str(path), 1e10, clocks=clocks)) as recorder:
        for clocks.seconds in range(10):
            recorder.add(snapshot(clocks.seconds, [gpu()]))
            recorder.tend()
            stored.append(len(snapshots_in(path)))
    assert stored == [1, 1, 1, 1, 5, 5, 5, 5, 9, 9]


def test_a_job_that_spans_a_kill_and_a_restart_is_one_job(machine, driver):
    driver.run(0, (machine.sleeper(), 3 * GIB, 70), throttle=0x20)
    first = record(machine)
    before = report_when(machine, lambda report: report["jobs"])
    family = descendants(first.pid)
    first.kill()
    wait_for(lambda: all(is_gone(each.pid) for each in family))

    driver.set(xids="1:79")
    second = record(machine)
    report_when(machine, lambda report: "xid" in [event["kind"] for event in report["events"]])
    second.terminate()
    assert second.wait() == 0

    report = machine.json("report")
    (job,) = report["jobs"]
    assert (job["id"], job["devices"]) == (before["jobs"][0]["id"], [uuid(0)])
    assert (job["utilization_mean_percent"], job["device_memory_peak_bytes"]) == (70, 3 * GIB)
    assert job["watched_seconds"] < epoch(job["last_seen"]) - epoch(job["first_seen"])
    assert {event["kind"] for event in report["events"]} == {"throttle", "gap", "xid"}
    (file,) = (machine.directory / ".local/state/accmon").iterdir()
    assert (file.name, file.stat().st_mode & 0o777) == (f"{job['host']}.db", 0o600)


def test_snapshots_come_back_exactly(tmp_path):
    written = list(eventful(700))
    assert snapshots_in(write_recording(tmp_path / "a.db", written)) == written


WRITER = """
import sys
from accmon.recording.recorder import Recorder
from tests.snapshots import eventful
recorder, first = Recorder(sys.argv[1], 1e10), int(sys.argv[2])
for count, each in enumerate(eventful(10**6), 1):
    if count > first:
        recorder.add(each)
        if count % 7 == 0:
            recorder.flush()
            print(count, flush=True)
            recorder.tend()
"""


def test_a_kill_at_any_moment_loses_nothing_that_was_flushed(machine):
    path, kept, chance = machine.directory / "a.db", [], random.Random(5)
    for _ in range(8):
        command = sys.executable, "-c", WRITER, path, len(kept)
        writer = machine.spawn(*command, cwd=REPOSITORY, stdout=subprocess.PIPE)
        first = writer.stdout.readline()
        # Not a wait for anything: it spreads the kills over flushes and seals.
        time.sleep(chance.random() / 20)
        writer.kill()
        flushed = int((first + writer.stdout.read()).split()[-1])
        writer.wait()
        kept = snapshots_in(path)
        assert len(kept) >= flushed
        assert kept == list(eventful(len(kept) + 60))[: len(kept)]
        assert is_whole(path)


def test_a_second_recorder_is_refused_by_any_name_of_the_file(machine, driver):
    path = machine.directory / "a.db"
    first = record(machine, path)
    (machine.directory / "link.db").symlink_to(path)
    refusal = machine.accmon("record", machine.directory / "link.db", status=1).stderr
    assert f"already recording to {path} (pid {first.pid} on" in refusal
    report_when(machine, lambda report: report["devices"], path)


def other_database(path):
    with closing(sqlite3.connect(path)) as db:
        db.executescript("PRAGMA journal_mode = WAL; CREATE TABLE notes (text);")


def newer_recording(path):
    with closing(sqlite3.connect(write_recording(path, eventful(3)))) as db:
        db.execute("PRAGMA user_version = 3")


@pytest.mark.parametrize("command", ["record", "report", "replay"])
@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda path: path.write_text("my thesis\n"), "accmon recording"),
        (other_database, "an SQLite database, but not an accmon recording"),
        (newer_recording, "in format 3, and this accmon reads formats 1 to 2"),
    ],
)
def test_another_file_is_refused_by_name_and_left_untouched(machine, command, make, words):
    path = machine.write("/data/precious")
    make(path)
    before = path.read_bytes(), path.stat().st_mtime_ns
    refusal = machine.accmon(command, path, status=1).stderr
    assert str(path) in refusal
    assert words in refusal
    assert (path.read_bytes(), path.stat().st_mtime_ns) == before
    assert list(path.parent.iterdir()) == [path]


@pytest.mark.skipif(not can_unshare("-rm"), reason="needs a mount namespace")
def test_a_full_disk_is_named_and_leaves_the_file_whole(machine, driver):
    disk, saved = machine.write("/disk/x").parent, machine.directory / "a.db"
    write_recording(saved, eventful(60))
    script = (
        f"mount -t tmpfs -o size=256k disk {disk}; cp {saved} {disk}; cat /dev/zero >{disk}/junk; "
        f"{ACCMON} record {disk}/a.db --keep 5000w; status=$?; cp {disk}/a.db* {saved.parent}; "
        "exit $status"
    )
    done = subprocess.run(
        ["unshare", "-rm", "sh", "-c", script], env=machine.env, capture_output=True, text=True
    )
    assert done.returncode == 1
    assert f"{disk}/a.db: the disk is full" in done.stderr
    assert snapshots_in(saved) == list(eventful(60))
    assert is_whole(saved)


def test_keep_deletes_what_is_older_and_gives_the_room_back(machine, driver, monkeypatch):
    monkeypatch.setattr(chunks, "CHUNK_SNAPSHOTS", 4)
    path, now = machine.directory / "a.db", time.time() - START
    old = [snapshot(now - 9 * 86400 + n, [gpu(0, n % 97)], [process("old")]) for n in range(600)]
    new = [snapshot(now - 3600 + n, [gpu(0, 50)], [process("new")]) for n in range(20)]
    size = write_recording(path, old + new).stat().st_size
    recorder = record(machine, path, "--keep", "7d")
    recorder.send_signal(signal.SIGINT)
    assert recorder.wait() == 0
    assert snapshots_in(path, "node") == new
    assert [job["id"] for job in machine.json("report", path)["jobs"]] == ["new"]
    assert path.stat().st_size < size / 2


@pytest.mark.parametrize("step", [-7200, -20, 7200])
def test_a_step_of_the_clock_is_a_gap_and_corrupts_no_total(machine, step):
    def stretch(start, stream):
        # A process's start moves with the clock.
        rows = [process("job", 40, started=instant(START + start - 100))]
        return [snapshot(start + n, [gpu(0, 40)], rows, stream=stream) for n in range(101)]

    path = write_recording(
        machine.directory / "a.db", [*stretch(0, "a"), *stretch(100 + step, "b")]
    )
    report = machine.json("report", path)
    (job,), (device,), (event,) = report["jobs"], report["devices"], report["events"]
    assert (job["watched_seconds"], job["utilization_mean_percent"]) == (200, 40)
    assert (device["watched_seconds"], device["energy_joules"]) == (200, 200 * 100)
    assert (event["kind"], "clock went back" in event["text"]) == ("gap", step < 0)


def test_the_demo_stays_out_of_the_real_recording(machine):
    assert "name a FILE" in machine.accmon("record", "--demo", status=2).stderr
    record(machine, "--demo", machine.directory / "demo.db")
    assert report_when(machine, lambda r: r["jobs"], machine.directory / "demo.db")["simulated"]
