"""An output replaces only an empty file, or one of its own kind."""

import gzip
import json
import os
from pathlib import Path

import pytest

from accmon.cli.main import main
from accmon.errors import Failure
from accmon.recording.recorder import Recorder
from tests.machine import can_unshare
from tests.releases import command_of, source_of
from tests.snapshots import eventful, write_lines, write_recording

OTHERS = {
    "recording": lambda lines: write_recording(lines.with_name("db"), eventful(3)).read_bytes(),
    "lines": Path.read_bytes,
    "one snapshot": lambda lines: lines.read_bytes().splitlines()[0],
    "BOM": lambda lines: lines.read_text().encode("utf-8-sig"),
    "UTF-16": lambda lines: lines.read_text().encode("utf-16"),
    "nohup": lambda lines: b"nohup: ignoring input\n" + lines.read_bytes(),
    "gzip": lambda lines: gzip.compress(lines.read_bytes()),
    "web page": lambda _: b"<!DOCTYPE html>\n<html><head><title>My lab</title>",
    "script": lambda _: b"import torch\n",
    "nesting": lambda _: b"[" * 100_000,
}


@pytest.fixture
def lines(tmp_path):
    return write_lines(tmp_path / "a.jsonl", eventful(3))


@pytest.mark.parametrize("kind", OTHERS)
def test_neither_a_page_nor_a_runs_report_replaces_another_file(machine, lines, capsys, kind):
    path, ran = machine.write("/precious", content := OTHERS[kind](lines)), machine.root / "ran"
    assert main(["report", "--html", str(path), str(lines)]) == 2
    assert f"would overwrite {path}" in capsys.readouterr().err
    refusal = machine.accmon("run", "--report", path, "touch", ran, status=2).stderr
    assert f"would overwrite {path}" in refusal
    assert (path.read_bytes(), ran.exists()) == (content, False)


@pytest.mark.skipif(not can_unshare("-U"), reason="needs a user namespace")
def test_a_file_that_cannot_be_read_is_not_replaced(machine, lines):
    path = write_recording(machine.directory / "theirs.db", eventful(3))
    content = path.read_bytes()
    path.chmod(0)
    # There even root is held to a file's mode.
    done = machine.accmon("report", "--html", path, lines, before=["unshare", "-U"], status=2)
    path.chmod(0o600)
    assert ("would overwrite" in done.stderr, path.read_bytes()) == (True, content)


def test_each_replaces_an_empty_file_and_its_own_but_not_the_others(machine, lines):
    page, report = machine.write("/page"), machine.write("/report")
    for status in 3, 4:
        machine.accmon("report", lines, "--html", page, "--price", status)
        machine.accmon("run", "--report", report, "sh", "-c", f"exit {status}", status=status)
    assert "4.00/kWh" in page.read_text()
    assert json.loads(report.read_text())["exit_status"] == 4
    machine.accmon("report", lines, "--html", report, status=2)
    machine.accmon("run", "--report", page, "true", status=2)
    report.write_text(report.read_text() * 2)
    machine.accmon("run", "--report", report, "true", status=2)


def test_what_the_released_version_wrote_is_replaced(machine, lines):
    page, report = machine.directory / "page", machine.directory / "report"
    old = command_of(machine, source_of("fd0348a"))
    assert machine.spawn(old, "report", lines, "--html", page).wait() == 0
    assert machine.spawn(old, "run", "--report", report, "true").wait() == 0
    machine.accmon("report", lines, "--html", page, "--price", 4)
    machine.accmon("run", "--report", report, "false", status=1)
    assert "4.00/kWh" in page.read_text()
    assert json.loads(report.read_text())["exit_status"] == 1


def test_what_the_command_itself_wrote_there_stays(machine):
    path = machine.directory / "results.json"
    done = machine.accmon("run", "--report", path, "sh", "-c", f"echo 0.93 >{path}")
    assert f"cannot write the report to {path}: it holds something else" in done.stderr
    assert path.read_text() == "0.93\n"


def test_a_new_recording_touches_no_file_beside_it(tmp_path):
    neighbours = "lab.db.new", "lab.db.new-journal"
    for name in neighbours:
        (tmp_path / name).write_text("mine")
    write_recording(tmp_path / "lab.db", eventful(3))
    assert sorted(os.listdir(tmp_path)) == ["lab.db", *neighbours]


@pytest.mark.parametrize("exists", [False, True])
@pytest.mark.parametrize("ending", [".lock", ".pending", "-journal"])
def test_a_recorder_refuses_to_use_the_name_of_somebodys_file(tmp_path, ending, exists):
    path, theirs = tmp_path / "lab.db", tmp_path / f"lab.db{ending}"
    if exists:
        write_recording(path, eventful(3))
    theirs.write_text("ask before you delete this\n")
    with pytest.raises(Failure, match=f"needs the name {theirs}"):
        Recorder(str(path), 1e10)
    assert (theirs.read_text(), path.exists()) == ("ask before you delete this\n", exists)
