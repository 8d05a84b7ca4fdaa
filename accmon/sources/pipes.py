"""Reading a child's pipe: a wait that another thread can end, and lines of bounded length."""

import os

from accmon import system
from accmon.model.snapshot import MAX_LINE_BYTES, BadSnapshot


class WakeupPipe:
    """Lets one thread wake another that is waiting for input."""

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


class LineSplitter:
    def __init__(self) -> None:
        self._rest = bytearray()

    def feed(self, data: bytes) -> list[bytes]:
        *lines, tail = data.split(b"\n")
        if len(self._rest) + len(lines[0] if lines else tail) > MAX_LINE_BYTES:
            raise BadSnapshot(f"a line is longer than {MAX_LINE_BYTES >> 20} MiB")
        if lines and self._rest:
            lines[0] = bytes(self._rest) + lines[0]
            self._rest.clear()
        self._rest += tail
        return lines
