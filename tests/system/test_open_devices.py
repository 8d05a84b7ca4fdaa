"""The search for who has a device open, on real processes."""

import subprocess

import pytest

from accmon import system
from accmon.system.open_devices import OpenDevices, SearchPace, nodes_open_in

NODES = ("/dev/toy",)
NEVER = SearchPace(longest_wait_seconds=3600, budget=0)


class Opener:
    """A process that opens the node only when it is told to."""

    def __init__(self, machine):
        self.node = str(machine.write("/dev/toy0"))
        script = f"read line; exec 7<{self.node}; echo; read line"
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        self.process = machine.spawn("sh", "-c", script, bufsize=0, **pipes)
        self.pid = self.process.pid

    def open(self):
        self.process.stdin.write(b"\n")
        self.process.stdout.readline()


@pytest.fixture
def opener(machine, monkeypatch):
    """It is a minute old."""
    uptime = system.uptime
    monkeypatch.setattr(system, "uptime", lambda: uptime() + 60)
    monkeypatch.setattr("accmon.system.files.ROOT", str(machine.root))
    opener = Opener(machine)
    monkeypatch.setattr(system, "all_pids", lambda: [opener.pid] * (opener.process.poll() is None))
    return opener


def search(pace):
    devices = OpenDevices(NODES, lambda opening: opening, pace)
    devices.update(sweep=False)
    return devices


def test_only_the_nodes_that_are_asked_for_are_given(opener):
    assert nodes_open_in(opener.pid, NODES) == {}
    opener.open()
    assert nodes_open_in(opener.pid, NODES) == {f"/proc/{opener.pid}/fd/7": opener.node}


@pytest.mark.parametrize(
    ("pace", "sweep", "is_found"),
    [
        (NEVER, False, False),
        (NEVER, True, True),
        (SearchPace(longest_wait_seconds=0, budget=1), False, True),
        (SearchPace(longest_wait_seconds=0, budget=0), False, False),
        (SearchPace(longest_wait_seconds=3600, budget=0, young_seconds=120), False, True),
        (SearchPace(longest_wait_seconds=3600, budget=0, young_seconds=30), False, False),
    ],
)
def test_a_late_opener_is_found_by_a_sweep_in_its_turn_or_while_young(
    opener, pace, sweep, is_found
):
    devices = search(pace)
    opener.open()
    assert devices.update(sweep) == sweep
    assert (opener.pid in devices.by_pid) == is_found


def test_a_holder_is_remembered_until_it_ends(opener):
    opener.open()
    devices = search(NEVER)
    devices.update(sweep=False)
    assert devices.by_pid[opener.pid].opened_after is None
    opener.process.kill()
    opener.process.wait()
    devices.update(sweep=False)
    assert devices.by_pid == {}
