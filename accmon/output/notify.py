"""--notify: posts events to a webhook, no faster than it allows, and tries again if it fails."""

import math
import re
import ssl
from collections.abc import Callable, Sequence
from datetime import timezone
from email.utils import parsedate_to_datetime
from http.client import HTTPException, responses
from urllib.error import HTTPError, URLError
from urllib.request import HTTPRedirectHandler, Request, build_opener

from msgspec import Struct

from accmon import __version__
from accmon.backoff import Backoff
from accmon.formatting import units
from accmon.formatting.words import plural
from accmon.output.actions import Action, Clock, Waiting
from accmon.output.webhooks import Post, Webhook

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
_ANSWER_SECONDS = 10.0
# A slip of the server's must not silence accmon for good.
_LONGEST_ASKED_PAUSE_SECONDS = 86_400.0
_NTFY_DAILY_QUOTA = rb'"code":\s*42908\b'
_LONGEST_NTFY_PAUSE_SECONDS = 900.0
# Each pace allows 97 messages a day beyond these, which makes 242 in all.
_ROUTINE_BURST, _URGENT_BURST = 12, 36
_DAY_SECONDS = 86_400


class _Problem(Struct, frozen=True):
    """It holds no text of an exception or of the server's, as that may quote the URL."""

    text: str
    status: int | None = None
    may_pass: bool = True
    # Nothing at all is to be posted for this many seconds.
    asked_pause: float = 0.0
    # Nothing is to be posted ever again.
    is_final: bool = False


class Notifier(Action):
    def __init__(
        self,
        webhook: Webhook,
        name: str,
        complain: Callable[[str], None],
        clock: Clock | None = None,
    ) -> None:
        clock = clock or Clock()
        self._webhook, self._poster = webhook, _Poster(webhook, clock)
        self._allowance = _NtfyAllowance() if webhook.service == "ntfy" else None
        # That of the last post, for as long as it bears on the next.
        self._problem: _Problem | None = None
        # No post goes before these: the first for the server's sake, the second for ours.
        self._held_until, self._backoff = -math.inf, _new_backoff(clock)
        self._ended_at: float | None = None
        super().__init__(name, complain, clock)

    def wait(self, seconds: float | None = None) -> None:
        """No more events will come, so none is kept back for a fuller message or a later try."""
        with self._changed:
            self._ended_at = self._backoff.retry_at = self._clock.now()
            self._changed.notify_all()
        super().wait(seconds)

    def _act(self) -> None:
        with self._changed:
            waiting, now = list(self._waiting), self._clock.now()
            due = max(self._held_until, self._backoff.retry_at)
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
            self._backoff = _new_backoff(self._clock)
            if self._allowance:
                self._allowance.note_message(any(each.notice.is_urgent for each in events), now)
            self._remove(events)
        elif problem.may_pass:
            self._retry_later(events, problem, earlier)
        else:
            self._problem = problem if asked or problem.is_final else None
            self._give_up(events, problem)

    def _retry_later(
        self, events: Sequence[Waiting], problem: _Problem, earlier: _Problem | None
    ) -> None:
        self._backoff.failed(self._clock.now())
        if problem.status == 500 and self._webhook.service == "json":
            events[0].crashes += 1
        if problem.asked_pause > _LONGEST_PAUSE_SECONDS:
            self._warn(f"{problem.text}; nothing is sent for {units.duration(problem.asked_pause)}")
        elif earlier is None:
            self._warn(f"{problem.text}; trying again")

    def _give_up(self, events: Sequence[Waiting], problem: _Problem) -> None:
        self._fail(f"{problem.text}; {plural(len(events), 'event')} not sent")
        self._remove(events)

    def _remove(self, events: Sequence[Waiting]) -> None:
        with self._changed:
            for each in events:
                self._waiting.remove(each)
        self._note_finished(len(events))


def notifiers(webhooks: Sequence[Webhook], complain: Callable[[str], None]) -> list[Notifier]:
    """Each has a name for messages, which must not hold its URL."""
    numbers = [f" {n}" if len(webhooks) > 1 else "" for n in range(1, len(webhooks) + 1)]
    pairs = zip(webhooks, numbers, strict=True)
    return [Notifier(each, f"--notify{number} ({each.name})", complain) for each, number in pairs]


def _new_backoff(clock: Clock) -> Backoff:
    return Backoff(_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS, clock.now)


# One request, and what its answer means


