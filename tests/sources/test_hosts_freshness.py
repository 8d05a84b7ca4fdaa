"""A host is up only while its readings are new, whatever its link and its clock do."""

import os
import sys
from contextlib import closing

import pytest

from accmon.model.settings import Settings
from accmon.model.times import epoch
from accmon.sources.host_clock import HostClock
from accmon.sources.ssh import SshSource
from tests.machine import descendants
from tests.recording.test_compatibility import (
    released,  # noqa: F401
    released_source,  # noqa: F401
)
from tests.snapshots import START, gpu, process, snapshot, write_lines
from tests.sources.test_hosts import (
    far_accmons,
    hosts_once,
    sshd,  # noqa: F401
)
from tests.standins import far_end, slow_link
from tests.standins.sshd import needs_sshd, write_script
from tests.terminal import wait_for


@pytest.fixture
def lab(sshd):  # noqa: F811
    """Each host misbehaves as its name says. `options` start the stand-in there."""
    rows = [process(f"job{n}", 5) for n in range(20)]
    path = write_lines(sshd.home / "snapshot", [snapshot(0, [gpu()], rows)])
    faults = "silent", "repeats", "steps", "bulky"
    sshd.configure(
        "".join(f"Host {each}\nSetEnv BROKEN={each}\n" for each in faults)
        + f"Host bulky compressible\nProxyCommand {sys.executable} -S {slow_link.__file__} %p 8000"
    )
    sshd.options = "--remote-command", f"{sys.executable} -S {far_end.__file__} {path}"
    return sshd


def is_down(snapshot):
    return snapshot["host"]["state"] == "unreachable"


def of(stream, host):
    return [each for each in stream.seen if each["host"]["name"] == host]


@needs_sshd
def test_a_host_that_falls_silent_or_repeats_itself_is_down(machine, lab):
    stream = machine.stream("--host", "silent,repeats,steps", *lab.options)
    stream.until(lambda _: all(any(map(is_down, of(stream, h))) for h in ("silent", "repeats")))
    for host, words in ("silent", "no new readings"), ("repeats", "repeats an old snapshot"):
        first, second, *_ = of(stream, host)
        assert first["devices"] and not second["devices"]
        assert words in second["host"]["detail"]
    # A clock that goes back an hour is no delay, and the times that come out stay ours.
    stepped = of(stream, "steps")
    assert len(stepped) > 5 and not any(map(is_down, stepped))
    assert all(abs(epoch(each["time"]) - float(each["host"]["detail"])) < 3 for each in stepped)


@needs_sshd
def test_a_long_interval_does_not_hide_a_host_that_has_stopped(machine, lab):
    repeating = machine.stream("--host", "repeats", "--interval", "3600", *lab.options)
    stream = machine.stream("--host", "a", "--interval", "3600")
    assert stream.next()["devices"]
    far = far_accmons(lab)[0]
    machine.on_exit(far.kill)
    far.suspend()
    assert "no answer for" in stream.next()["host"]["detail"]
    assert stream.next()["devices"]
    assert [is_down(repeating.next()) for _ in range(2)] == [False, True]


@needs_sshd
def test_the_released_version_is_watched_without_what_it_lacks(machine, lab, released):  # noqa: F811
    options = "--host", "a", "--remote-command", released, "--interval", "60", "--vendor", "nvidia"
    stream = machine.stream(*options)
    assert len(stream.next()["devices"]) == 2
    (ssh,) = descendants(stream.process.pid, lambda each: each.name() == "ssh")
    assert "ServerAliveInterval=1" in ssh.cmdline()


@needs_sshd
def test_a_slow_link_gives_new_readings_less_often(machine, lab):
    stream = machine.stream("--host", "bulky,compressible", "--interval", "0.3", *lab.options)
    stream.until(lambda each: each["devices"] and each["interval_seconds"] > 1)
    bulky = of(stream, "bulky")
    assert any(is_down(each) and "slow" in each["host"]["detail"] for each in bulky)
    # The other's times tell when each line came out.
    now = 0.0
    for each in stream.seen:
        now = max(now, epoch(each["time"]))
        if each["devices"]:
            assert now - float(each["host"]["detail"]) < 8
    # Its 30 kB would take four seconds each, uncompressed.
    assert not any(map(is_down, of(stream, "compressible")))


