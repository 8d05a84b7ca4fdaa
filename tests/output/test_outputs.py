"""--once, --json, --csv, the filters, and the command line around them."""

import csv
import getpass
import io
import json
import re
import shutil
import subprocess
import sys

import psutil
import pytest

from accmon import __version__
from tests.machine import ACCMON, REPOSITORY
from tests.reference import render
from tests.standins.nvml import GIB, uuid
from tests.terminal import Terminal, wait_for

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
    terminal = machine.terminal("report", lines, size=(80, 50))
    assert terminal.exit_status() == 0
    text = terminal.received.decode()
    assert ("USE OVER TIME" in text, "uses the GPU" in text) == (True, True)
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
    ("arguments", "words"),
    [
        ("--interval 0.01", "0.1 to 3600"),
        ("--interval nan", "0.1 to 3600"),
        ("--json --count 0", "above 0"),
        ("--count 2", "--json or --csv"),
        ("--json --csv", "choose one"),
        ("--pid x", "whole number"),
        ("--demo --host a", "--demo"),
        ("--csv doctor", "does not apply"),
        ("doctor --csv", "does not apply"),
        ("--keep=3d", "does not apply"),
        ("--nonsense", "unrecognized"),
        ("--devices 0", "unrecognized arguments: --devices; did you mean --device?"),
        ("-i 0 --once", "unrecognized arguments: -i; see `accmon --help`"),
        ("--gpu 2 free", "did you mean --gpus?"),
        ("free --gpu=2", "did you mean --gpus?"),
        ("free 2", "unrecognized arguments: 2; see `accmon free --help`"),
        ("--tpu-address localhost", "HOST:PORT"),
        ("record -", "needs a file"),
        ("replay -", "keys from stdin"),
        ("run", "name a command"),
        ("record --keep soon", "length of time"),
        ("record --demo", "name a FILE"),
        ("report --since yesterday", "ISO date"),
        ("report --since 1h --until 2h", "later than"),
        ("serve --listen nowhere", "give a port"),
        ("--host=-oProxyCommand=x", "not a host name"),
        ("--hostfile /no/such/file", "cannot read"),
    ],
)
def test_wrong_usage_names_the_cause(machine, arguments, words):
    done = machine.accmon(*arguments.split(), status=2)
    assert words in done.stderr
    assert done.stdout == ""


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


def test_options_count_before_and_after_the_command(machine):
    machine.gpus(3)
    devices = machine.json("--device", 0, "topo", "--device", 2)["devices"]
    assert [each["index"] for each in devices] == [0, 2]


def test_python_m_gives_the_version(machine):
    command = [sys.executable, "-m", "accmon", "--version"]
    assert subprocess.check_output(command, text=True, cwd="/") == f"accmon {__version__}\n"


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


@pytest.mark.skipif(not shutil.which("bash"), reason="no bash here")
@pytest.mark.parametrize(
    ("typed", "expected"),
    [
        ("rep", "report replay"),
        ("record --k", "--keep"),
        ("events --on job", "job_started job_ended"),
        ("--vendor a", "amd all"),
        ("--f", "--fields --format"),
        ("--fields memory_f", "memory_free_bytes"),
        ("--table ''", "devices processes jobs"),
        ("report --table ''", "jobs devices users"),
    ],
)
def test_bash_completes_commands_and_options(machine, typed, expected):
    script = (
        f'eval "$({ACCMON} completion bash)"; COMP_WORDS=(accmon {typed}); '
        f'COMP_CWORD={len(typed.split())}; _shtab_accmon; echo "${{COMPREPLY[@]}}"'
    )
    assert subprocess.check_output(["bash", "-c", script], text=True).split() == expected.split()


@pytest.mark.parametrize(
    ("shell", "setup"),
    [("zsh", "fpath=(~ $fpath); autoload compinit; compinit -uD"), ("tcsh", "source _accmon")],
    ids=["zsh", "tcsh"],
)
def test_other_shells_complete_a_command_and_a_choice(machine, shell, setup):
    if not shutil.which(shell):
        pytest.skip(f"{shell} is not installed")
    (machine.directory / "_accmon").write_text(machine.accmon("completion", shell).stdout)
    terminal = Terminal([shell, "-f"], machine.env)
    machine.on_exit(terminal.close)
    terminal.send(f"cd; {setup}; expr 4000 + 321\n")
    wait_for(lambda: re.search(r"4321\s+\S", terminal.text), "a prompt", lambda: terminal.text)
    terminal.send("accmon eve\t--demo-machine work\t")
    whole = "accmon events --demo-machine workstation"
    wait_for(lambda: whole in terminal.text, "the completions", lambda: terminal.text)
    if shell == "zsh":
        terminal.send("\x15accmon --device 0 repo\t--table u\t_acc\t_acc\t")
        whole = "accmon --device 0 report --table users _accmon _accmon"
        wait_for(lambda: whole in terminal.text, "report's own", lambda: terminal.text)


@pytest.mark.parametrize(("typed", "seconds"), [("5", 5), ("0.5s", 0.5), ("2m", 120)])
def test_an_interval_may_have_a_unit_like_any_other_length_of_time(machine, typed, seconds):
    assert machine.json("--demo", "--once", "--interval", typed)["interval_seconds"] == seconds


def test_a_commands_own_options_may_stand_before_it(machine):
    assert machine.accmon("--gpus", 1, "--wait", "free", "--demo").stdout == "7\n"
    assert machine.json("--on=idle", "events", "--demo", "--count", 1)["kind"] == "idle"
    assert (
        "--gpus does not apply to `accmon topo`"
        in machine.accmon("--gpus", 1, "topo", status=2).stderr
    )


def test_the_field_reference_is_up_to_date():
    assert (REPOSITORY / "docs" / "fields.md").read_text() == render(), "run `make docs`"
