"""Regenerates the pictures in this directory from the real app, on the simulated machines.

Needs rsvg-convert, ImageMagick and the DejaVu Sans Mono font. Run `make screenshots`.
"""

import asyncio
import os
import subprocess
import sys
import tempfile
import time
from contextlib import closing
from html import escape
from pathlib import Path

from rich.console import Console
from rich.segment import Segment
from rich.style import Style
from rich.text import Text

from accmon.demo.machines import MACHINES
from accmon.demo.simulation import snapshot_at
from accmon.formatting.units import BLOCKS
from accmon.sources.demo import DemoSource
from tests.terminal import Terminal
from tests.tui.view import view_of

MOMENT = 1778688713.0
CELL_WIDTH, CELL_HEIGHT, MARGIN = 9, 19, 14
NAMES = ("background", "text", "red", "green", "yellow", "blue", "magenta", "cyan")
DARK = "#14171f #d8dee9 #f2777a #7fd18b #ecc46d #6c9ff0 #c594e8 #5fcfd8"
LIGHT = "#fbfbf8 #24292f #c4262e #2a8a43 #a26a00 #2f66d0 #8b46c4 #0f7f8c"

# File name: machine, terminal size, keys to press, the terminal's theme.
SHOTS = {
    "server": ("server", (120, 40), (), DARK),
    "small": ("server", (80, 24), (), DARK),
    "workstation-light": ("workstation", (100, 30), (), LIGHT),
    "job": ("server", (110, 40), ("down", "J"), DARK),
    "jobs": ("server", (150, 22), ("2",), DARK),
    "volunteer": ("volunteer", (132, 15), ("2",), DARK),
    "tpu": ("tpu", (120, 28), (), DARK),
    "hosts": ("lab", (130, 26), (), DARK),
    "doctor": ("server", (100, 18), ("3",), DARK),
}

# The simulated jobs that `why` is asked about: one waits for its data, and one is nearly empty.
WHY_PIDS = "85244", "86795"
WHY_WIDTH = 100

# The moving picture: its terminal, and each scene's keys and then how many seconds it shows.
FILM_SIZE = 120, 40
SCENES = (
    ((), 10),
    (("w",), 4),
    (("W", "v"), 4),
    (("v", "v", "down", "J"), 5),
    (("q", "escape", "2"), 4),
)
FILM_CENTISECONDS = 70
FILM_MOST_BYTES = 1_000_000

# Block and box characters are drawn as shapes, as good terminals do, so that they join up.
BOX_PATHS = {
    "─": "M0 9.5H9",
    "│": "M4.5 0V19",
    "╭": "M9 9.5Q4.5 9.5 4.5 14V19",
    "╮": "M0 9.5Q4.5 9.5 4.5 14V19",
    "╰": "M9 9.5Q4.5 9.5 4.5 5V0",
    "╯": "M0 9.5Q4.5 9.5 4.5 5V0",
    "├": "M4.5 0V19M4.5 9.5H9",
    "└": "M4.5 0V9.5H9",
}
BAR_WIDTHS = {"━": 9, "╸": 4.5}


def shapes_of(character, style, x, y, theme):
    color = style.color
    ink = theme[NAMES[color.number + 1] if color and not color.is_default else "text"]
    if style.reverse:
        yield f'<rect x="{x}" y="{y}" width="{CELL_WIDTH}" height="{CELL_HEIGHT}" fill="{ink}"/>'
        ink = theme["background"]
    paint = f'opacity="{0.55 if style.dim else 1}"'
    if style.underline:
        yield f'<rect x="{x}" y="{y + 17}" width="{CELL_WIDTH}" height="1" fill="{ink}"/>'
    if character in BLOCKS:
        height = round(CELL_HEIGHT * (BLOCKS.index(character) + 1) / 8)
        size = f'width="{CELL_WIDTH}" height="{height}"'
        yield f'<rect x="{x}" y="{y + CELL_HEIGHT - height}" {size} fill="{ink}" {paint}/>'
    elif character == "░":
        size = f'width="{CELL_WIDTH}" height="{CELL_HEIGHT}"'
        yield f'<rect x="{x}" y="{y}" {size} fill="{ink}" opacity="0.25"/>'
    elif character in BAR_WIDTHS:
        size = f'width="{BAR_WIDTHS[character]}" height="4"'
        yield f'<rect x="{x}" y="{y + 8}" {size} fill="{ink}" {paint}/>'
    elif character in BOX_PATHS:
        place = f'transform="translate({x} {y})"'
        yield f'<path d="{BOX_PATHS[character]}" {place} fill="none" stroke="{ink}" {paint}/>'
    elif character != " ":
        paint += f' font-weight="{"bold" if style.bold else "normal"}"'
        yield f'<text x="{x}" y="{y + 14}" fill="{ink}" {paint}>{escape(character)}</text>'


