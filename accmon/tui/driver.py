"""Textual's driver for Linux and macOS, with an input thread that sleeps until there is a key.

Its own wakes ten times a second, which with one GPU is a fifth of accmon's CPU.
"""

import os
import select
from codecs import getincrementaldecoder

from textual._xterm_parser import XTermParser
from textual.constants import ESCAPE_DELAY
from textual.drivers.linux_driver import LinuxDriver

# The input thread ends when there is a byte in this pipe.
_STOP_READ_END, _STOP_WRITE_END = os.pipe()
# Only a pause tells the Esc key from the start of a sequence.
_PAUSE_SECONDS = ESCAPE_DELAY + 0.01


class SleepingDriver(LinuxDriver):
    def run_input_thread(self) -> None:
        parser, decode = XTermParser(), getincrementaldecoder("utf-8")("ignore").decode
        seconds = None
        while True:
            ready = select.select([self.fileno, _STOP_READ_END], [], [], seconds)[0]
            if not ready:
                messages, seconds = parser.tick(), None
            elif _STOP_READ_END not in ready and (data := os.read(self.fileno, 4096)):
                text, seconds = decode(data), _PAUSE_SECONDS
                messages = parser.feed(text) if text else ()
            else:
                return
            for message in messages:
                self.process_message(message)

    def disable_input(self) -> None:
        os.write(_STOP_WRITE_END, b"!")
        super().disable_input()
        os.read(_STOP_READ_END, 1)
