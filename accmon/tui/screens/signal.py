"""Asks before a signal is sent."""

from signal import Signals
from typing import ClassVar

from textual.app import ComposeResult
from textual.binding import BindingType
from textual.containers import HorizontalGroup, Vertical
from textual.screen import ModalScreen
from textual.widgets import Footer, Label, Static

from accmon import log, system
from accmon.errors import Failure
from accmon.formatting.text import shorten
from accmon.model.metrics import explain
from accmon.model.snapshot import Process
from accmon.model.text import clean
from accmon.outputs.columns import command_of
from accmon.tui.screens.base import Page, bind

SIGNAL_KEY = bind("k,f9", "signal", "k signal")

_CHOICES = ("TERM", "INT", "KILL", "STOP", "CONT")
_COMMAND_CELLS = 192


async def ask_to_signal(page: Page, process: Process | None) -> None:
    """Open the dialog, or say on the page why not."""
    if not page.state.is_local:
        page.say("No signals: these are not this machine's live processes.")
    elif not page.state.may_signal:
        page.say("No signals: --readonly is on.")
    elif process is None:
        page.say("Select a process first.")
    elif process.started is None:
        page.say(f"No signal for {process.pid}: {explain(process.missing.get('started'))}.")
    else:
        await page.app.push_screen(SignalDialog(process), lambda outcome: page.say(outcome or ""))


class SignalDialog(ModalScreen[str], inherit_bindings=False):
    """Its result is a sentence that says what came of it."""

    # Enter does not send: it is too easily pressed twice.
    BINDINGS: ClassVar[list[BindingType]] = [
        bind("y,Y", "send", "y send"),
        bind("left,up", "choose(-1)", "←→ choose"),
        bind("right,down,tab", "choose(1)"),
        bind("escape,n,N", "dismiss", "Esc cancel"),
    ]

    def __init__(self, process: Process) -> None:
        super().__init__()
        self._process = process
        self._choice = 0

    def compose(self) -> ComposeResult:
        with Vertical(id="dialog") as dialog:
            dialog.border_title = "Signal"
            dialog.border_subtitle = "y sends, Esc cancels"
            # With markup on, outside text such as `[/` would be read as a tag.
            yield Static(id="question", markup=False)
            command = shorten(command_of(self._process), _COMMAND_CELLS)
            yield Static(command, id="command", markup=False)
            with HorizontalGroup():
                yield from (Label(name, classes="choice") for name in _CHOICES)
        yield Footer()

    def on_mount(self) -> None:
        self.action_choose(0)

    @property
    def _signal(self) -> Signals:
        return Signals[f"SIG{_CHOICES[self._choice]}"]

    def action_choose(self, direction: int) -> None:
        self._choice = (self._choice + direction) % len(_CHOICES)
        pid, user = self._process.pid, self._process.user or "an unknown user"
        question = f"Send {self._signal.name} to {pid}, of {user}?"
        self.query_one("#question", Static).update(clean(question))
        for position, label in enumerate(self.query(".choice")):
            label.set_class(position == self._choice, "chosen")

    def action_send(self) -> None:
        try:
            system.send_signal(self._process, self._signal)
        except Failure as failure:
            log.exception("sending a signal", failure)
            self.dismiss(str(failure))
        else:
            self.dismiss(f"Sent {self._signal.name} to {self._process.pid}.")
