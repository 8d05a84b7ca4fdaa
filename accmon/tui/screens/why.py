"""`accmon why` in the live view: the page that its key opens, and its part of a job's page.

`accmon.why` is imported late, since most views never need it.
"""

import math
import threading
import time
from typing import TYPE_CHECKING, ClassVar

from msgspec.structs import replace
from textual.binding import BindingType

from accmon.accounts.hosts import HostState
from accmon.errors import Failure
from accmon.formatting import units
from accmon.model.snapshot import Job
from accmon.model.text import clean
from accmon.model.times import local
from accmon.output import lines, wording
from accmon.output.lines import BOLD, DIM, EMPTY, WARN, Line, span
from accmon.system import tasks
from accmon.tui.screens.base import DocumentPage, Page, bind
from accmon.tui.state import ViewState
from accmon.why import DEFAULT_SECONDS

if TYPE_CHECKING:
    from accmon.why.answer import Answer

WHY_KEY = bind("y", "why", "y why slow")
# The rule needs this many snapshots, however far apart they are.
_LEAST_SNAPSHOTS = 4
# How far back the rule looks with only the snapshots to go by.
_RECENT_SECONDS = 60
_WIDEST_PROSE = 120


async def ask_why(page: Page, host: str, job_id: str) -> None:
    """Open the page that watches the job, or say why not, and what to type instead."""
    state, host_state = page.state, page.state.host_states[host]
    job = _job_on_devices(host_state, job_id)
    if job is None or host_state.latest is None:
        page.say("Only a job that is on a device now can be watched.")
        return
    pid = job.pid or next(row.pid for row in host_state.latest.processes if row.job == job_id)
    command = f"accmon why {pid}"
    if state.playback:
        page.say(f"This is a replay. While the job runs, type on its host: {command}")
    elif not _can_be_watched(state, host_state):
        page.say(f"It is on another host. Type: ssh {host} {command}")
    elif state.paused:
        page.say("Resume first: p.")
    else:
        await page.app.push_screen(WhyScreen(state, host_state, job))


def _job_on_devices(host_state: HostState, job_id: str) -> Job | None:
    latest = host_state.latest
    if latest is None or all(row.job != job_id for row in latest.processes):
        return None
    return next((job for job in latest.jobs if job.id == job_id), None)


def _can_be_watched(state: ViewState, host_state: HostState) -> bool:
    is_demo = host_state.latest is not None and host_state.latest.simulated and not state.playback
    return state.is_local or is_demo


class _Watch:
    """One look at a job, on a thread of its own. The page is loaded again when that is over."""

    def __init__(self, page: Page, host_state: HostState, job_id: str, with_stacks: bool) -> None:
        self._page, self._host_state = page, host_state
        self._job_id, self._with_stacks = job_id, with_stacks
        interval = host_state.latest.interval_seconds if host_state.latest else 0
        self.seconds = max(DEFAULT_SECONDS, _LEAST_SNAPSHOTS * interval)
        self.stop = threading.Event()
        self._task = tasks.Task("why", self._examine)
        self._task.start()
        page.set_timer(self.seconds, self._reload_when_over)

    @property
    def seconds_left(self) -> float:
        return self._task.started_at + self.seconds - time.monotonic()

    @property
    def outcome(self) -> "Answer | str | None":
        """A text says why there is no answer. None until it is over."""
        if self._task.in_flight:
            return None
        outcome = self._task.outcome
        return (
            f"watching it {outcome.what_happened}" if isinstance(outcome, tasks.Failed) else outcome
        )

    def _examine(self) -> "Answer | str":
        from accmon.why.watch import examine

        try:
            return examine(
                self._job_id,
                lambda: self._host_state.latest,
                with_stacks=self._with_stacks,
                seconds=self.seconds,
                stop=self.stop,
            )
        except Failure as failure:
            return str(failure)

    def _reload_when_over(self) -> None:
        if self._task.in_flight:
            self._page.set_timer(0.1, self._reload_when_over)
        elif self._page.is_active:
            self._page.reload()


