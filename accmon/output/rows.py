"""A snapshot as rows of devices, processes or jobs, under the JSON's keys."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from msgspec import Struct

from accmon.errors import UsageError
from accmon.model.device import Device
from accmon.model.snapshot import Job, Process, Snapshot
from accmon.model.wire import encode

Row = dict[str, object]

_LEADING_KEYS = ("time", "host", "simulated")
_RECORDS: dict[str, type[Struct]] = {"devices": Device, "processes": Process, "jobs": Job}
# Given only when they are asked for by name.
_ON_REQUEST = ("hidden_processes", "instances", "xids", "timings", "missing")
# What nvidia-smi calls a key, where the spelling would not lead to it.
_SUGGESTIONS = {
    "uuid": "id",
    "gpu_uuid": "device",
    "gpu_name": "name",
    "timestamp": "time",
    "pstate": "performance_state",
    "process_name": "command",
    "used_memory": "device_memory_bytes",
    "power.draw": "power_watts",
    "fan.speed": "fan_percent",
    "clocks.sm": "sm_clock_hertz",
    "utilization.gpu": "utilization_percent",
    "utilization.memory": "memory_bandwidth_percent",
}
_LONGEST_KEY = 60


class Table(NamedTuple):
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
        if not near and (others := [name for name in _RECORDS if key in Table(name).keys]):
            return f"It is a key of --table {' and of --table '.join(others)}."
        if near := near or get_close_matches(key.replace(".", "_"), self.keys, 1):
            return f"Did you mean {near[0]}?"
        return f"Their keys are {', '.join(self.keys)}."

    def rows(self, snapshot: Snapshot, keys: Sequence[str]) -> list[Row]:
        lead = {"time": snapshot.time, "host": snapshot.host.name, "simulated": snapshot.simulated}
        indices = {device.id: device.index for device in snapshot.devices}

        def value(record: Struct, key: str) -> object:
            if key in lead:
                return lead[key]
            if isinstance(record, Process) and key == "index":
                return indices.get(record.device)
            if isinstance(record, Job) and key == "findings":
                return tuple(each.kind for each in record.findings)
            found = getattr(record, key)
            return encode(found) if key in _ON_REQUEST and not isinstance(found, bool) else found

        return [{key: value(each, key) for key in keys} for each in getattr(snapshot, self.name)]
