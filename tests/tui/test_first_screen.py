"""The first screen: what it answers with no key pressed, and how it shares out its room."""

import re

import pytest
from msgspec.structs import replace

from accmon.accounts.history import History
from accmon.accounts.hosts import HostState
from accmon.config import View
from accmon.demo.machines import MACHINES
from accmon.demo.simulation import snapshot_at
from accmon.formatting.text import width
from accmon.model.filters import Filters
from accmon.model.snapshot import Host
from accmon.output import lines
from accmon.sources.demo import DemoSource
from accmon.tui.drawing import notes
from accmon.tui.drawing.device_grid import FORMS, DeviceGrid, arrange
from accmon.tui.drawing.device_text import cards_of
from accmon.tui.drawing.graphs import Graphs, bar, time_axis
from tests.snapshots import GIB, START, gpu, process, snapshot, task
from tests.tui.view import Scripted, view_of

SIZES = (80, 24), (100, 30), (95, 50), (120, 40), (200, 60)
COUNTS = 1, 2, 4, 8, 16
KEY = "utilization", "GPU-0"


def box(count, second=0, busy=True, **more):
    readings = {"temperature_celsius": 61, "power_limit_watts": 400, "memory_free_bytes": 39 * GIB}
    devices = [gpu(n, 90 * busy, **readings | more) for n in range(count)]
    rows = [process(f"j{n}", 90, n, pid=100 + n, user=f"u{n}") for n in range(count * busy)]
    return snapshot(second, devices, rows)


def watched(snapshots):
    host_state = HostState("node")
    for each in snapshots:
        host_state.add(each)
    return host_state


def graph_of(host_state, window, height):
    graphs = Graphs(host_state.history, host_state.latest.timestamp, window)
    return [text for text, _ in graphs.draw(KEY, 10, height, lines.UTIL)]


def test_a_job_that_works_half_the_time_is_half_as_high_with_its_peak_marked_above():
    host_state = watched(snapshot(n, [gpu(0, 100 * (n % 10 < 5))]) for n in range(600))
    assert graph_of(host_state, 600, 4) == ["░" * 10] * 2 + ["█" * 10] * 2
    assert graph_of(host_state, 600, 1) == ["▄" * 10]


def test_a_burst_between_ticks_raises_the_peak_and_not_the_mean():
    burst = gpu(0, 0, utilization_mean_percent=10, utilization_peak_percent=100)
    rows = graph_of(watched(snapshot(n, [burst]) for n in range(60)), 60, 3)
    assert rows == ["░" * 10, "░" * 10, "▃" * 10]


def test_peaks_that_an_older_recording_kept_are_not_passed_off_as_means():
    history, older = History(), History()
    for second in range(3600):
        history.add(START + second, 1, [(KEY, 100 * (second % 2))])
    older.absorb(each for each in history.traces(1) if each.key == KEY)
    graphs = Graphs(older, START + 3599, 3600)
    assert [text for text, _ in graphs.draw(KEY, 4, 2, lines.UTIL)] == ["░░░░"] * 2


def test_a_bar_of_next_to_nothing_is_empty_and_85_percent_is_not_full():
    assert [bar(each, 10, lines.ACCENT)[0] for each in (0.005, 85, 98, 100, None)] == [
        "──────────",
        "━━━━━━━━╸─",
        "━━━━━━━━━╸",
        "━━━━━━━━━━",
        "          ",
    ]


def test_notes_name_the_key_for_the_rest_only_when_some_is_out_of_sight():
    def drawn(count, room):
        return [text for text, _ in notes.fitted([("a b c d " * 4, " ")] * count, 24, room)]

    assert "f more" not in "".join(drawn(1, 2))
    assert drawn(1, 1) == [" a b c d a b c … f more"]
    assert drawn(5, 2)[-1].endswith("… f more (+3)")


def test_the_time_axis_puts_each_label_at_its_time():
    axis, _ = time_axis(600, 100)
    assert [axis.index(each) for each in ("-10m", "-8m", "-2m", "now")] == [0, 20, 80, 97]


