"""The debug log that ACCMON_LOG=FILE asks for.

It is meant for bug reports, so nothing from another process's command line or environment may
be written to it. An exception's message could quote those, and is therefore left out.
"""

import os
import time
from functools import cache

from accmon.model.times import instant


@cache
def _descriptor() -> int | None:
    path = os.environ.get("ACCMON_LOG")
    return os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600) if path else None


def open_file() -> None:
    """Raises OSError where the file cannot be written."""
    _descriptor()


def reopen() -> None:
    """For a fork that has closed its descriptors."""
    _descriptor.cache_clear()


def note(text: str) -> None:
    try:
        if (descriptor := _descriptor()) is not None:
            # One write in append mode, so that the lines of several processes stay whole.
            line = f"{instant(time.time())} [{os.getpid()}] {text}\n"
            os.write(descriptor, line.encode(errors="backslashreplace"))
    except OSError:
        # There is nowhere left to report this, and a full disk must not end the watching.
        return


def exception(during: str, error: BaseException) -> None:
    """Note what kind of exception it was, and where it was raised."""
    name = type(error).__name__
    if isinstance(error, OSError) and error.errno:
        name += f" ({os.strerror(error.errno)})"
    lines = [f"{during}: {name}"]
    step = error.__traceback__
    while step:
        module = step.tb_frame.f_globals.get("__name__", "-")
        lines.append(f"    at {module}:{step.tb_lineno} in {step.tb_frame.f_code.co_name}")
        step = step.tb_next
    note("\n".join(lines))
