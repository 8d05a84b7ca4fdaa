"""The Devices tab: the keys of the dashboard."""

from typing import ClassVar

from textual.binding import BindingType

from accmon.model.snapshot import Job, Process
from accmon.output.columns import ProcessRow
from accmon.output.lines import Line
from accmon.tui.drawing import bars
from accmon.tui.drawing.dashboard import Dashboard
from accmon.tui.drawing.device_grid import FORMS, arrange
from accmon.tui.screens.base import bind
from accmon.tui.screens.details import DeviceScreen, JobScreen, ProcessScreen
from accmon.tui.screens.signal import ask_to_signal, processes_of_job
from accmon.tui.screens.table_page import TablePage
from accmon.tui.screens.why import ask_why
from accmon.tui.state import ViewState

_SHIFT_CELLS = 12
_ALL_CELLS = 1 << 30
_SELECT_A_JOB = "Select a process of the job first."


class DevicesScreen(TablePage[ProcessRow]):
    BINDINGS: ClassVar[list[BindingType]] = [
        bind("left", "sideways(-1)", "←→ devices"),
        bind("v", "next_form", "v layout"),
        bind("t,f5", "tree", "t tree"),
        bind("d", "fold_desktop"),
        bind("e", "open"),
        bind("J", "open_job"),
        bind("K", "signal_job"),
        bind("right", "sideways(1)"),
        bind("circumflex_accent,ctrl+a", f"shift({-_ALL_CELLS})"),
        bind("dollar_sign,ctrl+e", f"shift({_ALL_CELLS})"),
    ]

    def __init__(self, state: ViewState) -> None:
        self._dashboard = Dashboard(state)
        self._grid, self._table = self._dashboard.grid, self._dashboard.table
        super().__init__(state, self._table)

    def load(self, width: int, height: int) -> None:
        self._dashboard.load(width, height, self.search)

    def draw(self, width: int, height: int) -> list[Line]:
        return self._dashboard.draw(width)

    def remarks(self) -> list[Line]:
        return [*self._dashboard.remarks(), bars.window_remark(self.state)]

    def hints(self) -> dict[str, str]:
        hints = super().hints()
        if not self._grid.count_out_of_view:
            hints["sideways(-1)"] = ""
        if not self._grid.cards:
            keys = "open", "why", "sort(1)", "signal", "tag", "only_mine", "next_form", "tree"
            hints |= dict.fromkeys(keys, "")
        return hints

    def move(self, rows: int) -> None:
        if self._grid.cards:
            self._dashboard.move(rows)
        else:
            super().move(rows)

    def click(self, x: int, y: int) -> bool:
        return self._dashboard.click(x, y, self.body_size.width)

    @property
    def place(self) -> object:
        return self._grid.position, self._table.position

    def action_sideways(self, direction: int) -> None:
        """In the table it scrolls the commands. Left from their start goes to the devices."""
        devices, row = self._grid, self._table.selected
        if not devices.cards:
            self.say("There is nothing to select.")
        elif row is None:
            at = 0 if devices.position is None else devices.position + direction
            devices.position = at % len(devices.cards)
        elif direction > 0 or self._table.shift:
            self.action_shift(direction * _SHIFT_CELLS)
        else:
            devices.position = [card.device.id for card in devices.cards].index(row.device.id)
            self._table.position = None
        self.redraw()

    def action_shift(self, cells: int) -> None:
        table = self._table
        shift = max(min(table.shift + cells, table.most_shift), 0)
        if shift == table.shift:
            self.say(
                f"The commands are in view {'to their end' if cells > 0 else 'from their start'}."
            )
        table.shift = shift
        self.redraw()

    async def action_back(self) -> None:
        has_selection = self._grid.selected or self._table.selected
        if has_selection and not (self.search or self._table.tagged or self.state.open_host):
            self._grid.position = self._table.position = None
            self.redraw()
        else:
            await super().action_back()

    def action_next_form(self) -> None:
        """Through each form, starting after the one in view, and back to choosing by itself."""
        state, size, devices = self.state, self.body_size, [c.device for c in self._grid.cards]
        best = FORMS.index(arrange(devices, *size, "auto", 0).form) if devices else 0
        cycle = ["auto", *FORMS[best + 1 :], *FORMS[:best]]
        state.form = cycle[(cycle.index(state.form) + 1 if state.form in cycle else 1) % len(cycle)]
        self._dashboard.table_wants = 0
        own_choice = f"{FORMS[best]}, to suit the window"
        self.say(f"Layout: {own_choice if state.form == 'auto' else state.form}.")
        self.reload()

    def action_tree(self) -> None:
        self._table.is_tree = not self._table.is_tree
        self.say(
            "Each process is under its parents." if self._table.is_tree else "The tree is off."
        )
        self.reload()

    def action_fold_desktop(self) -> None:
        if not self._table.has_desktop:
            self.say("There are no desktop programs to fold or unfold.")
            return
        self._table.folds_desktop = not self._table.folds_desktop
        self.reload()

    def processes_of(self, row: ProcessRow) -> list[Process]:
        return [row.process]

    async def action_signal(self) -> None:
        if self._grid.selected and not self._table.tagged:
            await ask_to_signal(self, (), "That is a device. Select a process to signal.")
        else:
            await super().action_signal()

    async def action_signal_job(self) -> None:
        whole = self.state.host_state.latest if self.state.host_state else None
        ids = dict.fromkeys(row.job.id for row in self._table.targets if row.job)
        processes = [each for id in ids for each in processes_of_job(whole, id)]
        await ask_to_signal(self, processes, _SELECT_A_JOB)

    @property
    def _chosen_job(self) -> Job | None:
        """That of the selected process or device. With no selection, the only one listed."""
        if row := self._table.selected:
            return row.job
        if card := self._grid.selected:
            return card.owners[0].job if card.owners else None
        jobs = {row.job for row in self._table.rows if row.job and not row.is_desktop}
        return jobs.pop() if len(jobs) == 1 else None

    async def action_open_job(self) -> None:
        if (host_state := self.state.host_state) and (job := self._chosen_job):
            difference = row.difference if (row := self._table.selected) else ""
            await self.app.push_screen(JobScreen(self.state, host_state.host, job.id, difference))
        else:
            self.say(_SELECT_A_JOB)

    async def action_why(self) -> None:
        if (host_state := self.state.host_state) and (job := self._chosen_job):
            await ask_why(self, host_state.host, job.id)
        else:
            self.say(_SELECT_A_JOB)

    async def action_open(self) -> None:
        if card := self._grid.selected:
            await self.app.push_screen(DeviceScreen(self.state, card.device.id))
        else:
            await super().action_open()

    async def open(self, row: ProcessRow) -> None:
        if not row.members:
            await self.app.push_screen(ProcessScreen(self.state, row))
        elif row.is_desktop:
            self.action_fold_desktop()
            self.say("d folds them again.")
        else:
            self.say("This parent uses no device. Its children below it do.")
