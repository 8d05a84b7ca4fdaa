"""Reads small files: those of /proc, /sys and /etc, and what people have saved.

Where a function returns None or nothing, the file is absent or unreadable. A caller for whom
that differs from an empty answer must use `read_bytes` or os.listdir, which raise OSError.
"""

import codecs
import os
import sys

from accmon import log

# Tests lay out a machine of their own under this directory.
ROOT = os.environ.get("ACCMON_TEST_ROOT", "")

if sys.platform == "win32":
    _READ_FLAGS = os.O_RDONLY | os.O_BINARY
else:
    _READ_FLAGS = os.O_RDONLY | os.O_NONBLOCK


def system_path(path: str) -> str:
    return ROOT + path


def read_bytes(path: str, limit: int) -> bytes:
    """At most `limit` bytes. Raises OSError."""
    descriptor = os.open(path, _READ_FLAGS)
    try:
        parts = []
        while limit > 0 and (part := os.read(descriptor, min(limit, 1 << 16))):
            parts.append(part)
            limit -= len(part)
        return b"".join(parts)
    finally:
        os.close(descriptor)


def read_record(path: str, limit: int) -> bytes:
    """For a file that the kernel gives whole in one read. Raises OSError."""
    descriptor = os.open(path, _READ_FLAGS)
    try:
        return os.read(descriptor, limit)
    finally:
        os.close(descriptor)


def read_text(path: str, limit: int = 1 << 16) -> str | None:
    try:
        return read_bytes(path, limit).decode(errors="replace").strip()
    except (OSError, ValueError) as error:
        _note(error)
        return None


def read_system(path: str, limit: int = 1 << 16) -> str | None:
    return read_text(system_path(path), limit)


def list_directory(path: str) -> list[str]:
    try:
        return sorted(os.listdir(path))
    except OSError as error:
        _note(error)
        return []


def link_target(path: str) -> str | None:
    try:
        return os.readlink(path)
    except OSError as error:
        _note(error)
        return None


def encoding_of(start: bytes) -> str:
    """From a file's first bytes. Windows tools write a BOM, and PowerShell writes UTF-16."""
    if start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "utf-16"
    if len(start) >= 2 and (start[0] == 0) != (start[1] == 0):
        return "utf-16-be" if start[0] == 0 else "utf-16-le"
    return "utf-8-sig"


def _note(error: Exception) -> None:
    """That a file is absent, or is another user's, is an ordinary answer."""
    if not isinstance(error, FileNotFoundError | ProcessLookupError | PermissionError):
        log.exception("reading a system file", error)
