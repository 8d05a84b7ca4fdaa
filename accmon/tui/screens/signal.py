"""Signals: which processes one may go to, and the dialog that lists them and asks."""

from collections.abc import Iterable
from typing import ClassVar

from textual import events
from textual.app import ComposeResult
from textual.binding import BindingType
from textual.containers import HorizontalGroup, Vertical
from textual.screen import ModalScreen
from textual.widgets import Footer, Label, Static

from accmon import log, system
from accmon.accounts.namesakes import job_differences
from accmon.errors import Failure
from accmon.formatting.commands import differences
from accmon.formatting.text import fit, shorten, wrap
from accmon.formatting.text import width as cells_of
from accmon.formatting.words import plural
from accmon.model.snapshot import Process, Snapshot
from accmon.model.text import clean
from accmon.output.wording import job_title, short_command_of, why_missing
from accmon.tui.screens.base import Page, bind

SIGNAL_KEY = bind("k,f9", "signal", "k signal")
_WIDEST_TEXT = 74
# What the dialog's frame, its question, its choices and the footer take.
_OTHER_CELLS, _OTHER_ROWS = 4, 9
_LINES_FOR_ONE = 3
_HINT = "y sends, Esc cancels"


async def ask_to_signal(page: Page, processes: Iterable[Process], why_none: str) -> None:
    """Open the dialog, or say on the page why not."""
    targets = list({each.pid: each for each in processes}.values())
    unsure = next((each for each in targets if each.started is None), None)
    if not page.state.is_local:
        page.say("No signals: these are not this machine's live processes.")
    elif not page.state.may_signal:
        page.say("No signals: --readonly is on.")
    elif not targets:
        page.say(why_none)
    elif unsure:
        page.say(f"No signal for {unsure.pid}: {why_missing(unsure, 'started')}.")
    else:
        await page.app.push_screen(SignalDialog(targets), lambda outcome: page.say(outcome or ""))


def processes_of_job(whole: Snapshot | None, job_id: str | None) -> list[Process]:
    """Those on a device, after the launcher that would otherwise start them again.

    The top process of a scheduler's job, a container or a task is not the user's to end.
    A job that waits has only its `accmon run`.
    """
    if whole is None or job_id is None:
        return []
    found = [each for each in whole.processes if each.job == job_id]
    job = next((each for each in whole.jobs if each.id == job_id), None)
    if job and job.state == "waiting" and job.pid is not None:
        title = job_title(job, job_differences(whole).get(job.id, ""))
        command = f"accmon run (SIGTERM takes {title} out of the queue)"
        return [Process(job.pid, "", "C", user=job.user, command=command, started=job.started)]
    if job is None or job.kind != "process" or any(each.pid == job.pid for each in found):
        return found
    labels = (label.partition(" ") for each in found for label in each.parents)
    name = next((name for pid, _, name in labels if pid == str(job.pid)), None)
    if name is None or job.pid is None or job.started is None:
        return found
    command = f"{name} (the launcher)"
    return [Process(job.pid, "", "C", user=job.user, command=command, started=job.started), *found]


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
