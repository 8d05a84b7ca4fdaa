"""A snapshot as its differences from the one before. Most of one stays the same from tick to tick.

Changes are an object with only the keys that changed. Under the key of a record stand that
record's changes. Under the key of a list of records that kept its length stands an object from
positions to changes. Under any other key stands the new value, whole.

Only accmon itself writes changes, so their plain values are not checked as a snapshot's are.
"""

from itertools import compress, count
from operator import is_not, ne
from typing import Any

from accmon.model.records import assemble
from accmon.model.snapshot import Snapshot
from accmon.model.wire import BadSnapshot, converters_of, decode, encode, parse

MARK = b"+"


class Writer:
    """Gives the first snapshot whole, and each later one as its changes."""

    def __init__(self, previous: Snapshot | None = None) -> None:
        self._previous = previous

    def line(self, snapshot: Snapshot) -> str:
        previous, self._previous = self._previous, snapshot
        return encode(snapshot) if previous is None else "+" + encode(_between(previous, snapshot))


class Reader:
    def __init__(self) -> None:
        self._previous: Snapshot | None = None

    def snapshot(self, line: bytes) -> Snapshot:
        if not line.startswith(MARK):
            self._previous = decode(line)
        elif self._previous is None:
            raise BadSnapshot("changes come before any snapshot")
        else:
            self._previous = _applied(self._previous, parse(line[1:]))
        return self._previous


def _fields(old: object, new: object) -> dict[str, Any]:
    after = new.__dict__
    return dict(compress(after.items(), map(ne, old.__dict__.values(), after.values())))


def _between(old: Snapshot, new: Snapshot) -> dict[str, Any]:
    changes: dict[str, Any] = {}
    for key, value in vars(new).items():
        was = getattr(old, key)
        if key == "host":
            changes[key] = _fields(was, value)
        elif type(value) is tuple and len(value) == len(was):
            replaced = compress(count(), map(is_not, was, value))
            if rows := {n: found for n in replaced if (found := _fields(was[n], value[n]))}:
                changes[key] = rows
        elif value != was:
            changes[key] = value
    return changes


def _applied(old: Any, changes: dict[str, Any]) -> Any:
    values, converters = old.__dict__.copy(), converters_of(old.__class__)
    for key, value in changes.items():
        if key not in converters:
            continue
        convert = converters[key]
        if convert is None or value is None:
            values[key] = value
        elif key == "host":
            values[key] = _applied(values[key], value)
        elif type(value) is dict and type(values[key]) is tuple:
            rows = list(values[key])
            for position, inner in value.items():
                rows[int(position)] = _applied(rows[int(position)], inner)
            values[key] = tuple(rows)
        else:
            values[key] = convert(value)
    return assemble(type(old), values)
