"""The Textual application: it owns the terminal, and passes keys and snapshots to the shell."""

import asyncio
import signal
import time
from collections.abc import Callable
from contextlib import suppress
from typing import ClassVar

from textual import events
from textual.app import App, ComposeResult
from textual.binding import BindingType

from accmon.accounts.watch import Watch
from accmon.errors import Failure
from accmon.sources.base import Source
from accmon.tui.canvas import Canvas
from accmon.tui.driver import TerminalDriver
from accmon.tui.feed import Feed
from accmon.tui.shell import Shell
from accmon.tui.state import Preferences, State

# Many hosts report at as many moments, and one frame can show several of them.
_FRAME_SECONDS, _MANY_HOSTS_FRAME_SECONDS, _CLUSTER_FRAME_SECONDS = 0.05, 0.5, 1.0
_CLUSTER_HOSTS = 32
_LEAVING_SECONDS = 5


class Monitor(App[None], inherit_bindings=False):
    ENABLE_COMMAND_PALETTE = False
    BINDINGS: ClassVar[list[BindingType]] = []
    CSS = "Screen { overflow: hidden; }"

    def __init__(
        self, source: Source, preferences: Preferences, past: Callable[[], list[Watch]] = list
    ) -> None:
        super().__init__(TerminalDriver, ansi_color=True)
        self._feed = Feed(source, past)
        self.state = State(source, preferences, self._feed.set_paused)
        self.shell = Shell(self.state, self.exit)
        self._drawn_at = 0.0
        self._draw_due = False
        self._failure: Failure | None = None

    def compose(self) -> ComposeResult:
        driver = self._driver
        write = None if driver is None or driver.is_headless else driver.write
        self.canvas = Canvas(self.state.preferences.color, write)
        yield self.canvas

    def on_mount(self) -> None:
        self._events = asyncio.get_running_loop()
        self._feed.start(self._notify)
        if not self.is_headless:
            for number in (signal.SIGTERM, signal.SIGINT):
                signal.signal(number, self._leave)
        self.app_resume_signal.subscribe(self, lambda _: self._draw(whole=True))

    def _leave(self, *_: object) -> None:
        # A stalled terminal blocks the event loop, and then the alarm ends the process.
        signal.alarm(_LEAVING_SECONDS)
        with suppress(RuntimeError):
            self._events.call_soon_threadsafe(self._guarded, self.exit)

    def on_unmount(self) -> None:
        self._feed.stop()

    def run_to_end(self) -> int:
        """The exit status. Raises what went wrong, once the terminal is back as it was."""
        try:
            self.run()
        finally:
            self._feed.stop()
        if self._failure:
            raise self._failure
        if self._exception:
            raise self._exception
        return self.state.conclude()

    def _fatal_error(self) -> None:
        # Textual's own prints every local variable, other people's command lines among them.
        self._close_messages_no_wait()

    def _notify(self) -> None:
        with suppress(RuntimeError):
            self._events.call_soon_threadsafe(self._guarded, self._take_news)

    def _guarded(self, work: Callable[[], None]) -> None:
        """Called by the event loop itself, which costs a fraction of a Textual message."""
        try:
            with self._context():
                work()
        except Exception as error:
            self._exception = error
            self.exit()

    def _take_news(self) -> None:
        if self._feed.failure:
            self._failure = self._feed.failure
            self.exit()
        for watches, snapshots in self._feed.take():
            self.state.absorb(watches, snapshots)
        if not self._draw_due:
            if (wait := self._drawn_at + self._frame_seconds() - time.monotonic()) <= 0:
                self._draw_news()
            else:
                self._draw_due = True
                self._events.call_later(wait, self._guarded, self._draw_news)

    def _frame_seconds(self) -> float:
        hosts = len(self.state.watches)
        if hosts <= 1 or self.state.playback:
            return _FRAME_SECONDS
        return _MANY_HOSTS_FRAME_SECONDS if hosts < _CLUSTER_HOSTS else _CLUSTER_FRAME_SECONDS

    def _draw_news(self) -> None:
        self._draw_due, self._drawn_at = False, time.monotonic()
        self._draw()

    def _draw(self, whole: bool = False) -> None:
        if not self._exit:
            self.canvas.show(self.shell.draw(*self.size), whole)

    def on_resize(self, event: events.Resize) -> None:
        if hasattr(self, "canvas"):
            self.canvas.show(self.shell.draw(*event.size), whole=True)

    def on_key(self, event: events.Key) -> None:
        event.prevent_default()
        if event.key == "ctrl+z" and isinstance(self._driver, TerminalDriver):
            self._driver.suspend()
        else:
            self.shell.press(event.character or "" if event.is_printable else event.key)
            self._draw(whole=event.key == "ctrl+l")

    def on_paste(self, event: events.Paste) -> None:
        self.shell.paste(event.text)
        self._draw()

    def on_click(self, event: events.Click) -> None:
        self.shell.click(int(event.screen_x), int(event.screen_y), double=event.chain > 1)
        self._draw()

    def on_mouse_scroll_down(self) -> None:
        self.shell.press("down")
        self._draw()

    def on_mouse_scroll_up(self) -> None:
        self.shell.press("up")
        self._draw()
