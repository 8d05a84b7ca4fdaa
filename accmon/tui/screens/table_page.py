"""A page around a table, whose rows can be filtered, sorted, opened, tagged and signalled."""

from typing import ClassVar, Generic

from textual.app import ComposeResult
from textual.binding import BindingType
from textual.containers import Horizontal
from textual.widgets import Input, Label

from accmon.model.snapshot import Process
from accmon.output.lines import Line
from accmon.output.table import Row
from accmon.tui.drawing.row_list import RowList
from accmon.tui.screens.base import Page, bind
from accmon.tui.screens.signal import SIGNAL_KEY, ask_to_signal
from accmon.tui.screens.why import WHY_KEY
from accmon.tui.state import ViewState

SELECT_FIRST = "Nothing is selected. Use the arrow keys, or click."
# While a filter is typed, all other keys belong to it.
_ALLOWED_WHILE_TYPING = ("move", "move_page", "end_typing")
_ONLY_FOR_WORK = ("why", "signal", "tag", "untag", "only_mine")
_LONGEST_FILTER = 200


class TablePage(Page, Generic[Row]):
    HAS_GRAPHS = True
    # Whether its rows are processes or jobs.
    LISTS_WORK = True
    BINDINGS: ClassVar[list[BindingType]] = [
        bind("enter", "end_typing(True)"),
        bind("escape", "end_typing(False)"),
        bind("escape", "back", "Esc back"),
        bind("enter", "open", "Enter open"),
        WHY_KEY,
        bind("/,f3,f4", "filter", "/ filter"),
        bind("s,>,f6", "sort(1)", "s sort"),
        bind("S,<", "sort(-1)"),
        bind("r,I", "reverse"),
        SIGNAL_KEY,
        bind("space", "replay_toggle", "Space pause"),
        bind("space", "tag", "Space tag"),
        bind("U", "untag"),
        bind("u,m", "only_mine", "u mine"),
    ]

    def __init__(self, state: ViewState, table: RowList[Row]) -> None:
        super().__init__(state)
        self.table = table
        self.search = ""
        self._filter_bar: FilterBar | None = None

    async def open(self, row: Row) -> None:
        raise NotImplementedError

    def processes_of(self, row: Row) -> list[Process]:
        """What a signal for this row goes to."""
        raise NotImplementedError

    def move(self, rows: int) -> None:
        if not self.table.rows:
            self.say("There is nothing to select.")
        self.table.move(rows)

    def click(self, x: int, y: int) -> bool:
        return self.table.click(x, y)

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
        return self.table.remarks() + super().remarks()

    def hints(self) -> dict[str, str]:
        hints = super().hints()
        if self.search:
            hints["back"] = "clear"
        if self.state.only_user:
            hints["only_mine"] = "all"
        return hints

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        if self.is_typing:
            return action in _ALLOWED_WHILE_TYPING
        if action in _ONLY_FOR_WORK:
            return self.LISTS_WORK
        return action != "end_typing" and super().check_action(action, parameters)

    async def action_open(self) -> None:
        if (row := self.table.selected) is None:
            self.say(SELECT_FIRST)
        else:
            await self.open(row)

    async def action_back(self) -> None:
        if self.search and self._filter_bar:
            self._filter_bar.clear()
        elif self.table.tagged:
            self.action_untag()
        else:
            await super().action_back()

    # Filtering

    async def action_filter(self) -> None:
        if self._filter_bar is None:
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

    def on_input_changed(self, event: Input.Changed) -> None:
        self.search = event.value
        self.reload()

    def action_only_mine(self) -> None:
        self.state.toggle_only_mine()
        self.reload()

    # Sorting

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

    # Tags and signals

    def action_tag(self) -> None:
        if (row := self.table.selected) is None:
            self.say("Space tags the selected row, and none is selected. p pauses.")
        else:
            self.table.toggle_tag(row)
            self.table.move(1)
            self.redraw()

    def action_untag(self) -> None:
        if not self.table.tagged:
            self.say("Nothing is tagged. Space tags the selected row.")
        self.table.tagged = {}
        self.redraw()

    async def action_signal(self) -> None:
        rows = self.table.targets
        processes = [each for row in rows for each in self.processes_of(row)]
        why_none = "It has no process on a device now." if rows else SELECT_FIRST
        await ask_to_signal(self, processes, why_none)


class FilterBar(Horizontal):
    """The line in which a filter is typed."""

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
