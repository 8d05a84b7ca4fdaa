"""--table, --fields, --no-header and --format, and the docs' examples of them."""

import csv
import json
import re
import shlex

import pytest

from accmon.cli import parser
from accmon.errors import UsageError
from accmon.model.snapshot import status_snapshot
from accmon.output.rows import RowTable, Template
from tests.machine import REPOSITORY
from tests.output.test_rows import SAMPLE
from tests.snapshots import write_lines
from tests.standins.nvml import GIB, uuid


def test_fields_choose_the_columns_of_csv_and_of_text(machine, driver):
    pid = machine.sleeper()
    driver.run(0, (pid, 31 * GIB, 90))
    free = machine.snapshot()["devices"][0]["memory_free_bytes"]

    def printed(arguments):
        return machine.accmon("--once", *arguments.split()).stdout

    assert printed("--csv --no-header --device 0 --fields index,memory_free_bytes") == f"0,{free}\n"
    assert printed("--csv --table processes --fields pid,index --fields device") == (
        f"pid,index,device\n{pid},0,{uuid(0)}\n"
    )
    assert printed("--fields index,utilization_percent,fan_percent,availability") == (
        "index  utilization_percent  fan_percent  availability\n"
        "    0                  90%            –  busy\n"
        "    1                   0%            –  free\n"
    )
    assert printed("--table jobs --no-header").split()[:2] == ["sleep", "process"]
    assert printed("--device 0 --format {utilization_percent}%") == "90%\n"


@pytest.mark.parametrize("name", ["devices", "processes", "jobs"])
def test_every_key_of_the_json_is_a_field_with_the_same_value(machine, name):
    stored = json.loads(machine.accmon("--demo", "--once", "--json").stdout)[name][0]
    printed = machine.accmon(
        "--demo", "--once", "--csv", "--table", name, "--fields", ",".join(stored)
    )
    row = next(csv.DictReader(printed.stdout.splitlines()))
    assert list(row) == list(stored)
    steady = [key for key in ("id", "pid", "name", "user", "kind", "command") if stored.get(key)]
    assert [row[key] for key in steady] == [str(stored[key]) for key in steady]
    if "missing" in stored:
        assert json.loads(row["missing"]) == stored["missing"]


def test_json_holds_one_table_under_the_key_that_a_snapshot_gives_it(machine, driver):
    driver.run(0, (machine.sleeper(), 31 * GIB, 90))
    whole = machine.snapshot()
    narrow = machine.json("-1", "--fields", "index,utilization_percent,fan_percent,xids")
    assert narrow["devices"] == [
        {"index": index, "utilization_percent": percent, "fan_percent": None, "xids": []}
        for index, percent in enumerate((90, 0))
    ]
    jobs = machine.json("-1", "--table", "jobs")
    assert list(jobs) == ["schema", "time", "host", "simulated", "jobs"]
    assert jobs["host"] == whole["host"]["name"]
    assert [list(each) for each in jobs["jobs"]] == [list(whole["jobs"][0])]


def test_a_table_of_a_host_that_does_not_answer_is_null_and_no_snapshot(machine):
    table = RowTable("jobs")
    silent = status_snapshot("gpu01", "unreachable", "timed out", 1)
    assert json.loads(table.as_json(silent, ()))["jobs"] is None
    path = machine.directory / "jobs.jsonl"
    path.write_text(table.as_json(SAMPLE, ()))
    assert "snapshot" in machine.accmon("report", path, status=1).stderr


def test_one_snapshot_has_no_cpu_figure_for_the_host_and_a_stream_has(machine, driver):
    lines = machine.accmon("--json", "--count", 2, "--interval", 0.2).stdout.splitlines()
    first, second = (json.loads(line)["host"] for line in lines)
    assert (first["cpu_percent"], first["missing"]["cpu_percent"]) == (None, "pending")
    assert 0 <= second["cpu_percent"] <= 100


def test_without_once_a_template_streams_also_on_a_terminal(machine):
    terminal = machine.terminal("--demo", "--interval", 0.1, "--device", 7, "--format", "<{index}>")
    terminal.wait_for("<7>\n<7>\n<7>")
    counted = machine.accmon("--demo", "--interval", 0.1, "--count", 2, "--format", "{index}")
    assert counted.stdout.split() == list("01234567") * 2


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("--csv --fields index,memory_fre_bytes", "memory_free_bytes?"),
        ("--format=csv,noheader", "--csv"),
        ("--json --no-header", "JSON has no header"),
        ("--json --fields util", "Did you mean utilization_percent?"),
        ("--csv --format {index}", "choose one"),
        ("--csv --table users", "devices, processes, jobs"),
        ("--table processes report", "jobs, devices, users"),
    ],
)
def test_wrong_usage_prints_nothing(machine, arguments, words):
    done = machine.accmon(*arguments.split(), status=2)
    assert (words in done.stderr, done.stdout) == (True, "")


def test_report_has_tables_of_its_own(machine):
    assert parser.parse(["--table", "users", "report"]).table == "users"
    assert parser.parse([]).table is None
    path = write_lines(machine.directory / "a.jsonl", [SAMPLE])
    usual = machine.accmon("report", path, "--csv").stdout
    assert usual == machine.accmon("report", path, "--csv", "--table", "jobs").stdout
    assert usual != machine.accmon("report", path, "--csv", "--table", "users").stdout


def test_the_docs_examples_and_keys_are_accepted(machine):
    page = (REPOSITORY / "docs" / "scripting.md").read_text()
    examples = re.findall(
        r"(?:^|`|\()accmon (--[^`#\n)]*(?:--fields|--format|--table)[^`#\n)]*)", page, re.M
    )
    assert len(examples) >= 8
    for example in examples:
        options = parser.parse(shlex.split(example))
        table = RowTable(options.table or "devices")
        table.require(options.fields, "--fields")
        assert options.format is None or Template(options.format, table).lines(SAMPLE) is not None


@pytest.mark.parametrize(
    ("typed", "key"),
    [
        ("memory.free", "memory_free_bytes"),
        ("temperature.gpu", "temperature_celsius"),
        ("pcie.link.gen.current", "pcie_generation"),
        ("ecc.errors.uncorrected.volatile.total", "ecc_uncorrected_errors"),
    ],
)
def test_nvidia_smis_name_for_a_field_leads_to_ours(typed, key):
    with pytest.raises(UsageError, match=f"Did you mean {key}\\?"):
        RowTable("devices").require([typed], "--fields")
