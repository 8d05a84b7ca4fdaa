"""What the tables of processes and of jobs share: only mine, tags and signals."""

from typing import ClassVar

from textual.binding import BindingType

from accmon.model.snapshot import Process
from accmon.tui.drawing.lines import TAGGED, Line, span
from accmon.tui.screens.base import bind
from accmon.tui.screens.lists import SELECT_FIRST, TablePage
from accmon.tui.signals import SIGNAL_KEY, ask_to_signal
from accmon.tui.widgets.scrolling import Row


class WorkPage(TablePage[Row]):
    BINDINGS: ClassVar[list[BindingType]] = [
        SIGNAL_KEY,
        bind("space", "replay_toggle", "Space pause"),
        bind("space", "tag", "Space tag"),
        bind("U", "untag"),
        bind("u,m", "only_mine", "u mine"),
    ]

    def processes_of(self, row: Row) -> list[Process]:
        """What a signal for this row goes to."""
        raise NotImplementedError

    def filter_names(self) -> list[str]:
        user = self.state.only_user
        return [*super().filter_names(), *([f"only {user}'s (u)"] if user else [])]

    def remarks(self) -> list[Line]:
        count = len(self.table.tagged)
        return [span(f"{count} tagged", TAGGED), *super().remarks()] if count else super().remarks()

    def hints(self) -> dict[str, str]:
        hints = super().hints()
        if not self.state.may_signal:
            hints |= {"signal": "", "tag": ""}
        if self.state.only_user:
            hints["only_mine"] = "all"
        return hints

    def action_only_mine(self) -> None:
        self.state.toggle_only_mine()
        self.reload()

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

    async def action_back(self) -> None:
        if self.search:
            await super().action_back()
        elif self.table.tagged:
            self.action_untag()
        elif self.table.selected is not None and self.state.tab == 0 and not self.state.open_host:
            self.table.position = None
            self.redraw()
        else:
            await super().action_back()

    async def action_signal(self) -> None:
        rows, selected = list(self.table.tagged.values()), self.table.selected
        if not rows and selected is not None:
            rows = list(self.table.members_of(selected))
        processes = [each for row in rows for each in self.processes_of(row)]
        why_none = "It has no process on a device now." if rows else SELECT_FIRST
        await ask_to_signal(self, processes, why_none)
