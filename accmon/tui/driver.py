"""Textual's terminal driver, with the job control of an ordinary full-screen program."""

import os
import signal
import sys
from typing import Any

from textual.drivers.linux_driver import LinuxDriver


class TerminalDriver(LinuxDriver):
    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        # Textual draws on stderr, which the user may have redirected.
        self._file = sys.__stdout__
        self._listen()

    def _listen(self) -> None:
        self._loop.add_signal_handler(signal.SIGTSTP, self.suspend)
        # After a SIGSTOP, Textual's own handler would start a second reader beside the first.
        self._loop.add_signal_handler(signal.SIGCONT, self._start_afresh)

    def suspend(self) -> None:
        """The whole job stops, `make run` too. Where no shell could resume it, nothing does."""
        self.suspend_application_mode()
        for number in (signal.SIGTSTP, signal.SIGCONT):
            self._loop.remove_signal_handler(number)
        os.killpg(0, signal.SIGTSTP)
        self._listen()
        self._resume()

    def _start_afresh(self) -> None:
        self.suspend_application_mode()
        self._resume()

    def _resume(self) -> None:
        self._must_signal_resume = True
        self.resume_application_mode()
