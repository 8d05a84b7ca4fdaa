"""Long runs and large machines, at a size that suits every test run. The benchmark goes further."""

import gc
import random
import signal
import subprocess
import sys
from functools import lru_cache

import psutil

from tests.machine import descendants, is_gone
from tests.snapshots import churn
from tests.standins.nvml import GIB, MIB, PROMPT
from tests.terminal import wait_for
from tests.tui.view import Scripted, view_of


def empty_bounded_caches():
    """They cannot leak, and how far they still grow depends on which tests ran before."""
    kind = type(lru_cache(abs))
    for each in gc.get_objects():
        if type(each) is kind and each.cache_info().maxsize:
            each.cache_clear()


async def test_the_views_memory_is_flat_as_jobs_come_and_go():
    snapshots, blocks = churn(12_000, gpus=2, processes=4, lifetime=40), []
    async with view_of(Scripted(next(snapshots))) as view:
        for tick, snapshot in enumerate(snapshots, 2):
            view.apply(snapshot)
            if tick % 6000 == 0:
                view.app.show_frame()
                await view.settle()
                empty_bounded_caches()
                gc.collect()
                blocks.append(sys.getallocatedblocks())
    # 600 jobs came and went in between. Keeping them would take over 10,000 blocks.
    assert blocks[1] - blocks[0] < 2500


def test_descriptors_and_threads_are_flat_through_churn_and_kills(machine, driver):
    stream, chance = machine.stream(), random.Random(3)
    parent = psutil.Process(stream.process.pid)

    def one_life():
        job = machine.spawn("sleep", "600")
        driver.run(chance.randrange(2), (job.pid, GIB, 50))
        stream.until(lambda each: job.pid in [row["pid"] for row in each["processes"]])
        stream.next()
        job.kill()
        job.wait()
        driver.run(0)
        driver.run(1)
        stream.until(lambda each: each["devices"] and not each["processes"])

    def footprint():
        stream.until(lambda each: each["devices"][1]["pcie_rx_bytes_per_second"] is not None)
        return [(each.num_fds(), each.num_threads()) for each in (parent, *parent.children())]

    one_life()
    before = footprint()
    for round in range(8):
        if round in (1, 4):
            parent.children()[0].send_signal(chance.choice([signal.SIGKILL, signal.SIGTERM]))
            stream.until(lambda each: each["host"]["state"] == "failed")
        one_life()
    after = footprint()
    # A busy machine may make the collector give each GPU a thread, which it then keeps.
    assert [fds for fds, _ in after] == [fds for fds, _ in before]
    assert after[1][1] <= before[1][1] + 3


def test_64_devices_and_3000_processes(machine):
    driver, real = machine.gpus(64), [machine.sleeper() for _ in range(10)]
    for gpu in range(64):
        gone = range(4_000_000 + 100 * gpu, 4_000_037 + 100 * gpu)
        driver.run(gpu, *((pid, MIB, 1) for pid in (*real, *gone)))
    snapshot = machine.snapshot()
    assert (len(snapshot["devices"]), len(snapshot["processes"])) == (64, 3008)
    terminal = machine.terminal(size=(80, 24))
    terminal.wait_for("of 3008", "more devices")
    terminal.send("\x1b[D\x1b[D")
    terminal.wait_for("63 busy")
    family = descendants(terminal.process.pid)
    terminal.send("q")
    assert terminal.exit_status() == 0
    wait_for(lambda: all(is_gone(each.pid) for each in family))


# Some things are rightly kept for a second, so each count comes a second after the busy stretch.
TICKING = """
import gc, os, sys, time
from accmon.collector.collector import Collector
from accmon.model.settings import Settings
collector = Collector(Settings())
while collector.waiting_for():
    pass
for _ in range(2):
    for _ in range(250):
        assert len(collector.tick().processes) == 2
    time.sleep(1)
    collector.tick()
    gc.collect()
    print(sys.getallocatedblocks(), flush=True)
os._exit(0)
"""


def test_the_collectors_memory_is_flat(machine, driver):
    for gpu in range(2):
        driver.run(gpu, (machine.sleeper(), GIB, 50))
    driver.set(None, PROMPT)
    output = subprocess.check_output([sys.executable, "-c", TICKING], env=machine.env)
    before, after = map(int, output.split())
    assert after - before < 500
