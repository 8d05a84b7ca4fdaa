"""Which events `events` tells of, and what it does for each."""

from argparse import ArgumentTypeError
from typing import TYPE_CHECKING

from accmon.cli.options.base import Option, list_of, names_in

if TYPE_CHECKING:
    from accmon.actions.webhooks import Webhook


def kinds_in(text: str) -> list[str]:
    from accmon.config import suggestion
    from accmon.model.events import KINDS
    from accmon.model.snapshot import FINDING_KINDS

    meanings = {kind: (kind,) for kind in KINDS} | {"finding": FINDING_KINDS, "all": KINDS}
    kinds: list[str] = []
    for name in names_in(text):
        if (meant := meanings.get(name.lower().replace("-", "_"))) is None:
            raise ArgumentTypeError(f"no event is called {name!r}; {suggestion(name, meanings)}")
        kinds += meant
    return kinds


def webhooks_in(text: str) -> list["Webhook"]:
    from accmon.actions import webhooks

    try:
        return [] if text == "none" else [webhooks.parse(text)]
    except ValueError as error:
        raise ArgumentTypeError(str(error)) from None


def command_in(text: str) -> str:
    if not text.strip():
        raise ArgumentTypeError("the command is empty")
    return text


OPTIONS = {
    "--on": list_of(
        "only these: job_started, job_ended, device_free, hot, throttle, xid, state, gap, "
        "finding, or one finding, such as idle",
        "KIND,...",
        kinds_in,
    ),
    "--exec": Option(
        "run this shell command for each, with the event as JSON on stdin and in "
        "ACCMON_KIND, ACCMON_TEXT and more",
        "COMMAND",
        command_in,
    ),
    "--notify": list_of("post each to ntfy, Slack, Discord or a JSON webhook", "URL", webhooks_in),
}
ACTIONS = " ".join(OPTIONS)
