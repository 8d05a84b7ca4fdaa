"""Loader workers, as real processes under the name that PyTorch gives them."""

import os
import sys

import pytest

from accmon import system
from accmon.collector.loaders import LoaderMeter
from tests.machine import descendants
from tests.standins.nvml import GIB
from tests.terminal import wait_for

pytestmark = pytest.mark.skipif(
    not (system.IS_LINUX and os.path.exists(f"/proc/self/task/{os.getpid()}/children")),
    reason="needs the kernel's lists of children",
)

# Each argument is a child: its name, whether it works, and whether a fork server starts it.
TRAINER = """
import os, sys, time
for name, does, *served in (word.split(",") for word in sys.argv[1:]):
    if os.fork() == 0:
        if served and os.fork():
            time.sleep(600)
        with open("/proc/self/comm", "w") as comm:
            comm.write(name)
        while does == "works":
            pass
        time.sleep(600)
time.sleep(600)
"""


def trainer(machine, *children):
    pid = machine.spawn(sys.executable, "-c", TRAINER, *children).pid
    names = {each.partition(",")[0] for each in children}
    wait_for(lambda: len(descendants(pid, lambda p: p.name() in names)) == len(children), "forks")
    return pid


def test_a_snapshot_has_the_workers_that_are_at_work(machine):
    pid = trainer(machine, "pt_data_worker,works,served", "pt_data_worker,rests")
    machine.gpus().run(0, (pid, GIB, 20))

    def loader():
        (row,) = machine.snapshot()["processes"]
        return row["loader"] if row["loader"] and row["loader"]["workers"] == 1 else None

    found = wait_for(loader, "one worker at work")
    assert found["cpu_percent"] + found["queue_percent"] >= 50


def test_a_process_without_workers_has_no_loader(machine):
    pid, later = trainer(machine, "reward,rests"), system.uptime() + 10
    assert LoaderMeter().read(pid, later) is None
    assert LoaderMeter().read(trainer(machine, "pt_data_worker,rests"), later).cpu_percent == 0
