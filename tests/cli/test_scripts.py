"""--table, --fields, --no-header and --format, the docs' examples of them, and --help."""

import csv
import json
import random
import re
import shlex
from contextlib import suppress

import pytest

from accmon.cli import parser
from accmon.errors import UsageError
from accmon.output.rows import Table
from accmon.output.template import Template
from tests.machine import REPOSITORY
from tests.snapshots import gpu, process, snapshot
from tests.standins.nvml import GIB, uuid

SAMPLE = snapshot(
    0, [gpu(0, 90, power_watts=61.25), gpu(1, None)], [process("a", command="=\x1b{x}")]
)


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
    steady = [key for key in ("id", "pid", "name", "user", "kind", "command") if key in stored]
    assert [row[key] for key in steady] == [str(stored[key]) for key in steady]
    if "missing" in stored:
        assert json.loads(row["missing"]) == stored["missing"]


def test_without_once_a_template_streams_also_on_a_terminal(machine):
    terminal = machine.terminal("--demo", "--interval", 0.1, "--device", 7, "--format", "<{index}>")
    terminal.wait_for("<7>\n<7>\n<7>")
    counted = machine.accmon("--demo", "--interval", 0.1, "--count", 2, "--format", "{index}")
    assert counted.stdout.split() == list("01234567") * 2


@pytest.mark.parametrize(
    ("template", "lines"),
    [
        ("{utilization_percent}%", ["90%", "–%"]),
        (
            "{index:3}|{utilization_percent:4.1f}|{name:9}|",
            ["  0|90.0|Test GPU |", "  1|   –|Test GPU |"],
        ),
        ("{index:<2}{state:>3} {power_watts:.0f}", ["0  ok 61", "1  ok 100"]),
        (r"{{{host}}}\t{memory_total_bytes:9h}", ["{node}\t 40.0 GiB"] * 2),
        ("{simulated} {throttle_reasons} {name:.1f}", ["false none Test GPU"] * 2),
    ],
)
def test_a_template_gives_a_line_for_each_row(template, lines):
    assert Template(template, Table("devices")).lines(SAMPLE).splitlines() == lines


def test_outside_text_in_a_template_stays_text():
    assert Template("{command}", Table("processes")).lines(SAMPLE) == "=\\x1b{x}\n"


@pytest.mark.parametrize(
    "template",
    [
        *("{name.__class__}", "{name[0]}", "{missing[x]}", "{0}", "{}", "{name!r}", "{label}"),
        *("{index:{index}}", "{index:9999999999}", "{index:c}", "{__class__}", "{index", "}"),
    ],
)
def test_a_template_reaches_keys_and_nothing_else(template):
    with pytest.raises(UsageError):
        Template(template, Table("devices"))


def test_any_template_is_refused_or_works():
    chance, worked = random.Random(1), 0
    pieces = [*"{{}}::<>.!h1f9[]\\", "{index", "{name", "{fan_percent", "{xids", "}", "}"]
    for _ in range(5000):
        with suppress(UsageError):
            template = Template("".join(chance.choices(pieces, k=4)), Table("devices"))
            worked += template.lines(SAMPLE).count("\n") == 2
    assert worked > 100


@pytest.mark.parametrize(
    ("key", "advice"),
    [
        ("utilisation_percent", "Did you mean utilization_percent?"),
        ("memory.used", "Did you mean memory_used_bytes?"),
        ("temperature.gpu", "Did you mean temperature_celsius?"),
        ("Index", "Did you mean index?"),
        ("uuid", "Did you mean id?"),
        ("pid", "--table processes"),
        ("z" * 100_000, "Their keys are time, host"),
    ],
    ids=lambda value: value[:20],
)
def test_a_misspelt_key_is_refused_with_the_nearest(key, advice):
    with pytest.raises(UsageError, match=re.escape(advice)):
        Table("devices").require([key], "--fields")


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("--csv --fields index,memory_fre_bytes", "memory_free_bytes?"),
        ("--format=csv,noheader", "--csv"),
        ("--json --fields index", "whole snapshots"),
        ("--csv --format {index}", "choose one"),
        ("--csv --table users", "devices, processes, jobs"),
        ("--table processes report", "jobs, devices, users"),
    ],
)
def test_wrong_usage_prints_nothing(machine, arguments, words):
    done = machine.accmon(*arguments.split(), status=2)
    assert (words in done.stderr, done.stdout) == (True, "")


def test_report_has_tables_of_its_own():
    tables = (parser.parse(words.split()).table for words in ("report", "--table users report", ""))
    assert list(tables) == ["jobs", "users", None]


def test_the_docs_examples_and_keys_are_accepted(machine):
    page = (REPOSITORY / "docs" / "scripting.md").read_text()
    examples = re.findall(
        r"(?:^|`|\()accmon (--[^`#\n)]*(?:--fields|--format|--table)[^`#\n)]*)", page, re.M
    )
    assert len(examples) >= 8
    for example in examples:
        options = parser.parse(shlex.split(example))
        table = Table(options.table or "devices")
        table.require(options.fields, "--fields")
        assert options.format is None or Template(options.format, table).lines(SAMPLE) is not None
    translated = re.findall(
        r"^\| `[a-z_.]+`[^|]*\| ([^|]*) \|", page.partition("## From nvidia-smi")[2], re.M
    )
    keys = re.findall(r"`(\w+)`", " ".join(translated))
    assert len(keys) > 20
    Table("devices").require(keys, "the docs")


@pytest.mark.parametrize("command", parser._COMMANDS)
def test_help_fits_80_columns_and_has_every_option_under_a_heading(command, capsys):
    with pytest.raises(SystemExit):
        parser.parse([command, "--help"] if command else ["--help"])
    text = capsys.readouterr().out
    assert max(map(len, text.splitlines())) <= 80
    hidden = {"--heartbeat", "--readonly"} if command else {"--heartbeat"}
    listed = re.findall(r"^  (--[\w-]+)", text, re.M)
    assert set(listed) - {"--version"} == set(parser._options_of(command)) - hidden
    assert max(section.count("\n  -") for section in text.split("\n\n")) <= 8
