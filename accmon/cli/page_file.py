"""Writes `report --html`'s file: whole or not at all, and never over a recording."""

import os
import shutil
from contextlib import suppress

from accmon.errors import Failure, UsageError
from accmon.recording.database import SQLITE_MAGIC

_RECORDING_STARTS = (SQLITE_MAGIC, b'{"schema"', b"\x1f\x8b")


def refuse_recording(path: str, inputs: list[str]) -> None:
    """In `report --html a.db b.db`, the page's name was forgotten."""
    if not path:
        raise UsageError("--html needs the name of a file")
    if not os.path.isfile(path) or not os.access(path, os.R_OK):
        return
    with open(path, "rb") as file:
        is_recording = file.read(len(SQLITE_MAGIC)).startswith(_RECORDING_STARTS)
    if is_recording or os.path.realpath(path) in map(os.path.realpath, inputs):
        raise UsageError(f"--html would overwrite the recording {path}; name a file for the page")


def write_page(path: str, page: str) -> None:
    try:
        if path == "-":
            _write(1, page)
        elif os.path.exists(path) and not os.path.isfile(path):
            # A pipe or a device, such as /dev/stdout, must not be replaced.
            _write(path, page)
        else:
            _replace(os.path.realpath(path), page)
    except BrokenPipeError:
        raise
    except OSError as error:
        raise Failure(f"cannot write the page to {path}: {error.strerror}") from None


def _write(target: str | int, page: str) -> None:
    with open(target, "wb", closefd=isinstance(target, str)) as file:
        file.write(page.encode())


def _replace(path: str, page: str) -> None:
    partial = os.path.join(os.path.dirname(path), f".accmon-{os.urandom(6).hex()}.partial")
    try:
        with open(partial, "xb") as file:
            if os.path.exists(path):
                shutil.copymode(path, partial)
            file.write(page.encode())
            file.flush()
            os.fsync(file.fileno())
        os.replace(partial, path)
    finally:
        with suppress(FileNotFoundError):
            os.unlink(partial)
