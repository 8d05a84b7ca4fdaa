"""Marks that every process on the machine can see, and that end with their owner.

A mark is a read lock on a range of bytes in a file that is always there and that anybody may open.
So nothing is created or written, and nobody has to clean up. The locks are those of an open file
description: a fork shares them, and closing another descriptor of the file does not drop them.
"""

import fcntl
import os
import signal
import struct
import sys
import time
from contextlib import suppress

from accmon import log
from accmon.system import linux, posix
from accmon.system.linux.survivors import Survivors

assert sys.platform == "linux"

# Apptainer and rootless containers get the host's /dev/zero. Docker's have one of their own, but
# share the host's user namespace. Neither file is one that other programs lock.
_FILES = ("/dev/zero", "/proc/self/ns/user")
# A Python that was built for an old C library lacks these names.
_F_OFD_GETLK, _F_OFD_SETLK = 36, 37
_HOLDER_POLL_SECONDS = 0.2
# Each look lists every process.
_SURVIVORS_POLL_SECONDS = 0.5
_HOLDER_ANSWER_SECONDS = 3.0
_FLOCK = struct.Struct("hhqqi4x")


class Marks:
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
        """The marks that lie in `area`. One that another covers wholly may be missed."""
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

    def prepare_to_outlast_us(self) -> None:
        """Fork a holder. A command may close the marks, or hand them on to a daemon."""
        (orders, self._to_holder), (self._from_holder, reply) = os.pipe(), os.pipe()
        session, parent = os.getsid(0), os.getpid()
        self._holder = os.fork()
        if self._holder == 0:
            try:
                posix.block_signals()
                os.setsid()
                linux.rename_process(b"gpu-claim")
                linux.close_descriptors_except((orders, reply, *self.descriptors))
                os.chdir("/")
                if order := os.read(orders, 256).decode().split():
                    _outlast(order, session, parent, reply)
                self.remove()
            except Exception as error:
                # accmon itself keeps the marks for as long as it lives.
                log.reopen()
                log.exception("holding a claim", error)
            finally:
                os._exit(0)
        os.close(orders)
        os.close(reply)

    def last_as_long_as(self, pid: int, start_ticks: int, inherited: tuple[str, str]) -> None:
        """That process, and what it leaves running. `inherited` is as for Survivors."""
        # Where the holder has been killed, accmon itself still keeps the marks.
        with suppress(BrokenPipeError):
            os.write(self._to_holder, " ".join(map(str, (pid, start_ticks, *inherited))).encode())

    def let_go(self) -> None:
        """Once that process has ended, so that the next need not wait for the holder to notice.

        The holder also has to see the orphans while they are still ours.
        """
        with suppress(ChildProcessError):
            if os.waitpid(self._holder, os.WNOHANG)[0] == 0:
                os.kill(self._holder, signal.SIGCONT)
                has_answered = posix.wait_for_input([self._from_holder], _HOLDER_ANSWER_SECONDS)
                if has_answered and not os.read(self._from_holder, 1):
                    os.waitpid(self._holder, 0)

    def close(self) -> None:
        while self.descriptors:
            os.close(self.descriptors.pop())


def _outlast(order: list[str], session: int, parent: int, reply: int) -> None:
    """Wait for the command that `last_as_long_as` has named, and for what it leaves running."""
    pid, start_ticks = int(order[0]), int(order[1])
    _wait_for_end(pid, start_ticks)
    survivors = Survivors((session, pid), start_ticks, parent, (order[2], order[3]))
    if survivors.any_stay():
        # accmon may have been killed.
        with suppress(BrokenPipeError):
            os.write(reply, b"kept")
        while survivors.any_left():
            time.sleep(_SURVIVORS_POLL_SECONDS)


def _wait_for_end(pid: int, start_ticks: int) -> None:
    while stat.start_ticks == start_ticks if (stat := linux.stat(pid)) else linux.is_hidden(pid):
        signal.sigtimedwait([signal.SIGCONT], _HOLDER_POLL_SECONDS)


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
