"""CSV. An unknown value is an empty cell, and text stays text in a spreadsheet."""

import csv
import io
from collections.abc import Iterable

from accmon.model.snapshot import Device, Snapshot
from accmon.model.text import clean

_NOT_COLUMNS = ("hidden_processes", "instances", "xids", "timings", "missing")
_DEVICE_KEYS = tuple(key for key in Device.__struct_fields__ if key not in _NOT_COLUMNS)
DEVICE_HEADER = ("time", "host", "simulated", *_DEVICE_KEYS)


def _cell(value: object) -> object:
    if isinstance(value, bool):
        return "true" if value else "false"
    if isinstance(value, tuple):
        value = "|".join(value) or "none"
    if not isinstance(value, str):
        return value
    text = clean(value)
    # A spreadsheet would run a cell that starts like a formula.
    return "'" + text if text.lstrip().startswith(("=", "+", "-", "@")) else text


def rows(table: Iterable[Iterable[object]]) -> str:
    buffer = io.StringIO()
    csv.writer(buffer, lineterminator="\n").writerows(map(_cell, row) for row in table)
    return buffer.getvalue()


def device_rows(snapshot: Snapshot) -> str:
    lead = snapshot.time, snapshot.host.name, snapshot.simulated
    return rows((*lead, *(getattr(d, key) for key in _DEVICE_KEYS)) for d in snapshot.devices)
