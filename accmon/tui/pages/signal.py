"""Asks before a signal is sent."""

import signal

from accmon import system
from accmon.errors import Failure
from accmon.formatting.text import shorten
from accmon.model.metrics import explain
from accmon.model.snapshot import Process
from accmon.model.text import clean
from accmon.outputs.columns import command_of
from accmon.tui import lines
from accmon.tui.lines import ALERT, BOLD, DIM, EMPTY, PLAIN, SELECTED, WARN, Line, span
from accmon.tui.page import Key, Navigator, Page

_CHOICES = (signal.SIGTERM, signal.SIGINT, signal.SIGKILL, signal.SIGSTOP, signal.SIGCONT)
_WIDTH = 68


def signal_keys(navigator: Navigator, process: Process | None) -> list[Key]:
    state = navigator.state

    def ask() -> None:
        if not state.may_signal:
            why = (
                "--readonly is on"
                if state.is_local
                else "these are not this machine's live processes"
            )
            navigator.say(f"No signals: {why}.")
        elif process is None:
            navigator.say("Select a process first.")
        elif process.started is None:
            navigator.say(
                f"No signal for {process.pid}: {explain(process.missing.get('started'))}."
            )
        else:
            navigator.open(SignalDialog(navigator, process))

    return [Key(("k", "f9"), ask, "k signal" * state.may_signal)]


class SignalDialog(Page):
    is_dialog = True

    def __init__(self, navigator: Navigator, process: Process) -> None:
        super().__init__(navigator)
        self._process = process
        self._choice = 0

    def draw(self, width: int, height: int) -> list[Line]:
        process, cells = self._process, min(width, _WIDTH)
        question = f"Send {_CHOICES[self._choice].name} to {process.pid}, of {process.user}?"
        names = (
            span(f" {each.name[3:]} ", SELECTED if position == self._choice else PLAIN)
            for position, each in enumerate(_CHOICES)
        )
        body = [
            span(clean(question), BOLD),
            *lines.wrapped(shorten(command_of(process), 3 * (cells - 4)), cells - 4)[:3],
            EMPTY,
            lines.apart(names, lines.SPACE),
        ]
        return lines.box(
            body, cells, span("Signal", ALERT), EMPTY, span("y sends, Esc cancels", DIM), WARN
        )

    def keys(self) -> list[Key]:
        # Enter does not send: it is too easily pressed twice.
        return [
            Key(("y", "Y"), self._send, "y send"),
            Key(("left", "up"), lambda: self._turn(-1), "←→ choose"),
            Key(("right", "down", "tab"), lambda: self._turn(1)),
            Key(("escape", "n", "N"), self.navigator.close, "Esc cancel"),
        ]

    def _turn(self, by: int) -> None:
        self._choice = (self._choice + by) % len(_CHOICES)

    def _send(self) -> None:
        self.navigator.close()
        try:
            system.send_signal(self._process, _CHOICES[self._choice])
        except Failure as failure:
            self.navigator.say(str(failure))
        else:
            self.navigator.say(f"Sent {_CHOICES[self._choice].name} to {self._process.pid}.")
