"""Locks on ranges that every process on the machine can see, and that end with their owner.

Each is a read lock on some bytes of a file that is always there and that anybody may open. So
nothing is created or written, and nobody has to clean up. The locks are those of an open file
description: a fork shares them, and closing another descriptor of the file does not drop them.
"""

import fcntl
import os
import struct
import sys

from accmon import log

assert sys.platform == "linux"

# Apptainer and rootless containers get the host's /dev/zero. Docker's have one of their own, but
# share the host's user namespace. Neither file is one that other programs lock.
_FILES = ("/dev/zero", "/proc/self/ns/user")
# A Python that was built for an old C library lacks these names.
_F_OFD_GETLK, _F_OFD_SETLK = 36, 37
_FLOCK = struct.Struct("hhqqi4x")


class RangeLocks:
    REFUSAL = "this system refuses a lock on /dev/zero"

    def __init__(self) -> None:
        self.descriptors: list[int] = []
        for path in _FILES:
            try:
                self.descriptors.append(os.open(path, os.O_RDONLY))
            except OSError as error:
                log.exception("opening a file for its locks", error)

    def add(self, span: range) -> bool:
        """False where no file takes the lock, as before Linux 3.15."""
        return any([_lock(each, _F_OFD_SETLK, fcntl.F_RDLCK, span) for each in self.descriptors])  # noqa: C419

    def remove(self, span: range = range(0)) -> None:
        """By default, all of ours."""
        for each in self.descriptors:
            _lock(each, _F_OFD_SETLK, fcntl.F_UNLCK, span)

    def of_others(self, area: range, most: int = 1000) -> set[range]:
        """The locks that lie in `area`. One that another covers wholly may be missed."""
        found: set[range] = set()
        for descriptor in self.descriptors:
            unsearched = [area]
            while unsearched and len(found) < most:
                part = unsearched.pop()
                span = part and _lock(descriptor, _F_OFD_GETLK, fcntl.F_WRLCK, part)
                # One that reaches beyond the area is not accmon's.
                if span and span[0] in area and span[-1] in area:
                    found.add(span)
                    unsearched += range(part.start, span.start), range(span.stop, part.stop)
        return found

    def close(self) -> None:
        while self.descriptors:
            os.close(self.descriptors.pop())


def _lock(descriptor: int, command: int, kind: int, span: range) -> range | None:
    """The range that the kernel answers with. None where it refuses, or names no lock."""
    try:
        answer = fcntl.fcntl(
            descriptor, command, _FLOCK.pack(kind, os.SEEK_SET, span.start, len(span), 0)
        )
    except OSError as error:
        log.exception("locking", error)
        return None
    kind, _, start, length, _ = _FLOCK.unpack(answer)
    return None if kind == fcntl.F_UNLCK else range(start, start + length)
