"""Writes `report --html`'s file: whole or not at all, and never over a recording."""

import os

from accmon.errors import Failure, UsageError
from accmon.recording.database import SQLITE_MAGIC
from accmon.system.whole_file import write_whole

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
        write_whole(1 if path == "-" else path, page.encode())
    except BrokenPipeError:
        raise
    except OSError as error:
        raise Failure(f"cannot write the page to {path}: {error.strerror}") from None
