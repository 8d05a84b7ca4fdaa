"""`free --host`."""

import json
import socket

import pytest
from msgspec.structs import replace

from accmon.errors import Failure
from accmon.model.snapshot import Job, status_snapshot
from accmon.run.lab import choose_on_hosts
from accmon.run.plan import DeviceRequest
from accmon.sources.base import Source, Update
from tests.machine import line_with
from tests.run.test_free import card
from tests.run.test_queue import Run
from tests.snapshots import snapshot
from tests.sources.test_hosts import sshd  # noqa: F401
from tests.standins.nvml import GIB, uuid
from tests.standins.sshd import needs_sshd
from tests.terminal import PATIENCE

DOWN = status_snapshot("down", "unreachable", "connection refused", 1)


class Lab(Source):
    """Gives one snapshot at a time."""

    def __init__(self, snapshots):
        super().__init__(list(dict.fromkeys(each.host.name for each in snapshots)))
        self.left = list(snapshots)

    def receive(self, timeout):
        return Update([self.left.pop(0)])


def host(name, *availabilities, jobs=()):
    cards = [card(index, availability=each) for index, each in enumerate(availabilities)]
    return snapshot(0, cards, tasks=jobs, host=name)


def room(*snapshots, told=None, **request):
    tell = (told if told is not None else []).append
    choices = choose_on_hosts(DeviceRequest(**request), Lab(snapshots), tell)
    return [(c.pool.snapshot.host.name, [each.index for each in c.devices]) for c in choices]


def test_hosts_with_enough_are_listed_the_best_first_and_a_silent_one_is_named():
    lab = host("a", "busy", "free"), DOWN, host("b", "free", "free"), host("c", "held", "busy")
    told = []
    assert room(*lab, told=told) == [("b", [0, 1]), ("a", [1])]
    assert told == ["some hosts could not be asked:\n  down: connection refused"]
    assert room(*lab, count=2) == [("b", [0, 1])]
    assert room(*lab, count=2, memory=GIB) == [("b", [0, 1]), ("a", [1, 0]), ("c", [0, 1])]


def test_memory_to_spare_is_not_offered_where_a_run_has_it_or_waits_for_it():
    claim = Job("process:1", "process", "train.py", assigned_devices=(uuid(0),))
    waiter = replace(claim, state="waiting", queue_position=1, assigned_devices=None)
    lab = host("a", "busy", "busy", jobs=[claim]), host("b", "busy", jobs=[waiter])
    assert room(*lab, memory=GIB) == [("a", [1])]


def test_a_wait_ends_when_some_host_has_room():
    told = []
    lab = host("a", "busy"), DOWN, host("a", "busy"), host("down", "free")
    assert room(*lab, wait=True, told=told) == [("down", [0])]
    assert told == ["waiting for 1 free GPU:\n  a: GPU 0: busy\n  down: connection refused"]


@pytest.mark.parametrize(
    ("lab", "asked", "cause"),
    [
        ([host("a", "free", "busy")], {"count": 2}, "on any one host:\n  a: only GPU 0 would do"),
        ([host("a", "free")], {"count": 2, "wait": True}, "can never be had"),
        ([host("a", "busy")], {"wait": True, "timeout": 0}, "gave up"),
        ([DOWN], {"wait": True}, "no host could be asked"),
    ],
)
def test_a_lack_of_room_is_explained_for_each_host(lab, asked, cause):
    with pytest.raises(Failure, match=cause):
        room(*lab, **asked)


@needs_sshd
def test_over_ssh_a_gpu_that_is_kept_for_a_waiter_is_no_room(machine, driver, sshd):  # noqa: F811
    driver.add_gpu()
    first = Run(machine, 1, env=driver.env).starts()
    second = Run(machine, 2, "--wait", "--device", "0,1", "--name", "next", env=driver.env).waits()
    # Our own variable says nothing of another host's GPUs.
    machine.env["CUDA_VISIBLE_DEVICES"] = "0"
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        sshd.configure(f"Host down\nPort {closed.getsockname()[1]}\n")
        done = machine.accmon("free", "--host", "gpu03,down")
    assert done.stdout == "gpu03 2\n" and "down: " in done.stderr
    found = json.loads(machine.accmon("free", "--host", "gpu03", "--json").stdout)
    assert (found["host"], found["devices"][0]["id"]) == ("gpu03", uuid(2))
    waiter = machine.snapshot("--host", "gpu03")["jobs"][-1]
    assert (waiter["name"], waiter["state"], waiter["queue_position"]) == ("next", "waiting", 1)
    asker = machine.start("free", "--host", "gpu03", "--gpus", 3, "--wait", bufsize=0)
    line_with("waiting for 3 free GPUs", asker)
    first.finish()
    second.starts().finish()
    assert asker.communicate(timeout=PATIENCE)[0] == b"gpu03 0,1,2\n"
