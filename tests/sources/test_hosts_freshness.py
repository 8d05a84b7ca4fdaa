"""A host is up only while its readings are new, whatever its link and its clock do."""

import os
import sys
from contextlib import closing

import pytest

from accmon.model.settings import Settings
from accmon.model.times import epoch
from accmon.model.wire import encode
from accmon.sources.host_stream import HostClock, HostStream
from accmon.sources.ssh import SshSource
from tests.machine import descendants
from tests.snapshots import START, StillClocks, gpu, process, snapshot, write_lines
from tests.sources.test_hosts import (
    hosts_once,
    sshd,  # noqa: F401
)
from tests.standins import far_end, slow_link
from tests.standins.sshd import needs_sshd, write_script

HEARTBEAT = b"#alive\n"


class Link:
    """A host's stream, on clocks that the test moves."""

    def __init__(self, interval=1):
        self.clocks = StillClocks()
        self.stream = HostStream("far", Settings(interval), self.clocks)
        self.statuses = []

    def wait_until(self, second, beating=False):
        """As the source does, it looks four times a second."""
        while self.clocks.seconds < second and not self.stream.has_failed:
            self.clocks.seconds += 0.25
            if beating and self.clocks.seconds % 2 == 0:
                self.stream.feed(HEARTBEAT)
            self.stream.check()
            if status := self.stream.status():
                self.statuses.append((self.clocks.seconds, status))

    def send(self, its_second, **more):
        sent = snapshot(its_second, [gpu()], interval_seconds=self.stream.interval, **more)
        return self.stream.feed(encode(sent).encode() + b"\n")

    @property
    def went_down(self):
        """When it was first said to be, and why."""
        down = ((at, each.host) for at, each in self.statuses if each.host.state == "unreachable")
        return next(((at, host.detail) for at, host in down), None)


@pytest.mark.parametrize("beating", [False, True])
def test_a_host_without_new_readings_is_down_and_later_given_up(beating):
    link = Link()
    assert link.send(0)[0].devices
    link.wait_until(100, beating)
    assert link.went_down == (6.25, "slow: no new readings for 6 s")
    assert not any(each.devices for _, each in link.statuses)
    assert (link.stream.has_failed, link.clocks.seconds) == (True, 66.25)


def test_a_host_is_up_again_with_its_newest_snapshot():
    link = Link()
    link.send(0)
    link.wait_until(20)
    lines = "".join(encode(snapshot(second, [gpu()])) + "\n" for second in (5, 19, 20))
    assert [each.timestamp for each in link.stream.feed(lines.encode())] == [START + 20]
    assert link.stream.status() is None


@pytest.mark.parametrize(("interval", "down_at"), [(1, 6.25), (3600, 10.25)])
def test_a_host_that_repeats_itself_is_down(interval, down_at):
    link = Link(interval)
    assert link.send(0)
    for second in range(1, 12):
        link.wait_until(second)
        assert link.send(0) == []
    assert link.went_down == (down_at, "stuck: it repeats an old snapshot")


def test_a_long_interval_does_not_hide_a_host_that_has_stopped():
    link = Link(3600)
    link.send(0)
    link.wait_until(600, beating=True)
    assert link.went_down is None
    link.wait_until(700)
    assert link.went_down == (610.25, "no answer for 10 s")
    # A new connection brings a snapshot at once.
    assert link.stream.has_failed
    link.stream.start()
    assert link.send(610.25)[0].devices


@pytest.mark.parametrize(("beats_until", "down_at"), [(0, 12.25), (20, 30.25), (100, 57.25)])
def test_a_first_snapshot_may_take_longer_while_the_hosts_accmon_runs(beats_until, down_at):
    link = Link()
    link.wait_until(beats_until, beating=True)
    link.wait_until(100)
    assert link.statuses[0][1].host.state == "starting"
    assert link.went_down == (down_at, f"slow: no answer for {down_at:.0f} s")


def test_a_clock_that_goes_back_an_hour_is_no_delay_and_the_times_stay_ours():
    link = Link()
    for second in range(20):
        link.wait_until(second)
        stepped = {"its_second": second - 3600, "stream": "b"}
        (shown,) = link.send(second) if second < 3 else link.send(**stepped)
        assert shown.timestamp == pytest.approx(START + second, abs=0.1)
    assert link.went_down is None


def test_readings_are_old_after_this_machine_was_suspended():
    link = Link()
    link.send(0)
    link.clocks.time = lambda: START + 3600
    link.wait_until(1)
    assert link.went_down == (0.25, "slow: no new readings for 3600 s")


@pytest.mark.parametrize(("pace", "asked"), [(2, 3), (4, 5)])
def test_a_slow_link_is_asked_for_readings_less_often(pace, asked):
    link, sent = Link(), 0
    while not link.stream.has_failed:
        link.wait_until(pace * sent)
        for shown in link.send(sent):
            assert link.clocks.time() - shown.timestamp <= 4
        sent += 1
    assert "slow: its readings arrive" in link.stream.status().host.detail
    assert link.stream.interval == asked


def test_the_snapshots_before_an_unreadable_line_are_kept():
    link = Link()
    assert len(link.stream.feed(encode(snapshot(0, [gpu()])).encode() + b'\n{"schema":\n')) == 1
    assert link.stream.has_failed
    assert "it sent something unreadable" in link.stream.status().host.detail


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


def test_logins_begin_eight_at_a_time_and_none_waits_for_anothers_answer(tmp_path, monkeypatch):
    write_script(tmp_path / "ssh", "exec sleep 600")
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    own, counts = os.getpid(), []
    before = set(descendants(own))

    def is_login(each):
        # The shell that ends them after us is no login.
        return each not in before and each.ppid() == own and each.name() in ("ssh", "sleep")

    with closing(SshSource([f"host{n}" for n in range(9)], Settings(), None)) as source:
        while len(set(counts)) < 2:
            source.receive(1)
            counts.append(len(descendants(own, is_login)))
    assert sorted(set(counts)) == [8, 9]
