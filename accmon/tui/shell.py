"""The frame around the pages: header, tabs, footer, and where each key goes."""

from collections.abc import Callable

from accmon.formatting import units
from accmon.formatting.text import to_ascii
from accmon.model.text import clean
from accmon.tui import lines
from accmon.tui.header import header
from accmon.tui.lines import DIM, EMPTY, PLAIN, SELECTED, TITLE, WARN, Line, span
from accmon.tui.page import Key, Page
from accmon.tui.pages.devices import DevicesPage
from accmon.tui.pages.documents import DoctorPage, EventsPage, HelpPage, TopologyPage
from accmon.tui.pages.hosts import HostsPage
from accmon.tui.pages.jobs import JobsPage
from accmon.tui.state import State
from accmon.tui.timeline import Timeline

_HOST_TABS = {
    "Devices": DevicesPage,
    "Jobs": JobsPage,
    "Doctor": DoctorPage,
    "Events": EventsPage,
    "Topology": TopologyPage,
}
_OVERVIEW_TABS = {"Hosts": HostsPage, "Jobs": JobsPage, "Doctor": DoctorPage, "Events": EventsPage}
_TOP_LINES = 2
_LONGEST_SEARCH = 200


class Shell:
    def __init__(self, state: State, quit: Callable[[], object]) -> None:
        self.state = state
        self._quit = quit
        self._timeline = state.playback and Timeline(state.playback)
        self._overview = self._pages_of(_OVERVIEW_TABS) if state.has_many_hosts else None
        self._tabs = self._overview or self._pages_of(_HOST_TABS)
        self._tab = 0
        # Pages opened on top of the tab.
        self._stack: list[Page] = []
        self._typing = False
        self._message = ""
        self._size = 0, 0
        # For each line of the frame, where its clickable words end and what they do.
        self._targets: dict[int, list[tuple[int, Callable[[], object]]]] = {}

    def _pages_of(self, tabs: dict[str, type[Page]]) -> dict[str, Page]:
        return {name: page(self) for name, page in tabs.items()}

    @property
    def page(self) -> Page:
        return self._stack[-1] if self._stack else list(self._tabs.values())[self._tab]

    def open(self, page: Page) -> None:
        self._stack.append(page)

    def close(self) -> None:
        self._stack.pop()

    def say(self, message: str) -> None:
        self._message = clean(message)

    def show_host(self, host: str) -> None:
        self.state.open_host(host)
        self._tabs, self._tab = self._pages_of(_HOST_TABS), 0

    def _choose_tab(self, tab: int) -> None:
        self._tab, self._stack, self._typing = tab % len(self._tabs), [], False

    def _way_back(self) -> Key:
        def to_overview() -> None:
            self.state.open_host(None)
            self._tabs, self._tab = self._overview or self._tabs, 0

        names = "escape", "backspace"
        if self._stack:
            return Key(names, self.close, "Esc back")
        if self.page.search:
            return Key(names, lambda: setattr(self.page, "search", ""), "Esc clear")
        if self._overview and self._tabs is not self._overview:
            return Key(names, to_overview, "Esc hosts")
        return Key(names, lambda: self._choose_tab(0))

    def _keys(self) -> list[Key]:
        """The first that names a key gets it."""
        page, state = self.page, self.state
        leave = Key(("q", "Q", "f10"), self._quit, "q quit")
        if page.is_dialog:
            return [*page.keys(), leave]
        keys = [self._way_back(), *(self._timeline.keys() if self._timeline else ()), *page.keys()]
        if page.search is not None:
            keys.append(Key(("/", "f3", "f4"), lambda: setattr(self, "_typing", True), "/ filter"))
        if page.has_graphs:
            keys.append(Key(("w",), lambda: state.widen_window(1), "w window"))
            keys.append(Key(("W",), lambda: state.widen_window(-1)))
        if not self._timeline:
            keys.append(
                Key(("p", " "), state.toggle_pause, "p resume" if state.paused else "p pause")
            )
        return [*keys, Key(("?", "f1", "h"), self._toggle_help, "? keys"), leave]

    def _toggle_help(self) -> None:
        if isinstance(self.page, HelpPage):
            self.close()
        else:
            self.open(HelpPage(self))

    def press(self, name: str) -> None:
        self._message = ""
        if name in ("ctrl+c", "ctrl+q"):
            self._quit()
        elif self._typing and self._type(name):
            return
        elif key := next((each for each in self._keys() if name in each.names), None):
            key.action()
        elif self.page.is_dialog:
            return
        elif name in ("tab", "shift+tab"):
            self._choose_tab(self._tab + (1 if name == "tab" else -1))
        elif name in map(str, range(1, len(self._tabs) + 1)):
            self._choose_tab(int(name) - 1)

    def _type(self, name: str) -> bool:
        """Whether the key belonged to the filter. Arrows go on to the table beneath."""
        page, text = self.page, self.page.search or ""
        if len(name) == 1:
            page.search = (text + name)[:_LONGEST_SEARCH]
        elif name in ("backspace", "ctrl+u"):
            page.search = text[:-1] if name == "backspace" else ""
        elif name in ("enter", "escape"):
            page.search, self._typing = text if name == "enter" else "", False
        else:
            return name not in ("up", "down", "pageup", "pagedown")
        return True

    def paste(self, text: str) -> None:
        for character in text[:_LONGEST_SEARCH] if self._typing else "":
            if character.isprintable():
                self._type(character)

    def click(self, x: int, y: int, double: bool) -> None:
        self._message, self._typing = "", False
        if y in self._targets:
            next((action for end, action in self._targets[y] if x < end), lambda: None)()
        elif self.page.is_dialog:
            return
        elif self._timeline and y == self._size[1] - 2:
            self._timeline.click(x)
        elif y >= _TOP_LINES:
            self.page.click(x, y - _TOP_LINES, double)

    def draw(self, width: int, height: int) -> list[Line]:
        self._size, self._targets = (width, height), {}
        bottom = [self._timeline.draw(width)] if self._timeline else []
        room = max(height - _TOP_LINES - len(bottom) - 1, 0)
        body = self._body(width, room)
        top = [header(self.state, width), self._tab_line(width)]
        frame = [*top, *body, *bottom, self._footer(width, height - 1)]
        fitted = [lines.fit(line, width) for line in frame[:height]]
        return list(map(_in_ascii, fitted)) if self.state.preferences.ascii else fitted

    def _body(self, width: int, room: int) -> list[Line]:
        pages = [list(self._tabs.values())[self._tab], *self._stack]
        beneath = next(page for page in reversed(pages) if not page.is_dialog)
        body = beneath.draw(width, room)[:room]
        body += [EMPTY] * (room - len(body))
        if self.page.is_dialog:
            body = [span(text, DIM) for text, _ in body]
            dialog = self.page.draw(width, room)[:room]
            start, margin = (
                (room - len(dialog)) // 2,
                (width - max(map(lines.width, dialog), default=0)) // 2,
            )
            body[start : start + len(dialog)] = lines.indented(dialog, max(margin, 0))
        return body

    def _clickable(self, y: int, parts: list[tuple[Line, Callable[[], object]]]) -> Line:
        end, self._targets[y] = 0, []
        for line, action in parts:
            end += lines.width(line)
            self._targets[y].append((end, action))
        return lines.join(*(line for line, _ in parts))

    def _tab_line(self, width: int) -> Line:
        parts: list[tuple[Line, Callable[[], object]]] = []
        for tab, name in enumerate(self._tabs):
            label = f" {tab + 1} {name} "
            styles = (
                SELECTED * len(label) if tab == self._tab else DIM * 3 + PLAIN * (len(label) - 3)
            )
            parts.append(((label, styles), lambda tab=tab: self._choose_tab(tab)))  # type: ignore[misc]
        page, window = self.page, f"{units.duration(self.state.window)} "
        status = (
            span(clean(f"/{page.search}"), WARN) if page.search and not self._typing else EMPTY,
            span(page.position_text(), DIM),
            lines.labelled("graphs", window) if page.has_graphs else EMPTY,
        )
        tabs = self._clickable(1, parts)
        return lines.spread(
            tabs, lines.as_many_as_fit(filter(any, status), width - lines.width(tabs) - 1), width
        )

    def _footer(self, width: int, y: int) -> Line:
        if self._typing:
            prompt = lines.join(
                span(" /", TITLE), span(clean(self.page.search or "")), span(" ", SELECTED)
            )
            return lines.spread(prompt, span("Enter keeps it, Esc clears it ", DIM), width)
        if self._message:
            return span(f" {self._message}", WARN)
        hints = [key for key in self._keys() if key.hint]
        # The last two, which lead to all the others and out, are the last to go.
        while len(hints) > 2 and sum(len(key.hint) + 2 for key in hints) > width:
            del hints[-3]
        parts = []
        for key in hints:
            name, _, word = key.hint.partition(" ")
            parts.append((lines.join(span(f" {name}", TITLE), span(f" {word} ", DIM)), key.action))
        return self._clickable(y, parts)


def _in_ascii(line: Line) -> Line:
    text = to_ascii(line[0])
    if len(text) == len(line[0]):
        return text, line[1]
    return text, "".join(style * len(to_ascii(each)) for each, style in zip(*line, strict=True))
