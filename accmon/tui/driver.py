"""Textual's terminal driver, made to sleep between keys and to follow ordinary job control."""

import os
import signal
import sys
from codecs import getincrementaldecoder
from collections.abc import Iterable
from typing import Any, NoReturn

from textual._xterm_parser import XTermParser
from textual.constants import ESCAPE_DELAY
from textual.drivers.linux_driver import LinuxDriver
from textual.message import Message


class TerminalDriver(LinuxDriver):
    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        # Textual draws on stderr, which the user may have redirected.
        self._file = sys.__stdout__
        self._parser = XTermParser()
        self._decode = getincrementaldecoder("utf-8")("replace").decode
        signal.signal(signal.SIGHUP, _leave_at_once)
        self._follow_job_control()

    def run_input_thread(self) -> None:
        """Textual's polls ten times a second, a fifth of the view's CPU. The loop reads instead."""

    def start_application_mode(self) -> None:
        super().start_application_mode()  # type: ignore[no-untyped-call]
        self._loop.add_reader(self.fileno, self._read_keys)

    def disable_input(self) -> None:
        self._loop.remove_reader(self.fileno)
        super().disable_input()

    def _read_keys(self) -> None:
        try:
            data = os.read(self.fileno, 4096)
        except BlockingIOError:
            return
        except OSError:
            data = b""
        if not data:
            _leave_at_once()
        if text := self._decode(data):
            self._pass_on(self._parser.feed(text))
            # Only time tells the Esc key from the start of a sequence.
            self._loop.call_later(1.1 * ESCAPE_DELAY, lambda: self._pass_on(self._parser.tick()))

    def _pass_on(self, messages: Iterable[Message]) -> None:
        for message in messages:
            self.process_message(message)

    def _follow_job_control(self) -> None:
        self._loop.add_signal_handler(signal.SIGTSTP, self.suspend)
        # After a SIGSTOP, Textual's own handler would start a second time without stopping.
        self._loop.add_signal_handler(signal.SIGCONT, self._start_afresh)

    def suspend(self) -> None:
        """The whole job stops, `make run` too. Where no shell could resume it, nothing does."""
        self.suspend_application_mode()
        for number in (signal.SIGTSTP, signal.SIGCONT):
            self._loop.remove_signal_handler(number)
        os.killpg(0, signal.SIGTSTP)
        self._follow_job_control()
        self._resume()

    def _start_afresh(self) -> None:
        self.suspend_application_mode()
        self._resume()

    def _resume(self) -> None:
        self._must_signal_resume = True
        self.resume_application_mode()


def _leave_at_once(*_: object) -> NoReturn:
    """The terminal is gone, so there is nothing to restore. Children end when we do."""
    os._exit(128 + signal.SIGHUP)
