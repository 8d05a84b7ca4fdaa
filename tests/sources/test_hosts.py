"""Other hosts, through a real ssh client and a real sshd on loopback."""

import csv
import json
import socket
import sys
import time

import psutil
import pytest

from accmon.model.times import epoch
from tests.machine import ACCMON, descendants, is_gone
from tests.recording.test_record import record
from tests.snapshots import gpu, process, snapshot, write_lines
from tests.standins.nvml import GIB
from tests.standins.sshd import Sshd, needs_sshd, write_script
from tests.terminal import wait_for

pytestmark = needs_sshd


@pytest.fixture
def sshd(machine, driver):
    """Its hosts have the GPUs, and accmon in ~/.local/bin. This machine has no driver."""
    sshd = Sshd(machine.directory / "ssh", machine.env)
    machine.on_exit(sshd.close)
    write_script(
        sshd.home / ".local/bin/accmon", f'printf "Welcome!\\n{{quota"; exec {ACCMON} "$@"'
    )
    machine.env["PATH"] = f"{sshd.bin}:{machine.env['PATH']}"
    machine.without_library()
    return sshd


@pytest.fixture
def unhappy_hosts(sshd):
    with socket.socket() as closed, socket.create_server(("127.0.0.1", 0)) as silent:
        closed.bind(("127.0.0.1", 0))
        sshd.configure(
            f"Host down\nPort {closed.getsockname()[1]}\n"
            f"Host silent\nPort {silent.getsockname()[1]}\n"
            "Host password\nPubkeyAuthentication no\nHost stranger\nHostKeyAlias unknown\n"
        )
        yield


def hosts_once(machine, *options, **more):
    done = machine.accmon("--once", "--json", *options, **more)
    return {each["host"]["name"]: each for each in map(json.loads, done.stdout.splitlines())}


def far_accmons(sshd):
    return descendants(sshd.process.pid, lambda each: each.name() == "accmon")


def test_every_output_covers_every_host(machine, driver, sshd):
    driver.run(1, (machine.sleeper(), GIB, 60))
    hosts = "--hostfile", machine.write("/hosts", "gpu[01-02] slots=8\r\n"), "--host", "a"
    found = hosts_once(machine, *hosts)
    assert found.keys() == {"a", "gpu01", "gpu02"}
    assert {each["jobs"][0]["verdict"] for each in found.values()} == {"used"}
    table = machine.accmon("--csv", "--count", "2", "--interval", "0.1", "--device", "1", *hosts)
    rows = [
        (row["host"], row["utilization_percent"])
        for row in csv.DictReader(table.stdout.splitlines())
    ]
    assert sorted(rows) == sorted([(host, "60") for host in found] * 2)
    assert machine.accmon("--once", *hosts).stdout.count("2 x A100") == 3


def test_record_and_report_cover_every_host(machine, driver, sshd):
    driver.run(1, (machine.sleeper(), GIB, 60))
    record(machine, "--host", "a,b")
    wait_for(lambda: all(machine.accmon("report", "--host", n, status=None).stdout for n in "ab"))
    # The two names are of one machine, whose job counts once.
    alone = machine.json("report", "--host", "b")
    assert [job["host"] for job in alone["jobs"]] == ["b"]
    assert [user["jobs"] for user in machine.json("report")["users"]] == [1]


def test_each_unhappy_host_gives_sshs_reason(machine, unhappy_hosts):
    found = hosts_once(machine, "--host", "down,password,stranger,fine")
    assert len(found.pop("fine")["devices"]) == 2
    assert {each["host"]["state"] for each in found.values()} == {"unreachable"}
    assert "Connection refused" in found["down"]["host"]["detail"]
    assert "set up a key or an agent" in found["password"]["host"]["detail"]
    assert "Host key verification failed" in found["stranger"]["host"]["detail"]


def test_a_silent_host_holds_up_no_other(machine, unhappy_hosts):
    stream = machine.stream("--host", "silent,fine")
    assert [stream.next()["host"]["name"] for _ in range(5)] == ["fine"] * 5


def test_a_host_without_accmon_is_told_how_to_get_it(machine, sshd):
    (sshd.home / ".local/bin/accmon").unlink()
    assert "make install" in machine.accmon("--once", "--host", "a", status=1).stderr
    command = f"{sys.executable} -m accmon"
    assert hosts_once(machine, "--host", "a", "--remote-command", command)["a"]["devices"]


