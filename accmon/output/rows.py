"""A snapshot's devices, processes or jobs as rows under the JSON's keys, for scripts."""

import csv
import io
import re
from collections.abc import Iterable, Sequence
from string import Formatter
from typing import Any, NamedTuple

from msgspec import Struct

from accmon.errors import UsageError
from accmon.formatting import units
from accmon.formatting.text import DASH, width
from accmon.model.device import Device
from accmon.model.metrics import unit_of
from accmon.model.snapshot import Job, Process, Snapshot
from accmon.model.text import clean
from accmon.model.wire import encode

Row = dict[str, object]

_LEADING_KEYS = ("time", "host", "simulated")
_RECORDS: dict[str, type[Struct]] = {"devices": Device, "processes": Process, "jobs": Job}
# Given only when they are asked for by name.
_ON_REQUEST = ("hidden_processes", "instances", "xids", "timings", "loader", "missing")
# What nvidia-smi calls a key, where the spelling would not lead to it.
_SUGGESTIONS = {
    "uuid": "id",
    "gpu_uuid": "device",
    "gpu_name": "name",
    "timestamp": "time",
    "pci.bus_id": "bus_id",
    "pstate": "performance_state",
    "process_name": "command",
    "used_memory": "device_memory_bytes",
    "power.draw": "power_watts",
    "enforced.power.limit": "power_limit_watts",
    "fan.speed": "fan_percent",
    "temperature.gpu": "temperature_celsius",
    "temperature.memory": "memory_temperature_celsius",
    "clocks.sm": "sm_clock_hertz",
    "clocks.max.sm": "sm_clock_max_hertz",
    "clocks.mem": "memory_clock_hertz",
    "clocks_throttle_reasons.active": "throttle_reasons",
    "utilization.gpu": "utilization_percent",
    "utilization.memory": "memory_bandwidth_percent",
    "pcie.link.gen.current": "pcie_generation",
    "pcie.link.width.current": "pcie_width",
    "compute_cap": "compute_capability",
    "persistence_mode": "persistence_enabled",
    "mig.mode.current": "mig_enabled",
    "ecc.mode.current": "ecc_enabled",
    "ecc.errors.uncorrected.volatile.total": "ecc_uncorrected_errors",
}
_LONGEST_KEY = 60
# The part of Python's format specification that suits any value, and `h` for people's units.
_SPECIFICATION = re.compile(
    r"(?P<align>[<>]?)(?P<cells>[1-9][0-9]{0,2})?(?:\.(?P<digits>[0-9])f|(?P<human>h))?"
)
_ESCAPES = {r"\t": "\t", r"\n": "\n", "\\\\": "\\"}


class RowTable(NamedTuple):
    name: str

    @property
    def record(self) -> type[Struct]:
        return _RECORDS[self.name]

    @property
    def keys(self) -> tuple[str, ...]:
        # A process names its device by id, and people know a device by its index.
        index = ("index",) if self.record is Process else ()
        return (*_LEADING_KEYS, *index, *self.record.__struct_fields__)

    @property
    def default_keys(self) -> list[str]:
        return [key for key in self.keys if key not in _ON_REQUEST]

    def require(self, keys: Iterable[str], option: str) -> None:
        for key in keys:
            if key not in self.keys:
                advice = self._advice(key[:_LONGEST_KEY].lower())
                raise UsageError(f"{option}: {self.name} have no {key[:_LONGEST_KEY]!r}. {advice}")

    def _advice(self, key: str) -> str:
        from difflib import get_close_matches

        near = [
            *(each for each in self.keys if each in (key, _SUGGESTIONS.get(key))),
            # People leave out the unit.
            *(each for each in self.keys if each.rpartition("_")[0] == key.replace(".", "_")),
        ]
        if not near and (others := [name for name in _RECORDS if key in RowTable(name).keys]):
            return f"It is a key of --table {' and of --table '.join(others)}."
        # People shorten the key, as in util, temp and mem.
        near += [each for each in self.keys if len(key) > 2 and each.startswith(key)]
        if near := near or get_close_matches(key.replace(".", "_"), self.keys, 1):
            return f"Did you mean {near[0]}?"
        return f"Their keys are {', '.join(self.keys)}."

    def _values(self, snapshot: Snapshot, keys: Sequence[str]) -> list[Row]:
        lead = _lead_of(snapshot)
        indices = {device.id: device.index for device in snapshot.devices}

        def value(record: Struct, key: str) -> object:
            if isinstance(record, Process) and key == "index":
                return indices.get(record.device)
            return lead[key] if key in lead else getattr(record, key)

        return [{key: value(each, key) for key in keys} for each in getattr(snapshot, self.name)]

    def rows(self, snapshot: Snapshot, keys: Sequence[str]) -> list[Row]:
        """With no record within a row."""
        rows = self._values(snapshot, keys)
        return [{key: _flat(key, value) for key, value in row.items()} for row in rows]

    def as_json(self, snapshot: Snapshot, keys: Sequence[str]) -> str:
        """A line with the rows where a snapshot has them. With no `keys`, they are whole."""
        rows = self._values(snapshot, keys) if keys else getattr(snapshot, self.name)
        # An empty list would say that a host which does not answer has none.
        table = {self.name: rows if snapshot.host.state == "ok" else None}
        return encode({"schema": snapshot.schema} | _lead_of(snapshot) | table) + "\n"

    def as_csv(self, snapshot: Snapshot, keys: Sequence[str]) -> str:
        return csv_lines([row[key] for key in keys] for row in self.rows(snapshot, keys))


