"""What the live view draws, and what its keys do."""

import os
import random
import re
from functools import partial
from itertools import groupby
from pathlib import Path
from unittest.mock import Mock

import pyte
import pytest
from msgspec.structs import replace
from rich.console import Console
from rich.style import Style

from accmon.config import View
from accmon.demo.machines import MACHINES
from accmon.demo.simulation import snapshot_at
from accmon.formatting.text import width
from accmon.model.filters import Filters
from accmon.model.snapshot import Host
from accmon.output.columns import process_rows
from accmon.sources.base import Update
from accmon.sources.demo import DemoSource
from accmon.tui import line_view
from accmon.tui.screens.base import Page
from accmon.tui.screens.details import DeviceScreen, JobScreen, ProcessScreen
from accmon.tui.screens.devices import DevicesScreen
from accmon.tui.screens.documents import DoctorScreen, EventsScreen, FindingsScreen, TopologyScreen
from accmon.tui.screens.jobs import JobsScreen
from accmon.tui.state import Preferences, ViewState
from tests.snapshots import GIB, START, gpu, process, snapshot, task
from tests.tui.view import Scripted, view_of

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
        await view.click("GPU MEM")
        await view.press("down", "down")
        assert "beta.py" in view.selection
        source.give(crowd(1, sizes=(3, 9, 1)))
        await view.shows("9.0 GiB")
        assert "beta.py" in view.selection
        assert view.text.index("beta.py") < view.text.index("alpha.py")


def order_in(view):
    return [line.split()[1] for line in view.lines if ".py" in line]


async def test_keys_and_clicks_sort():
    async with view_of(Scripted(crowd())) as view:
        assert order_in(view) == ["100", "101", "102"]
        await view.press(*"sssss")
        assert (order_in(view), "GPU%▼" in view.text) == (["102", "101", "100"], True)
        await view.press("r")
        assert order_in(view) == ["100", "101", "102"]
        await view.click("COMMAND")
        await view.click("COMMAND")
        assert order_in(view) == ["102", "101", "100"]


async def test_a_filter_takes_every_letter_in_any_case_and_escape_clears_it():
    async with view_of(Scripted(crowd())) as view:
        await view.press(*"/BETq", "backspace", "enter")
        assert order_in(view) == ["101"]
        await view.press("escape")
        assert len(order_in(view)) == 3


async def test_a_long_table_scrolls():
    rows = [process(f"job{n}", pid=n, device_memory_bytes=(400 - n) << 20) for n in range(1, 301)]
    async with view_of(Scripted(snapshot(0, [gpu()], rows)), (80, 24)) as view:
        await view.press("end")
        assert "job300.py" in view.selection
        assert "-300 of 300" in view.text
        assert "job1.py" not in view.text


async def test_a_click_moves_the_selection_between_the_devices_and_the_table():
    async with view_of(Scripted(crowd())) as view:
        await view.click("beta.py")
        assert view.selection.startswith("0 101 ")
        await view.click("1 Test GPU")
        assert view.selection == "1 Test GPU"
        # The host's strip lies between the two.
        await view.click("GPUs")
        assert view.selection == "1 Test GPU"
        await view.click("alpha.py")
        assert view.selection.startswith("0 100 ")


async def test_the_overview_has_no_keys_for_work():
    async with view_of(Scripted(crowd(), hosts=("node",))) as view:
        for key in "k", "u", "U":
            await view.press(key)
            assert f"{key} does nothing here" in view.lines[-1]


async def test_enter_opens_a_process_and_a_double_click_a_device():
    source = Scripted(crowd())
    async with view_of(source, (120, 60)) as view:
        await view.press("down", "enter")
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
    async with view_of(source, (160, 10), view=View(layout="lines")) as view:
        graph = re.search("▁[▁▇ ]*▁", view.line_with("100 W"))[0]
        assert [glyph for glyph, _ in groupby(graph)] == ["▁", "▇", "▁", " ", "▁"]
        for window in ("10m", "1h", "6h", "1d"):
            await view.press("w")
            assert f"graphs {window}" in view.text
            assert set(view.line_with("100 W")) & set("▂▃┊")


async def test_the_layout_follows_a_resize():
    async with view_of(demo("server"), (160, 50)) as view:
        assert view.text.count("╭") == 8
        await view.pilot.resize_terminal(80, 24)
        await view.until(lambda: "╭" not in view.text)
        assert view.text.count("°C") == 8


async def test_the_jobs_tab_dims_the_finished_and_marks_an_idle_holder():
    def tick(second):
        ended = task("wu", state="finished", exit_status=0)
        tasks = [task("wu")] if second < 100 else [ended] if second < 110 else []
        return snapshot(second, [gpu()], [process("squatter", 0)], tasks)

    async with view_of(Scripted(*map(tick, range(200))), (150, 20)) as view:
        await view.press("2")
        assert "never opened the GPU, exit 0" in view.line_with("wu ")
        assert view.style_of("wu ").dim
        assert "holds memory, idle 3m" in view.line_with("squatter")
        assert view.style_of("squatter") == Style.parse("yellow on default")
        await view.press("end", "enter")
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