class WhyScreen(DocumentPage):
    IS_TAB = False
    BINDINGS: ClassVar[list[BindingType]] = [bind("y", "again", "y again")]

    def __init__(self, state: ViewState, host_state: HostState, job: Job) -> None:
        super().__init__(state)
        self._host_state, self._job = host_state, job
        self._watch: _Watch | None = None
        self._began_at = 0.0

    def on_mount(self) -> None:
        self._start()

    def on_unmount(self) -> None:
        if self._watch:
            self._watch.stop.set()

    def _start(self) -> None:
        self._watch = _Watch(self, self._host_state, self._job.id, with_stacks=True)
        self._began_at = self.state.now or 0.0

    def action_again(self) -> None:
        if self.state.paused:
            self.say("Resume first: p.")
        elif self._watch and self._watch.outcome is None:
            self.say("It is still being watched.")
        else:
            self._start()
            self.reload()

    def content(self, width: int, height: int) -> list[Line]:
        from accmon.why.layout import as_lines

        if (watch := self._watch) is None:
            return []
        width, outcome = min(width - 2, _WIDEST_PROSE), watch.outcome
        title = wording.job_title_with_name(self._job)
        if outcome is None:
            left = units.duration(max(math.ceil(watch.seconds_left), 1))
            drawn = lines.wrapped(f"Watching {title}: {left} to go.", width)
        elif isinstance(outcome, str):
            drawn = lines.wrapped(clean(f"No answer for {title}: {outcome}."), width, WARN)
        else:
            when = span(f"Watched from {local(self._began_at, '%H:%M:%S')}.", DIM)
            drawn = [*as_lines(outcome, width), EMPTY, when]
        return [EMPTY, *lines.indented(drawn)]


class LimitSection:
    """What limits a job, for its page. The costly readings are taken only while that is in view."""

    def __init__(self, page: Page, host: str, job_id: str) -> None:
        self._page, self._host, self._job_id = page, host, job_id
        self._watch: _Watch | None = None
        self._outcome: Answer | str | None = None

    def follow(self) -> None:
        """Take in the look that is over, and start the next."""
        state = self._page.state
        host_state = state.host_states[self._host]
        is_live = _can_be_watched(state, host_state) and not state.paused
        if not (is_live and self._page.is_active and _job_on_devices(host_state, self._job_id)):
            self.stop()
        elif self._watch is None or self._watch.outcome is not None:
            self._outcome = self._watch.outcome if self._watch else None
            self._watch = _Watch(self._page, host_state, self._job_id, with_stacks=False)
        elif self._watch.seconds_left < -tasks.HUNG_SECONDS:
            # The last answer must not pass for a new one.
            self._outcome = "its processes are slow to read"

    def stop(self) -> None:
        if self._watch:
            self._watch.stop.set()
        self._watch = self._outcome = None

    def draw(self, width: int) -> list[Line]:
        from accmon.why.answer import Gathered, answer_for
        from accmon.why.layout import as_lines

        host_state = self._page.state.host_states[self._host]
        job = _job_on_devices(host_state, self._job_id)
        if job is None or host_state.latest is None:
            return []
        answer = answer_for(
            job, host_state.accounts, host_state.latest, Gathered(), _RECENT_SECONDS
        )
        seconds = min(_RECENT_SECONDS, host_state.accounts.jobs[job.id].watched_seconds)
        if isinstance(closer := self._outcome, str):
            answer = replace(answer, gathered=Gathered(note=closer))
        elif closer and closer.diagnosis.limit == "unknown" != answer.diagnosis.limit:
            answer = replace(answer, gathered=closer.gathered)
        elif closer and self._watch:
            answer, seconds = closer, self._watch.seconds
        title = span(f" What limits it, over the last {units.duration(seconds)}", BOLD)
        body = as_lines(answer, min(width - 2, _WIDEST_PROSE), with_title=False)
        return [EMPTY, title, *lines.indented(body)]
