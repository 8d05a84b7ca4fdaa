"""The line in which a filter is typed."""

from textual.app import ComposeResult
from textual.containers import Horizontal
from textual.widgets import Input, Label

_LONGEST_FILTER = 200


class FilterBar(Horizontal):
    def __init__(self) -> None:
        super().__init__()
        self.input = Input(max_length=_LONGEST_FILTER, select_on_focus=False, compact=True)
        self.input.cursor_blink = False

    def compose(self) -> ComposeResult:
        yield Label("/", id="filter-prompt")
        yield self.input
        yield Label("Enter keeps it, Esc clears it", id="filter-hint")

    def open(self) -> None:
        self.display = True
        # Input.focus() would take effect only after keys that have already been typed.
        self.screen.set_focus(self.input, scroll_visible=False)

    def close(self) -> None:
        self.screen.set_focus(None)
        self.display = False

    def clear(self) -> None:
        # In the input's own queue, this comes after the keys that it has yet to handle.
        self.input.call_later(self.input.clear)

    def on_input_blurred(self) -> None:
        if self.screen.focused is not self.input:
            self.display = False