async def test_doctors_alarms_are_counted_in_the_header_and_listed_on_their_tab():
    sick = snapshot(0, [gpu(0, ecc_uncorrected_errors=3, memory_repair="pending")])
    async with view_of(Scripted(sick)) as view:
        assert "2 problems" in view.lines[0]
        await view.click("Doctor")
        assert view.lines[3].startswith(" A job cannot start here. GPU 0: 3 uncorrected")
        assert "FAIL  ecc: GPU 0: 3 uncorrected" in view.text
        assert "no thermal" not in view.text
        await view.press("enter")
        assert "pass  slowdown: GPU 0: no thermal" in view.text


async def test_filters_apply_to_the_view():
    async with view_of(Scripted(crowd()), filters=Filters(("0",), ("beta-user",))) as view:
        assert (view.text.count("Test GPU"), view.text.count(".py")) == (1, 1)
        await view.press("2")
        assert "alpha" not in view.text


def hostile(second):
    devices = [replace(gpu(0, second * 37 % 100), name=HOSTILE, detail=HOSTILE), gpu(1, None)]
    rows = [process(HOSTILE, second % 7, pid=9), process("plain", None, device=1)]
    return snapshot(second, devices, rows[: 1 + second % 2], host=HOSTILE)


async def test_the_footer_names_the_keys_of_the_moment_and_keeps_the_way_out():
    async with view_of(Scripted(crowd()), (80, 24)) as view:
        await view.press("p", "/", "a", "enter")
        assert view.lines[-1].startswith(" Esc clear  Enter open")
        assert "p resume" in view.lines[-1]
        await view.pilot.resize_terminal(30, 24)
        await view.until(lambda: view.lines[-1] == " p resume  ? keys  q quit")


async def test_a_tab_keeps_its_selection_and_a_host_starts_afresh():
    async with view_of(Scripted(crowd(), hosts=("node",))) as view:
        await view.press("enter", "down", "down", "2", "?", "1", "?", "f", "?", "?")
        assert "beta.py" in view.selection
        assert view.lines[-1].endswith("q hosts")
        await view.press("q")
        assert "1 of 1 host up" in view.text
        await view.press("enter")
        assert (view.selection, "alpha.py" in view.text) == ("", True)


async def test_a_frame_that_comes_due_while_the_view_closes_is_dropped(monkeypatch):
    closed = []

    def on_unmount(page):
        # The page's widgets are gone by now, and it is still on the stack of screens.
        page.app.show_frame()
        closed.append(page)

    monkeypatch.setattr(Page, "on_unmount", on_unmount, raising=False)
    async with view_of(Scripted(crowd())) as view:
        page = view.app.page
    assert closed == [page]


async def test_a_frame_that_is_due_in_next_to_no_time_still_comes(monkeypatch):
    source = Scripted(crowd())
    async with view_of(source) as view:
        monkeypatch.setattr("accmon.tui.app.time", Mock(monotonic=lambda: 0.0))
        view.app._next_frame_at = 1e-9
        source.give(crowd(1, sizes=(3, 9, 1)))
        await view.shows("9.0 GiB")


async def test_a_source_that_fails_ends_the_view_with_its_error():
    source, error = Scripted(crowd()), OSError("broken")
    async with view_of(source) as view:
        source.receive = Mock(side_effect=error)
        source.interrupt()
        await view.until(lambda: view.app.failure is error)


async def test_the_dialog_shows_outside_text_as_text_and_takes_every_key():
    source = Scripted(snapshot(0, [gpu()], [process("[/b] [red]x", pid=9)]))
    source.is_local = True
    async with view_of(source) as view:
        await view.press("down", "k", "2", "p", "left")
        assert "Send SIGCONT to 9, of [/b] [red]x-user?" in view.text
        assert "python [/b] [red]x.py  " in view.line_with("│ python")
        await view.press("escape")
        assert "COMMAND" in view.text
        assert "Send" not in view.text
        assert "PAUSED" not in view.text


async def test_a_failing_gpu_that_still_has_readings_looks_failed_everywhere():
    device = replace(gpu(0, 30), state="failing", detail="most readings fail")
    source = Scripted(snapshot(0, [device, gpu(1)], [process("alpha", 30)]), hosts=("node",))
    async with view_of(source) as view:
        # Hosts, devices, the process, the device, jobs, the job and the topology.
        for keys in ("", "enter", "down enter", "q left enter", "2", "down enter", "5"):
            await view.press(*keys.split())
            assert view.style_of("failing").color.name == "red", view.text
        await view.pilot.resize_terminal(60, 12)
        await view.press("1")
        assert "failing" in view.line_with(" 0 ")


