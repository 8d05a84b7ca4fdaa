"""The changed cells that a tick sends, as a terminal emulator takes them."""

import random

import pyte
import pytest

from accmon.output import lines
from accmon.output.lines import PLAIN, STYLES
from accmon.tui.patch import patch

WIDTH, HEIGHT = 40, 4


def edited(chance, line, alphabet):
    text, styles = map(list, line)
    for _ in range(chance.choice([0, 1, 2, 30])):
        at = chance.randrange(len(text))
        if chance.random() < 0.6:
            text[at] = chance.choice(alphabet)
        else:
            styles[at] = chance.choice(list(STYLES))
    return lines.fit(("".join(text), "".join(styles)), WIDTH)


def painted(frame, color):
    """A run at a time, with no comparing of frames."""
    output = ""
    for y, line in enumerate(frame):
        output += f"\x1b[{y + 1};1H"
        for text, style in lines.runs(line):
            sample = patch([("a", PLAIN)], [("b", style)], color)
            output += "\x1b[0m" + sample.removeprefix("\x1b[1;1H").partition("b")[0] + text
    return output + "\x1b[0m"


def cells_after(output):
    screen = pyte.Screen(WIDTH + 3, HEIGHT + 1)
    pyte.Stream(screen).feed(output)
    assert screen.cursor.attrs == screen.default_char
    return [[screen.buffer[y][x] for x in range(screen.columns)] for y in range(screen.lines)]


@pytest.mark.parametrize("color", [True, False])
@pytest.mark.parametrize("alphabet", ["ab 1", "ab ─▁█░°…", "ab █訓練é"])
def test_patches_leave_what_a_whole_painting_would(alphabet, color):
    chance = random.Random(alphabet)
    frame = [lines.span(" " * WIDTH)] * HEIGHT
    output = painted(frame, color)
    for _ in range(40):
        before, frame = frame, [edited(chance, line, alphabet) for line in frame]
        output += patch(before, frame, color)
        assert cells_after(output) == cells_after(painted(frame, color))


def test_only_the_changed_cells_are_sent():
    before, after = lines.span("GPU 0   41%          63°C"), lines.span("GPU 0   42%          64°C")
    assert patch([before], [before], True) == ""
    assert patch([before], [after], True) == "\x1b[1;10H2\x1b[12C4"


@pytest.mark.parametrize("by", [1, 3])
def test_the_terminal_scrolls_a_graph_itself(by):
    chance = random.Random(by)
    readings = "".join(chance.choices(" ▁▄█░", k=200))

    def frame(at):
        # The newest column may still change.
        load = readings[at : at + 19] + chance.choice([readings[at + 19], "▂"])
        graphs = lines.span(load, lines.UTIL), lines.span(readings[at + 99 :][:15], lines.HEAT)
        return [lines.join(lines.span(f"{at:2}"), *graphs, lines.span(" │", lines.DIM))]

    shown = frame(0)
    output = painted(shown, True)
    for at in range(by, 60, by):
        before, shown = shown, frame(at)
        changes = patch(before, shown, True)
        assert sum(map(changes.count, "▁▂▄█░")) <= 2 * by + 1 + 6
        output += changes
        assert cells_after(output) == cells_after(painted(shown, True))
