"""`accmon doctor --host`, through a real ssh client and a real sshd on loopback."""

import json
import socket

import pytest

from accmon.doctor import lab
from tests.doctor.examination import bare_metal, examine, prose
from tests.machine import ACCMON
from tests.releases import command_of, source_of
from tests.standins.sshd import Sshd, needs_sshd, write_script

VERSION_0_1, VERSION_0_2 = "9127bd0", "fd0348a"


@pytest.fixture
def sshd(machine):
    """Its hosts have the GPUs. The login script talks, and this machine has no driver."""
    bare_metal(machine)
    sshd = Sshd(machine.directory / "ssh", machine.env)
    machine.on_exit(sshd.close)
    script = f'printf "Welcome!"; [ "$BROKEN" ] && export CUDA_VISIBLE_DEVICES=; exec {ACCMON} "$@"'
    write_script(sshd.home / ".local/bin/accmon", script)
    machine.env["PATH"] = f"{sshd.bin}:{machine.env['PATH']}"
    machine.without_library()
    return sshd


@needs_sshd
def test_each_trouble_is_said_once_with_its_hosts(machine, sshd):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        sshd.configure(
            f"Host down?\nPort {closed.getsockname()[1]}\nHost gpu1 gpu2\nSetEnv BROKEN=1\n"
        )
        done = machine.accmon("doctor", "--host", "gpu[1-3],down[1-2]", status=1)
    assert done.stdout.splitlines()[0] == (
        "A job cannot start on gpu[1-2]. Whether a job can start could not be checked on "
        "down[1-2]. A job can start on gpu3."
    )
    text = prose(done)
    assert "FAIL gpu[1-2]: cuda-start: CUDA does not start: an empty CUDA_VISIBLE_DEVICES" in text
    assert "FAIL down[1-2]: driver: Not examined: ssh: connect to host" in text
    assert "skip gpu[1-3]: boinc:" in text
    assert text.count("does not start") == 1


@needs_sshd
def test_a_device_that_a_host_lacks_is_not_blamed_on_ssh(machine, sshd):
    assert examine(machine, "--host", "gpu1", "--device", 9).said("driver") == (
        "Not examined: No device matches --device 9. The indices here are 0-1. "
        "Give options that suit that host."
    )


@needs_sshd
def test_a_host_with_the_released_version(machine, sshd):
    options = "--host", "old", "--remote-command", command_of(machine, source_of(VERSION_0_2))
    found = examine(machine, *options, "--device", 1, "--vendor", "all")
    assert (found.can_start, found.alarms) == (True, {})
    assert found.checks["devices"]["hosts"] == ["old"]
    assert found.said("devices").startswith("GPU 1: found")


@needs_sshd
@pytest.mark.parametrize(
    ("more", "words"),
    [((), "too old to try"), (("--python", "python3"), "too old for these options")],
)
def test_a_host_with_the_first_version_is_told_to_upgrade(machine, sshd, more, words):
    options = "--host", "old", "--remote-command", command_of(machine, source_of(VERSION_0_1))
    found = examine(machine, *options, *more)
    assert (found.can_start, found.alarms) == (None, {"driver": "fail"})
    assert words in found.said("driver")
    assert found.said("driver").endswith("Upgrade accmon there.")


def test_a_hosts_report_is_only_text_and_never_a_pass_by_default():
    entry = {"id": "new\n", "status": "splendid", "summary": "\x1b[2J\ud800", "more": 1}
    sent = {"schema": 1, "checks": [entry], "answer": {"can_start": True}}
    (read,) = lab.parse("a", json.dumps(sent)).entries
    assert (read.id, read.status, read.summary) == (r"new\n", "note", r"\x1b[2J\ud800")
    for bad in (sent | {"schema": 2}, sent | {"checks": []}, sent | {"answer": 3}, [], None):
        report = lab.parse("a", json.dumps(bad))
        assert (report.can_start, report.entries[0].status) == (None, "fail")


def report_of(can_start, status, summary="Seen."):
    entry = {"id": "framework", "status": status, "summary": summary}
    sent = {"schema": 1, "checks": [entry], "answer": {"can_start": can_start}}
    return lab.parse("a", json.dumps(sent))


def test_hosts_that_are_only_in_use_are_told_from_broken_ones():
    reports = {"a": report_of(True, "pass"), "tpu1": report_of(False, "note")}
    answer = lab.joined(reports | {"tpu2": reports["tpu1"]}).answer
    assert answer.can_start is False
    assert answer.summary == "In use, with no fault found: tpu[1-2]. A job can start on a."
    answer = lab.joined(reports | {"b": report_of(False, "fail")}).answer
    assert answer.summary.startswith("A job cannot start on b. In use, with no fault found: tpu1.")


def test_a_secret_that_an_older_host_sends_is_hidden():
    for start in ("It says", "x" * 3975):
        summary = f"{start} https://me:hunter2hunter2hunter2@hub.example/x"
        assert "hunter2" not in report_of(False, "fail", summary).entries[0].summary
