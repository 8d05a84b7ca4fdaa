"""Shows the first screen before Textual is imported, and hands the terminal over to it."""

import os
import shutil
import sys
import termios
import tty
from contextlib import suppress

from accmon.output import lines
from accmon.output.lines import Line
from accmon.tui.drawing import bars
from accmon.tui.drawing.dashboard import Dashboard
from accmon.tui.patch import patch
from accmon.tui.state import ViewState

assert sys.platform != "win32"

_ENTER_SCREEN, _LEAVE_SCREEN = "\x1b[?1049h", "\x1b[?1049l"
_HIDE_CURSOR, _SHOW_CURSOR = "\x1b[?25l", "\x1b[?25h"
_CLEAR = "\x1b[2J"


class FirstFrame:
    """The lines that Textual will paint, so that nothing moves then. It adds only the footer.

    No key is read here. The terminal keeps them for Textual, apart from Ctrl-C.
    """

    def __init__(self, state: ViewState) -> None:
        self._state, self._dashboard = state, Dashboard(state)
        self._size: tuple[int, int] | None = None
        self._frame: list[Line] = []
        # In the background this stops us until `fg`. The modes are the shell's own until then.
        termios.tcdrain(0)
        self._modes = termios.tcgetattr(0)
        self._output = _HandedOutput()
        self._stderr = sys.__stderr__

    def __enter__(self) -> "FirstFrame":
        modes = termios.tcgetattr(0)
        modes[tty.LFLAG] &= ~(termios.ECHO | termios.ICANON | termios.IEXTEN)
        modes[tty.IFLAG] &= ~(termios.ICRNL | termios.IXON)
        # As signals, Ctrl-Z and Ctrl-\ would leave the shell on our screen. They become keys.
        modes[tty.CC][termios.VSUSP] = modes[tty.CC][termios.VQUIT] = os.fpathconf(0, "PC_VDISABLE")
        termios.tcsetattr(0, termios.TCSANOW, modes)
        _write(_ENTER_SCREEN + _HIDE_CURSOR)
        return self

    def draw(self, has_news: bool) -> None:
        """Without news, only if the terminal's size has changed."""
        width, height = size = shutil.get_terminal_size()
        if not has_news and size == self._size:
            return
        frame, before, changes = self._lines(width, height), self._frame, ""
        if size != self._size:
            before, changes = lines.block([], width, len(frame)), _CLEAR
        self._size, self._frame = size, frame
        _write(changes + patch(before, frame, self._state.preferences.color))

    def hand_over(self) -> None:
        """Just before Textual starts, since it keeps the modes that it finds, for its own end."""
        termios.tcsetattr(0, termios.TCSANOW, self._modes)
        # Textual draws on sys.__stderr__, which the user may have redirected.
        sys.__stderr__ = self._output  # type: ignore[assignment, misc]

    def __exit__(self, *_: object) -> None:
        sys.__stderr__ = self._stderr  # type: ignore[misc]
        if not self._output.has_taken_over:
            # The terminal may be gone, and the reason for our end is the one to tell.
            with suppress(OSError, termios.error):
                # Keys that were meant for the view must not reach the shell.
                termios.tcflush(0, termios.TCIFLUSH)
                termios.tcsetattr(0, termios.TCSANOW, self._modes)
                _write(_LEAVE_SCREEN + _SHOW_CURSOR)

    def _lines(self, width: int, height: int) -> list[Line]:
        state, dashboard = self._state, self._dashboard
        if state.has_many_hosts:
            # Connecting to them takes about as long as the import.
            return bars.frame(state, [], [], width, height)
        dashboard.load(width, bars.body_height(state, height))
        remarks = [*dashboard.remarks(), bars.window_remark(state)]
        return bars.frame(state, dashboard.draw(width), remarks, width, height)


class _HandedOutput:
    """stdout, less Textual's first switch to the alternate screen, which would clear it."""

    def __init__(self) -> None:
        self.has_taken_over = False
        # Textual puts an object of its own in sys.stdout.
        self._stdout = sys.stdout
        self.flush, self.fileno = sys.stdout.flush, sys.stdout.fileno

    def write(self, text: str) -> None:
        if not self.has_taken_over and _ENTER_SCREEN in text:
            self.has_taken_over, text = True, text.replace(_ENTER_SCREEN, "", 1)
        self._stdout.write(text)


def _write(text: str) -> None:
    sys.stdout.write(text)
    sys.stdout.flush()
