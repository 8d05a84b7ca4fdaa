"""The Textual application: it takes in updates, moves between screens, and has the global keys."""

import asyncio
import time
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from pkgutil import resolve_name
from typing import ClassVar

from textual import events
from textual.app import App
from textual.binding import BindingType
from textual.filter import LineFilter
from textual.reactive import Reactive

from accmon.sources.base import Source
from accmon.tui.feed import Feed, PastLoader
from accmon.tui.screens.base import Page, bind
from accmon.tui.state import HOST_TABS, Preferences, State
from accmon.tui.widgets.line_view import line_filters

# In accmon.tui.screens. Each is imported when it is first opened, so that the start is quick.
_SCREENS = {
    "Hosts": "hosts:HostsScreen",
    "Devices": "devices:DevicesScreen",
    "Jobs": "jobs:JobsScreen",
    "Doctor": "doctor:DoctorScreen",
    "Events": "documents:EventsScreen",
    "Topology": "documents:TopologyScreen",
    "Help": "help:HelpScreen",
    "Findings": "findings:FindingsScreen",
}
# These work in a dialog too, and while a filter is being typed.
_ALWAYS_ALLOWED = ("quit", "suspend_process", "repaint")

# Many hosts report at as many moments, and one frame can show several of them.
_FRAME_SECONDS = 0.05
_MANY_HOSTS_FRAME_SECONDS = 0.5
_CLUSTER_FRAME_SECONDS = 1.0
_CLUSTER_HOSTS = 32
_FIRST_SNAPSHOT_SECONDS = 0.05
_MOST_OF_A_CORE_FOR_LOADING = 0.02


