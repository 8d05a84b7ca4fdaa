"""Pages around a table, whose rows can be filtered, sorted and opened."""

from typing import TYPE_CHECKING, ClassVar, Generic

from textual.binding import BindingType

from accmon.model.text import clean
from accmon.tui.drawing.lines import BADGE, DIM, Line, span
from accmon.tui.screens.base import Page, bind
from accmon.tui.state import State
from accmon.tui.widgets.scrolling import Picked, Row
from accmon.tui.widgets.table import Table

if TYPE_CHECKING:
    from textual.widgets import Input

    from accmon.tui.widgets.filter_bar import FilterBar

# While a filter is typed, all other keys belong to it.
_ALLOWED_WHILE_TYPING = ("move", "move_page", "end_typing")
SELECT_FIRST = "Nothing is selected. The arrows or a click select."


class TablePage(Page, Generic[Row]):
    BINDINGS: ClassVar[list[BindingType]] = [
        bind("enter", "end_typing(True)"),
        bind("escape", "end_typing(False)"),
        bind("escape", "back", "Esc back"),
        bind("enter", "open", "Enter open"),
        bind("/,f3,f4", "filter", "/ filter"),
        bind("s,>,f6", "sort(1)", "s sort"),
        bind("S,<", "sort(-1)"),
        bind("r,I", "reverse"),
    ]

    def __init__(self, state: State, table: Table[Row]) -> None:
        super().__init__(state)
        self.table = table
        self.search = ""
        self._filter_bar: FilterBar | None = None

    async def action_open(self) -> None:
        raise NotImplementedError

    def move(self, rows: int) -> None:
        if rows and not self.table.rows:
            self.say("There is nothing to select.")
        self.table.move(rows)

    @property
    def place(self) -> object:
        return self.table.position

    @property
    def page_rows(self) -> int:
        return self.table.page_rows

    @property
    def is_typing(self) -> bool:
        return self._filter_bar is not None and self.focused is self._filter_bar.input

    def remarks(self) -> list[Line]:
        position = self.table.position_text()
        return [span(position, DIM), *super().remarks()] if position else super().remarks()

    def filter_names(self) -> list[str]:
        filters = self.state.preferences.filters._asdict().items()
        names = [f"--{key[:-1]} {','.join(map(str, values))}" for key, values in filters if values]
        return [f"/{self.search}", *names] if self.search else names

    def filter_line(self, **counts: tuple[int, int]) -> list[Line]:
        """Says which filters are on. For each noun, `counts` has how many are shown and exist."""
        if not (names := self.filter_names()):
            return []
        hidden = [f"{n - shown} of {n} {noun}" for noun, (shown, n) in counts.items() if shown < n]
        text = f" Hiding {' and '.join(hidden) or 'nothing'}: {', '.join(names)} "
        return [span(clean(text), BADGE)]

    def hints(self) -> dict[str, str]:
        hints = super().hints()
        if self.search:
            hints["back"] = "clear"
        return hints

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        if self.is_typing:
            return action in _ALLOWED_WHILE_TYPING
        return action != "end_typing" and super().check_action(action, parameters)

    async def action_filter(self) -> None:
        if self._filter_bar is None:
            # Textual's Input takes long to import, and most runs never filter.
            from accmon.tui.widgets.filter_bar import FilterBar

            self._filter_bar = FilterBar()
            await self.mount(self._filter_bar)
        self._filter_bar.open()
        self.redraw()

    def action_end_typing(self, keep: bool) -> None:
        if self._filter_bar:
            self._filter_bar.close()
            if not keep:
                self._filter_bar.clear()
        self.redraw()

    async def action_back(self) -> None:
        if self.search and self._filter_bar:
            self._filter_bar.clear()
        else:
            await super().action_back()

    def on_input_changed(self, event: "Input.Changed") -> None:
        self.search = event.value
        self.reload()

    def on_picked(self, event: Picked) -> None:
        self.action_move(0)
        if event.is_double_click:
            self.app.simulate_key("enter")

    def action_sort(self, direction: int) -> None:
        self.table.sort_by_next(direction)
        self._after_sorting()

    def action_reverse(self) -> None:
        self.table.reverse()
        self._after_sorting()

    def _after_sorting(self) -> None:
        if not self.table.rows:
            self.say("There is nothing to sort.")
        self.redraw()
