"""Compute and bandwidth use, the queue and failures, in the live view and in --once."""

import re

import pytest
from msgspec.structs import replace

from accmon.accounts.history import History
from accmon.accounts.host_accounts import HostAccounts
from accmon.accounts.hosts import HostState
from accmon.formatting.words import ordinal
from accmon.model.device import Instance
from accmon.model.snapshot import Host, Job
from accmon.model.times import instant
from accmon.output import lines, once, wording
from accmon.tui.drawing import device_text, notes
from accmon.tui.drawing.device_grid import FORMS, DeviceGrid, arrange
from accmon.tui.drawing.graphs import Graphs
from accmon.tui.screens.signal import processes_of_job
from tests.snapshots import GIB, START, gpu, process, snapshot, task
from tests.tui.view import Scripted, view_of

NEARLY_EMPTY = {"tensor_activity_percent": 3, "fp32_activity_percent": 7}
NEARLY_EMPTY |= {"dram_activity_percent": 9, "power_limit_watts": 700}


def drawn(devices, width, height, form):
    state = HostState("node")
    for second in range(3):
        state.add(snapshot(second, devices, [process("a", 100, d.index) for d in devices]))
    grid, latest = DeviceGrid(), state.latest
    layout = arrange(devices, width, height, form, 0)
    cards = device_text.cards_of(latest, latest.devices)
    grid.show(cards, Graphs(state.history, START + 2, 60), layout)
    return grid.draw(width), len(devices) - grid.count_out_of_view


def graph_count(rows, style):
    return sum(len(re.findall(f"{style}+", styles)) for _, styles in rows)


def printed(taken):
    accounts = HostAccounts()
    return lines.as_text(once.render(accounts.add(taken), accounts, 100, False))


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("count", [1, 2, 4, 8])
def test_use_is_beside_utilisation_and_costs_no_graph(count, form):
    for width, height in (80, 21), (80, 27), (100, 27), (120, 37), (200, 57):
        devices = [gpu(index, 100, **NEARLY_EMPTY) for index in range(count)]
        rows, in_view = drawn(devices, width, height, form)
        text = lines.as_text(rows)
        assert len(re.findall(r" 7%.{1,24}? 9%", text)) == in_view, text
        plain, _ = drawn(
            [gpu(i, 100, power_limit_watts=700) for i in range(count)], width, height, form
        )
        assert not re.search("comp|bw", lines.as_text(plain), re.IGNORECASE)
        for style in lines.UTIL, lines.MEMORY:
            assert graph_count(rows, style) == graph_count(plain, style) >= in_view, text


@pytest.mark.parametrize(
    ("more", "style"),
    [
        ({}, lines.WARN),
        ({"dram_activity_percent": 70}, lines.PLAIN),
        ({"utilization_percent": 10}, lines.PLAIN),
        # Integer work shows in no unit.
        ({"power_watts": 600}, lines.PLAIN),
    ],
)
def test_only_busy_and_nearly_empty_is_yellow(more, style):
    assert device_text.use_style(gpu(0, 100, **NEARLY_EMPTY | more)) == style


@pytest.mark.parametrize("count", [2, 7])
def test_a_partition_has_its_own_use(count):
    readings = {
        "memory_used_bytes": GIB,
        "tensor_activity_percent": 31,
        "dram_activity_percent": 22,
    }
    instances = tuple(Instance(f"MIG-{at}", "MIG 1g.10gb", **readings) for at in range(count))
    device = gpu(0, None, mig_enabled=True, instances=instances)
    for text in lines.as_text(drawn([device], 80, 16, "panels")[0]), printed(snapshot(0, [device])):
        assert len(re.findall(r"0:\d .*?comp\w* 31%.*? 22%", text)) == count, text


def test_a_tpu_names_its_tensorcores():
    chip = replace(gpu(0, 90, tensor_activity_percent=48, memory_bandwidth_percent=52), kind="tpu")
    assert device_text.use(chip, 30)[0] == "TensorCore 48%  bandwidth 52%"


def test_once_has_columns_for_use_only_where_it_is_measured():
    text = printed(snapshot(0, [gpu(0, 100, **NEARLY_EMPTY)]))
    assert re.search(r"UTIL +COMPUTE +MEM BW .*\n.* 100% +7% +9% ", text)
    assert "COMPUTE" not in printed(snapshot(0, [gpu(0, 100, memory_bandwidth_percent=40)]))


def test_once_gives_the_load_average_where_the_cpu_is_not_measured():
    host = Host("node", cpu_count=64, load_average=3.24)
    assert wording.host_load(host)[0] == "load 3.2 on 64 cores"
    assert wording.host_load(replace(host, cpu_percent=12))[0] == "CPU 12%"


def test_ordinals():
    assert (
        " ".join(map(ordinal, (1, 2, 3, 4, 11, 13, 21, 112)))
        == "1st 2nd 3rd 4th 11th 13th 21st 112th"
    )


