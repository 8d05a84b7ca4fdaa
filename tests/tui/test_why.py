"""`why` and a job's limit in the live view, and cancelling a run that waits."""

import signal
import sys
import threading

import pytest

from accmon.errors import Failure
from accmon.sources.replay import ReplaySource
from accmon.why import watch
from tests.recording.test_replay import opened
from tests.snapshots import gpu, process, snapshot, write_lines
from tests.standins.nvml import GIB
from tests.terminal import wait_for
from tests.tui.test_terminal import altered, live
from tests.tui.view import Scripted, view_of

BRIEFLY = "from accmon.tui.screens import why\nwhy.DEFAULT_SECONDS = 1.5"


def idle_job(is_local):
    source = Scripted(*(snapshot(s, [gpu()], [process("squat", 0, pid=77)]) for s in range(30)))
    source.is_local = is_local
    return source


@pytest.fixture
def looks(monkeypatch):
    """The `stop` of each look, which lasts until that is set."""
    stops = []

    def examine(job_id, latest, *, with_stacks, seconds, stop):
        assert threading.current_thread() is not threading.main_thread()
        stops.append(stop)
        stop.wait()
        raise Failure("stopped")

    monkeypatch.setattr(watch, "examine", examine)
    return stops


async def test_the_costly_readings_are_taken_only_while_the_page_is_in_view(looks):
    async with view_of(idle_job(is_local=True)) as view:
        await view.press("2")
        assert "LIMIT" in view.lines[2] and " idle " in view.lines[3]
        assert not looks
        await view.press("down", "enter")
        await view.shows("What limits it", "Doing nothing")
        await view.until(lambda: len(looks) == 1)
        await view.press("y")
        await view.shows("Watching squat")
        await view.until(lambda: [each.is_set() for each in looks] == [True, False])
        await view.press("q", "q")
        await view.until(lambda: [each.is_set() for each in looks] == [True] * 3)


async def test_another_hosts_job_is_not_looked_for_here(looks):
    async with view_of(idle_job(is_local=False)) as view:
        await view.press("y")
        assert "ssh node accmon why 77" in view.lines[-1]
        await view.press("J")
        await view.shows("Doing nothing")
        assert not looks


async def test_a_replay_says_what_to_type_while_the_job_runs(looks, tmp_path):
    path = write_lines(tmp_path / "idle.jsonl", idle_job(is_local=False).first)
    with opened(path) as recording:
        async with view_of(ReplaySource(recording, ["node"], 0)) as view:
            await view.press("y")
            assert "on its host: accmon why 77" in view.lines[-1]
    assert not looks


def test_the_key_and_the_page_watch_a_real_process(machine, driver):
    job = machine.spawn(sys.executable, "-c", "import time; time.sleep(600)")
    driver.run(0, (job.pid, GIB, 0))
    terminal = altered(machine, BRIEFLY)
    terminal.wait_for("time.sleep", "q quit")
    terminal.send("y")
    terminal.wait_for(f"(pid {job.pid}, GPU 0): doing nothing", "Where", "Watched from")
    terminal.send("qJ")
    terminal.wait_for("What limits it, over the last 2s", "main thread")


def test_k_cancels_a_run_that_waits(machine, driver):
    driver.run(0, (machine.sleeper(), GIB, 50))
    run = machine.start("run", "--gpus", "2", "--wait", "--name", "lr-3", "--", "true")
    terminal = live(machine)
    terminal.wait_for("1 waiting", "reserved for")
    terminal.send("2")
    terminal.wait_for("1st in line")
    terminal.send("\x1b[Fk")
    terminal.wait_for("takes lr-3 out of the queue")
    terminal.send("y")
    assert abs(wait_for(run.poll)) % 128 == signal.SIGTERM
    terminal.wait_until(lambda text: "waiting" not in text and "in line" not in text)
