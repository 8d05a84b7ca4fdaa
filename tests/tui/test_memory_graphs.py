"""Memory has a history wherever the load has one, and it hides no leak, peak or near miss."""

import random
import re
from itertools import product

import pytest
from msgspec.structs import replace

from accmon.accounts.history import History
from accmon.formatting.units import BLOCKS
from accmon.model.device import Instance
from accmon.output import lines
from accmon.sources.base import Update
from accmon.tui.drawing.dashboard import Dashboard
from accmon.tui.drawing.device_grid import FORMS
from accmon.tui.drawing.graphs import Graphs
from accmon.tui.state import Preferences, ViewState
from tests.snapshots import GIB, START, gpu, process, snapshot, write_recording
from tests.tui.view import Scripted, view_of

KEY = "memory", "GPU-0"
SIZES = (80, 24), (80, 50), (92, 24), (95, 50), (100, 30), (120, 40), (160, 24), (200, 55)
MEMORY_STYLES = lines.MEMORY + lines.WARN
PARTITIONS = tuple(Instance(f"part{n}", "1g.10gb", n, 0, None, GIB, 10 * GIB) for n in range(7))
LOST = {"state": "lost", "detail": "it fell off the bus", "memory_free_bytes": None}
KINDS = {
    "gpus": lambda index: {},
    "tpus": lambda index: {"kind": "tpu", "vendor": "google"},
    "partitions": lambda index: {"instances": PARTITIONS},
    "shared": lambda index: {"memory_shared": True, "estimated": ("utilization_percent",)},
    "mixed": lambda index: (
        {},
        {"kind": "tpu", "name": "Another long model name"},
        {"state": "unresponsive", "memory_shared": True, "estimated": ("utilization_percent",)},
    )[index % 3],
}


def drawn(percents, width=10, height=1, window=60):
    """The rows of a memory graph, from a percentage for each second."""
    history = History()
    for second, percent in enumerate(percents):
        history.add(START + second, 1, [(KEY, percent)])
    graphs = Graphs(history, START + len(percents) - 1, window)
    return graphs.draw(KEY, width, height, lines.MEMORY)


def heights(rows, styles):
    """Of each column of the graph that has those styles, as a percentage of the graph's rows."""
    # A yellow figure is no part of a graph.
    own = [row for row in rows if styles[0] in row[1] or set(row[1]) == {styles[-1]}]
    eighths = {}
    for text, letters in own:
        for x, (glyph, letter) in enumerate(zip(text, letters, strict=True)):
            if letter in styles and glyph in BLOCKS:
                eighths[x] = eighths.get(x, 0) + BLOCKS.index(glyph) + 1
    return [eighths[x] * 12.5 / len(own) for x in sorted(eighths)], 12.5 / max(len(own), 1)


def readings(index, second):
    """The load falls and the memory rises, each between levels that only this device has."""
    return (97 - 4 * index, 3 + 5 * index) if second < 30 else (11 + 5 * index, 91 - 4 * index)


def tick(second, count=1, kind="gpus", **more):
    devices = []
    for index in range(count):
        load, used = readings(index, second)
        sizes = {"memory_used_bytes": used * GIB, "memory_total_bytes": 100 * GIB}
        device = gpu(index, load, temperature_celsius=61, power_limit_watts=400, **sizes)
        free = (99 - used) * GIB
        devices.append(replace(device, **{"memory_free_bytes": free} | KINDS[kind](index) | more))
    rows = [process(f"j{n}", 50, n, pid=100 + n, user=f"u{n}") for n in range(count)]
    return snapshot(second, devices, rows)


def blocks_of(snapshots):
    """For each size and form, what the first screen draws of each device in view."""
    state = ViewState(Scripted(), Preferences())
    state.apply(Update(snapshots))
    dashboard = Dashboard(state)
    grid = dashboard.grid
    for (width, height), state.form in product(SIZES, ("auto", *FORMS)):
        dashboard.load(width, height - 3)
        shape = grid.layout
        assert state.form != "auto" or not grid.count_out_of_view
        rows, cells = grid.draw(width)[shape.title_height :], width // shape.columns
        for index in range(len(grid.cards) - grid.count_out_of_view):
            y, x = index // shape.columns * shape.row_height, index % shape.columns * cells
            own = rows[y : y + shape.row_height]
            yield index, [(text[x : x + cells], styles[x : x + cells]) for text, styles in own]


def assert_both_histories(index, block):
    text = "\n".join(each for each, _ in block)
    expected = zip(readings(index, 0), readings(index, 59), strict=True)
    for styles, ends in zip((lines.UTIL, MEMORY_STYLES), expected, strict=True):
        columns, step = heights(block, styles)
        assert len(columns) >= 6, text
        assert (columns[0], columns[-1]) == pytest.approx(ends, abs=2 * step), text
        assert (columns[0] < columns[-1]) == (ends[0] < ends[1]), text
    return text


@pytest.mark.parametrize("kind", KINDS)
def test_every_form_at_every_size_has_both_histories_with_their_figures(kind):
    for count in range(1, 9):
        for index, block in blocks_of([tick(second, count, kind) for second in range(60)]):
            text = assert_both_histories(index, block)
            load, used = readings(index, 59)
            assert re.search(rf"[ ~]{load}% ", text), text
            assert re.search(rf" {used}\.0\b.* {99 - used}\.0\b", text), text
            assert f"u{index} j{index}" in text


