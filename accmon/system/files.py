"""Reads the small files of /proc, /sys and /etc."""

import os

# Tests lay out a machine of their own under this directory.
ROOT = os.environ.get("ACCMON_TEST_ROOT", "")


def system_path(path: str) -> str:
    return ROOT + path


def read_bytes(path: str, limit: int) -> bytes:
    """At most `limit` bytes. Raises OSError."""
    descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
    try:
        parts = []
        while limit > 0 and (part := os.read(descriptor, min(limit, 1 << 16))):
            parts.append(part)
            limit -= len(part)
        return b"".join(parts)
    finally:
        os.close(descriptor)


def read_text(path: str, limit: int = 1 << 16) -> str | None:
    try:
        return read_bytes(path, limit).decode(errors="replace").strip()
    except (OSError, ValueError):
        return None


def read_system(path: str, limit: int = 1 << 16) -> str | None:
    return read_text(system_path(path), limit)


def list_directory(path: str) -> list[str]:
    try:
        return sorted(os.listdir(path))
    except OSError:
        return []


def link_target(path: str) -> str | None:
    try:
        return os.readlink(path)
    except OSError:
        return None
