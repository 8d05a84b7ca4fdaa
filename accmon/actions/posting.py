"""One request to a webhook, and what its answer means."""

import re
import ssl
from datetime import timezone
from email.utils import parsedate_to_datetime
from http.client import HTTPException, responses
from urllib.error import HTTPError, URLError
from urllib.request import HTTPRedirectHandler, Request, build_opener

from msgspec import Struct

from accmon import __version__
from accmon.actions import ntfy
from accmon.actions.base import Clock
from accmon.actions.webhooks import Post, Webhook

ANSWER_SECONDS = 10.0
# A slip of the server's must not silence accmon for good.
_LONGEST_ASKED_PAUSE_SECONDS = 86_400.0
_NTFY_DAILY_QUOTA = rb'"code":\s*42908\b'


class Problem(Struct, frozen=True):
    """It holds no text of an exception or of the server's, as that may quote the URL."""

    text: str
    status: int | None = None
    may_pass: bool = True
    # Nothing at all is to be posted for this many seconds.
    asked_pause: float = 0.0
    # Nothing is to be posted ever again.
    is_final: bool = False


class _NoRedirects(HTTPRedirectHandler):
    """urllib would follow with a GET, which loses the message, to a host that nobody named."""

    def redirect_request(self, *_: object) -> None:
        return None


class Poster:
    def __init__(self, webhook: Webhook, clock: Clock) -> None:
        self._webhook, self._clock = webhook, clock
        self._opener = build_opener(_NoRedirects)
        # Discord turns urllib's own name away.
        self._opener.addheaders = [("User-Agent", f"accmon/{__version__}")]

    def send(self, post: Post) -> Problem | None:
        request = Request(self._webhook.url, post.body, post.headers)
        try:
            try:
                self._opener.open(request, timeout=ANSWER_SECONDS).close()
            except HTTPError as answer:
                with answer:
                    return self._refusal(answer)
        except (OSError, HTTPException) as error:
            return _failure(error.reason if isinstance(error, URLError) else error)
        return None

    def _refusal(self, answer: HTTPError) -> Problem:
        status, service, now = answer.code, self._webhook.service, self._clock.unix_time()
        text = f"HTTP {status} {responses.get(status, '')}".rstrip()
        if 300 <= status < 400:
            return Problem(f"{text}; give the URL that it redirects to", status, may_pass=False)
        if service == "discord" and status in (401, 404):
            # Discord bans an address that goes on after these.
            text += ": the webhook is deleted or wrong, and is not used again"
            return Problem(text, status, may_pass=False, is_final=True)
        pause = _seconds_in(answer.headers.get("Retry-After", "").strip(), now)
        if service == "ntfy" and status == 429 and re.search(_NTFY_DAILY_QUOTA, answer.read(1024)):
            text = "the daily quota of messages is spent (ntfy's code 42908)"
            pause = pause or ntfy.seconds_until_new_quota(now)
        return Problem(text, status, status >= 500 or status in (408, 429), pause)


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


def _failure(cause: object) -> Problem:
    if isinstance(cause, ssl.SSLCertVerificationError):
        text = "its certificate is not trusted; SSL_CERT_FILE can name other authorities"
        return Problem(text, may_pass=False)
    if isinstance(cause, TimeoutError):
        return Problem(f"no answer in {ANSWER_SECONDS:g} s")
    if isinstance(cause, OSError) and cause.strerror:
        return Problem(cause.strerror)
    return Problem(f"no valid answer ({type(cause).__name__})")
