"""--once, --json, --csv, and the filters."""

import csv
import getpass
import io
import json
import subprocess

import psutil
import pytest

from tests.standins.nvml import GIB, uuid
from tests.terminal import wait_for

NASTY = "\x1b[31m\x1b]0;title\x07[/red]\n\u202e\x9b"


def test_without_a_terminal_it_prints_once(machine, driver):
    assert machine.accmon().stdout.count("accmon  ") == 1


@pytest.mark.parametrize("arguments", [["--once"], ["--csv", "--once"], ["doctor"], ["topo"]])
def test_outside_text_stays_text(machine, driver, arguments):
    driver.set(0, name=NASTY.replace("\n", ""))
    driver.run(0, (machine.sleeper(NASTY, b"\xff\xfe"), GIB, 1))
    text = machine.accmon(*arguments).stdout
    assert all(line.isprintable() for line in text.split("\n"))


def test_json_keeps_a_command_as_it_is(machine, driver):
    driver.run(0, (machine.sleeper(NASTY, b"\xff"), GIB, 1))
    assert machine.snapshot()["processes"][0]["command"].endswith(f"{NASTY} \ufffd")


@pytest.mark.parametrize("name", ["=1+1", "+1", "-1", "@SUM(A1)", " =1"])
def test_csv_has_a_row_a_device_and_no_formula(machine, driver, name):
    driver.set(0, name=name, throttle=0x24)
    text = machine.accmon("--csv", "--count", 2, "--interval", 0.1).stdout
    rows = list(csv.DictReader(io.StringIO(text)))
    assert [row["index"] for row in rows] == ["0", "1", "0", "1"]
    assert (rows[0]["name"], rows[0]["fan_percent"], rows[0]["utilization_percent"]) == (
        f"'{name}",
        "",
        "0",
    )
    assert [row["throttle_reasons"] for row in rows[:2]] == ["power limit|thermal limit", "none"]


@pytest.mark.parametrize(
    "selector", ["1", "1-3", "gpu1", uuid(1), "00000000:30:00.0", "0000:30:00.0", "30:00.0"]
)
def test_a_device_is_chosen_by_index_id_or_bus_id(machine, driver, selector):
    driver.run(0, (machine.sleeper(), GIB, 1))
    snapshot = machine.snapshot("--device", selector)
    assert [each["index"] for each in snapshot["devices"]] == [1]
    assert snapshot["processes"] == snapshot["jobs"] == []


def test_filters_narrow_processes_and_jobs_and_do_not_change_a_verdict(machine, driver):
    mine, other = machine.sleeper(), machine.sleeper()
    driver.run(0, (mine, GIB, 0), (other, GIB, 90), shares=None)
    snapshot = machine.snapshot("--pid", mine, "--user", getpass.getuser())
    assert [each["pid"] for each in snapshot["processes"]] == [mine]
    assert [each["verdict"] for each in snapshot["jobs"]] == ["unknown"]
    assert machine.snapshot("--user", "nobody-here")["processes"] == []
    assert str(other) not in machine.accmon("--pid", mine).stdout.split()


def test_a_filter_that_matches_no_device_says_so(machine, driver):
    assert "No device matches --device 7" in machine.accmon("--device", 7, status=1).stderr
    assert "No device matches --device 7." in machine.accmon("--device", "0,7").stderr
    assert "No process matches." in machine.accmon("--user", "nobody-here").stdout


def test_a_report_fits_the_terminal_that_it_is_printed_on(machine, driver):
    driver.run(0, (machine.sleeper("--config", "x" * 200), 31 * GIB, 93))
    lines = machine.directory / "lines"
    lines.write_text(machine.accmon("--json", "--count", 2, "--interval", 0.1).stdout)
    machine.env["NO_COLOR"] = "1"
    terminal = machine.terminal("report", lines, size=(80, 50))
    assert terminal.exit_status() == 0
    text = terminal.received.decode()
    assert ("UTIL OVER TIME" in text, "uses the GPU" in text) == (True, True)
    # The first line holds the host's name, which may be of any length.
    assert max(map(len, text.splitlines()[1:])) <= 80


def test_ascii_is_used_on_request_and_where_the_locale_needs_it(machine, driver):
    driver.run(0, (machine.sleeper("日本語"), GIB, 1))
    assert machine.accmon("--once", "--ascii").stdout.isascii()
    machine.env["PYTHONIOENCODING"] = "ascii"
    assert "41'C" in machine.accmon("--once").stdout


def test_the_demo_is_marked_in_every_output(machine):
    assert machine.snapshot("--demo")["simulated"] is True
    assert (
        next(csv.DictReader(io.StringIO(machine.accmon("--demo", "--csv", "--once").stdout)))[
            "simulated"
        ]
        == "true"
    )
    for command in ("--once", "doctor", "topo"):
        assert "SIMULATED" in machine.accmon("--demo", command).stdout


def test_a_reader_that_leaves_ends_the_stream_at_any_interval(machine, driver):
    process = machine.start("--json", "--interval", 3600)
    assert json.loads(process.stdout.readline())["schema"] == 1
    process.stdout.close()
    assert (process.wait(30), process.stderr.read()) == (0, b"")


def test_a_full_disk_is_an_error(machine, driver):
    with open("/dev/full", "w") as full:
        done = machine.accmon("--once", status=1, stdout=full, stderr=subprocess.PIPE)
    assert "No space left" in done.stderr


@pytest.mark.parametrize(
    ("command", "with_some", "with_none"),
    [("--once", 0, 1), ("topo", 0, 1), ("doctor", 0, 2), ("free", 1, 1)],
)
def test_a_device_that_matches_nothing_is_named(machine, command, with_some, with_none):
    """The doctor's 2 is that of the released version. Its 1 says that a check failed."""
    machine.gpus(2)
    for devices, status in (("0,9", with_some), ("9", with_none)):
        done = machine.accmon(command, "--device", devices, status=status)
        assert done.stderr == "accmon: No device matches --device 9. The indices here are 0-1.\n"


@pytest.mark.parametrize(("mistake", "status"), [("--help", 0), ("--no-such-option", 2)])
def test_a_collector_that_was_started_in_vain_ends_and_opens_no_driver(
    machine, driver, mistake, status
):
    driver.start_log()
    machine.env["ACCMON_LOG"] = str(log := machine.directory / "log")
    process = machine.start("--once", mistake, cwd=machine.directory)
    process.communicate()
    assert process.returncode == status
    # A fork keeps its parent's folder.
    folder = str(machine.directory)
    wait_for(
        lambda: all(each.info["cwd"] != folder for each in psutil.process_iter(["cwd"])), "its end"
    )
    assert (driver.calls(), log.exists()) == ([], False)


def test_the_one_shot_path_imports_nothing_heavy(machine, driver):
    machine.pci("0000:00:04.0", vendor="0x1ae0", device="0x0042", **{"class": "0x020000"})
    # The collector's stderr leads nowhere, so both processes note their imports in a file.
    log = machine.directory / "imports"
    note = f"print(a[0], file=open({str(log)!r}, 'a'))"
    hook = f"import sys; sys.addaudithook(lambda e, a: e == 'import' and {note})"
    machine.env["PYTHONPATH"] = str(machine.write("/site/sitecustomize.py", hook).parent)
    machine.snapshot()
    imported = {name.partition(".")[0] for name in log.read_text().split()}
    assert {"pynvml", "argparse"} <= imported
    heavy = {
        "textual",
        "rich",
        "grpc",
        "tpu_info",
        "sqlite3",
        "asyncio",
    }
    assert not heavy & imported
