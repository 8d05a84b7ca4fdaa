"""A recording beside a reader that never lets go, and one with a damaged row."""

import math
import shutil
import sqlite3
import zlib
from contextlib import closing, contextmanager, nullcontext
from pathlib import Path

import pytest

from accmon.accounts.events import EventFinder
from accmon.model.device import SLOWDOWNS
from accmon.model.times import epoch
from accmon.recording import chunks
from accmon.recording.opening import open_recording
from accmon.recording.recorder import Recorder
from tests.machine import REPOSITORY, line_with
from tests.recording.test_record import is_whole, record, report_when, snapshots_in
from tests.snapshots import START, eventful, gpu, snapshot, write_lines, write_recording

EVER = -math.inf, math.inf


@contextmanager
def held(path, kind=""):
    with closing(sqlite3.connect(path, isolation_level=None)) as db:
        db.execute(f"BEGIN {kind}")
        db.execute("SELECT count(*) FROM tail").fetchall()
        yield


def pending(path):
    return Path(f"{path}.pending")


def append(recorder, snapshots):
    for each in snapshots:
        recorder.add(each)
    recorder.flush()


def test_a_kill_beside_a_reader_loses_no_flush(machine, driver):
    path = write_recording(machine.directory / "a.db", [])
    driver.set(xids="1:79")
    with held(path):
        first = record(machine, path)
        before = report_when(machine, lambda report: report["events"], path)
        first.kill()
        first.wait()
        assert pending(path).stat().st_mode & 0o777 == 0o600
        second = record(machine, path)
        report_when(machine, lambda report: len(report["events"]) > len(before["events"]), path)
        second.terminate()
        assert (second.wait(), b"Keep the two together" in second.stderr.read()) == (0, True)
    report, snapshots = machine.json("report", path), snapshots_in(path)
    Recorder(str(path), 1e10).close()
    assert not pending(path).exists()
    assert snapshots_in(path) == snapshots
    assert machine.json("report", path)["events"] == report["events"]


@pytest.mark.parametrize("is_pending", [False, True])
def test_an_event_is_routine_after_storing_if_it_was_before(tmp_path, is_pending):
    path, slowed = tmp_path / "a.db", snapshot(0, [gpu(throttle_reasons=tuple(SLOWDOWNS))])
    found = EventFinder().add(slowed)
    notable = [each for each in found if not each.is_routine]
    assert 0 < len(notable) < len(found)
    with closing(Recorder(str(path), 1e10)) as recorder:
        with held(path) if is_pending else nullcontext():
            append(recorder, [slowed])
        assert pending(path).exists() == is_pending
        with closing(open_recording(str(path), pytest.fail, print)) as recording:
            assert recording.events("node", *EVER) == found
            assert recording.events("node", *EVER, limit=3) == notable[-3:]


@pytest.mark.parametrize("kind", ["", "EXCLUSIVE"])
def test_what_waited_for_a_lock_is_stored_once_and_in_order(tmp_path, kind):
    path, written = tmp_path / "a.db", list(eventful(900))
    with closing(Recorder(str(path), 1e10)) as recorder:
        append(recorder, written[:10])
        with held(path, kind):
            for start in range(10, 640, 70):
                append(recorder, written[start : start + 70])
                recorder.tend()
            append(recorder, eventful(3, "late"))
        assert snapshots_in(path) == written[:640]
        left = pending(path).read_bytes()
        append(recorder, written[640:650])
        # As if a kill had come before its removal, and another in the middle of a line.
        pending(path).write_bytes(left + left[:50])
        assert snapshots_in(path) == written[:650]
    with closing(Recorder(str(path), 1e10)) as recorder:
        for start in range(650, len(written), 20):
            append(recorder, written[start : start + 20])
            recorder.tend()
    assert (snapshots_in(path), snapshots_in(path, "late")) == (written, list(eventful(3, "late")))
    with closing(sqlite3.connect(path)) as db:
        assert db.execute("SELECT total(count) FROM tail").fetchone()[0] < 60
    # All but the seconds before the first snapshot, and before the one after the gap.
    assert read(path) == (len(written) - 2, [])


def test_a_new_recording_takes_nothing_from_a_deleted_ones_pending_file(tmp_path):
    path = tmp_path / "a.db"
    with closing(Recorder(str(path), 1e10)) as recorder, held(path):
        append(recorder, eventful(5, "old"))
        left = pending(path).read_bytes()
    path.unlink()
    pending(path).write_bytes(left)
    with closing(open_recording(str(write_recording(path, eventful(5))), print, print)) as new:
        assert new.hosts() == ["node"]


SECONDS = 48


def use_small_chunks(monkeypatch):
    """So that a short recording has rows of every kind."""
    monkeypatch.setattr(chunks, "CHUNK_SNAPSHOTS", 4)
    monkeypatch.setattr(chunks, "ROLLUP_CHUNKS", 4)


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    """Two rollups, two chunks that have none, and a tail of four rows."""
    path, snapshots = tmp_path_factory.mktemp("original") / "whole.db", list(eventful(SECONDS))
    with pytest.MonkeyPatch.context() as patch, closing(Recorder(str(path), 1e10)) as recorder:
        use_small_chunks(patch)
        for start in range(0, SECONDS, 2):
            append(recorder, snapshots[start : start + 2])
            if start < SECONDS - 8:
                recorder.tend()
    return path


@pytest.fixture
def whole(original, tmp_path, monkeypatch):
    use_small_chunks(monkeypatch)
    return Path(shutil.copy(original, tmp_path))


def damaged(whole, change, *values):
    path = shutil.copy(whole, whole.with_name("damaged.db"))
    with closing(sqlite3.connect(path, isolation_level=None)) as db:
        assert db.execute(change, values).rowcount == 1
    return path


