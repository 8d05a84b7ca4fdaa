"""Lets one thread wake another that is waiting for input."""

import os

from accmon import system


class WakeupPipe:
    _owner = 0

    def __init__(self) -> None:
        self._read_end, self._write_end = os.pipe()
        self._owner = os.getpid()

    def __del__(self) -> None:
        """Not sooner, since another thread may wake a source that has been closed."""
        # In a fork, these numbers may belong to other files by now.
        if self._owner == os.getpid():
            os.close(self._read_end)
            os.close(self._write_end)

    def wake(self) -> None:
        # One byte is enough, and so the pipe never fills.
        if not system.wait_for_input([self._read_end], 0):
            os.write(self._write_end, b"!")

    def wait(self, timeout: float, *descriptors: int) -> list[int]:
        """The descriptors that have something to read."""
        ready = system.wait_for_input((self._read_end, *descriptors), timeout)
        if self._read_end in ready:
            os.read(self._read_end, 1 << 16)
            ready.remove(self._read_end)
        return ready
