"""The Textual application: it takes in updates, moves between screens, and has the global keys."""

import asyncio
import gc
import signal
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import ClassVar

from rich.console import RenderableType
from rich.segment import Segment
from textual import events
from textual.app import App
from textual.binding import BindingType
from textual.color import Color
from textual.filter import LineFilter, NoColor
from textual.reactive import Reactive

from accmon import log, system
from accmon.formatting.text import to_ascii
from accmon.tui.feed import Feed
from accmon.tui.screens import documents
from accmon.tui.screens.base import Page, bind
from accmon.tui.screens.devices import DevicesScreen
from accmon.tui.screens.hosts import HostsScreen
from accmon.tui.screens.jobs import JobsScreen
from accmon.tui.state import HOST_TABS, ViewState

_SCREENS: dict[str, Callable[[ViewState], Page]] = {
    "Hosts": HostsScreen,
    "Devices": DevicesScreen,
    "Jobs": JobsScreen,
    "Doctor": documents.DoctorScreen,
    "Events": documents.EventsScreen,
    "Topology": documents.TopologyScreen,
    "Help": documents.HelpScreen,
    "Findings": documents.FindingsScreen,
}
# These work in a dialog too, and while a filter is being typed.
_ALWAYS_ALLOWED = ("quit", "suspend_process", "repaint")

# Many hosts report at as many moments, and one frame can show several of them.
_FRAME_SECONDS = 0.05
_MANY_HOSTS_FRAME_SECONDS = 0.5
_CLUSTER_FRAME_SECONDS = 1.0
_CLUSTER_HOSTS = 32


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

    def __init__(self, state: ViewState, feed: Feed) -> None:
        super().__init__(ansi_color=True)
        self.animation_level = "none"
        self.state, self._feed = state, feed
        self.failure: Exception | None = None
        # For Textual's own widgets. A page's lines already follow the preferences.
        self._line_filters: list[LineFilter] = [_AsciiOnly()] if state.preferences.ascii else []
        if not state.preferences.color:
            self._line_filters.append(NoColor())
        # By host and name. A screen that has been shown keeps its selection, order and filter.
        self._kept_screens: dict[tuple[str | None, str], Page] = {}
        self._next_frame_at = 0.0
        self._frame_is_scheduled = False

    def get_line_filters(self) -> Sequence[LineFilter]:
        return self._line_filters

    def get_default_screen(self) -> Page:
        return self._screen_of_tab()

    def on_mount(self) -> None:
        self.run_worker(self._take_updates())

    @property
    def page(self) -> Page | None:
        """The page that is in view, even if a dialog covers it."""
        # As Textual shuts down, a page loses its widgets before it leaves the stack.
        if not self.is_running:
            return None
        return next((each for each in reversed(self.screen_stack) if isinstance(each, Page)), None)

    def _say(self, message: str) -> None:
        if self.page:
            self.page.say(message)

    async def on_event(self, event: events.Event) -> None:
        is_input = isinstance(event, events.Key | events.MouseDown) and not event.is_forwarded
        if is_input and self.page:
            self.page.say("")
            # A key that was typed ahead may come before Textual has told a new page to load.
            self.page.load_for_size()
        await super().on_event(event)

    async def _take_updates(self) -> None:
        feed, loop, has_news = self._feed, asyncio.get_running_loop(), asyncio.Event()

        def wake() -> None:
            # The loop is closed a moment before the feed is.
            with suppress(RuntimeError):
                loop.call_soon_threadsafe(has_news.set)

        feed.on_news = wake
        try:
            while not feed.has_ended:
                has_news.clear()
                while feed.warnings:
                    self.call_later(self._say, feed.warnings.popleft())
                if update := feed.take():
                    self.state.apply(update)
                    self._schedule_frame()
                    # Keys get their turn.
                    await asyncio.sleep(0)
                else:
                    await has_news.wait()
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
        return _MANY_HOSTS_FRAME_SECONDS if hosts < _CLUSTER_HOSTS else _CLUSTER_FRAME_SECONDS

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
        key = self.state.open_host, name
        if key not in self._kept_screens:
            self._kept_screens[key] = _SCREENS[name](self.state)
            self.install_screen(self._kept_screens[key], repr(key))
        return self._kept_screens[key]

    def _screen_of_tab(self) -> Page:
        return self._kept_screen(self.state.tabs[self.state.tab])

    async def action_choose_tab(self, tab: int) -> None:
        if tab >= len(self.state.tabs):
            self._say(f"Open a host first: {HOST_TABS[tab]} shows one host at a time.")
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
        self._feed.set_paused(self.state.paused)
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


