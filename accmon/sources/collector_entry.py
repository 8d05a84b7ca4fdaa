"""Where the collector's process begins. Only that process imports the collector."""

import json
import os

import msgspec

from accmon import log
from accmon.model.settings import Settings


def collect(control: int, output: int) -> int:
    """The settings are the one line that the parent writes to the control pipe."""
    try:
        from accmon.collect.main import serve

        with open(control, "rb", closefd=False) as file:
            settings = msgspec.convert(json.loads(file.readline()), Settings)
    except Exception as error:
        log.exception("starting the collector", error)
        os.write(output, f"#error {error!r}. Install accmon afresh.\n".encode())
        return 1
    return serve(settings, control, output)
