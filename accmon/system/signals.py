"""Sends a signal to exactly the process that the user saw."""

import os
import signal

from accmon.errors import Failure
from accmon.model.snapshot import Process
from accmon.model.times import instant
from accmon.system import procfs


def send(process: Process, number: int) -> None:
    # Holding a pidfd across the check closes the race with a reuse of the pid. Linux 5.3 and on.
    try:
        handle = os.pidfd_open(process.pid)
    except (OSError, AttributeError):
        handle = None
    try:
        _require_same(process)
        if handle is None:
            os.kill(process.pid, number)
        else:
            signal.pidfd_send_signal(handle, number)
    except PermissionError:
        raise Failure(f"Not sent: {process.pid} belongs to another user.") from None
    except ProcessLookupError:
        raise Failure(f"Not sent: {process.pid} has already ended.") from None
    finally:
        if handle is not None:
            os.close(handle)


def _require_same(process: Process) -> None:
    stat = procfs.stat(process.pid)
    if stat is None:
        raise ProcessLookupError
    started = instant(procfs.boot_time() + stat.start_ticks / procfs.TICKS_PER_SECOND)
    if started != process.started:
        raise Failure(f"Not sent: {process.pid} is now a different process.")
