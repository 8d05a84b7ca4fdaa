"""Says on stderr how far a slow step has come."""

import os
import sys
import time

from accmon.cli.console import complain
from accmon.formatting.text import shorten_middle
from accmon.model.text import clean

_ERASE_LINE = "\r\x1b[K"
# A terminal has one line that is rewritten, and a log gets a new one each time.
_TERMINAL_SECONDS, _LOG_SECONDS = 1.0, 5.0


class Progress:
    """A step that is over before the first line is due shows nothing."""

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
