"""Keeps a second recorder away from a recording."""

import os
import sys

from accmon import log, system
from accmon.errors import Failure


class AlreadyRecording(Failure):
    pass


class RecordingLock:
    """It is on a file of its own, because SQLite drops every lock on the database with its own."""

    def __init__(self, path: str) -> None:
        self._path = f"{path}.lock"
        flags = os.O_RDWR | os.O_CREAT | system.NO_FOLLOW_FLAG
        while True:
            self._descriptor = os.open(self._path, flags, 0o600)
            if refusal := self._try_lock(path):
                os.close(self._descriptor)
                raise refusal
            # The last holder may have removed the file between our opening and locking it.
            if os.fstat(self._descriptor).st_nlink:
                break
            os.close(self._descriptor)
        try:
            os.ftruncate(self._descriptor, 0)
            os.write(self._descriptor, f"pid {os.getpid()} on {system.host_name()}".encode())
        except OSError as error:
            # The lock holds without the name. A full disk is reported at the first flush.
            log.exception("naming the holder of a recording's lock", error)

    def _try_lock(self, path: str) -> Failure | None:
        """None once the lock is ours, and otherwise why it is not."""
        try:
            if system.try_lock(self._descriptor):
                return None
        except OSError as error:
            log.exception("locking a recording", error)
            return Failure(f"{path} is on a file system without locks; record elsewhere")
        holder = os.read(self._descriptor, 200).decode(errors="replace")
        return AlreadyRecording(f"another accmon is already recording to {path} ({holder})")

    def release(self) -> None:
        # Windows removes no file that is open, which also protects the next holder's.
        steps = (self._remove, self._close)
        for step in reversed(steps) if sys.platform == "win32" else steps:
            step()

    def _close(self) -> None:
        os.close(self._descriptor)

    def _remove(self) -> None:
        try:
            os.unlink(self._path)
        except OSError as error:
            # A file that is left behind holds no lock, and stops nobody.
            log.exception("removing a recording's lock file", error)
