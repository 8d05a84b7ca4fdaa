"""What every page has: its frame, its footer and its common keys. And a page of text."""

from bisect import bisect_left, bisect_right
from dataclasses import replace
from typing import ClassVar

from textual import events
from textual.app import ComposeResult
from textual.binding import ActiveBinding, Binding, BindingType
from textual.geometry import Size
from textual.screen import Screen
from textual.widgets import Footer, Static

from accmon.model.text import clean
from accmon.output.lines import Line
from accmon.tui.drawing import bars
from accmon.tui.line_view import LineView
from accmon.tui.state import ViewState

# More rows than any list has.
_ALL_ROWS = 1 << 30
# Why a key that works elsewhere does nothing on a page.
_REASONS = {
    **dict.fromkeys("[]{}gG,.-_+=nN", "works only in a replay"),
    **dict.fromkeys("wW", "sets how far back the graphs go, and there are none here"),
    "Space": "tags a process or a job in its table, and p pauses",
}


def bind(keys: str, action: str, hint: str = "") -> Binding:
    """`hint` is what the footer shows, such as "q quit".

    Textual handles priority bindings in the order typed. With others, the letters after a quick
    `/` could act as commands before the filter has opened.
    """
    key, _, word = hint.partition(" ")
    return Binding(keys, action, word, show=bool(hint), key_display=key, priority=True)


class Page(Screen[None], inherit_bindings=False):
    """A subclass takes in its data in `load`, and gives the lines of its body in `draw`."""

    AUTO_FOCUS = ""
    HAS_GRAPHS = False
    # False for a page that opens on top of a tab.
    IS_TAB = True
    BINDINGS: ClassVar[list[BindingType]] = [
        bind("escape,backspace", "back", "Esc back"),
        bind("space,p", "replay_toggle", "Space pause"),
        bind("[", "replay_skip(-60)", "[] seek"),
        bind("]", "replay_skip(60)"),
        bind("{", "replay_skip(-3600)"),
        bind("}", "replay_skip(3600)"),
        bind("g", "replay_skip(-1e12)"),
        bind("G", "replay_skip(1e12)"),
        bind("comma", "replay_step(-1)", ",. step"),
        bind(".", "replay_step(1)"),
        bind("-,_", "replay_speed(-1)", "-+ speed"),
        bind("+,=", "replay_speed(1)"),
        bind("n", "replay_event(1)", "n event"),
        bind("N", "replay_event(-1)"),
        bind("up", "move(-1)"),
        bind("down", "move(1)", "↑↓ scroll"),
        bind("pageup", "move_page(-1)"),
        bind("pagedown", "move_page(1)"),
        bind("home", "move_to_end(-1)"),
        bind("end", "move_to_end(1)"),
    ]

    def __init__(self, state: ViewState) -> None:
        super().__init__()
        self.state = state
        self._view = LineView(state.preferences.color)
        self._message = Static(id="message", markup=False)
        self._hints_in_footer: dict[str, str] = {}
        # The terminal's size at the last `load`. The page keeps to it until the next.
        self._loaded_for = Size()

    # What a subclass provides

    def load(self, width: int, height: int) -> None:
        """Take in what the state holds now, for a body of that size."""

    def draw(self, width: int, height: int) -> list[Line]:
        """The body. It is padded or cut to that size."""
        raise NotImplementedError

    def move(self, rows: int) -> None:
        """Move the selection, or scroll."""
        raise NotImplementedError

    def click(self, x: int, y: int) -> bool:
        """In the body. Whether it has selected something."""
        return False

    @property
    def place(self) -> object:
        """Whatever `move` changes."""
        raise NotImplementedError

    @property
    def page_rows(self) -> int:
        return max(self.body_size.height - 1, 1)

    @property
    def is_typing(self) -> bool:
        return False

    def remarks(self) -> list[Line]:
        """For the space beside the tabs."""
        return [bars.window_remark(self.state)] if self.HAS_GRAPHS else []

    def hints(self) -> dict[str, str]:
        """By action, the footer's words that differ from BINDINGS just now. "" hides a key."""
        state, hints = self.state, {"move(1)": "", "back": ""}
        if self.IS_TAB:
            hints["leave"] = "quit" if state.open_host is None else "hosts"
        else:
            hints["leave"] = "back"
        if not state.may_signal:
            hints |= {"signal": "", "tag": ""}
        if state.playback:
            hints["why"] = ""
        if state.paused:
            hints["pause"] = "resume"
        if state.playback and not state.playback.playing:
            hints["replay_toggle"] = "play"
        return hints

    # Drawing

    def compose(self) -> ComposeResult:
        yield self._view
        yield _KeyHints()
        yield self._message

    @property
    def body_size(self) -> Size:
        width, height = self._loaded_for
        return Size(width, bars.body_height(self.state, height))

    def on_screen_resume(self, event: events.ScreenResume) -> None:
        # The styles never change, and applying them again would be a sixth of a switch's time.
        event.refresh_styles = False
        self._view.repaint()
        self.reload()

    def on_resize(self) -> None:
        # Textual also sends this whenever the screen comes back into view.
        self.load_for_size()
        self.refresh_bindings()

    def load_for_size(self) -> None:
        """Load it, unless it has been loaded for the terminal's size."""
        if self._loaded_for != self.app.size:
            self.reload()

    def reload(self) -> None:
        self._loaded_for = self.app.size
        self.load(*self.body_size)
        self.redraw()

    def redraw(self) -> None:
        body, (width, height) = self.draw(*self.body_size), self._loaded_for
        frame = bars.frame(self.state, body, self.remarks(), width, height)
        self._view.show(frame, Size(width, len(frame)))
        if (hints := self.hints()) != self._hints_in_footer:
            self._hints_in_footer = hints
            self.refresh_bindings()

    def say(self, message: str) -> None:
        """Show this in place of the footer, until the next key or click."""
        if message:
            self._message.update(clean(message))
        elif self._message.display:
            # Textual may not see that the footer is uncovered, if a redraw comes before its layout.
            self.refresh()
        self._message.display = bool(message)

    @property
    def active_bindings(self) -> dict[str, ActiveBinding]:
        """What the footer shows: the hints of the moment, and only as many as fit."""
        hints = self.hints()
        shown: dict[str, Binding] = {}
        active = super().active_bindings
        for each in active.values():
            binding = each.binding
            word = hints.get(binding.action, binding.description)
            if binding.show and word and binding.action not in shown:
                shown[binding.action] = replace(binding, description=word)
        bindings = list(shown.values())
        # The last two, which lead to all the others and out, always stay.
        while len(bindings) > 2 and sum(map(_footer_cells, bindings)) > self.app.size.width:
            del bindings[-4 if len(bindings) > 3 and bindings[-3].description == "resume" else -3]
        return {each.key: active[each.key]._replace(binding=each) for each in bindings}

    # Keys and the mouse

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        return self.state.playback is not None or not action.startswith("replay_")

    async def action_back(self) -> None:
        if not self.IS_TAB:
            await self.app.pop_screen()
        elif self.state.open_host is not None:
            await self.app.run_action("open_host(None)")
        elif self.state.tab:
            await self.app.run_action("choose_tab(0)")
        else:
            self.say("This is the first page. q quits.")

    def on_key(self, event: events.Key) -> None:
        """Only a key that nothing is bound to comes here."""
        if not self.is_typing:
            name = event.key.title()
            if event.is_printable and event.character and event.key != "space":
                name = event.character
            self.say(f"{name} {_REASONS.get(name, 'does nothing here')}. ? lists the keys.")

    def action_move(self, rows: int) -> None:
        before = self.place
        self.move(rows)
        self.redraw()
        if self.place == before and not (self._message.display or self.is_typing):
            self.say(f"This is the {'end' if rows > 0 else 'top'}.")

    def action_move_page(self, direction: int) -> None:
        self.action_move(direction * self.page_rows)

    def action_move_to_end(self, direction: int) -> None:
        self.action_move(direction * _ALL_ROWS)

    def on_click(self, event: events.Click) -> None:
        x, y, (width, height) = event.screen_x, event.screen_y, self.body_size
        if y == bars.TABS_ROW and (tab := bars.tab_at(self.state, x)) is not None:
            self.app.simulate_key(str(tab + 1))
        elif 0 <= y - bars.BODY_ROW < height:
            if self.click(x, y - bars.BODY_ROW) and event.chain > 1:
                self.app.simulate_key("enter")
            self.redraw()
        elif y - bars.BODY_ROW == height and self.state.playback:
            bars.click_timeline(self.state.playback, x, width)

    def on_mouse_scroll_up(self) -> None:
        self.move(-1)
        self.redraw()

    def on_mouse_scroll_down(self) -> None:
        self.move(1)
        self.redraw()

    # A replay answers each of these with an update, which redraws the page.

    def action_replay_toggle(self) -> None:
        if playback := self.state.playback:
            playback.toggle()

    def action_replay_skip(self, seconds: float) -> None:
        if playback := self.state.playback:
            playback.seek(playback.position + seconds)

    def action_replay_step(self, direction: int) -> None:
        if playback := self.state.playback:
            playback.step(direction)

    def action_replay_speed(self, direction: int) -> None:
        if playback := self.state.playback:
            playback.change_speed(direction)

    def action_replay_event(self, direction: int) -> None:
        if playback := self.state.playback:
            marks, now = playback.marks, playback.position
            at = bisect_right(marks, now) if direction > 0 else bisect_left(marks, now) - 1
            if 0 <= at < len(marks):
                playback.playing = False
                playback.seek(marks[at])
            else:
                self.say(f"There is no {'later' if direction > 0 else 'earlier'} event.")