class TerminalMonitor(Monitor):
    """The application on a real terminal, with job control."""

    def __init__(self, state: ViewState, feed: Feed, on_start: Callable[[], None]) -> None:
        """`on_start` is called just before Textual sets the terminal up."""
        super().__init__(state, feed)
        self._on_start = on_start

    def run_to_end(self) -> None:
        """Raises what went wrong."""
        # Textual's crash screen prints local variables, other people's command lines among them.
        self.error_console.quiet = True
        self.run()
        if error := self.failure or self._crash():
            log.exception("the live view", error)
            raise error

    def _crash(self) -> Exception | None:
        """The exception that ended the app is private to Textual, which may rename it."""
        if not self.return_code:
            return None
        error = getattr(self, "_exception", None)
        return error if isinstance(error, Exception) else RuntimeError("the live view crashed")

    def on_load(self) -> None:
        self._on_start()

    def on_mount(self) -> None:
        self._handle_job_control()

    def on_ready(self) -> None:
        self.call_after_refresh(self._finish_starting)

    def _finish_starting(self) -> None:
        """The doctor starts only now, since it would put the first key off by a tenth."""
        self.state.doctor.is_held = False
        for host_state in self.state.host_states.values():
            self.state.doctor.update(host_state)
        self.show_frame()
        # The garbage collector's full pass holds a key up, and need not search the modules.
        gc.freeze()

    def _handle_job_control(self) -> None:
        # Textual's handlers stop this process alone, and even where no shell could resume it.
        # After a SIGSTOP, they would set the terminal up a second time without restoring it.
        if sys.platform != "win32":
            loop = asyncio.get_running_loop()
            loop.add_signal_handler(signal.SIGTSTP, self.call_later, self.action_suspend_process)
            loop.add_signal_handler(signal.SIGCONT, self.call_later, self._restart_terminal)

    def action_suspend_process(self) -> None:
        if sys.platform == "win32":
            self._say("Windows cannot suspend a program.")
        else:
            with self.suspend():
                asyncio.get_running_loop().remove_signal_handler(signal.SIGTSTP)
                asyncio.get_running_loop().remove_signal_handler(signal.SIGCONT)
                system.suspend_own_job()
                self._handle_job_control()
            self.action_repaint()

    def _restart_terminal(self) -> None:
        with self.suspend():
            pass
        self.action_repaint()

    def panic(self, *renderables: RenderableType) -> None:
        """Textual calls this when its input thread dies, as it does on a byte that is not UTF-8."""
        # Imported late, since it would add 30 ms to every start.
        from rich.traceback import Traceback

        tracebacks = [each for each in renderables if isinstance(each, Traceback)]
        errors = [stack.exc_type for each in tracebacks for stack in each.trace.stacks]
        if UnicodeDecodeError.__name__ in errors:
            log.note("the keyboard sent a byte that is not UTF-8")
            self._restart_terminal()
        else:
            self.failure = RuntimeError(f"Textual gave up: {', '.join(errors) or 'no cause given'}")
            super().panic(*renderables)


class _AsciiOnly(LineFilter):
    def apply(self, segments: list[Segment], background: Color) -> list[Segment]:
        return [each._replace(text=to_ascii(each.text)) for each in segments]
