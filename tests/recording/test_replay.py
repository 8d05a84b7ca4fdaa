"""`accmon replay`, and the live view's start from a recording."""

import gzip
import os
import time
from contextlib import closing

import pytest
from msgspec.structs import replace

from accmon.accounts.hosts import HostState
from accmon.recording.opening import open_recording
from accmon.sources.replay import ReplaySource
from tests.snapshots import START, eventful, gpu, process, snapshot, write_lines, write_recording
from tests.tui.view import view_of

pytestmark = pytest.mark.usefixtures("utc")


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return write_recording(tmp_path_factory.mktemp("replay") / "a.db", eventful(4000))


def opened(path):
    return closing(open_recording(str(path), pytest.fail, print))


@pytest.mark.parametrize("second", [0, 59, 60, 530, 1234, 3999])
def test_a_seek_gives_what_watching_from_the_start_would(path, second):
    watched = HostState("node")
    for each in eventful(second + 1):
        watched.add(each)
    with opened(path) as recording:
        sought, *_ = recording.state_at("node", START + second)
    assert sought.latest == watched.latest
    assert list(sought.events) == list(watched.events)
    assert sought.accounts.jobs.keys() == watched.accounts.jobs.keys()
    for id, account in watched.accounts.jobs.items():
        assert sought.accounts.jobs[id].summary() == account.summary()
    for window in (60, 600, 3600, 86400):
        graph = ("utilization", "GPU-0"), START + second, window, 60
        assert sought.history.columns(*graph) == watched.history.columns(*graph)


async def test_the_keys_move_through_time(path):
    with opened(path) as recording:
        async with view_of(ReplaySource(recording, ["node"], 0)) as view:

            async def at(clock, *keys):
                await view.press(*keys)
                await view.until(lambda: view.app.state.host_state.latest.time[11:19] == clock)
                await view.shows(f"2026-05-13 {clock}")

            await view.press("space")
            await view.shows("replay paused")
            await at("16:00:00", "g")
            await at("16:00:02", ".", ".")
            await at("16:00:01", ",")
            await at("16:01:01", "]")
            await at("17:01:01", "}")
            await at("16:00:01", "{", "[")
            # The power limit at 16:00:10 is routine, and is passed over.
            await at("16:09:20", "n")
            await at("16:10:20", "]")
            await at("16:09:20", "N")
            await at("16:08:19", ",")
            await view.press("k")
            await view.shows("No signals")
            await view.click("05-13 17:06")
            await at("17:06:39")
            await at("17:06:39", "g", *"+" * 8, "space")
            await view.shows("replay end")


async def test_playing_skips_a_gap_and_follows_a_recorder(tmp_path):
    path = write_recording(tmp_path / "a.db", [snapshot(n, [gpu()]) for n in (0, 86400)])
    with opened(path) as recording:
        async with view_of(ReplaySource(recording, ["node"], 0)) as view:
            await view.shows("2026-05-14 16:00:00")
            write_recording(path, [snapshot(86401, [gpu()], [process("late")])])
            await view.shows("late.py")


def test_gzipped_lines_of_two_hosts_replay_in_a_terminal(machine):
    lines = write_lines(machine.directory / "a.gz", [*eventful(9, "a"), *eventful(9, "b")])
    lines.write_bytes(gzip.compress(lines.read_bytes()))
    terminal = machine.terminal("replay", lines)
    terminal.wait_for("2 of 2 hosts up", "replay")
    terminal.send("\r")
    terminal.wait_for("steady.py")
    terminal.send("qq")
    assert terminal.exit_status() == 0
    assert "needs a terminal" in machine.accmon("replay", lines, status=1).stderr


@pytest.mark.parametrize("damaged", [False, True])
def test_the_live_view_starts_from_the_default_recording(machine, driver, damaged):
    host, ago = os.uname().nodename, int(time.time() - START) - 240
    device = gpu(0, 100)
    device = replace(device, id=driver.keys["0.uuid"])
    past = [snapshot(ago + n, [device], tasks=[], host=host) for n in range(130)]
    past.append(snapshot(ago + 130, [gpu()], [process("overnight", 90)], host=host))
    path = machine.directory / ".local/state/accmon" / f"{host}.db"
    path.parent.mkdir(parents=True)
    write_recording(path, past)
    if damaged:
        os.truncate(path, 5000)
    terminal = machine.terminal()
    terminal.wait_for("A100", "No history" if damaged else "q quit")
    terminal.send("w")
    assert ("████" in terminal.wait_for("graphs 10m", "q quit")) != damaged
    terminal.send("2")
    terminal.wait_for("No job has been seen" if damaged else "used the GPU")