class DocumentPage(Page):
    """Text that scrolls."""

    def __init__(self, state: ViewState) -> None:
        super().__init__(state)
        self._top = self._last_top = 0

    def content(self, width: int, height: int) -> list[Line]:
        """All of it, however much fits in `height`."""
        raise NotImplementedError

    def draw(self, width: int, height: int) -> list[Line]:
        text = self.content(width, height)
        self._last_top = max(len(text) - height, 0)
        self._top = min(self._top, self._last_top)
        return text[self._top :]

    def move(self, rows: int) -> None:
        if not self._last_top:
            self.say("All of this page is in view.")
        self._top = max(min(self._top + rows, self._last_top), 0)

    @property
    def place(self) -> object:
        return self._top

    def hints(self) -> dict[str, str]:
        return super().hints() | {"move(1)": "scroll" if self._last_top else ""}


class _KeyHints(Footer):
    _hints: tuple[tuple[str, str], ...] | None = None

    def bindings_changed(self, screen: Screen[object]) -> None:
        """Textual builds the footer anew on each change of screen, even for the same keys."""
        if not screen.is_active:
            # The application's keys are then those of the page that covers this one.
            return
        hints = tuple(
            (key, each.binding.description) for key, each in screen.active_bindings.items()
        )
        if hints != self._hints:
            # Textual itself does nothing while the terminal's window is not in focus.
            self._hints = hints if self.app.app_focus else None
            super().bindings_changed(screen)


def _footer_cells(binding: Binding) -> int:
    return len(f" {binding.key_display} {binding.description} ")