class Monitor(App[None], inherit_bindings=False):
    CSS_PATH = "app.tcss"
    ENABLE_COMMAND_PALETTE = False
    ALLOW_SELECT = False
    theme = Reactive("ansi-dark")
    BINDINGS: ClassVar[list[BindingType]] = [
        *(bind(str(tab + 1), f"choose_tab({tab})") for tab in range(len(HOST_TABS))),
        bind("tab", "next_tab(1)"),
        bind("shift+tab", "next_tab(-1)"),
        bind("w", "change_window(1)", "w window"),
        bind("W", "change_window(-1)"),
        bind("p", "pause", "p pause"),
        bind("f,!", "toggle_page('Findings')"),
        bind("?,f1,h", "toggle_page('Help')", "? keys"),
        bind("q", "leave", "q quit"),
        bind("Q,f10,ctrl+c,ctrl+q", "quit"),
        bind("ctrl+z", "suspend_process"),
        bind("ctrl+l", "repaint"),
    ]

    def __init__(
        self,
        source: Source,
        preferences: Preferences,
        load_past: PastLoader | None = None,
    ) -> None:
        super().__init__(ansi_color=True)
        self.animation_level = "none"
        self.state = State(source, preferences)
        self.feed = Feed(source, load_past, partial(self.call_later, self._say))
        self.failure: Exception | None = None
        # By host and tab. A screen that has been shown keeps its selection, order and filter,
        # and comes back in half of the time that a new one takes.
        self._kept_screens: dict[tuple[str | None, int, str], Page] = {}
        self._next_frame_at = 0.0
        self._frame_is_scheduled = False
        self._has_snapshot = asyncio.Event()

    def get_line_filters(self) -> Sequence[LineFilter]:
        return line_filters(self.state.preferences)

    def get_default_screen(self) -> Page:
        return self._screen_of_tab()

    async def on_load(self) -> None:
        self.run_worker(self._take_updates())
        # A snapshot is usually waiting by now. Laying out an empty page first would cost 60 ms.
        with suppress(asyncio.TimeoutError):
            await asyncio.wait_for(self._has_snapshot.wait(), _FIRST_SNAPSHOT_SECONDS)

    def on_unmount(self) -> None:
        self.feed.stop()

    @property
    def page(self) -> Page | None:
        """The page that is in view, even if a dialog covers it."""
        return next((each for each in reversed(self.screen_stack) if isinstance(each, Page)), None)

    def _say(self, message: str) -> None:
        if self.page:
            self.page.say(message)

    async def on_event(self, event: events.Event) -> None:
        if isinstance(event, events.Key | events.MouseDown) and not event.is_forwarded:
            self._say("")
            self.feed.hold()
            await super().on_event(event)
            self.call_after_refresh(self.feed.release)
        else:
            await super().on_event(event)

    async def _take_updates(self) -> None:
        try:
            async for update in self.feed.updates():
                self.state.apply(update)
                if update.snapshots:
                    self._has_snapshot.set()
                self._schedule_frame()
        except Exception as error:
            self.failure = error
            self.exit()

    def _schedule_frame(self) -> None:
        if self._frame_is_scheduled:
            return
        if (wait := self._next_frame_at - time.monotonic()) > 0:
            self._frame_is_scheduled = True
            # Textual's set_timer never fires if the delay has passed before it first runs.
            asyncio.get_running_loop().call_later(wait, self.call_later, self.show_frame)
        else:
            self.show_frame()

    def show_frame(self) -> None:
        self._frame_is_scheduled = False
        self._next_frame_at = time.monotonic() + self._frame_seconds()
        if self.page:
            self.page.reload()

    def _frame_seconds(self) -> float:
        hosts = len(self.state.host_states)
        if hosts <= 1 or self.state.playback:
            return _FRAME_SECONDS
        if hosts < _CLUSTER_HOSTS:
            return _MANY_HOSTS_FRAME_SECONDS
        load_seconds = self.page.load_seconds if self.page else 0.0
        return max(_CLUSTER_FRAME_SECONDS, load_seconds / _MOST_OF_A_CORE_FOR_LOADING)

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        if action in _ALWAYS_ALLOWED:
            return True
        page = self.screen
        if not isinstance(page, Page) or page.is_typing:
            return False
        if action == "change_window":
            return page.HAS_GRAPHS
        if action == "pause":
            return self.state.playback is None
        return True

    def _kept_screen(self, name: str) -> Page:
        key = self.state.open_host, self.state.tab, name
        if key not in self._kept_screens:
            screen_type = resolve_name(f"accmon.tui.screens.{_SCREENS[name]}")
            self._kept_screens[key] = screen_type(self.state)
            self.install_screen(self._kept_screens[key], repr(key))
        return self._kept_screens[key]

    def _screen_of_tab(self) -> Page:
        return self._kept_screen(self.state.tabs[self.state.tab])

    async def action_choose_tab(self, tab: int) -> None:
        if tab >= len(self.state.tabs):
            self._say(f"Open a host first: {HOST_TABS[tab]} is about a single one.")
            return
        self.state.tab = tab
        screen = self._screen_of_tab()
        # The first tab stays at the bottom of the stack, and any other lies directly on it.
        depth = 1 if screen is self.screen_stack[0] else 2
        while len(self.screen_stack) > depth:
            await self.pop_screen()
        if len(self.screen_stack) < depth:
            await self.push_screen(screen)
        elif screen is not self.screen:
            await self.switch_screen(screen)

    async def action_next_tab(self, direction: int) -> None:
        await self.action_choose_tab((self.state.tab + direction) % len(self.state.tabs))

    async def action_open_host(self, host: str | None) -> None:
        """None goes back to the overview of all hosts."""
        previous = self.state.open_host
        self.state.choose_host(host)
        await self.action_choose_tab(0)
        # Screens kept for each host of a cluster would fill memory.
        if previous is not None:
            for key in [key for key in self._kept_screens if key[0] == previous]:
                screen = self._kept_screens.pop(key)
                self.uninstall_screen(screen)
                await screen.remove()

    def action_change_window(self, direction: int) -> None:
        self.state.change_window(direction)
        self.show_frame()

    def action_pause(self) -> None:
        self.state.paused = not self.state.paused
        self.feed.set_paused(self.state.paused)
        self.show_frame()

    async def action_toggle_page(self, name: str) -> None:
        screen = self._kept_screen(name)
        was_in_view, was_open = screen is self.screen, screen in self.screen_stack
        while screen in self.screen_stack[: None if was_in_view else -1]:
            await self.pop_screen()
        if not was_open:
            await self.push_screen(screen)

    async def action_leave(self) -> None:
        """Go back from a page that lies on a tab, or from an opened host. Otherwise quit."""
        if self.page and not self.page.IS_TAB:
            await self.pop_screen()
        elif self.state.open_host is not None:
            await self.action_open_host(None)
        else:
            await self.action_quit()

    def action_repaint(self) -> None:
        self.screen.refresh()
