"""The collector's private pipe to its parent: snapshots, and notes that start with #."""

import os
import threading

_lock = threading.Lock()
_descriptor: int | None = None


def connect(descriptor: int) -> None:
    global _descriptor
    _descriptor = descriptor


def send(line: str) -> None:
    if _descriptor is None:
        return
    data = memoryview(line.encode(errors="replace") + b"\n")
    with _lock:
        while data:
            data = data[os.write(_descriptor, data) :]


def announce_thread(name: str) -> None:
    """The parent can then tell from a crash report whose work killed the collector."""
    send(f"#lane {threading.get_ident():x} {name}")