class _Poster:
    def __init__(self, webhook: Webhook, clock: Clock) -> None:
        self._webhook, self._clock = webhook, clock
        self._opener = build_opener(_NoRedirects)
        # Discord turns urllib's own name away.
        self._opener.addheaders = [("User-Agent", f"accmon/{__version__}")]

    def send(self, post: Post) -> _Problem | None:
        request = Request(self._webhook.url, post.body, post.headers)
        try:
            try:
                self._opener.open(request, timeout=_ANSWER_SECONDS).close()
            except HTTPError as answer:
                with answer:
                    return self._refusal(answer)
        except (OSError, HTTPException) as error:
            return _failure(error.reason if isinstance(error, URLError) else error)
        return None

    def _refusal(self, answer: HTTPError) -> _Problem:
        status, service, now = answer.code, self._webhook.service, self._clock.unix_time()
        text = f"HTTP {status} {responses.get(status, '')}".rstrip()
        if 300 <= status < 400:
            return _Problem(f"{text}; give the URL that it redirects to", status, may_pass=False)
        if service == "discord" and status in (401, 404):
            # Discord bans an address that goes on after these.
            text += ": the webhook is deleted or wrong, and is not used again"
            return _Problem(text, status, may_pass=False, is_final=True)
        pause = _seconds_in(answer.headers.get("Retry-After", "").strip(), now)
        if service == "ntfy" and status == 429 and re.search(_NTFY_DAILY_QUOTA, answer.read(1024)):
            text = "the daily quota of messages is spent (ntfy's code 42908)"
            pause = pause or _seconds_until_new_quota(now)
        return _Problem(text, status, status >= 500 or status in (408, 429), pause)


class _NoRedirects(HTTPRedirectHandler):
    """urllib would follow with a GET, which loses the message, to a host that nobody named."""

    def redirect_request(self, *_: object) -> None:
        return None


def _seconds_in(retry_after: str, now: float) -> float:
    """It is a number of seconds or a date. 0 for anything else."""
    if retry_after.replace(".", "", 1).isdecimal():
        seconds = float(retry_after)
    else:
        try:
            date = parsedate_to_datetime(retry_after)
        except (ValueError, OverflowError):
            return 0.0
        # One of HTTP's forms names no zone, and all are in UTC.
        seconds = date.replace(tzinfo=date.tzinfo or timezone.utc).timestamp() - now
    return min(max(seconds, 0.0), _LONGEST_ASKED_PAUSE_SECONDS)


def _failure(cause: object) -> _Problem:
    if isinstance(cause, ssl.SSLCertVerificationError):
        text = "its certificate is not trusted; SSL_CERT_FILE can name other authorities"
        return _Problem(text, may_pass=False)
    if isinstance(cause, TimeoutError):
        return _Problem(f"no answer in {_ANSWER_SECONDS:g} s")
    if isinstance(cause, OSError) and cause.strerror:
        return _Problem(cause.strerror)
    return _Problem(f"no valid answer ({type(cause).__name__})")


# ntfy.sh's allowance: 250 messages a day, and one each 5 s after a burst of 60


class _NtfyAllowance:
    """Urgent events have a share that routine ones cannot use up."""

    def __init__(self) -> None:
        self._routine, self._urgent = _Pace(_ROUTINE_BURST), _Pace(_URGENT_BURST)

    @property
    def is_short(self) -> bool:
        return self._routine.pause >= 60

    def due(self, is_urgent: bool) -> float:
        return min(self._routine.due, self._urgent.due) if is_urgent else self._routine.due

    def note_message(self, is_urgent: bool, now: float) -> None:
        (self._urgent if is_urgent and self._urgent.due <= now else self._routine).note_message(now)


class _Pace:
    """The pause after a message grows with how many went lately, from 1 s to the longest."""

    def __init__(self, burst: int) -> None:
        self.due = self._last = -math.inf
        self.pause = self._lately = 0.0
        self._burst = burst

    def note_message(self, now: float) -> None:
        earlier = max(self._lately - (now - self._last) / _LONGEST_NTFY_PAUSE_SECONDS, 0.0)
        self.pause = _LONGEST_NTFY_PAUSE_SECONDS ** min(earlier / self._burst, 1.0)
        self._lately, self._last, self.due = earlier + 1, now, now + self.pause


def _seconds_until_new_quota(unix_time: float) -> float:
    """It is renewed at midnight UTC. Just after that, our clock may be ahead of the server's."""
    since_midnight = unix_time % _DAY_SECONDS
    return 600.0 if since_midnight < 3600 else _DAY_SECONDS - since_midnight + 60
