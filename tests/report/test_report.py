"""`accmon report`, over recordings and over what `accmon --json` wrote."""

import csv
import gzip
import json
import re
import subprocess

import pytest
from msgspec.structs import replace

from accmon.model.snapshot import Host
from accmon.model.times import instant
from accmon.recording import chunks
from tests.machine import ACCMON
from tests.snapshots import (
    GIB,
    START,
    eventful,
    fold,
    gpu,
    process,
    snapshot,
    task,
    write_lines,
    write_recording,
)

LONG = 800


@pytest.fixture(scope="module")
def long_recording(tmp_path_factory):
    """With chunks and rollups so small that it holds rollups, loose chunks and a tail."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(chunks, "CHUNK_SNAPSHOTS", 20)
        patch.setattr(chunks, "ROLLUP_CHUNKS", 10)
        return write_recording(tmp_path_factory.mktemp("long") / "a.db", eventful(LONG + 10))


@pytest.fixture
def lines(machine):
    return write_lines(machine.directory / "a.jsonl", eventful(40))


def by_id(rows):
    return {row["id"]: row for row in rows}


def test_the_figures_of_a_job_and_a_device(machine):
    report = machine.json("report", write_recording(machine.directory / "a.db", eventful(601)))
    steady, device = by_id(report["jobs"])["steady"], report["devices"][0]
    # 600 s less the gap of 61. Work is in the odd tens of seconds, three of which the gap took.
    watched, busy = 539, 270
    assert (steady["duration_seconds"], steady["watched_seconds"]) == (700, watched)
    assert steady["utilization_mean_percent"] == round(80 * busy / watched, 2)
    assert (steady["utilization_peak_percent"], steady["verdict"]) == (80, "used")
    assert (steady["device_memory_peak_bytes"], steady["energy_joules"]) == (GIB, 100 * watched)
    assert (device["idle_seconds"], device["throttled_seconds"]) == (watched - busy, busy)
    states = [job["state"] for job in report["jobs"] if job["id"] != "steady"]
    assert states == ["finished"] * 6 + ["running"]
    assert [event["kind"] for event in report["events"]] == ["throttle", "gap"]


def test_the_throttled_column_leaves_out_the_power_limit(machine):
    reasons = ("power limit",), ("power limit", "thermal limit"), ("current limit", "board limit")
    devices = [gpu(n, 90, throttle_reasons=each) for n, each in enumerate(reasons)]
    snapshots = [snapshot(second, devices) for second in range(130)]
    path = write_recording(machine.directory / "a.db", snapshots)
    in_json = [each["throttled_seconds"] for each in machine.json("report", path)["devices"]]
    assert in_json == [129, 129, 129]
    rows = [
        line for line in machine.accmon("report", path).stdout.splitlines() if line[:4] == "GPU "
    ]
    assert [row.split()[-2] for row in rows] == ["0", "0.04", "0"]


@pytest.mark.parametrize(("since", "until"), [(0, LONG + 10), (95, 777), (300, 305), (790, 900)])
def test_any_stretch_equals_a_fold_over_its_snapshots(machine, long_recording, since, until):
    bounds = "--since", instant(START + since), "--until", instant(START + until)
    report = machine.json("report", long_recording, *bounds)
    # The snapshot before the first lends it its second.
    inside = [each for each in eventful(LONG + 10) if since - 1 <= each.timestamp - START <= until]
    expected = fold(inside).jobs["steady"].summary()
    found = by_id(report["jobs"])["steady"]
    for key in ("watched_seconds", "utilization_mean_percent", "energy_joules", "active_percent"):
        assert found[key] == pytest.approx(expected[key], abs=0.02)
    assert len(report["jobs"]) == 2 + min(until, LONG) // 100 - since // 100


def test_the_text_has_jobs_devices_and_totals(machine):
    tasks = [task("wu1", project="GPUGRID", user="boinc"), task("wu2", project="Einstein")]
    rows = [process("wu1", 25, user="boinc"), process("evil\x1b[2J", 0, device=1)]
    path = machine.directory / "a.db"
    devices, seconds = [gpu(0, 25), gpu(1)], range(0, 7201, 60)
    write_recording(path, (snapshot(n, devices, rows, tasks, interval_seconds=60) for n in seconds))
    text = machine.accmon("report", path).stdout
    found = [line.split() for line in text.splitlines()]
    assert "2026-05-13 16:00:00 to 2026-05-13 18:00:00" in text
    assert f"GPU 1 Test GPU {'▁' * 32} 0% 2.00 h 0.20" in map(" ".join, found)
    assert "never opened the GPU" in next(line for line in text.splitlines() if "wu2" in line)
    assert {"GPUGRID", "evil\\x1b[2J-user"} <= {cells[0] for cells in found if cells}
    assert "\x1b" not in text


def test_a_gpu_that_was_asleep_at_first_is_one_row(machine):
    awake = gpu(0, 50, bus_id="00000000:01:00.0")
    asleep = replace(awake, id=f"PCI-{awake.bus_id}", state="asleep", utilization_percent=None)
    ticks = (snapshot(n, [asleep if n <= 10 else awake]) for n in range(31))
    (device,) = machine.json("report", write_lines(machine.directory / "a", ticks))["devices"]
    assert (device["id"], device["watched_seconds"], device["idle_seconds"]) == ("GPU-0", 30, 10)


def test_filters_and_csv(machine, long_recording):
    def table(*options):
        done = machine.accmon("report", long_recording, "--csv", *options)
        return list(csv.DictReader(done.stdout.splitlines()))

    assert [row["id"] for row in table("--device", "0")] == ["steady"]
    assert [row["id"] for row in table("--user", "short7-user")] == ["short7"]
    assert [row["id"] for row in table("--pid", process("steady").pid)] == ["steady"]
    assert [row["utilization_mean_percent"] for row in table("--table", "devices")][1] == "30.0"
    assert "only to --csv" in machine.accmon("report", long_recording, "--table", "users").stderr


def test_newer_csv_columns_follow_those_of_earlier_releases(machine, lines):
    header = machine.accmon("report", lines, "--csv").stdout.splitlines()[0].split(",")
    assert (header.index("verdict"), header.index("cost")) == (17, 36)
    assert {"limit", "exit_signal"} <= set(header[37:])


def test_an_empty_stretch_says_what_the_file_covers(machine, long_recording):
    assert (
        "It covers 2026-05-13"
        in machine.accmon("report", long_recording, "--since", "90m", status=1).stderr
    )
    assert machine.json("report", long_recording, "--until", "2026-05-13", status=1)["jobs"] == []
    assert "such as 90m" in machine.accmon("report", "--since", "someday", status=2).stderr
    assert "`accmon record` makes one" in machine.accmon("report", status=1).stderr


@pytest.mark.parametrize(
    "saved",
    [
        lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
        lambda text: text.replace("\n", "\r\n").encode("utf-16"),
        lambda text: gzip.compress(text.encode("utf-16")),
        lambda text: text.replace("\n", "\n\n  \n").rstrip().encode(),
    ],
)
def test_json_lines_read_the_same_however_they_were_saved(machine, lines, saved):
    expected = machine.json("report", write_recording(machine.directory / "a.db", eventful(40)))
    lines.write_bytes(saved(lines.read_text()))
    done = machine.accmon("report", "--json", lines)
    without_progress = re.sub(r"accmon: (reading|adding up) .*: \d+%\n", "", done.stderr)
    assert (json.loads(done.stdout), without_progress) == (expected, "")


def test_a_cut_last_line_is_skipped_with_a_warning(machine, lines):
    expected = machine.accmon("report", lines).stdout
    lines.write_text(lines.read_text() + lines.read_text()[:500])
    done = machine.accmon("report", lines)
    assert done.stdout == expected
    assert "skipped 1 line, the first at line 41" in done.stderr
    lines.write_bytes(gzip.compress(lines.read_bytes())[:-8])
    done = machine.accmon("report", lines)
    assert (done.stdout, "cut short" in done.stderr) == (expected, True)


def test_a_line_without_end_is_refused_at_the_limit(machine):
    assert "longer than 16 MiB" in machine.accmon("report", "/dev/zero", status=1).stderr


def test_it_reads_the_stream_from_a_pipe(machine, driver):
    driver.run(1, (machine.sleeper(), GIB, 55))
    pipeline = f"{ACCMON} --json --count 3 --interval 0.1 | {ACCMON} report --json -"
    report = json.loads(subprocess.check_output(pipeline, shell=True, env=machine.env))
    assert [job["utilization_peak_percent"] for job in report["jobs"]] == [55]


def test_a_damaged_recording_is_named(machine, long_recording):
    whole = long_recording.read_bytes()
    path = machine.write("/cut.db", whole[: len(whole) // 2])
    assert f"{path} is damaged" in machine.accmon("report", path, status=1).stderr


def test_a_failed_hosts_snapshot_that_names_jobs_counts_for_nothing(machine, tmp_path):
    good = [snapshot(second, [gpu(0, 50)], [process("train", 50)]) for second in range(3)]
    failed = replace(snapshot(3, [], [process("ghost", 50)]), host=Host("node", "failed"))
    report = machine.json("report", write_lines(tmp_path / "lines", [*good, failed]))
    assert [(job["name"], job["watched_seconds"]) for job in report["jobs"]] == [("train", 2)]