@pytest.mark.parametrize("form", ["auto", *FORMS])
def test_every_size_and_count_names_each_owner_and_fits(form):
    for count in COUNTS:
        host_state = watched(box(count, second) for second in range(60))
        devices, graphs = host_state.latest.devices, Graphs(host_state.history, START + 59, 60)
        for columns, rows in SIZES:
            arranged = arrange(devices, columns, rows - 3, form, 0)
            crowded = arrange(devices, columns, rows - 3, form, 500)
            assert crowded[:3] == arranged[:3]
            assert arranged.height + arranged.strip_height <= rows - 3 - 3
            grid = DeviceGrid()
            grid.show(cards_of(host_state.latest, devices), graphs, arranged)
            drawn = grid.draw(columns)
            assert len(drawn) == arranged.height
            assert all(width(text) == len(styles) <= columns for text, styles in drawn)
            text = "\n".join(each for each, _ in drawn)
            shown = min(arranged.columns * arranged.rows_in_view, count)
            assert shown == count or form != "auto"
            for words in ("busy", "61°C", "39.0"):
                assert text.count(words) >= shown, text
            assert all(f"u{n} j{n}" in text for n in range(shown)), text
            assert "-1m " in text or (form, rows) == ("compact", 24) or count == 16, text
            assert not crowded.has_axis_row
            assert not re.search("fan –|P0|ECC|00:00", text)


async def test_at_100x30_few_rows_are_blank_and_the_form_outlasts_the_processes():
    async with view_of(Scripted(box(1)), (100, 30)) as view:
        for step, count in enumerate(COUNTS):
            forms = []
            for busy in (False, True, False):
                view.apply(box(count, 100 * (3 * step + len(forms) + 1), busy))
                view.app.show_frame()
                await view.settle()
                assert view.lines.count("") <= 6, view.text
                forms.append((view.text.count("╭"), "TEMP" in view.text))
            assert len(set(forms)) == 1


async def test_eight_gpus_at_80x24_say_what_is_free_whose_they_are_and_what_is_wrong():
    async with view_of(DemoSource("server", 3600, lambda: START), (80, 24)) as view:
        assert "2 findings  GPU 7 free" in view.lines[0]
        assert re.match(r" 6 held ml03 \S+ ! idle +33°C .* 0% ▁+ 12.9 ▂+ 66.7", view.lines[9])
        assert view.text.count("°C") == 8
        assert re.search("ml02 4257 .* ! starved", view.lines[8])
        assert "UTIL COMP   BW -1m  now" in view.lines[2]
        assert "! slurm 4257" in view.line_with("85244")
        assert re.search(r"GPUs 65% .* CPU 11% +RAM 61/512 GiB +load 6.1/64\n.* swap 3%", view.text)
        assert view.lines[-2].endswith("… f more")
        await view.press("f")
        assert "if it is not waiting for something." in " ".join(view.text.split())


async def test_a_key_goes_through_the_forms_and_back_to_the_one_that_suits_the_window():
    async with view_of(DemoSource("server", 3600, lambda: START), (80, 24)) as view:
        seen = []
        for _ in range(3):
            await view.press("v")
            seen.append(("╭" in view.text, "TEMP" in view.text, "more devices" in view.text))
        assert seen == [(True, False, True), (False, False, False), (False, True, False)]


async def test_the_power_cap_is_no_warning_and_heat_is():
    capped = box(2, throttle_reasons=("power limit",))
    source = Scripted(capped)
    async with view_of(source) as view:
        words = (each for strip in view.strips for each in strip if re.search(r"\w", each.text))
        colours = {each.style.color for each in words if each.style}
        assert "yellow" not in {each.name for each in colours if each}
        source.give(box(2, 1, throttle_reasons=("power limit", "thermal limit")))
        await view.shows("slowed by its thermal limit")
        assert view.style_of("slowed").color.name == "yellow"