def test_a_host_on_another_clock_and_version_keeps_its_name_and_its_ages(machine, sshd):
    path = write_lines(sshd.home / "old", [snapshot(0, [gpu()], [process("job")], host="other")])
    raw = json.loads(path.read_text()) | {"novelty": [1]}
    del raw["devices"][0]["power_watts"]
    path.write_text(json.dumps(raw, separators=(",", ":")) + "\n")
    began = time.time()
    found = hosts_once(machine, "--host", "a", "--remote-command", f"cat {path} #")["a"]
    assert began - 0.01 <= epoch(found["time"]) <= time.time()
    assert epoch(found["time"]) - epoch(found["processes"][0]["started"]) == pytest.approx(
        100, abs=0.01
    )
    assert found["devices"][0]["missing"]["power_watts"] == "unreported"


@pytest.mark.parametrize(
    ("command", "words"),
    [
        ("cat /dev/zero", "longer than 16 MiB"),
        ("yes", "flood"),
        ("""echo '{"schema":1,"time":5,"host":{"name":"x"}}'""", "Expected `str`"),
        ("""echo '{"schema":2}'""", "needs a newer accmon"),
        (r"printf 'oh\033]0;owned\a' >&2; exit 3", r"oh\x1b]0;owned"),
    ],
)
def test_what_a_host_sends_is_bounded_checked_and_shown_as_text(machine, sshd, command, words):
    done = machine.accmon("--once", "--host", "a", "--remote-command", f"{command} #", status=1)
    assert words in done.stderr
    assert "\x1b" not in done.stdout + done.stderr


@pytest.mark.parametrize("victim", ["accmon", "ssh"])
def test_no_remote_process_outlives_the_connection(machine, sshd, victim):
    stream = machine.stream("--host", "a", "--interval", "3600")
    stream.next()
    far, near = far_accmons(sshd), descendants(stream.process.pid)
    (ssh,) = (each for each in near if each.name() == "ssh")
    assert (len(far), len(near)) == (2, 2)
    (psutil.Process(stream.process.pid) if victim == "accmon" else ssh).kill()
    wait_for(lambda: all(is_gone(each.pid) for each in far + near), "them to end")


def test_the_overview_follows_a_host_that_drops_off_and_comes_back(machine, driver, sshd):
    pid = machine.sleeper()
    driver.run(1, (pid, 30 * GIB, 60))
    terminal = machine.terminal("--host", "a,b", "--interval", "0.2")
    terminal.wait_for(
        "2 of 4 devices free", "2 of 2 hosts up", f"{psutil.Process().username()} (2)"
    )
    terminal.send("\x1b[B\r")
    terminal.wait_for("accmon  b", str(pid))
    terminal.send("k")
    terminal.wait_for("No signals")
    terminal.send("\x1b")
    terminal.wait_for("2 hosts up")

    sshd.configure("Host b\nPubkeyAuthentication no")
    descendants(terminal.process.pid, lambda each: "b" in each.cmdline())[0].kill()
    terminal.wait_for("1 of 2 hosts up", "1 of 2 devices free", "last data", "Permission denied")
    sshd.configure("")
    terminal.wait_for("2 of 2 hosts up")
    everything = far_accmons(sshd) + descendants(terminal.process.pid)
    terminal.send("q")
    assert terminal.exit_status() == 0
    wait_for(lambda: all(is_gone(each.pid) for each in everything), "them to end")
    assert not is_gone(pid)


@pytest.mark.parametrize(("options", "asked"), [((), "2"), (("--interval", "1"), "1")])
def test_the_view_of_over_100_hosts_asks_less_often_unless_told(machine, options, asked):
    seen = machine.write("/arguments")
    write_script(machine.directory / "bin/ssh", f'echo "$@" >> {seen}; exit 255')
    machine.env["PATH"] = f"{machine.directory / 'bin'}:{machine.env['PATH']}"
    terminal = machine.terminal("--host", "gpu[1-101]", *options)
    terminal.wait_until(lambda _: "\n" in seen.read_text(), "a login")
    assert seen.read_text().splitlines()[0].endswith(f"--interval {asked}")
    if not options:
        terminal.wait_until(lambda text: "every 2s" in text, "the interval")
