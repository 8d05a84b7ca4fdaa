"""Asks before a signal is sent, and lists every process that it would go to."""

from typing import ClassVar

from textual import events
from textual.app import ComposeResult
from textual.binding import BindingType
from textual.containers import HorizontalGroup, Vertical
from textual.screen import ModalScreen
from textual.widgets import Footer, Label, Static

from accmon import log, system
from accmon.errors import Failure
from accmon.formatting.commands import differences
from accmon.formatting.text import fit, shorten, wrap
from accmon.formatting.text import width as cells_of
from accmon.formatting.words import plural
from accmon.model.snapshot import Process
from accmon.model.text import clean
from accmon.output.process_columns import short_command_of
from accmon.tui.screens.base import bind

_WIDEST_TEXT = 74
# What the dialog's frame, its question, its choices and the footer take.
_OTHER_CELLS, _OTHER_ROWS = 4, 9
_LINES_FOR_ONE = 3
_HINT = "y sends, Esc cancels"


class SignalDialog(ModalScreen[str], inherit_bindings=False):
    """Its result is a sentence that says what came of it."""

    # Enter does not send: it is too easily pressed twice.
    BINDINGS: ClassVar[list[BindingType]] = [
        bind("y,Y", "send", "y send"),
        bind("left", "choose(-1)", "←→ choose"),
        bind("right,tab", "choose(1)"),
        bind("up", "scroll_list(-1)"),
        bind("down", "scroll_list(1)"),
        bind("escape,n,N,q", "dismiss", "Esc cancel"),
    ]

    def __init__(self, targets: list[Process]) -> None:
        super().__init__()
        self._targets = targets
        self._choice = self._top = 0
        self._differences = differences(map(short_command_of, targets))

    def compose(self) -> ComposeResult:
        with Vertical(id="dialog") as dialog:
            dialog.border_title = "Signal"
            dialog.border_subtitle = _HINT
            # With markup on, outside text such as `[/` would be read as a tag.
            yield Static(id="question", markup=False)
            yield Static(id="targets", markup=False)
            with HorizontalGroup():
                yield from (Label(name, classes="choice") for name in system.SIGNAL_NAMES)
        yield Footer()

    def on_mount(self) -> None:
        self.action_choose(0)
        self.action_scroll_list(0)

    def on_resize(self) -> None:
        self.action_scroll_list(0)

    def on_key(self, event: events.Key) -> None:
        """Only a key that nothing is bound to comes here."""
        self.query_one("#dialog").border_subtitle = f"Nothing was sent: only {_HINT}"

    @property
    def _signal(self) -> str:
        return system.SIGNAL_NAMES[self._choice]

    def action_scroll_list(self, direction: int) -> None:
        width = max(min(self.app.size.width - _OTHER_CELLS, _WIDEST_TEXT), 1)
        room, count = max(self.app.size.height - _OTHER_ROWS, 1), len(self._targets)
        self._top = max(min(self._top + direction * room, count - room), 0)
        if count == 1:
            command = shorten(short_command_of(self._targets[0]), (width - 8) * _LINES_FOR_ONE)
            listed = wrap(command, width)
        else:
            listed = [self._line(each, width) for each in self._targets[self._top :][:room]]
        if count > room:
            listed.append(f"{self._top + 1}-{self._top + room} of {count}: ↑ and ↓ show the rest")
        self.query_one("#targets", Static).update("\n".join(listed))

    def _line(self, target: Process, width: int) -> str:
        """A command that is cut still ends with the arguments that tell it from the others."""
        command = short_command_of(target)
        line = f"{target.pid:>7} {fit(clean(target.user or '?'), 10)} {command}"
        told = shorten(self._differences.get(command, ""), width // 2)
        if told in shorten(line, width):
            return shorten(line, width)
        return f"{shorten(line, width - cells_of(told) - 1)} {told}"

    def action_choose(self, direction: int) -> None:
        self._choice = (self._choice + direction) % len(system.SIGNAL_NAMES)
        users = " and ".join(dict.fromkeys(p.user or "an unknown user" for p in self._targets))
        question = f"Send SIG{self._signal} to {_named(self._targets)}, of {users}?"
        self.query_one("#question", Static).update(clean(question))
        for position, label in enumerate(self.query(".choice")):
            label.set_class(position == self._choice, "chosen")

    def action_send(self) -> None:
        sent, refusals = [], []
        for target in self._targets:
            try:
                system.send_signal(target, self._signal)
            except Failure as failure:
                log.exception("sending a signal", failure)
                refusals.append(str(failure))
            else:
                sent.append(target)
        said = [f"Sent SIG{self._signal} to {_named(sent)}."] if sent else []
        if len(refusals) > 1:
            said.append(f"{len(refusals)} were left out.")
        self.dismiss(" ".join(said + refusals))


def _named(processes: list[Process]) -> str:
    return str(processes[0].pid) if len(processes) == 1 else plural(len(processes), "process")
