"""Writes a file whole or not at all."""

import errno
import os
import stat
from contextlib import suppress

# The folder is not ours, or the file is mounted into a container by itself.
_CANNOT_REPLACE = (errno.EACCES, errno.EPERM, errno.EROFS, errno.EBUSY)


def is_stream(target: str | int) -> bool:
    """A descriptor, a pipe or a device such as /dev/stdout, which must not be replaced."""
    return isinstance(target, int) or (os.path.exists(target) and not os.path.isfile(target))


def write_whole(target: str | int, data: bytes) -> None:
    """Raises OSError."""
    if isinstance(target, str) and not is_stream(target):
        try:
            _replace(os.path.realpath(target), data)
            return
        except OSError as error:
            if error.errno not in _CANNOT_REPLACE:
                raise
    with open(target, "wb", closefd=isinstance(target, str)) as file:
        file.write(data)


def _replace(path: str, data: bytes) -> None:
    partial = os.path.join(os.path.dirname(path), f".accmon-{os.urandom(6).hex()}.partial")
    try:
        with open(partial, "xb") as file:
            if os.path.exists(path):
                os.chmod(partial, stat.S_IMODE(os.stat(path).st_mode))
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        os.replace(partial, path)
    finally:
        with suppress(FileNotFoundError):
            os.unlink(partial)
