"""What a page is."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

from accmon.tui.lines import Line
from accmon.tui.state import State


class Key(NamedTuple):
    """One declaration serves the keyboard, the footer and a click on the footer."""

    # Characters, or Textual's names for the other keys.
    names: tuple[str, ...]
    action: Callable[[], object]
    # How the footer shows it, as "key word". Empty where it is not worth the room.
    hint: str = ""


class Navigator(Protocol):
    state: State

    def open(self, page: "Page") -> None: ...

    def close(self) -> None: ...

    def say(self, message: str) -> None: ...

    def show_host(self, host: str) -> None: ...


class Page:
    # A dialog is drawn over the page beneath it, and takes every key.
    is_dialog = False
    has_graphs = True
    # What `/` has narrowed the page to. None on a page that cannot be narrowed.
    search: str | None = None

    def __init__(self, navigator: Navigator) -> None:
        self.navigator = navigator
        self.state = navigator.state

    def draw(self, width: int, height: int) -> list[Line]:
        """The shell pads or cuts whatever does not have exactly this size."""
        return []

    def keys(self) -> list[Key]:
        return []

    def position_text(self) -> str:
        """Which rows are in view, where not all are."""
        return ""

    def click(self, x: int, y: int, double: bool) -> None:
        pass


def movement(move: Callable[[int], None], page: int) -> list[Key]:
    far = 1 << 30
    steps = {"up": -1, "down": 1, "pageup": -page, "pagedown": page, "home": -far, "end": far}
    return [Key((name,), lambda by=by: move(by)) for name, by in steps.items()]  # type: ignore[misc]


class Document(Page):
    """A page of text that scrolls."""

    _top = 0
    _height = 1
    _scrolls = False

    def content(self, width: int, height: int) -> list[Line]:
        return []

    def draw(self, width: int, height: int) -> list[Line]:
        lines = self.content(width, height)
        self._height, self._top = height, max(min(self._top, len(lines) - height), 0)
        self._scrolls = len(lines) > height
        return lines[self._top : self._top + height]

    def keys(self) -> list[Key]:
        hint = [Key((), lambda: None, "↑↓ scroll")] * self._scrolls
        return [*movement(self._scroll, max(self._height - 1, 1)), *hint]

    def _scroll(self, by: int) -> None:
        self._top = max(self._top + by, 0)
