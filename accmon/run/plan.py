"""What is asked of `run` and `free`. The command line and the Python API fill it in."""

import re
import signal
from collections.abc import Sequence
from typing import TYPE_CHECKING

from msgspec import Struct

from accmon.errors import Failure
from accmon.formatting import units
from accmon.formatting.words import plural
from accmon.model.filters import Filters
from accmon.model.settings import Settings

if TYPE_CHECKING:
    from accmon.output.webhooks import Webhook

_SIZE = r"(?i)([0-9]{1,15}(?:\.[0-9]{1,9})?|\.[0-9]{1,9}) *(?:([kmgt])(?:i?b?)|b)"


class DeviceRequest(Struct, frozen=True, kw_only=True):
    # None asks for all that can be had, and at least one.
    count: int | None = None
    # Bytes to spare on each. With it, a device need not be free.
    memory: int | None = None
    # Whether only `memory` of each is claimed, so that other such claims fit beside it.
    share: bool = False
    filters: Filters = Filters()
    wait: bool = False
    timeout: float | None = None
    # Whether a command is to get the devices, and so a claim on them and a place in the queue.
    for_command: bool = False

    @property
    def least(self) -> int:
        return self.count or 1

    def in_words(self, kind: str) -> str:
        if self.share:
            return f"{units.size(self.memory)} of {plural(self.least, f'shared {kind}')}"
        if self.memory:
            return f"{plural(self.least, kind)} with {units.size(self.memory)} to spare"
        return plural(self.least, f"free {kind}")


class RunPlan(Struct, frozen=True, kw_only=True):
    """What the user has asked of `accmon run`."""

    words: list[str]
    # The devices to claim for the command, if any.
    request: DeviceRequest | None
    report_path: str | None
    settings: Settings
    filters: Filters
    # Whether the summary must be in ASCII.
    ascii: bool
    name: str | None = None
    notify: Sequence["Webhook"] = ()


class Cancelled(Failure):
    """A signal, such as that of `kill`, has ended the wait for devices."""

    def __init__(self, message: str, by: signal.Signals) -> None:
        super().__init__(message)
        self.by, self.status = by, 128 + by


def bytes_in(text: str) -> int:
    """A bare number is refused: people mean megabytes by it, and gigabytes, and bytes."""
    match = re.fullmatch(_SIZE, text.strip(), re.ASCII)
    size = int(float(match[1]) * 1024 ** " kmgt".index((match[2] or " ").lower())) if match else 0
    if not size:
        raise ValueError(f"{text[:40]!r} is not a size with a unit, such as 40G or 512M")
    return size