def as_svg(strips, size, theme):
    width, height = size[0] * CELL_WIDTH + 2 * MARGIN, size[1] * CELL_HEIGHT + 2 * MARGIN
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" '
        'font-family="DejaVu Sans Mono" font-size="14.5">',
        f'<rect width="100%" height="100%" rx="8" fill="{theme["background"]}"/>',
    ]
    for row, strip in enumerate(strips):
        cells = [(character, each.style) for each in strip for character in each.text]
        for column, (character, style) in enumerate(cells):
            x, y = MARGIN + column * CELL_WIDTH, MARGIN + row * CELL_HEIGHT
            parts += shapes_of(character, style, x, y, theme)
    return "\n".join([*parts, "</svg>"])


async def capture(machine, size, keys):
    async with view_of(DemoSource(machine, 3600, lambda: MOMENT), size) as view:
        await view.press(*keys)
        return view.strips


def why_strips():
    """What the installed command prints on a terminal, each after a prompt."""
    text = ""
    for pid in WHY_PIDS:
        command = [Path(sys.executable).with_name("accmon"), "why", "--demo", pid]
        with closing(Terminal(command, os.environ, (WHY_WIDTH, 24), emulate=False)) as terminal:
            assert terminal.exit_status() == 0, terminal.received
            printed = terminal.received.decode().replace("\r", "")
        text += f"\x1b[2m$\x1b[0m accmon why --demo {pid}\n{printed}\n"
    console, rows = Console(), Text.from_ansi(text.rstrip()).split(allow_blank=True)
    return [list(Segment.apply_style(row.render(console), Style(bold=False))) for row in rows]


async def film_frames():
    second, (machine,) = 0, MACHINES["server"]
    async with view_of(DemoSource("server", 3600, lambda: MOMENT), FILM_SIZE) as view:
        for keys, seconds in SCENES:
            await view.press(*keys)
            for _ in range(seconds):
                second += 1
                view.apply(snapshot_at(machine, MOMENT, MOMENT + second, 1))
                view.app.show_frame()
                await view.settle()
                yield view.strips


def theme_of(colours):
    return dict(zip(NAMES, colours.split(), strict=True))


def write_png(target, svg, *options):
    subprocess.run(["rsvg-convert", *options, "-o", target], input=svg.encode(), check=True)


async def write_film(target):
    theme, frames = theme_of(DARK), []
    with tempfile.TemporaryDirectory() as folder:
        async for strips in film_frames():
            frames.append(f"{folder}/{len(frames)}.png")
            write_png(frames[-1], as_svg(strips, FILM_SIZE, theme), "-b", theme["background"])
        # One palette for all frames, so that each stores only what has changed.
        palette, colours = f"{folder}/palette.png", ("+dither", "-colors", "63", "-unique-colors")
        subprocess.run(["convert", *frames[::5], "-append", *colours, palette], check=True)
        options = "+dither", "-remap", palette, "-layers", "Optimize"
        delay = "-delay", str(FILM_CENTISECONDS), "-loop", "0"
        subprocess.run(["convert", *delay, *frames, *options, target], check=True)
    if target.stat().st_size > FILM_MOST_BYTES:
        raise SystemExit(f"{target.name} is over {FILM_MOST_BYTES} bytes")


def main():
    os.environ["TZ"] = "UTC"
    time.tzset()
    for name, (machine, size, keys, colours) in SHOTS.items():
        svg = as_svg(asyncio.run(capture(machine, size, keys)), size, theme_of(colours))
        target = Path(__file__).with_name(f"{name}.png")
        write_png(target, svg)
        print(target.name)
    strips = why_strips()
    svg = as_svg(strips, (WHY_WIDTH, len(strips)), theme_of(DARK))
    write_png(Path(__file__).with_name("why.png"), svg)
    print("why.png")
    asyncio.run(write_film(Path(__file__).with_name("live.gif")))
    print("live.gif")


if __name__ == "__main__":
    main()