@needs_sshd
def test_an_impossible_reading_is_unknown_and_the_others_stand(machine, lab):
    devices = gpu(0, -500), gpu(1, 500, temperature_celsius=-500, fan_percent=110), gpu(2, 100)
    write_lines(
        lab.home / "snapshot", [snapshot(0, devices, [process("job", 900, cpu_percent=900)])]
    )
    found = hosts_once(machine, "--host", "a", *lab.options)["a"]
    invalid = [
        {key for key, reason in each["missing"].items() if reason == "invalid"}
        for each in found["devices"] + found["processes"]
    ]
    load = "utilization_percent"
    assert invalid == [{load}, {load, "temperature_celsius"}, set(), {load}]
    assert [(each[load], each["power_watts"]) for each in found["devices"]] == [
        (None, 100),
        (None, 100),
        (100, 100),
    ]


def follow(clock, its_second, our_second, stream="a"):
    """When the snapshot was taken, in our seconds."""
    taken_at = clock.taken_at(snapshot(its_second, [], stream=stream), START + our_second)
    return taken_at and pytest.approx(taken_at - START, abs=0.1)


@pytest.mark.parametrize("skew", [0, 1.5, -3600, 86400])
def test_a_delay_is_told_from_another_clock(skew):
    clock = HostClock()
    assert [follow(clock, n + skew, 10 * n) for n in range(4)] == [0, 1, 2, 3]
    # A collector that starts again, or a clock that steps, does not make a backlog new.
    assert follow(clock, 4 + skew, 31, stream="b") == 4
    assert follow(clock, 5 + skew - 900, 32, stream="c") == 5


def test_a_clock_that_runs_slow_for_days_is_no_delay():
    clock = HostClock()
    for second in range(0, 5 * 86400, 3600):
        assert follow(clock, second * 0.9995, second) == second


def test_a_repeat_is_known_across_connections():
    clock = HostClock()
    assert [follow(clock, 5, 5), follow(clock, 5, 6)] == [5, None]
    clock.start_connection(START + 19)
    assert [follow(clock, 5, 20), follow(clock, 2, 21)] == [None, 21]


@pytest.mark.parametrize(("connected", "shown"), [(-1, 0), (2.5, 3)])
def test_a_first_snapshots_time_stands_if_it_fits_the_connection(connected, shown):
    clock, sent = HostClock(), snapshot(0, [])
    clock.start_connection(START + connected)
    clock.taken_at(sent, START + 3)
    assert clock.corrected(sent).timestamp == START + shown


def test_a_process_keeps_its_start_until_a_clock_steps():
    clock, seen = HostClock(), []
    for its_second, our_second in (0, 60.4), (1, 61.1), (2, 62), (33, 63):
        sent = snapshot(its_second, [gpu()], [process("job")])
        clock.taken_at(sent, START + our_second)
        corrected = clock.corrected(sent)
        seen.append((corrected.stream, round(epoch(corrected.processes[0].started) - START, 1)))
    assert seen == [("+1", -39.6)] * 3 + [("+2", -70)]


def test_logins_wait_for_those_that_use_the_cpu_but_not_for_those_that_wait(tmp_path, monkeypatch):
    write_script(tmp_path / "ssh", "while :; do :; done")
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")

    def logins():
        own = os.getpid()
        return descendants(own, lambda each: each.ppid() == own and each.name() == "ssh")

    def let_each_compute():
        goals = {each: sum(each.cpu_times()[:2]) + 0.04 for each in logins()}
        wait_for(lambda: all(sum(each.cpu_times()[:2]) > goal for each, goal in goals.items()))

    with closing(SshSource([f"host{n}" for n in range(9)], Settings(), None)) as source:
        for _ in range(4):
            source.receive(1)
            let_each_compute()
        assert len(logins()) == 8
        for each in logins():
            each.suspend()
        wait_for(lambda: source.receive(1) and len(logins()) == 9, "the ninth login")
