"""Talks to whoever runs the command: data on stdout, all else on stderr, and signals to stop."""

import os
import signal
import sys
import time
from argparse import Namespace
from collections.abc import Callable
from contextlib import suppress
from typing import TextIO

from accmon import system
from accmon.errors import Failure
from accmon.formatting.text import shorten_middle, to_ascii
from accmon.model.text import clean

_ERASE_LINE = "\r\x1b[K"
# A terminal has one line that is rewritten, and a log gets a new one each time.
_TERMINAL_SECONDS, _LOG_SECONDS = 1.0, 5.0
_NARROWEST = 20


def needs_ascii(asked: bool, stream: TextIO | None) -> bool:
    return asked or "utf" not in (stream.encoding if stream else "").lower()


def emit(text: str, ascii: bool = False, is_data: bool = False) -> None:
    """Windows gives a pipe an old code page. There data is UTF-8 anyway, and text is ASCII."""
    if sys.stdout is None:
        raise Failure("stdout is closed")
    if ascii if is_data and system.IS_WINDOWS else needs_ascii(ascii, sys.stdout):
        text = to_ascii(text)
    try:
        if system.IS_WINDOWS:
            # As bytes, so that a line ends as on any other system.
            sys.stdout.buffer.write(text.encode(errors="replace"))
        else:
            sys.stdout.write(text)
        sys.stdout.flush()
    except OSError as error:
        if system.is_broken_pipe(error):
            raise BrokenPipeError from None
        raise Failure(f"cannot write the output: {error.strerror}") from None


def wants_colour(options: Namespace) -> bool:
    can_colour = os.isatty(1) and os.environ.get("TERM") != "dumb" and options.config.color
    is_forced = os.environ.get("FORCE_COLOR", "") not in ("", "0")
    return (can_colour or is_forced) and not os.environ.get("NO_COLOR")


def complain(text: str) -> None:
    if sys.stderr:
        with suppress(OSError):
            lines = map(clean, f"accmon: {text}".split("\n"))
            print("\n".join(lines), file=sys.stderr, flush=True)


def has_terminal() -> bool:
    return system.is_terminal(0) and system.is_terminal(1) and os.environ.get("TERM") != "dumb"


def terminal_width() -> int | None:
    """None for a pipe, unless COLUMNS says how wide its screen is, as under `watch`."""
    exported = os.environ.get("COLUMNS", "")
    widths = [int(exported)] if exported.isdecimal() and len(exported) < 6 else []
    with suppress(OSError):
        widths.append(os.get_terminal_size(1).columns)
    return min((max(each, _NARROWEST) for each in widths if each), default=None)


class Progress:
    """Says how far a slow step has come. One that is over before a line is due shows nothing."""

    def __init__(self) -> None:
        self._is_terminal = os.isatty(2)
        self._period = _TERMINAL_SECONDS if self._is_terminal else _LOG_SECONDS
        self._due = time.monotonic() + self._period
        self._is_on_screen = False

    def show(self, text: str) -> None:
        if time.monotonic() < self._due:
            return
        self._due = time.monotonic() + self._period
        if self._is_terminal:
            # A line that wrapped could not be erased.
            line = shorten_middle(f"accmon: {clean(text)}", (os.get_terminal_size(2)[0] or 80) - 1)
            print(f"{_ERASE_LINE}{line}\r", end="", file=sys.stderr, flush=True)
            self._is_on_screen = True
        else:
            complain(text)

    def warn(self, text: str) -> None:
        self.close()
        complain(text)

    def close(self) -> None:
        if self._is_on_screen:
            print(_ERASE_LINE, end="", file=sys.stderr, flush=True)
            self._is_on_screen = False


def on_stop_signal(handler: Callable[[int, object], None]) -> None:
    for number in system.STOP_SIGNALS:
        # nohup ignores SIGHUP for us, and means it.
        if number.name != "SIGHUP" or signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, handler)


class StopRequest:
    """Notes a signal to stop, for a loop that must finish its step first."""

    def __init__(self) -> None:
        self.made = False
        self.also: Callable[[], None] | None = None
        on_stop_signal(self._note)

    def _note(self, *_: object) -> None:
        self.made = True
        if self.also:
            self.also()
