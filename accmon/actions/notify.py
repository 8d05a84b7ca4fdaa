"""--notify: when to post the events to a webhook, and for how long to try."""

import math
from collections.abc import Callable, Sequence

from accmon.actions.base import Action, Clock, Waiting
from accmon.actions.ntfy import Allowance
from accmon.actions.posting import Poster, Problem
from accmon.actions.webhooks import Webhook
from accmon.formatting import units
from accmon.formatting.words import plural

# The pause after a failure doubles, from the first to the longest.
_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 1.0, 60.0
# It outlasts a daily quota.
_KEPT_SECONDS = 25 * 3600.0
# Once the watching has ended, a script may be waiting for accmon to exit. So an event that is
# neither urgent nor a job's end gets the first of these, or the second where the server asks.
_ENDING_SECONDS, _ENDING_ASKED_SECONDS, _ENDING_URGENT_SECONDS = 30.0, 600.0, 2 * 3600.0
# A message that has waited this long says when each event was.
_LATE_SECONDS = 60.0
# After this many answers of 500, an event lets others go first: it may be what the server fails on.
_CRASHES_IN_TURN = 5


class Notifier(Action):
    def __init__(
        self,
        webhook: Webhook,
        name: str,
        complain: Callable[[str], None],
        clock: Clock | None = None,
    ) -> None:
        clock = clock or Clock()
        self._webhook, self._poster = webhook, Poster(webhook, clock)
        self._allowance = Allowance() if webhook.service == "ntfy" else None
        # That of the last post, for as long as it bears on the next.
        self._problem: Problem | None = None
        self._pause = _FIRST_PAUSE_SECONDS
        # No post goes before these: the first for the server's sake, the second for ours.
        self._held_until = self._retry_at = -math.inf
        self._ended_at: float | None = None
        super().__init__(name, complain, clock)

    def wait(self, seconds: float | None = None) -> None:
        """No more events will come, so none is kept back for a fuller message or a later try."""
        with self._changed:
            self._ended_at = self._retry_at = self._clock.now()
            self._changed.notify_all()
        super().wait(seconds)

    def _act(self) -> None:
        with self._changed:
            waiting, now = list(self._waiting), self._clock.now()
            due = max(self._held_until, self._retry_at)
            lost = [each for each in waiting if self._problem and self._deadline(each) < due]
            if self._allowance and self._ended_at is None:
                due = max(due, self._allowance.due(any(each.notice.is_urgent for each in waiting)))
            if not lost and due > now:
                self._clock.wait(self._changed, due - now)
                return
        if self._problem and self._problem.is_final:
            self._remove(lost)
        elif self._problem and lost:
            self._give_up(lost, self._problem)
        else:
            self._post(sorted(waiting, key=lambda each: each.crashes // _CRASHES_IN_TURN), now)

    def _deadline(self, event: Waiting) -> float:
        if self._problem and self._problem.is_final:
            return -math.inf
        if self._ended_at is None:
            return event.since + _KEPT_SECONDS
        if event.notice.is_urgent or event.notice.kind == "job_ended":
            return self._ended_at + _ENDING_URGENT_SECONDS
        is_asked = self._problem and self._problem.asked_pause
        return self._ended_at + (_ENDING_ASKED_SECONDS if is_asked else _ENDING_SECONDS)

    def _post(self, waiting: Sequence[Waiting], now: float) -> None:
        post = self._webhook.post_of(
            [each.notice for each in waiting],
            is_late=now - waiting[0].since >= _LATE_SECONDS,
            counts_rest=bool(self._allowance and self._allowance.is_short),
        )
        events = [waiting[position] for position in post.positions]
        earlier, problem = self._problem, self._poster.send(post)
        self._problem, now = problem, self._clock.now()
        asked = problem.asked_pause if problem else 0.0
        self._held_until = now + max(self._webhook.seconds_between_posts, asked)
        if problem is None:
            self._pause = _FIRST_PAUSE_SECONDS
            if self._allowance:
                self._allowance.note_message(any(each.notice.is_urgent for each in events), now)
            self._remove(events)
        elif problem.may_pass:
            self._retry_later(events, problem, earlier)
        else:
            self._problem = problem if asked or problem.is_final else None
            self._give_up(events, problem)

    def _retry_later(
        self, events: Sequence[Waiting], problem: Problem, earlier: Problem | None
    ) -> None:
        self._retry_at = self._clock.now() + self._pause
        self._pause = min(2 * self._pause, _LONGEST_PAUSE_SECONDS)
        if problem.status == 500 and self._webhook.service == "json":
            events[0].crashes += 1
        if problem.asked_pause > _LONGEST_PAUSE_SECONDS:
            self._warn(f"{problem.text}; nothing is sent for {units.duration(problem.asked_pause)}")
        elif earlier is None:
            self._warn(f"{problem.text}; trying again")

    def _give_up(self, events: Sequence[Waiting], problem: Problem) -> None:
        self._fail(f"{problem.text}; {plural(len(events), 'event')} not sent")
        self._remove(events)

    def _remove(self, events: Sequence[Waiting]) -> None:
        with self._changed:
            for each in events:
                self._waiting.remove(each)
        self._note_finished(len(events))
