"""A week's worth of ticks at speed, from the stand-in driver to every long-running consumer."""

import asyncio
import gc
import multiprocessing
import os
import subprocess
import time
from collections import deque
from contextlib import closing

import psutil
from msgspec.structs import replace

import accmon
from accmon.accounts.events import EventFinder
from accmon.collector.collector import Collector
from accmon.model.events import KINDS
from accmon.model.filters import Filters
from accmon.model.settings import Settings
from accmon.model.times import instant
from accmon.model.wire import decode, encode
from accmon.output.actions import ShellAction
from accmon.output.events import notice_of
from accmon.output.prometheus import Exporter
from accmon.recording.recorder import Recorder
from tests.benchmark.peers import SIZE
from tests.benchmark.workload import BIN, print_table, root_without_gpus
from tests.every_output import Given
from tests.standins.nvml import GIB, PROMPT, Driver
from tests.tui.view import Scripted, view_of

HOUR, DAY, JOBS, NEW_JOB_EVERY = 3600, 86400, 8, 120
# One more than these is left to the queue.
GPUS = 2


def use_queue_and_api():
    """The command keeps its claim until its input is closed."""
    command = [BIN / "accmon", "run", "--gpus", "1", "--wait", "--", "sh", "-c", "echo; cat"]
    pipes = dict.fromkeys(("stdin", "stdout"), subprocess.PIPE)
    with accmon.track() as tracked:
        assert [each.index for each in accmon.free_devices(1, wait=True)] == [GPUS]
    assert tracked.job
    claimant = subprocess.Popen(command, **pipes, stderr=subprocess.DEVNULL)
    claimant.stdout.readline()
    assert accmon.snapshot().devices[GPUS].availability == "allocated"
    return claimant


def ticks(driver):
    """As the parent reads them, stamped a second apart, while real processes come and go."""
    collector = Collector(Settings())
    while collector.waiting_for():
        pass
    jobs, start, claimant = deque(), time.time(), None
    try:
        for tick in range(7 * DAY):
            if tick % NEW_JOB_EVERY == 0:
                jobs.append(subprocess.Popen(["sleep", "3600"]))
                if len(jobs) > JOBS:
                    with jobs.popleft() as ended:
                        ended.kill()
                for gpu in range(GPUS):
                    driver.run(gpu, *((job.pid, GIB, 20) for job in jobs if job.pid % GPUS == gpu))
            if tick % (6 * HOUR) == HOUR:
                claimant = use_queue_and_api()
            elif claimant and tick % HOUR == 600:
                claimant.communicate()
                claimant = None
            snapshot = replace(collector.tick(), time=instant(start + tick), stream="soak")
            yield decode(encode(snapshot))
    finally:
        for job in jobs:
            job.kill()


def soak(directory, driver):
    asyncio.run(soak_in_view(directory, ticks(driver)))


async def soak_in_view(directory, snapshots):
    async with view_of(Scripted(next(snapshots)), SIZE) as view:
        await consume(directory, snapshots, view)


async def consume(directory, snapshots, view):
    scraped = Given([])
    exporter, own = Exporter(scraped, Filters()), psutil.Process()
    finder, action, told = EventFinder(kinds=frozenset(KINDS)), ShellAction("true", print), 0
    print_table(["Day", "RSS in MiB", "Descriptors", "Threads", "Events acted on"], [])
    with closing(Recorder(str(directory / "soak.db"), 30 * DAY)) as recorder:
        for tick, snapshot in enumerate(snapshots, 2):
            view.apply(snapshot)
            host_state = view.app.state.host_state
            if events := finder.add(host_state.latest, host_state.accounts):
                action.submit([notice_of(each, False) for each in events])
                told += len(events)
            scraped.waiting.append(snapshot)
            exporter.update(0)
            recorder.add(snapshot)
            if tick % 20 == 0:
                recorder.flush()
                recorder.tend()
            if tick % 100 == 0:
                view.app.show_frame()
                exporter.collect()
            if tick % 1000 == 0:
                await view.press("tab", "w" if tick % 7000 == 0 else "down")
            if tick % (DAY // 2) == 0:
                action.wait()
                gc.collect()
                memory = f"{own.memory_info().rss / 2**20:.1f}"
                cells = tick / DAY, memory, own.num_fds(), own.num_threads(), told
                print(f"| {' | '.join(map(str, cells))} |", flush=True)
    assert not action.has_failed


def run(directory):
    driver = Driver(directory, GPUS + 1)
    driver.set(None, PROMPT, vary=1)
    # The loader reads its path at the start of a process, so the soak gets a new one.
    os.environ.update(
        driver.env, ACCMON_BOINC_PORT="0", ACCMON_TEST_ROOT=str(root_without_gpus(directory))
    )
    child = multiprocessing.get_context("spawn").Process(target=soak, args=(directory, driver))
    child.start()
    child.join()
