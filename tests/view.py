"""The live view under Textual's Pilot."""

import asyncio
import time
from contextlib import asynccontextmanager
from queue import Empty, SimpleQueue

from accmon.sources.base import Source, Update
from accmon.tui.app import Monitor
from accmon.tui.lines import SELECTED
from accmon.tui.state import Preferences
from tests.terminal import PATIENCE


class Scripted(Source):
    """Gives the snapshots that it is given."""

    def __init__(self, *snapshots, hosts=()):
        super().__init__(hosts)
        self._batches = SimpleQueue()
        self.give(*snapshots)

    def give(self, *snapshots):
        self._batches.put(list(snapshots))

    interrupt = give

    def receive(self, timeout):
        try:
            return Update(self._batches.get(timeout=timeout))
        except Empty:
            return Update()


class View:
    def __init__(self, pilot):
        self.pilot, self.app = pilot, pilot.app

    @property
    def lines(self):
        rows = range(self.app.size.height)
        return [self.app.canvas.render_line(y).text.rstrip() for y in rows]

    @property
    def text(self):
        return "\n".join(self.lines)

    @property
    def selection(self):
        """The highlighted text below the tabs."""
        body = self.app.canvas.lines[2:]
        marked = (c for line in body for c, style in zip(*line, strict=True) if style == SELECTED)
        return " ".join("".join(marked).split())

    def line_with(self, words):
        return next(line for line in self.lines if words in line)

    async def until(self, condition):
        deadline = time.monotonic() + PATIENCE
        while not condition():
            assert time.monotonic() < deadline, self.text
            await asyncio.sleep(0.01)

    async def shows(self, *words):
        await self.until(lambda: all(word in self.text for word in words))

    async def press(self, *keys):
        await self.pilot.press(*keys)

    async def click(self, words, times=1):
        line = self.line_with(words)
        await self.pilot.click(offset=(line.index(words), self.lines.index(line)), times=times)


@asynccontextmanager
async def view_of(source, size=(120, 30), **preferences):
    app = Monitor(source, Preferences(**preferences))
    async with app.run_test(size=size) as pilot:
        view = View(pilot)
        await view.until(lambda: app.state.now and app.canvas.lines == app.shell.draw(*size))
        yield view
