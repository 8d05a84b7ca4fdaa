"""What the live view draws, and what its keys do."""

import os
import random
from pathlib import Path

import pyte
import pytest
from msgspec.structs import replace

from accmon.demo.machines import MACHINES
from accmon.demo.simulation import snapshot_at
from accmon.formatting.text import width
from accmon.model.filters import Filters
from accmon.model.snapshot import Host
from accmon.sources.demo import DemoSource
from accmon.tui.lines import BADGE, DIM
from accmon.tui.patch import Patcher
from accmon.tui.shell import Shell
from accmon.tui.state import Preferences, State
from tests.snapshots import GIB, START, gpu, process, snapshot, task
from tests.view import Scripted, view_of

FRAMES = Path(__file__).parent / "frames"
HOSTILE = "[/bold] \x1b[2J 训练 e\u0301 \u202e"

pytestmark = pytest.mark.usefixtures("utc")


def demo(machine):
    return DemoSource(machine, 3600, lambda: START)


def crowd(second=0, sizes=(3, 2, 1)):
    names = "alpha", "beta", "gamma"
    rows = [
        process(name, 10 * n, pid=100 + n, device_memory_bytes=size * GIB, parents=("1 init",))
        for n, (name, size) in enumerate(zip(names, sizes, strict=True))
    ]
    return snapshot(second, [gpu(0, 30, missing={"fan_percent": "denied"}), gpu(1)], rows)


@pytest.mark.parametrize(
    ("name", "machine", "size", "keys"),
    [
        ("eight-gpus-80x24", "server", (80, 24), ""),
        ("eight-gpus-132x38", "server", (132, 38), ""),
        ("tpu-100x24", "tpu", (100, 24), ""),
        ("volunteer-jobs-80x16", "volunteer", (80, 16), "2"),
        ("hosts-80x14", "lab", (80, 14), ""),
    ],
)
async def test_a_frame_is_as_it_was_approved(name, machine, size, keys):
    """APPROVE_FRAMES=1 writes them anew. Read the diff before you commit it."""
    async with view_of(demo(machine), size) as view:
        await view.press(*keys)
        if os.environ.get("APPROVE_FRAMES"):
            (FRAMES / f"{name}.txt").write_text(view.text + "\n")
        assert view.text + "\n" == (FRAMES / f"{name}.txt").read_text()


async def test_the_selection_stays_on_its_process_as_rows_move():
    source = Scripted(crowd())
    async with view_of(source) as view:
        await view.press("down")
        assert "beta.py" in view.selection
        source.give(crowd(1, sizes=(3, 9, 1)))
        await view.shows("9.0 GiB")
        assert "beta.py" in view.selection
        assert view.text.index("beta.py") < view.text.index("alpha.py")


async def test_sorting_and_filtering():
    async with view_of(Scripted(crowd())) as view:

        def order():
            return [line.split()[1] for line in view.lines if ".py" in line]

        assert order() == ["100", "101", "102"]
        await view.press("s")
        assert (order(), "GPU%▼" in view.text) == (["102", "101", "100"], True)
        await view.press("r")
        assert order() == ["100", "101", "102"]
        await view.click("COMMAND")
        await view.click("COMMAND")
        assert order() == ["102", "101", "100"]
        await view.press(*"/BETq", "backspace", "enter")
        assert order() == ["101"]
        await view.press("escape")
        assert len(order()) == 3


async def test_a_long_table_scrolls():
    rows = [process(f"job{n}", pid=n, device_memory_bytes=(400 - n) << 20) for n in range(1, 301)]
    async with view_of(Scripted(snapshot(0, [gpu()], rows)), (80, 24)) as view:
        await view.press("end")
        assert "job300.py" in view.selection
        assert "-300 of 300" in view.text
        assert "job1.py" not in view.text


async def test_enter_opens_a_process_and_a_double_click_a_device():
    source = Scripted(crowd())
    async with view_of(source, (120, 60)) as view:
        await view.press("enter")
        await view.shows("PID 100", "python alpha.py", "1 init")
        source.give(snapshot(1, crowd().devices))
        await view.shows("no longer listed")
        await view.press("escape")
        await view.click("0 Test GPU", times=2)
        await view.shows("GPU-0", "Unknown: this user may not read it")
        await view.press("right")
        await view.shows("GPU-1")


async def test_unknown_is_a_gap_and_a_spike_survives_a_wider_window():
    loads = [0] * 20 + [100] + [0] * 19 + [None] * 10 + [0] * 10
    source = Scripted(*(snapshot(n, [gpu(0, load)]) for n, load in enumerate(loads)))
    async with view_of(source, (83, 12)) as view:
        assert "▁" * 20 + "▇" + "▁" * 19 + " " * 10 + "▁" * 10 in view.line_with("Util")
        for window in ("10m", "1h", "6h", "1d"):
            await view.press("w")
            assert f"graphs {window}" in view.text
            assert "▇" in view.line_with("Util")


async def test_the_layout_follows_a_resize():
    async with view_of(demo("server"), (160, 50)) as view:
        assert view.text.count("╭") == 8
        await view.pilot.resize_terminal(80, 24)
        await view.until(lambda: "╭" not in view.text)
        assert view.text.count("°C") == 8


