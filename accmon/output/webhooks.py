"""Where --notify posts, and the form that each service expects."""

import re
from base64 import b64encode
from collections import Counter
from collections.abc import Sequence
from html import escape
from typing import TYPE_CHECKING
from urllib.parse import SplitResult, quote, unquote_to_bytes, urlsplit

from msgspec import Struct

from accmon.model.times import epoch, local
from accmon.model.wire import encode

# Any command reads the config file's URLs, and must not import the accounts for that.
if TYPE_CHECKING:
    from accmon.output.events import Notice

_NAMES = {"ntfy": "ntfy", "slack": "Slack", "discord": "Discord", "json": "the webhook"}
# Discord takes 2,000 characters.
_MOST_CHAT_BYTES = 1900
# ntfy turns more than 4,096 bytes into an attachment. This leaves room for the line of counts.
_MOST_NTFY_BYTES = 3500
_JSON = {"Content-Type": "application/json"}
_DISCORD_SUPPRESS_EMBEDS = 1 << 2


class Post(Struct, frozen=True):
    headers: dict[str, str]
    body: bytes
    # Those of the notices that it tells of.
    positions: Sequence[int]


class Webhook(Struct, frozen=True):
    service: str
    # Any part of it may be the secret, so no message has it.
    url: str
    authorization: str | None

    @property
    def name(self) -> str:
        return _NAMES[self.service]

    @property
    def seconds_between_posts(self) -> float:
        """Slack allows a message a second. People read no faster elsewhere."""
        return 0.0 if self.service == "json" else 1.0

    def post_of(self, notices: Sequence["Notice"], is_late: bool, counts_rest: bool) -> Post:
        """With as many as fit in one message. `counts_rest` is for `_ntfy_digest`."""
        headers = {"Authorization": self.authorization} if self.authorization else {}
        if self.service == "json":
            return Post(headers | _JSON, encode(notices[0]).encode(), [0])
        all_lines = (self._line(each, is_late) for each in notices)
        if self.service == "ntfy":
            text, positions = _ntfy_digest(notices, list(all_lines), counts_rest)
            told = sorted((notices[n] for n in positions), key=lambda each: not each.is_urgent)
            kinds = dict.fromkeys(each.subject for each in told)
            headers |= {
                "Content-Type": "text/plain; charset=utf-8",
                "Title": f"accmon: {', '.join(kinds)}",
                "Priority": "high" if told[0].is_urgent else "default",
            }
            return Post(headers, text.encode(), positions)
        lines = [next(all_lines).encode()[:_MOST_CHAT_BYTES].decode(errors="ignore")]
        for line in all_lines:
            if len("\n".join([*lines, line]).encode()) > _MOST_CHAT_BYTES:
                break
            lines.append(line)
        text = "\n".join(lines)
        payload: dict[str, object] = (
            {"text": text, "mrkdwn": False, "unfurl_links": False, "unfurl_media": False}
            if self.service == "slack"
            else {
                "content": text,
                "allowed_mentions": {"parse": []},
                "flags": _DISCORD_SUPPRESS_EMBEDS,
            }
        )
        return Post(headers | _JSON, encode(payload).encode(), range(len(lines)))

    def _line(self, notice: "Notice", is_late: bool) -> str:
        text = (local(epoch(notice.time), "%H:%M ") if is_late else "") + notice.message
        if self.service == "ntfy":
            return text
        # Mattermost takes Slack's form, and pings on a bare @channel. A zero-width space stops it.
        text = text.replace("@", "@\u200b")
        if self.service == "slack":
            return escape(text, quote=False)
        return re.sub(r"[\\*_~`|<>\[\]]", r"\\\g<0>", text)


def parse(text: str) -> Webhook:
    """Raises ValueError, with a message that does not repeat the URL."""
    try:
        parts = urlsplit(text.strip())
        has_address = bool((parts.hostname or "").encode("idna")) and parts.port != 0
    except ValueError:
        raise ValueError("the URL's host or port is malformed") from None
    service, _, scheme = parts.scheme.rpartition("+")
    if scheme not in ("http", "https") or not has_address:
        raise ValueError("expected a URL that starts with https:// or http://, or `none`")
    if service and service not in _NAMES:
        raise ValueError(f"before the URL's + may stand only {', '.join(_NAMES)}")
    if not text.isprintable() or " " in text.strip():
        raise ValueError("the URL has a space or a control character in it")
    service = service or _service_of(parts)
    if service == "ntfy" and not parts.path.strip("/"):
        raise ValueError("the URL names no topic, as in https://ntfy.sh/TOPIC")
    path, query = parts.path, parts.query
    if re.fullmatch(r"(\w+\.)?discord(app)?\.com", parts.hostname or ""):
        # The URL that Discord hands out means version 6, whose Retry-After is in milliseconds.
        path = re.sub("^/api/webhooks/", "/api/v10/webhooks/", path)
    if service == "discord" and not re.search("(^|&)wait=", query):
        # Without it, Discord reports no failure to save the message.
        query = f"{query}&wait=true".lstrip("&")
    login, _, address = parts.netloc.rpartition("@")
    rest = quote(path + (query and f"?{query}"), safe="%/?:@!$&'()*+,;=[]")
    secret = unquote_to_bytes(login if ":" in login else f"{login}:")
    authorization = f"Basic {b64encode(secret).decode()}" if login else None
    return Webhook(service, f"{scheme}://{address}{rest}", authorization)


def _service_of(parts: SplitResult) -> str:
    host, path = parts.hostname or "", parts.path.rstrip("/")
    if host in ("hooks.slack.com", "hooks.slack-gov.com") or re.match(r"/services/T\w+/B", path):
        return "slack"
    if match := re.fullmatch(r"/api(?:/v\d+)?/webhooks/\d+/[^/]+(/slack)?", path):
        return "slack" if match[1] else "discord"
    return "ntfy" if "ntfy" in re.split("[.-]", host) else "json"


def _ntfy_digest(
    notices: Sequence["Notice"], lines: Sequence[str], counts_rest: bool
) -> tuple[str, list[int]]:
    """One message, and the positions of the notices that it settles. `lines` has one for each.

    With `counts_rest`, the routine ones that do not fit are only counted. Urgent ones never are.
    """
    repeats: dict[str, list[int]] = {}
    for position, notice in enumerate(notices):
        repeats.setdefault(notice.message, []).append(position)
    # By the last of its repeats, so that what a device did last stands last.
    groups = {positions[-1]: positions for positions in repeats.values()}
    kinds = Counter(notices[last].kind for last in groups)
    chosen: dict[int, str] = {}
    room = _MOST_NTFY_BYTES
    # Rare kinds first, so that a flood of one kind crowds out no other.
    for last in sorted(groups, key=lambda n: (not notices[n].is_urgent, kinds[notices[n].kind], n)):
        times = len(groups[last])
        line = lines[last] + (f" ({times} times)" if times > 1 else "")
        if (room := room - len(line.encode()) - 1) < 0 and chosen:
            break
        chosen[last] = line
    text = [chosen[last] for last in sorted(chosen, key=lambda n: (not notices[n].is_urgent, n))]
    settled = {position for last in chosen for position in groups[last]}
    rest = [n for n, each in enumerate(notices) if n not in settled and not each.is_urgent]
    if counts_rest and rest:
        counts = Counter(notices[n].subject for n in rest)
        text.append("Also: " + ", ".join(f"{count} {kind}" for kind, count in counts.items()))
        settled.update(rest)
    return "\n".join(text), sorted(settled)
