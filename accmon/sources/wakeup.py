"""Lets one thread wake another that is waiting for input."""

import os
import select
from contextlib import suppress


class WakeupPipe:
    def __init__(self) -> None:
        self._read_end, self._write_end = os.pipe()
        os.set_blocking(self._write_end, False)

    def wake(self) -> None:
        # A full pipe will wake the other thread anyway.
        with suppress(BlockingIOError):
            os.write(self._write_end, b"!")

    def wait(self, timeout: float, *descriptors: int) -> list[int]:
        """The descriptors that have something to read."""
        poll = select.poll()
        for descriptor in (self._read_end, *descriptors):
            poll.register(descriptor, select.POLLIN)
        ready = [descriptor for descriptor, _ in poll.poll(max(timeout, 0) * 1000)]
        if self._read_end in ready:
            os.read(self._read_end, 1 << 16)
            ready.remove(self._read_end)
        return ready