async def test_the_jobs_tab_dims_the_finished_and_marks_an_idle_holder():
    def tick(second):
        ended = task("wu", state="finished", exit_status=195)
        tasks = [task("wu")] if second < 100 else [ended] if second < 110 else []
        return snapshot(second, [gpu()], [process("squatter", 0)], tasks)

    async with view_of(Scripted(*map(tick, range(200))), (150, 20)) as view:
        await view.press("2")

        def style_of(name):
            text, styles = next(line for line in view.app.canvas.lines if name in line[0])
            return styles[text.index(name)]

        assert "never opened the GPU, exit 195" in view.line_with("wu ")
        assert style_of("wu ") == DIM
        await view.press("down")
        assert "holds memory, idle 3m" in view.line_with("squatter")
        assert style_of("squatter") == BADGE
        await view.press("enter")
        await view.shows("Watched for", "Demo")


async def test_a_job_is_not_passed_off_as_current_while_its_host_is_down():
    reason = "ssh: connect to host node port 22: No route to host, and a good deal more to be said"
    down = replace(snapshot(1, []), host=Host("node", "unreachable", reason))
    async with view_of(Scripted(crowd(), down, hosts=("node",)), (80, 24)) as view:
        await view.shows("to be said")
        await view.press("2")
        assert "used the GPU, no news" in view.line_with("beta")
        await view.press("3")
        assert "cannot be reached" in view.text
        await view.press("4")
        assert "to be said" in view.text


async def test_long_task_names_keep_the_ends_that_tell_them_apart():
    tasks = [task(f"e14s5_e10s1p0f12-ADRIA_KIXcMyb_HIP_bandit-0-2-RND{n}_0") for n in (1234, 5678)]
    async with view_of(Scripted(snapshot(0, [gpu()], tasks=tasks)), (80, 24)) as view:
        await view.press("2")
        assert [view.line_with(each)[:6] for each in ("1234_0", "5678_0")] == [" e14s5"] * 2


async def test_doctors_findings_are_counted_in_the_header_and_listed_on_their_tab():
    sick = snapshot(0, [gpu(0, ecc_uncorrected_errors=3, memory_repair="pending")])
    async with view_of(Scripted(sick)) as view:
        assert "2 problems" in view.lines[0]
        await view.click("Doctor")
        assert "FAIL  ecc: GPU 0: 3 uncorrected" in view.text


async def test_filters_apply_to_the_view():
    async with view_of(Scripted(crowd()), filters=Filters(("0",), ("beta-user",))) as view:
        assert (view.text.count("Test GPU"), view.text.count(".py")) == (1, 1)
        await view.press("2")
        assert "alpha" not in view.text


def hostile(second):
    devices = [replace(gpu(0, second * 37 % 100), name=HOSTILE, detail=HOSTILE), gpu(1, None)]
    rows = [process(HOSTILE, second % 7, pid=9), process("plain", None, device=1)]
    return snapshot(second, devices, rows[: 1 + second % 2], host=HOSTILE)


def wander(name, preferences, steps):
    """Frames, each with its size, as ticks come and a user presses and clicks at random."""
    chance, machines = random.Random(name), MACHINES.get(name, ())
    hosts = tuple(each.name for each in machines) if name == "lab" else ()
    state = State(Scripted(hosts=hosts), preferences, lambda _: None)
    shell, size = Shell(state, lambda: None), (132, 38)
    keys = [*"12345wWsSr/?kpa ", "up", "down", "left", "right", "end", "tab"]
    keys += ["enter", "escape"] * 4
    for second in range(steps):
        ticks = [snapshot_at(each, START, START + second, 1) for each in machines]
        state.absorb([], ticks or [hostile(second)])
        # At first the graphs are left to fill.
        if (choice := 1 if second < 40 else chance.random()) < 0.1:
            size = (
                chance.choice([0, 1, 5, 21, 47, 80, 99, 200]),
                chance.choice([0, 1, 3, 6, 24, 60]),
            )
        elif choice < 0.2:
            shell.click(chance.randrange(size[0] + 1), chance.randrange(size[1] + 1), choice < 0.15)
        elif choice < 0.6:
            shell.press(chance.choice(keys))
        yield shell.draw(*size), size


@pytest.mark.parametrize("name", [*MACHINES, "hostile"])
def test_every_frame_fits_exactly_and_is_only_text(name):
    ascii = name in ("server", "lab")
    for frame, (columns, rows) in wander(name, Preferences(ascii=ascii), 700):
        assert len(frame) == rows
        for text, styles in frame:
            assert (width(text), len(styles), text.isprintable()) == (columns, len(text), True)
            assert text.isascii() or not ascii


def test_patches_leave_a_terminal_as_a_whole_repaint_would():
    def cells(screen):
        rows = (screen.buffer[y] for y in range(screen.lines))
        return [[row[x] for x in range(screen.columns)] for row in rows]

    def painted(frame, size):
        screen, nothing = pyte.Screen(*size), [("\0" * size[0],) * 2] * size[1]
        pyte.Stream(screen).feed(Patcher(True).patch(nothing, frame))
        return screen

    before, before_size, scrolls = None, None, 0
    for frame, size in wander("server", Preferences(), 130):
        if min(size) and size == before_size:
            screen, patch = painted(before, size), Patcher(True).patch(before, frame)
            pyte.Stream(screen).feed(patch)
            assert screen.display == [text for text, _ in frame]
            assert cells(screen) == cells(painted(frame, size))
            scrolls += "P\x1b" in patch
        before, before_size = frame, size
    assert scrolls
