"""Every way of looking at the same snapshots gives the same findings.

Never write the fixtures again. Both hold the synthetic `traces.troubled()`: format-1-findings.db
from the released recorder, and format-2.db from the first that wrote that format.
"""

import json
import shutil
import sqlite3
import zlib
from contextlib import closing
from pathlib import Path

import pytest
from msgspec.structs import replace

from accmon.accounts.host_accounts import HostAccounts
from accmon.accounts.job import JobAccount
from accmon.accounts.profile import Profile
from accmon.accounts.totals import totals_by
from accmon.model.filters import Filters
from accmon.model.times import instant
from accmon.model.wire import decode, encode
from accmon.output.prometheus import Exporter
from accmon.recording import chunks, database
from accmon.recording.opening import open_recording
from accmon.run.summary import summary
from tests.recording.test_compatibility import assert_holds
from tests.snapshots import FIXTURES, START, write_lines, write_recording
from tests.traces import troubled
from tests.tui.view import Scripted, view_of

# Where the released recorder stopped, in the middle of the idle stretch.
RELEASED_SNAPSHOTS = 150
STRETCHES = (0, 3600), (1850, 1900), (2230, 2700), (950, 3333), (3590, 3600)


@pytest.fixture(scope="module")
def live():
    """The snapshots, judged as they came."""
    return list(map(HostAccounts().add, troubled()))


def opened(path, progress=print):
    return closing(open_recording(str(path), pytest.fail, progress))


def copy_of(name, folder):
    return Path(shutil.copy(FIXTURES / name, folder))


def told_between(live, since, until):
    """Each finding of that time, as it was last worded, with the last time at which it stood."""
    inside = [each for each in live if START + since <= each.timestamp <= START + until]
    told = {
        (finding.kind, finding.since): replace(finding, until=each.time)
        for each in inside
        for finding in each.jobs[0].findings
    }
    return {replace(f, until=None) if f.until == inside[-1].time else f for f in told.values()}


def restarted(folder):
    """The recorder stops and starts while the evidence for idle is being gathered."""
    snapshots = troubled()
    snapshots[140:] = [replace(each, stream="again") for each in snapshots[140:]]
    write_recording(folder / "a.db", snapshots[:140])
    return write_recording(folder / "a.db", snapshots[140:]), snapshots


def upgraded(folder):
    snapshots = troubled()
    later = [replace(each, stream="again") for each in snapshots[RELEASED_SNAPSHOTS:]]
    path = write_recording(copy_of("format-1-findings.db", folder), later)
    return path, snapshots[:RELEASED_SNAPSHOTS] + later


def as_lines(folder):
    return write_lines(folder / "a.jsonl", map(HostAccounts().add, troubled())), troubled()


@pytest.mark.parametrize("make", [restarted, upgraded, as_lines])
def test_reports_and_seeks_agree_with_the_live_fold(tmp_path, monkeypatch, make):
    monkeypatch.setattr(chunks, "ROLLUP_CHUNKS", 2)
    path, snapshots = make(tmp_path)
    whole = HostAccounts()
    live = list(map(whole.add, snapshots))
    kinds = [each.kind for each in whole.jobs["train"].findings]
    assert kinds == ["starved", "idle", "starved", "throttled"]
    with opened(path) as recording:
        stored = recording.accounts("node", 0, START + 3600).jobs
        assert stored["train"].summary() == whole.jobs["train"].summary()
        totals = [totals_by("user", jobs.values())[0] for jobs in (stored, whole.jobs)]
        assert totals[0].device_seconds_busy == pytest.approx(totals[1].device_seconds_busy)
        for since, until in STRETCHES:
            account = recording.accounts("node", START + since, START + until).jobs["train"]
            assert set(account.findings) == told_between(live, since, until)
        for position in (80, 139, 175, 219, 221, 360):
            host_state, *_ = recording.state_at("node", live[position].timestamp)
            assert host_state.latest.jobs[0].findings == live[position].jobs[0].findings


def test_format_2_reports_what_it_did(machine):
    expected = json.loads((FIXTURES / "format-2.json").read_text())
    assert_holds(machine.json("report", copy_of("format-2.db", machine.directory)), expected)


def test_format_2_may_gain_items_at_the_end_of_its_lists(tmp_path):
    def look():
        with opened(path) as recording:
            host_state, *_ = recording.state_at("node", START + 3600)
            accounts = recording.accounts("node", 0, START + 3600)
        return host_state.history.traces(1), accounts.jobs, accounts.devices

    def longer_ledger(accounts):
        *head, jobs, devices = accounts
        # The file is older than the last fields of a job's account.
        jobs = [row + [None] * (len(JobAccount.__struct_fields__) - len(row)) for row in jobs]
        return [*head, longer_rows(jobs), longer_rows(devices), "more"]

    def longer_rows(rows):
        return [[*row, "more"] for row in rows]

    def packed(change):
        return lambda b: zlib.compress(json.dumps(change(json.loads(zlib.decompress(b)))).encode())

    path = copy_of("format-2.db", tmp_path)
    before = look()
    with closing(sqlite3.connect(path, isolation_level=None)) as db:
        db.create_function("longer_ledger", 1, packed(longer_ledger))
        db.create_function("longer_rows", 1, packed(longer_rows))
        for table in ("chunks", "rollups"):
            db.execute(
                f"UPDATE {table} SET ledger = longer_ledger(ledger), traces = longer_rows(traces)"
            )
    assert look() == before


def test_old_evidence_is_deleted_with_its_chunks(tmp_path):
    with closing(database.connect(str(copy_of("format-2.db", tmp_path)))) as db:
        chunks.delete_before(db, START + 2000)
        kept = db.execute("SELECT id FROM chunks").fetchall()
        assert db.execute("SELECT chunk FROM evidence").fetchall() == [*kept, (database.TAIL,)]
        assert 0 < len(kept) < 5


def test_the_stream_the_metrics_and_the_summary_of_run_agree(live):
    assert [decode(encode(each)).jobs for each in live[-3:]] == [each.jobs for each in live[-3:]]
    source = Scripted(*troubled())
    exporter = Exporter(source, Filters())
    exporter.update(0)
    (family,) = (each for each in exporter.collect() if each.name == "accmon_job_finding")
    kinds = [each.kind for each in live[-1].jobs[0].findings]
    assert [(s.labels["finding"], s.value) for s in family.samples] == [(k, 1) for k in kinds]
    assert kinds == ["starved", "throttled"]

    accounts = exporter.fleet.host_states["node"].accounts
    text = " ".join(summary(accounts.jobs["train"], accounts, Profile(), START, None).split())
    told = told_between(live, 0, 3600)
    assert [each for each in told if each.summary not in text] == []
    assert set(accounts.jobs["train"].summary()["findings"]) == told


def test_a_report_of_a_stretch_prints_its_findings(machine, live):
    path = copy_of("format-2.db", machine.directory)
    stretch = "--since", instant(START + 1850), "--until", instant(START + 1900)
    (job,) = machine.json("report", path, *stretch)["jobs"]
    assert job["findings"] == json.loads(encode(list(told_between(live, 1850, 1900))))


async def test_the_jobs_tab_and_the_jobs_page_show_them():
    async with view_of(Scripted(*troubled()[140:]), (80, 24)) as view:
        await view.press("2")
        await view.shows("starved, throttled", "train: Runs at 900 MHz")
        await view.press("down", "enter")
        await view.shows("idle, earlier, from", "starved, since", "Check its cooling")
