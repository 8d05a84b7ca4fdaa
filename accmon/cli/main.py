"""The entry point: runs one command, and turns every way of failing into a sentence."""

import os
import sys
from contextlib import suppress
from importlib import import_module
from typing import NoReturn

from accmon import log, system
from accmon.errors import Failure
from accmon.sources import collector_entry

_INTERRUPTED = 130


def main(words: list[str]) -> int:
    # Imported late, so that a collector that was started early works meanwhile.
    from accmon.cli import defaults, parser
    from accmon.cli.console import complain

    options = parser.parse(words)
    try:
        log.open_file()
    except OSError as error:
        complain(f"no log is kept: ACCMON_LOG cannot be written ({error.strerror})")
    try:
        defaults.apply(options)
        module = import_module(f"accmon.cli.{options.module}")
        status: int = getattr(module, options.command or "monitor")(options)
    except Failure as failure:
        complain(str(failure))
        return failure.status
    except KeyboardInterrupt:
        return _INTERRUPTED
    except BrokenPipeError:
        # Whoever was reading has had enough, as `head` does.
        return 0
    except Exception as error:
        log.exception("the command", error)
        if os.environ.get("ACCMON_DEBUG"):
            raise
        complain(f"unexpected {error!r}. ACCMON_DEBUG=1 shows where; please report it.")
        return 1
    return status


def _asks_for_one_local_snapshot(words: list[str]) -> bool:
    """A guess from before they are parsed. A wrong one costs only time."""
    is_elsewhere = any(word.startswith(("--host", "--demo")) for word in words)
    starts_a_command = "run" in words or "why" in words
    return ("--once" in words or "-1" in words) and not starts_a_command and not is_elsewhere


def run() -> NoReturn:
    system.allow_escape_sequences()
    if _asks_for_one_local_snapshot(sys.argv[1:]):
        collector_entry.start_early()
    status = main(sys.argv[1:])
    for stream in filter(None, (sys.stdout, sys.stderr)):
        with suppress(OSError, ValueError):
            stream.flush()
    # A thread may be stuck on a dead file system, and tearing modules down only costs time.
    os._exit(status)