def read(path):
    """The seconds watched and the warnings, after every kind of reading."""
    warnings = []
    with closing(open_recording(str(path), warnings.append, print)) as recording:
        host = next(each for each in recording.hosts() if each == "node")
        first, last = recording.span(host)
        assert START <= first <= last < START + 10_000
        recording.events(host, *EVER)
        recording.accounts(host, START + 21, START + 37)
        list(recording.pieces(host, first, last, lambda first, _: first > START))
        for second in 1, 21, 37, math.inf:
            assert recording.state_at(host, START + second)[0].latest
        _, block, _ = recording.state_at(host, -math.inf)
        while block:
            block = recording.block_after(host, block)
        return recording.accounts(host, *EVER).devices["GPU-0"].watched_seconds, warnings


ROWS = {
    "hosts": [1],
    "tail": [1, 4],
    "chunks": [6, 10],
    "rollups": [2],
    "jobs": [1],
    "events": [1],
    "evidence": [1, 11],
}


@pytest.mark.parametrize("table", ROWS)
def test_a_damaged_row_costs_no_more_than_itself(whole, table):
    assert read(whole) == (SECONDS - 1, [])
    with closing(sqlite3.connect(whole)) as db:
        columns = [each[1:3] for each in db.execute(f"PRAGMA table_info({table})")]
    changes = [(f"DELETE FROM {table}",)]
    for name, kind in columns:
        update = f"UPDATE {table} SET {name} ="
        if (name, kind) != ("id", "INTEGER"):
            changes.append((f"{update} CAST(x'ff41' AS TEXT)",))
        if (name, kind) not in (("id", "INTEGER"), ("rollup", "INTEGER")):
            changes.append((f"{update} NULL",))
        if kind == "BLOB":
            changes.append((f"{update} ?", zlib.compress(b"7")))
    # Enough for the damaged chunks to be rolled up.
    later = list(eventful(SECONDS + 20))[SECONDS:]
    for row in ROWS[table]:
        for change, *values in changes:
            which = f"WHERE rowid = (SELECT rowid FROM {table} ORDER BY 1 LIMIT 1 OFFSET {row - 1})"
            path = damaged(whole, f"{change} {which}", *values)
            watched, _ = read(path)
            holds_snapshots = table in ("tail", "chunks") and " ledger " not in change
            assert SECONDS - 1 - 4 * holds_snapshots <= watched < SECONDS, (change, row)
            write_recording(path, later)
            assert watched + 19 <= read(path)[0] <= SECONDS + 18, (change, row)
            assert is_whole(path)


@pytest.mark.parametrize(
    "cell",
    [
        "tail.snapshots",
        "chunks.snapshots",
        "chunks.ledger",
        "chunks.traces",
        "chunks.jobs_before",
        "rollups.ledger",
        "rollups.traces",
        "jobs.account",
        "evidence.jobs",
        "events.text",
        "events.time",
        "hosts.name",
    ],
)
def test_damage_is_named_once(whole, cell):
    table, column = cell.split(".")
    last = f"(SELECT max(rowid) FROM {table})"
    path = damaged(whole, f"UPDATE {table} SET {column} = x'00' WHERE rowid = {last}")
    (warning,) = read(path)[1]
    assert f"{path} has a damaged row in `{table}`" in warning


def test_the_commands_warn_of_a_damaged_tail_and_go_on(machine, whole):
    path = damaged(whole, "UPDATE tail SET snapshots = x'00' WHERE id = 2")
    words = "damaged row in `tail`"
    assert words in machine.accmon("report", path, "--html", machine.directory / "page").stderr
    report = machine.json("report", path)
    # Its two snapshots, and the second before the next, are not watched.
    assert report["devices"][0]["watched_seconds"] == SECONDS - 1 - 3
    assert max(epoch(job["last_seen"]) for job in report["jobs"]) == START + SECONDS - 1
    terminal = machine.terminal("replay", path)
    terminal.wait_for("steady.py")
    terminal.send("G")
    terminal.wait_for("16:00:47")
    terminal.wait_until(lambda _: b"damaged" in terminal.received, "the warning")
    terminal.send("q")
    assert terminal.exit_status() == 0
    assert words.encode() in terminal.received
    recorder = machine.start("record", "--demo", "--keep", "5000w", path)
    line_with(words, recorder)
    report_when(machine, lambda later: len(later["devices"]) > len(report["devices"]), path)


@pytest.mark.parametrize("cell", ["tail.snapshots", "chunks.snapshots", "chunks.ledger"])
def test_a_damaged_file_of_format_1_is_read_and_upgraded(machine, cell):
    table, column = cell.split(".")
    old = Path(shutil.copy(REPOSITORY / "tests/fixtures/format-1-faults.db", machine.directory))
    last = f"(SELECT max(id) FROM {table})"
    path = damaged(old, f"UPDATE {table} SET {column} = x'00' WHERE id = {last}")
    # The old accounts are worked out again, and so are never missed.
    assert ("damaged row" in machine.accmon("report", path).stderr) == (column == "snapshots")
    Recorder(str(path), 1e10).close()
    assert machine.json("report", path)["devices"]


def test_an_import_says_how_far_it_has_come(tmp_path):
    path, shown = write_lines(tmp_path / "a.jsonl", eventful(70)), []
    with closing(open_recording(str(path), pytest.fail, shown.append)) as recording:
        assert recording.span("node") == (START, START + 69)
    assert shown[-3:] == [f"reading {path}: 100%", *(f"adding up {path}: {n}%" for n in (86, 100))]
