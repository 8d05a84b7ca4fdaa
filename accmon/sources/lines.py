"""Cuts a byte stream into lines of bounded length."""

from accmon.model.snapshot import MAX_LINE_BYTES, BadSnapshot


class LineSplitter:
    def __init__(self) -> None:
        self.rest = bytearray()

    def feed(self, data: bytes) -> list[bytes]:
        *lines, tail = data.split(b"\n")
        if len(self.rest) + len(lines[0] if lines else tail) > MAX_LINE_BYTES:
            raise BadSnapshot(f"a line is longer than {MAX_LINE_BYTES >> 20} MiB")
        if lines and self.rest:
            lines[0] = bytes(self.rest) + lines[0]
            self.rest.clear()
        self.rest += tail
        return lines