async def test_one_desktop_gpu_shows_its_histories_its_task_and_one_row_for_the_desktop():
    def tick(second):
        device = gpu(0, 95, temperature_celsius=70, fan_percent=55, power_limit_watts=200)
        work = task("wu", progress_percent=42, remaining_seconds=5400, devices=("GPU-0",))
        rows = [process(name, 0, type="G", device_memory_bytes=GIB // 8) for name in ("X", "bar")]
        return snapshot(second, [device], [*rows, process("wu", 95, pid=9000)], [work])

    async with view_of(Scripted(*map(tick, range(60))), (80, 24)) as view:
        assert re.search("Demo .*━.* 42% 1h 30m left", view.text)
        captions = view.lines.index(view.line_with("Temp 70°C"))
        assert re.search("Power 100 W.*Fan 55%", view.lines[captions])
        assert len(re.findall("█{10,}", "".join(view.lines[captions + 2]))) >= 3
        first, second = view.lines[view.lines.index(view.line_with("COMMAND")) + 1 :][:2]
        assert "wu.py" in first
        assert re.search("▸ 2 .* 256 MiB .* desktop", second)
        await view.press("end", "enter")
        assert ("X.py" in view.text, "bar.py" in view.text) == (True, True)


async def test_a_filter_says_what_it_hides_and_leaves_each_devices_owner():
    async with view_of(Scripted(box(3)), filters=Filters(("0-1",), ("u0",))) as view:
        assert "FILTERED" in view.lines[0]
        assert "Hiding 2 of 3 processes and 1 of 3 devices: --device 0-1, --user u0" in view.text
        assert ("u1 j1" in view.text, "j1.py" in view.text) == (True, False)
        await view.press("2")
        assert "Hiding 2 of 3 jobs" in view.text


async def test_the_config_chooses_the_form_and_the_columns():
    chosen = View("lines", ("Command", "tpu mem"), ("verdict", "JOB"))
    async with view_of(Scripted(box(1)), view=chosen) as view:
        assert "╭" not in view.text
        assert view.line_with("COMMAND").split() == ["COMMAND", "GPU", "MEM"]
        await view.press("2")
        assert view.lines[2].split() == ["VERDICT", "JOB"]


async def test_the_overview_marks_problems_sorts_and_shows_the_selected_hosts_owners():
    node7, _, node9, *_ = (snapshot_at(each, START, START, 1) for each in MACHINES["lab"])
    sick = replace(node9.devices[2], ecc_uncorrected_errors=1)
    node9 = replace(node9, devices=(*node9.devices[:2], sick, *node9.devices[3:]))
    down = replace(snapshot(0, []), host=Host("gone", "unreachable", "No route to host"))
    source = Scripted(node7, node9, down, hosts=("node7", "node9", "gone"))
    async with view_of(source, (130, 24)) as view:

        def order():
            return [line[:10].split() for line in view.lines[3:6]]

        assert order() == [["node7"], ["!", "node9"], ["!", "gone"]]
        assert re.search(r"1/8 +8x H100 80GB +89.* free +65% +45% +71°C +3184 W", view.lines[3])
        assert view.lines[4].count("xx!") == 1
        assert re.search("util, memory.*problem.*unusable", view.lines[6])
        assert "1 of 16 devices free  2 of 3 hosts up" in view.lines[7]
        assert "ml02 4257 finetune" in view.text
        await view.press("down")
        await view.shows("ml01 4233 llm-70b", "GPU 2: uncorrected ECC errors: 1")
        await view.click("UTIL")
        assert [each[-1] for each in order()] == ["node9", "node7", "gone"]
        await view.press(*"/problem", "enter")
        assert "Hiding 1 of 3 hosts: /problem" in view.text


async def test_the_overview_counts_no_desktop_program_among_the_users():
    rows = [process("browser", 0, type="C+G", device_memory_bytes=1 << 20), process("train", 90)]
    source = Scripted(snapshot(0, [gpu(0, 90)], rows), hosts=("node", "other"))
    async with view_of(source, (130, 24)) as view:
        await view.shows("train-user (1)")
        assert "browser-user (1)" not in view.text
