"""Pages around a list: its rows can be filtered and opened, and a table's can be sorted."""

from typing import ClassVar, Generic

from textual.binding import BindingType
from textual.widgets import Input

from accmon.model.text import clean
from accmon.tui.drawing.lines import DIM, WARN, Line, span
from accmon.tui.screens.base import Page, bind
from accmon.tui.state import State
from accmon.tui.widgets.filter_bar import FilterBar
from accmon.tui.widgets.scrolling import Picked, Row, RowList
from accmon.tui.widgets.table import Table

# While a filter is typed, all other keys belong to it.
_ALLOWED_WHILE_TYPING = ("move", "move_page", "end_typing")


class ListPage(Page, Generic[Row]):
    BINDINGS: ClassVar[list[BindingType]] = [
        bind("enter", "end_typing(True)"),
        bind("escape", "end_typing(False)"),
        bind("escape", "back", "Esc back"),
        bind("enter", "open", "Enter open"),
        bind("/,f3,f4", "filter", "/ filter"),
    ]

    def __init__(self, state: State, row_list: RowList[Row]) -> None:
        super().__init__(state)
        self.row_list = row_list
        self.search = ""
        self._filter_bar = FilterBar()

    async def action_open(self) -> None:
        raise NotImplementedError

    def move(self, rows: int) -> None:
        self.row_list.move(rows)

    @property
    def page_rows(self) -> int:
        return self.row_list.page_rows

    @property
    def is_typing(self) -> bool:
        return self.focused is self._filter_bar.input

    def remarks(self) -> list[Line]:
        remarks = []
        if self.search and not self.is_typing:
            remarks.append(span(clean(f"/{self.search}"), WARN))
        if position := self.row_list.position_text():
            remarks.append(span(position, DIM))
        return remarks + super().remarks()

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
        if not self._filter_bar.is_mounted:
            await self.mount(self._filter_bar)
        self._filter_bar.open()
        self.redraw()

    def action_end_typing(self, keep: bool) -> None:
        self._filter_bar.close()
        if not keep:
            self._filter_bar.clear()
        self.redraw()

    async def action_back(self) -> None:
        if self.search:
            self._filter_bar.clear()
        else:
            await super().action_back()

    def on_input_changed(self, event: Input.Changed) -> None:
        self.search = event.value
        self.reload()

    def on_picked(self, event: Picked) -> None:
        self.action_move(0)
        if event.is_double_click:
            self.app.simulate_key("enter")


class TablePage(ListPage[Row]):
    BINDINGS: ClassVar[list[BindingType]] = [
        bind("s,>,f6", "sort(1)", "s sort"),
        bind("S,<", "sort(-1)"),
        bind("r,I", "reverse"),
    ]

    def __init__(self, state: State, table: Table[Row]) -> None:
        super().__init__(state, table)
        self._sortable = table

    def action_sort(self, direction: int) -> None:
        self._sortable.sort_by_next(direction)
        self.redraw()

    def action_reverse(self) -> None:
        self._sortable.reverse()
        self.redraw()