def test_a_lost_gpu_keeps_what_led_up_to_it_and_shows_no_old_figure():
    unread = LOST | {"utilization_percent": None, "memory_used_bytes": None}
    ticks = [tick(second, 2, **unread if second >= 50 else {}) for second in range(120)]
    for index, block in blocks_of(ticks[:60]):
        assert not re.search(r"\d%|\d\.\d", assert_both_histories(index, block))
    # Once that has left the window, the room goes to the reason.
    for _, block in blocks_of(ticks):
        assert any("it fell off the bus" in text for text, _ in block)


@pytest.mark.parametrize("unknown", ["utilization_percent", "memory_used_bytes"])
def test_an_unknown_reading_draws_nothing_and_leaves_the_other_graph(unknown):
    for _, block in blocks_of([tick(second, 4, **{unknown: None}) for second in range(60)]):
        is_drawn = [bool(heights(block, each)[0]) for each in (lines.UTIL, MEMORY_STYLES)]
        assert is_drawn == [unknown != "utilization_percent", unknown != "memory_used_bytes"]
        assert any("–" in text for text, _ in block)


def test_steady_memory_is_flat_and_only_none_of_it_is_the_lowest_block():
    rows = [drawn([percent] * 60, 3)[0][0] for percent in (None, 0, 1, 50, 85, 100)]
    assert rows == ["   ", "▁▁▁", "▂▂▂", "▄▄▄", "▆▆▆", "▇▇▇"]
    assert drawn([60, 61, 62] * 20, 60)[0][0] == "▅" * 60


@pytest.mark.parametrize("height", [1, 2, 5])
def test_a_leak_or_a_peak_of_3_percent_shows_at_any_level(height):
    for start in range(98):
        leak, _ = heights(drawn([start + n // 15 for n in range(60)], 7, height), MEMORY_STYLES)
        assert leak == sorted(leak)
        assert leak[-1] > leak[0], start
        peak = drawn([start + 3 * (n == 33) for n in range(60)], 10, height)
        columns, _ = heights(peak, MEMORY_STYLES)
        assert [x for x, each in enumerate(columns) if each > columns[0]] == [5], start


@pytest.mark.parametrize("window", [60, 600, 3600, 86400])
def test_a_near_miss_of_one_second_is_marked_in_every_window(window):
    def graph(peak):
        return drawn([80] * 30 + [peak] + [80] * 29, 7, 1, window)[0]

    text, styles = graph(95)
    assert styles.count(lines.WARN) == 1
    # Where the whole minute is one column, there is nothing to stand above.
    assert text[styles.index(lines.WARN)] == ("█" if window == 60 or "▆" in text else "▇")
    text, styles = graph(94)
    assert (lines.WARN in styles, "█" in text, "▇" in text) == (False, False, True)


@pytest.mark.parametrize("height", [1, 3, 20])
def test_memory_is_never_drawn_lower_than_alone_nor_more_than_a_block_higher(height):
    def eighths(percents):
        columns = zip(*(text for text, _ in drawn(percents, 60, height)), strict=True)
        return [sum(BLOCKS.find(glyph) + 1 for glyph in column) for column in columns]

    chance, alone = random.Random(height), [eighths([each])[-1] for each in range(101)]
    for _ in range(100):
        low = chance.randrange(101)
        percents = [min(low + chance.randrange(12), 100) for _ in range(60)]
        assert {a - alone[b] for a, b in zip(eighths(percents), percents, strict=True)} <= {0, 1}
    assert any(lines.WARN in styles and text.strip() for text, styles in drawn([95], 60, height))


def near_miss(second, has_job=True):
    used = (39 if second == 20 else 20) * GIB
    rows = [process("train", 90, device_memory_bytes=used)] if has_job else []
    return snapshot(second, [gpu(0, 90, memory_used_bytes=used, fan_percent=50)], rows)


@pytest.mark.parametrize(
    ("keys", "has_ended", "words"),
    [
        ("", False, "Mem 20.0/40.0 GiB"),
        ("left enter", False, "Mem 20.0/40.0 GiB"),
        ("down enter", False, "Device memory 20.0 GiB"),
        ("down J", False, "Memory on GPU 0 20.0 GiB"),
        ("2 down enter", True, "All memory on GPU 0"),
    ],
)
async def test_each_page_shows_a_near_miss_without_scrolling(keys, has_ended, words):
    source = Scripted(*(near_miss(n, n < 40 or not has_ended) for n in range(60)))
    async with view_of(source, (80, 24)) as view:
        await view.press(*keys.split())
        caption = max(y for y, line in enumerate(view.lines) if words in line)
        top = view.strips[caption + 1]
        tips = [each.style.color.name for each in top if set(each.text) & set("▆▇█")]
        assert tips.count("yellow") == 1


async def test_the_overview_shows_both_histories_of_the_selected_and_of_an_opened_host():
    source = Scripted(*(tick(second, 8) for second in range(60)), hosts=("node", "other"))
    async with view_of(source, (80, 24)) as view:
        for keys in (), ("enter",):
            await view.press(*keys)
            assert re.search(r"11% ▇+.?▂+ 91.0 ▂+▆+ +8.0", view.line_with("u0 j0"))


def test_a_replay_shows_both_histories_in_ascii_and_without_colour(machine, tmp_path):
    path = write_recording(tmp_path / "lab.db", (tick(n - 140, 8) for n in range(200)))
    machine.env["NO_COLOR"] = "1"
    terminal = machine.terminal("replay", str(path), "--ascii", size=(80, 24))
    terminal.wait_for("u7 j7")
    terminal.send("G")
    terminal.wait_until(lambda text: re.search(r"11% \*+.?\.+ 91.0 \.+\++ +8.0", text))
