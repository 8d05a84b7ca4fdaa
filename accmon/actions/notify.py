"""--notify: posts the events to a webhook."""

import ssl
import time
from collections.abc import Callable
from http.client import HTTPException, responses
from urllib.error import HTTPError, URLError
from urllib.request import HTTPRedirectHandler, Request, build_opener

from msgspec import Struct

from accmon import __version__
from accmon.actions.base import Action
from accmon.actions.webhooks import Post, Webhook
from accmon.formatting.words import plural

ANSWER_SECONDS = 10.0
# An event is tried again until it is this old, after pauses that double from the first.
RETRY_SECONDS, FIRST_PAUSE_SECONDS = 30.0, 1.0
# Where the server says how long to wait, that holds instead, until the event is this old.
_RETRY_ON_REQUEST_SECONDS = 600.0
# More than fit in any message.
_MOST_IN_A_POST = 100


class _Problem(Struct, frozen=True):
    text: str
    may_pass: bool = True
    asked_pause: float | None = None


class _NoRedirects(HTTPRedirectHandler):
    """urllib would follow with a GET, which loses the message, to a host that nobody named."""

    def redirect_request(self, *_: object) -> None:
        return None


class Notifier(Action):
    def __init__(self, webhook: Webhook, name: str, complain: Callable[[str], None]) -> None:
        self._webhook = webhook
        self._opener = build_opener(_NoRedirects)
        # Discord turns urllib's own name away.
        self._opener.addheaders = [("User-Agent", f"accmon/{__version__}")]
        super().__init__(name, complain)

    def _act(self) -> None:
        with self._changed:
            waiting = list(self._waiting)
        post = self._webhook.post_of([notice for _, notice in waiting[:_MOST_IN_A_POST]])
        count = post.count
        if problem := self._deliver(post, since=waiting[count - 1][0]):
            if problem.may_pass:
                # Those that have waited as long would each hold up the newer ones in turn.
                oldest = time.monotonic() - RETRY_SECONDS
                with self._changed:
                    count = max(count, sum(since <= oldest for since, _ in self._waiting))
            self._fail(f"{problem.text}; {plural(count, 'event')} not sent")
        with self._changed:
            for _ in range(count):
                self._waiting.popleft()
        self._note_finished(count)
        time.sleep(self._webhook.seconds_between_posts)

    def _deliver(self, post: Post, since: float) -> _Problem | None:
        pause = FIRST_PAUSE_SECONDS
        while (problem := self._send(post)) and problem.may_pass:
            age, asked = time.monotonic() - since, problem.asked_pause
            is_first = pause == FIRST_PAUSE_SECONDS
            if asked is None and age >= RETRY_SECONDS and not is_first:
                break
            if asked is not None and age + asked >= _RETRY_ON_REQUEST_SECONDS:
                break
            if is_first:
                self._warn(f"{problem.text}; trying again")
            time.sleep(max(min(pause, RETRY_SECONDS), asked or 0))
            pause *= 2
        return problem

    def _send(self, post: Post) -> _Problem | None:
        """No text of an exception or of the server's is passed on, as it may quote the URL."""
        request = Request(self._webhook.url, post.body, post.headers)
        try:
            self._opener.open(request, timeout=ANSWER_SECONDS).close()
        except HTTPError as error:
            with error:
                return _refusal(error.code, error.headers.get("Retry-After", ""))
        except (OSError, HTTPException) as error:
            return _failure(error.reason if isinstance(error, URLError) else error)
        return None


def _refusal(status: int, retry_after: str) -> _Problem:
    text = f"HTTP {status} {responses.get(status, '')}".rstrip()
    if 300 <= status < 400:
        return _Problem(f"{text}; give the URL that it redirects to", may_pass=False)
    is_seconds = retry_after.replace(".", "", 1).isdecimal()
    return _Problem(
        text, status >= 500 or status in (408, 429), float(retry_after) if is_seconds else None
    )


def _failure(cause: object) -> _Problem:
    if isinstance(cause, ssl.SSLCertVerificationError):
        text = "its certificate is not trusted; SSL_CERT_FILE can name other authorities"
        return _Problem(text, may_pass=False)
    if isinstance(cause, TimeoutError):
        return _Problem(f"no answer in {ANSWER_SECONDS:g} s")
    if isinstance(cause, OSError) and cause.strerror:
        return _Problem(cause.strerror)
    return _Problem(f"no valid answer ({type(cause).__name__})")
