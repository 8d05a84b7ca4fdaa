"""A page that looks at one of this machine's processes, for what no snapshot holds."""

import time
from functools import partial

from accmon.model.snapshot import Process
from accmon.model.text import clean
from accmon.system import tasks
from accmon.system.inspection import Inspection, inspect
from accmon.tui.screens.documents import DetailsPage
from accmon.tui.state import State

_POLL_SECONDS = 0.1
_AGAIN_SECONDS = 5.0
_PATIENCE_SECONDS = 2.0


class InspectingPage(DetailsPage):
    def __init__(self, state: State) -> None:
        super().__init__(state)
        # A text says why there is none.
        self.inspection: Inspection | str = "not read yet"
        # Reading a stuck process blocks, so it is a task.
        self._look: tasks.Task[Inspection | str] | None = None
        self._looked_at: tuple[int, str | None] | None = None

    def on_mount(self) -> None:
        self.set_interval(_POLL_SECONDS, self._take_outcome)

    def inspect(self, process: Process | None, why_none: str) -> None:
        if not self.state.is_local:
            self._give_up("this is not a live process of this machine")
        elif process is None:
            self._give_up(why_none)
        elif self._look is None or self._looked_at != (process.pid, process.started):
            self._looked_at = process.pid, process.started
            self._look = tasks.Task("inspection", partial(inspect, process))
            self._look.start()
        elif time.monotonic() - self._look.started_at > _AGAIN_SECONDS:
            self._look.start()

    def _give_up(self, reason: str) -> None:
        self.inspection, self._look = reason, None

    def _take_outcome(self) -> None:
        look = self._look
        if look is None or (look.in_flight and look.stalled_seconds < _PATIENCE_SECONDS):
            return
        outcome = look.outcome
        found = (
            f"reading it {outcome.what_happened}" if isinstance(outcome, tasks.Failed) else outcome
        )
        if found != self.inspection:
            self.inspection = found
            self.redraw()

    def why_unknown(self) -> str:
        found = self.inspection
        return clean(
            f"Unknown: {found if isinstance(found, str) else 'this user may not read it'}."
        )

    def folder_text(self) -> str:
        found = self.inspection
        return (
            self.why_unknown()
            if isinstance(found, str) or not found.folder
            else clean(found.folder)
        )
