"""The live view under Textual's Pilot."""

import asyncio
import time
from contextlib import asynccontextmanager, closing
from queue import Empty, SimpleQueue

from textual.strip import Strip

from accmon.sources.base import Source, Update
from accmon.tui.app import Monitor
from accmon.tui.feed import Feed
from accmon.tui.state import Preferences, ViewState
from tests.terminal import PATIENCE


class Scripted(Source):
    """Gives the snapshots that it is given."""

    def __init__(self, *snapshots, hosts=()):
        super().__init__(hosts)
        self._batches = SimpleQueue()
        self.first = snapshots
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
    def strips(self):
        """Textual has no public way to read a screen, other than as a picture."""
        update = self.app.screen._compositor.render_update(True, self.app._background_screens)
        return [Strip.join(row) for row in update.strips]

    @property
    def lines(self):
        return [strip.text.rstrip() for strip in self.strips]

    @property
    def text(self):
        return "\n".join(self.lines)

    @property
    def selection(self):
        """The highlighted text below the tabs."""
        segments = (each for strip in self.strips[2:] for each in strip)
        marked = (each.text for each in segments if each.style and each.style.reverse)
        return " ".join("".join(marked).split())

    def style_of(self, words):
        return next(each.style for strip in self.strips for each in strip if words in each.text)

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
        await self.settle()

    async def settle(self):
        """Wait for the layout, and then for the footer, which is put together after it."""
        await self.pilot.pause()
        await self.until(lambda: self.lines[-1])
        await self.pilot.pause()

    def apply(self, *snapshots):
        """As if the source had given them, but at once."""
        self.app.state.apply(Update(snapshots))

    async def click(self, words, times=1):
        line = self.line_with(words)
        await self.pilot.click(offset=(line.index(words), self.lines.index(line)), times=times)
        await self.settle()


def has_arrived(app, source):
    """Whether the first update is in the accounts. A long one goes in a few snapshots at a time."""
    times = [
        host_state.latest.time for host_state in app.state.host_states.values() if host_state.latest
    ]
    first = getattr(source, "first", ())
    return first[-1].time in times if first else bool(times)


@asynccontextmanager
async def view_of(source, size=(120, 30), **preferences):
    with closing(Feed(source)) as feed:
        app = Monitor(ViewState(source, Preferences(**preferences)), feed)
        async with app.run_test(size=size) as pilot:
            view = View(pilot)
            await view.until(lambda: has_arrived(app, source))
            app.show_frame()
            await view.settle()
            yield view