def waiter(place, **more):
    facts = {"user": "ml02", "pid": 900 + place, "started": instant(START), "state": "waiting"}
    facts |= {"queue_position": place, "detail": "waits for 2 GPUs"}
    return Job(f"w{place}", "process", f"lr-{place}", **facts | more)


def with_queue(second):
    waiters = waiter(2), waiter(1, assigned_devices=("GPU-1",))
    return snapshot(
        second, [gpu(0, 95), gpu(1, memory_used_bytes=0)], [process("train", 95)], waiters
    )


def test_once_lists_the_queue_in_its_order_and_says_for_whom_a_gpu_is_kept():
    text = printed(with_queue(0))
    assert "2 waiting" in text and re.search("reserved +for ml02", text)
    assert re.findall(r"\w+ in line", text) == ["1st in line", "2nd in line"]
    assert text.count("waits for") == 2


async def test_the_view_shows_the_queue_and_forgets_a_waiter_that_has_left():
    async with view_of(Scripted(*map(with_queue, range(3))), (100, 24)) as view:
        assert "none free  2 waiting" in view.lines[0]
        for _ in FORMS:
            assert "reserved for ml02" in view.text
            await view.press("v")
        await view.press("2")
        assert [line.split()[0] for line in view.lines[3:6]] == ["train", "lr-1", "lr-2"]
        assert "2nd in line, waits for 2 GPUs" in view.lines[5]
        assert view.text.count("ml02") == 2
        await view.press("end", "enter")
        await view.shows("kill 902")
        view.apply(snapshot(3, [gpu(0, 95), gpu(1)], [process("train", 95)]))
        await view.press("q", "4")
        assert "lr-" not in view.text and "waiting" not in view.text


async def test_a_sweeps_waiters_are_told_apart_by_their_arguments():
    sweep = [replace(waiter(n, command=f"python a.py --lr {n}e-3"), name="a.py") for n in (1, 2)]
    latest = snapshot(0, [gpu(0, 95)], [process("train", 95)], sweep)
    assert "a.py --lr 2e-3" in printed(latest)
    async with view_of(Scripted(latest), (100, 24)) as view:
        await view.press("2")
        assert "a.py --lr 1e-3" in view.lines[4] and "a.py --lr 2e-3" in view.lines[5]
        await view.press("end", "enter")
        await view.shows("python a.py --lr 2e-3")
    (runner,) = processes_of_job(latest, "w2")
    assert "takes a.py --lr 2e-3 out of the queue" in runner.command


def with_ends(second):
    """Two tasks end at 5 s, and one of them fails."""
    tasks = [task("good"), task("bad")] if second < 5 else []
    if 5 <= second < 8:
        failed = task("bad", state="finished", exit_status=195, detail="out of memory")
        tasks = [task("good", state="finished", exit_status=0), failed]
    return snapshot(second, [gpu(0, 95)], [process("train", 95)], tasks)


async def test_a_failure_comes_first_and_in_red_with_its_cause():
    async with view_of(Scripted(*map(with_ends, range(10))), (120, 24)) as view:
        for tab in "124":
            await view.press(tab)
            assert view.style_of("failed (exit 195)").color.name == "red"
            assert "out of memory" in view.text
            assert ("good" in view.text) == (tab != "1")
        assert view.style_of("good").color is None
        await view.press("2")
        assert [line.split()[0] for line in view.lines[3:6]] == ["bad", "train", "good"]


def test_the_first_screen_drops_an_old_failure_and_short_runs_push_out_no_fault():
    state = HostState("node")
    state.add(snapshot(-1, [gpu(0, 95, temperature_celsius=95)]))
    for second in range(10):
        state.add(with_ends(second))
    assert len(notes.of_failed_jobs(state, START + 60)) == 1
    assert notes.of_failed_jobs(state, START + 700) == []
    for second in range(10, 260):
        state.add(snapshot(second, [gpu(0, 95)], [process(f"run{second}", 95, pid=second)]))
    assert [each.kind for each in state.events] == ["hot"]


@pytest.mark.parametrize("count", [1, 7, 59, 60, 61, 150])
def test_a_steady_reading_is_steady_at_any_width(count):
    history = History()
    for second in range(70):
        history.add(START + second, 1, [(("utilization", "a"), 10.5)])
    means, peaks = history.columns(("utilization", "a"), START + 69, 60, count)
    assert len(means) == count and len(set(means + peaks)) == 1


async def test_a_steady_reading_between_two_figures_is_always_the_same_figure():
    ticks = (snapshot(s * 1.003, [gpu(0, 10.5)], [process("train", 10.5)]) for s in range(70))
    async with view_of(Scripted(*ticks), (140, 50)) as view:
        for keys in (), ("left", "enter"), ("q", "2"), ("down", "enter"):
            await view.press(*keys)
            assert set(re.findall(r"\b1[01]%", view.text)) == {"10%"}, view.text
