"""Writes a file whole or not at all, and only over an empty file or one of its own kind."""

import errno
import os
import stat
from collections.abc import Callable, Iterator
from contextlib import contextmanager

# From the start of a file, to whether it is of the kind that is to be written.
IsOwnKind = Callable[[bytes], object]

_START_BYTES = 1 << 20
# The folder is not ours, or the file is mounted into a container by itself.
_CANNOT_REPLACE = (errno.EACCES, errno.EPERM, errno.EROFS, errno.EBUSY)


def is_stream(target: str | int) -> bool:
    """A descriptor, a pipe or a device such as /dev/stdout, which must not be replaced."""
    return isinstance(target, int) or (os.path.exists(target) and not os.path.isfile(target))


def may_replace(path: str, is_own_kind: IsOwnKind) -> bool:
    """The one rule for whatever accmon replaces, empties or deletes."""
    if not os.path.isfile(path):
        return True
    try:
        if not os.path.getsize(path):
            return True
        with open(path, "rb") as file:
            return bool(is_own_kind(file.read(_START_BYTES)))
    except FileNotFoundError:
        return True
    except OSError:
        # A file that cannot be read may hold anything.
        return False


def write_whole(target: str | int, data: bytes, is_own_kind: IsOwnKind) -> None:
    """Raises OSError."""
    if isinstance(target, str) and not is_stream(target):
        if not may_replace(target, is_own_kind):
            raise FileExistsError(errno.EEXIST, "it holds something else by now")
        try:
            _replace(os.path.realpath(target), data)
            return
        except OSError as error:
            if error.errno not in _CANNOT_REPLACE:
                raise
    with open(target, "wb", closefd=isinstance(target, str)) as file:
        file.write(data)


@contextmanager
def replacement(path: str) -> Iterator[str]:
    """Gives the name of a file to make, which takes the place of `path` if the block succeeds."""
    # It takes 4 ms, and most commands that import this module write no file.
    import tempfile

    # In a folder of its own, the file gets the usual mode, and SQLite's journal a free name.
    with tempfile.TemporaryDirectory(prefix=".accmon-", dir=os.path.dirname(path)) as folder:
        yield (partial := os.path.join(folder, "partial"))
        os.replace(partial, path)


def _replace(path: str, data: bytes) -> None:
    with replacement(path) as partial, open(partial, "xb") as file:
        if os.path.exists(path):
            os.chmod(partial, stat.S_IMODE(os.stat(path).st_mode))
        file.write(data)
        file.flush()
        os.fsync(file.fileno())
