"""Where the collector's process begins. Only that process imports the collector."""

import os

import msgspec

from accmon import log
from accmon.system.child import Child, Start

_started_early: list[Child] = []


def start_early() -> None:
    """Have the collector import its modules while this process reads its options.

    That is a tenth of the time of `--once`, which its limit needs. The collector opens no driver
    until it has its settings, and ends with this process if it never gets them.
    """
    try:
        _started_early.append(Child(collect, "fork"))
    except OSError as error:
        # `start` tries again, and its caller tells the user.
        log.exception("starting the collector early", error)


def start(how: Start) -> Child:
    """A collector that waits for its settings. Raises OSError."""
    return _started_early.pop() if _started_early else Child(collect, how)


def collect(control: int, output: int) -> int:
    """The settings are the one line that the parent writes to the control pipe."""
    try:
        from accmon.collector.main import serve
        from accmon.model.settings import Settings

        with open(control, "rb", closefd=False) as file:
            if not (line := file.readline()):
                return 0
        try:
            settings = msgspec.json.decode(line, type=Settings)
        except msgspec.DecodeError:
            # Only json reads a lone surrogate, which an earlier snapshot's commands may hold.
            import json

            settings = msgspec.convert(json.loads(line), Settings)
    except Exception as error:
        log.exception("starting the collector", error)
        os.write(output, f"#error {error!r}. Install accmon afresh.\n".encode())
        return 1
    return serve(settings, control, output)
