"""What Linux and macOS do alike. windows.py has the same names."""

import fcntl
import os
import pwd
import resource
import select
import signal
import sys
from collections.abc import Collection

assert sys.platform != "win32"

# Those that ask accmon to end.
STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
# Those that the user may send to a process, the mildest way of ending it first.
SIGNAL_NAMES: tuple[str, ...] = ("TERM", "INT", "KILL", "STOP", "CONT")
# For os.open, so that a link cannot redirect a write.
NO_FOLLOW_FLAG = os.O_NOFOLLOW


def own_user_id() -> int:
    return os.getuid()


def user_name(user_id: int) -> str:
    """The id itself where it has no name. It may wait on a directory server."""
    try:
        return pwd.getpwuid(user_id).pw_name
    except KeyError:
        return str(user_id)


def try_lock(descriptor: int) -> bool:
    """Take a POSIX lock, which NFS honours and a crash releases. False if another process has it.

    Raises OSError on a file system without locks.
    """
    try:
        fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except (BlockingIOError, PermissionError):
        return False
    return True


def wait_for_input(descriptors: Collection[int], seconds: float) -> list[int]:
    """The pipes that have something to read, or have ended."""
    poll = select.poll()
    for descriptor in descriptors:
        poll.register(descriptor, select.POLLIN)
    return [descriptor for descriptor, _ in poll.poll(max(seconds, 0) * 1000)]


def descriptor_for_stop_signals() -> int:
    """From now on SIGTERM and SIGINT only make this descriptor readable."""
    readable, writable = os.pipe()
    os.set_blocking(writable, False)
    signal.set_wakeup_fd(writable)
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: None)
    return readable


def block_signals() -> None:
    """All but those of a crash. Call it before any thread starts."""
    crashes = {signal.SIGSEGV, signal.SIGBUS, signal.SIGFPE, signal.SIGILL}
    signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals() - crashes)


def is_terminal(descriptor: int) -> bool:
    return os.isatty(descriptor)


def allow_escape_sequences() -> None:
    pass


def reader_has_left() -> bool:
    """Whether nothing reads our stdout any more. It needs no write to tell."""
    # macOS reports only on a descriptor that is asked about, and calls any device invalid.
    signs = select.POLLERR | select.POLLHUP | (select.POLLNVAL if sys.platform == "linux" else 0)
    poll = select.poll()
    poll.register(1, select.POLLOUT)
    return any(events & signs for _, events in poll.poll(0))


def allow_descriptors(count: int) -> None:
    """Raise our own limit on open files to `count`, or as near as the hard limit allows."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= soft < count:
        resource.setrlimit(resource.RLIMIT_NOFILE, (count if hard < 0 else min(count, hard), hard))


def suspend_own_job() -> None:
    """Stop as on Ctrl-Z, with any script around us. Does nothing if no shell could resume us."""
    os.killpg(0, signal.SIGTSTP)


def may_connect(port: int) -> bool:
    """False only where a connection to this local port would be refused, and slowly."""
    return True


# The rest are Windows' own, and windows.py says what they mean.


def registry_text(key: str, name: str) -> str | None:
    return None


def service_runs(name: str) -> bool:
    return False


def session_is_remote() -> bool:
    return False
