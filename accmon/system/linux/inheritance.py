"""Hands a command what the caller gave to accmon: its signal state, environment and descriptors."""

import errno
import fcntl
import os
import signal
import sys
from collections.abc import Collection, Mapping
from contextlib import suppress

from accmon.system.files import list_directory, read_bytes, read_text

assert sys.platform == "linux"


def execute(words: list[str], variables: Mapping[str, str | None], mask: Collection[int]) -> int:
    """Become the command. It returns only where that fails, with the error's number."""
    # Python ignores these, and has set LC_CTYPE if it found no UTF-8 locale.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    if signal.getsignal(signal.SIGINT) != signal.SIG_IGN:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    environment = _original_environment()
    for name, value in variables.items():
        if value is None:
            environment.pop(os.fsencode(name), None)
        else:
            environment[os.fsencode(name)] = os.fsencode(value)
    try:
        try:
            os.execvpe(words[0], words, environment)
        except OSError as error:
            if error.errno != errno.ENOEXEC:
                raise
            # A script with no #! line, which a shell would run itself.
            os.execve("/bin/sh", ["sh", "-c", 'exec "$@"', "sh", *words], environment)
    except OSError as error:
        return error.errno or errno.EINVAL
    except ValueError:
        return errno.ENOENT


def _original_environment() -> dict[bytes, bytes]:
    try:
        entries = read_bytes("/proc/self/environ", 1 << 26).split(b"\0")
    except OSError:
        return dict(os.environb)
    return {name: value for name, _, value in (e.partition(b"=") for e in entries) if name}


def inherited_descriptors() -> list[int]:
    """Those that a command will get. What Python opens is closed on exec."""
    found = []
    for descriptor in map(int, list_directory("/proc/self/fd")):
        # The listing's own descriptor is in the list, and is already closed.
        with suppress(OSError):
            if os.get_inheritable(descriptor):
                found.append(descriptor)
    return found


def descriptor_named(path: str) -> int | None:
    """The inherited descriptor that a link such as /dev/stdout or /dev/fd/63 writes to."""
    if os.path.islink(path) and os.path.exists(path):
        for descriptor in inherited_descriptors():
            writes = fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE != os.O_RDONLY
            if writes and os.path.samestat(os.stat(path), os.fstat(descriptor)):
                return descriptor
    return None


def let_go(descriptors: Collection[int]) -> None:
    """Close our copies, so that the other end sees it when the command closes its own."""
    for descriptor in descriptors:
        # A POSIX lock taken before our exec stays with us, and closing would release it.
        if " POSIX " in (read_text(f"/proc/self/fdinfo/{descriptor}") or ""):
            continue
        # Closing a file on a full network disk reports the error, and still closes it.
        with suppress(OSError):
            os.close(descriptor)
    fill_standard_descriptors()


def fill_standard_descriptors() -> None:
    """So that no pipe of ours is taken for a closed stdin, stdout or stderr. An exec undoes it."""
    while (nowhere := os.open(os.devnull, os.O_RDWR)) <= 2:
        pass
    os.close(nowhere)