@pytest.mark.parametrize("keys", ["", "down enter", "left enter", "2", "2 down enter", "5"])
async def test_no_old_number_stands_unmarked_when_the_collector_has_stopped(keys):
    source = Scripted(crowd())
    async with view_of(source) as view:
        await view.press(*keys.split())
        source.give(replace(snapshot(4, []), host=Host("node", "failed", "The collector stopped")))
        await view.shows("The collector stopped")
        assert "30%" not in view.text
        assert "no longer listed" not in view.text


def pages_of(state):
    """Every page that a single host has. They are not mounted, so Textual lays nothing out."""
    host_state = state.host_state
    tabs = DevicesScreen, JobsScreen, DoctorScreen, EventsScreen, TopologyScreen, FindingsScreen
    yield from (page(state) for page in tabs)
    yield from (DeviceScreen(state, each.id) for each in host_state.latest.devices[::7])
    yield from (ProcessScreen(state, each) for each in process_rows(host_state.latest)[::6])
    for account in list(host_state.accounts.jobs.values())[::3]:
        yield JobScreen(state, host_state.host, account.job.id, "")


@pytest.mark.parametrize("name", [*sorted(set(MACHINES) - {"lab"}), "hostile"])
def test_every_page_of_every_machine_is_only_text_at_any_size(name):
    state = ViewState(Scripted(), Preferences())
    for second in range(3):
        ticks = [snapshot_at(each, START, START + second, 1) for each in MACHINES.get(name, ())]
        state.apply(Update(ticks or [hostile(second + 1)]))
    for page in pages_of(state):
        drawn = []
        for columns, rows in (1, 1), (5, 60), (21, 6), (47, 3), (80, 24), (99, 30), (200, 60):
            page.load(columns, rows)
            drawn += page.draw(columns, rows)
        assert any(text.strip() for text, _ in drawn)
        assert all(text.isprintable() and len(text) == len(styles) for text, styles in drawn)


@pytest.mark.parametrize("name", ["lab", "hostile"])
async def test_every_frame_fits_exactly_and_is_only_text(name):
    """As ticks come, and a user presses, clicks and resizes at random."""
    chance, machines, ascii = random.Random(name), MACHINES.get(name, ()), name == "lab"

    def tick(second):
        ticks = [snapshot_at(each, START, START + second, 1) for each in machines]
        return ticks or [hostile(second)]

    source = Scripted(*tick(0), hosts=[each.name for each in machines] if name == "lab" else ())
    keys = [*"12345wWsSr/?fkavtudJK$U", "space", "up", "down", "left", "right", "end", "tab"]
    keys += ["enter", "escape"] * 4

    def fits(columns, rows):
        texts = [strip.text for strip in view.strips]
        assert all(text.isprintable() and (text.isascii() or not ascii) for text in texts)
        return list(map(width, texts)) == [columns] * rows

    async with view_of(source, (132, 38), ascii=ascii) as view:
        for second in range(1, 25):
            view.apply(*tick(second))
            view.app.show_frame()
            columns, rows = view.app.size
            if (choice := chance.random()) < 0.2:
                columns = chance.choice([1, 5, 21, 47, 80, 99, 200])
                rows = chance.choice([1, 3, 6, 24, 60])
                await view.pilot.resize_terminal(columns, rows)
            elif choice < 0.35:
                # The footer is left out, since its last key quits.
                place = chance.randrange(columns), chance.randrange(max(rows - 1, 1))
                await view.pilot.click(offset=place, times=chance.choice([1, 2]))
            else:
                await view.pilot.press(chance.choice(keys))
            # A screen that was hidden during a resize is laid out again once it is shown.
            await view.until(partial(fits, columns, rows))


async def test_patches_leave_a_terminal_as_a_whole_repaint_would(monkeypatch):
    size, patches = (132, 38), []
    monkeypatch.setattr(line_view, "terminal_writer", lambda app: patches.append)

    def painted(view):
        screen, console = pyte.Screen(*size), Console(color_system="standard", force_terminal=True)
        pyte.Stream(screen).feed("\r\n".join(strip.render(console) for strip in view.strips))
        return screen

    def cells(screen):
        return [[screen.buffer[y][x] for x in range(size[0])] for y in range(size[1] - 1)]

    def tick(second):
        whole = snapshot_at(MACHINES["server"][0], START, START + second, 1)
        wide = replace(whole.processes[0], command="训练" * (second % 3))
        return replace(whole, processes=(wide, *whole.processes[1:]))

    async with view_of(Scripted(*map(tick, range(60))), size) as view:
        terminal = painted(view)
        for second in range(60, 70):
            patches.clear()
            view.apply(tick(second))
            view.app.show_frame()
            view.app.page.action_move(1 if second % 4 else -2)
            pyte.Stream(terminal).feed("".join(patches))
            assert cells(terminal) == cells(painted(view))