def _lead_of(snapshot: Snapshot) -> Row:
    return {"time": snapshot.time, "host": snapshot.host.name, "simulated": snapshot.simulated}


def _flat(key: str, value: Any) -> object:
    if key == "findings":
        return tuple(each.kind for each in value)
    return encode(value) if key in _ON_REQUEST and not isinstance(value, bool) else value


def csv_lines(table: Iterable[Iterable[object]]) -> str:
    """An unknown value is an empty cell, and text stays text in a spreadsheet."""
    buffer = io.StringIO()
    csv.writer(buffer, lineterminator="\n").writerows(map(_cell, row) for row in table)
    return buffer.getvalue()


class Template:
    """--format. Unlike str.format, it reaches a row's keys and nothing behind them."""

    def __init__(self, text: str, table: RowTable) -> None:
        try:
            pieces = list(Formatter().parse(text))
        except ValueError:
            raise UsageError("--format: a brace has no partner; write {{ or }} for one") from None
        self._table = table
        self._parts: list[str | _Field] = []
        for literal, key, specification, conversion in pieces:
            self._parts.append(re.sub(r"\\[tn\\]", lambda found: _ESCAPES[found[0]], literal))
            if key is not None:
                table.require([key], "--format")
                self._parts.append(_field(key, specification or "", conversion))
        self._keys = [part.key for part in self._parts if isinstance(part, _Field)]
        if not self._keys:
            raise UsageError(
                "--format names no key, as '{index} {name}' does. "
                "For CSV, give --csv, with --fields and --no-header."
            )

    def lines(self, snapshot: Snapshot) -> str:
        return "".join(
            part if isinstance(part, str) else part.text(row[part.key])
            for row in self._table.rows(snapshot, self._keys)
            for part in (*self._parts, "\n")
        )


class _Field(NamedTuple):
    key: str
    align: str
    cells: int
    digits: str | None
    human: bool

    def text(self, value: object) -> str:
        is_number = isinstance(value, int | float) and not isinstance(value, bool)
        if value is None:
            text = DASH
        elif self.human:
            text = units.by_key(self.key)(value)
        else:
            text = (
                format(value, f".{self.digits}f")
                if self.digits and is_number
                else str(_plain(value))
            )
        padding = " " * (self.cells - width(text))
        is_right = self.align == ">" if self.align else is_number or unit_of(self.key)
        return padding + text if is_right else text + padding


def _field(key: str, specification: str, conversion: str | None) -> _Field:
    if conversion or not (found := _SPECIFICATION.fullmatch(specification)):
        raise UsageError(
            f"--format: after {key} may come a width up to 999 (:8, :<8 or :>8), "
            "and then decimals (:.1f) or h for units (:h)"
        )
    return _Field(
        key, found["align"], int(found["cells"] or 0), found["digits"], bool(found["human"])
    )


def _cell(value: object) -> object:
    value = _plain(value)
    # A spreadsheet would run a cell that starts like a formula.
    if isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@")):
        return "'" + value
    return value


def _plain(value: object) -> object:
    """A value of the JSON as a number, or as text that is safe to show."""
    if isinstance(value, bool):
        return "true" if value else "false"
    if isinstance(value, tuple):
        value = "|".join(value) or "none"
    return clean(value) if isinstance(value, str) else value
