"""Snapshots from JSON. What comes in is untrusted: every value is checked."""

import json
from collections.abc import Sequence
from functools import cache, lru_cache
from operator import attrgetter
from typing import Any, TypeVar

import msgspec
from msgspec import Struct
from msgspec.structs import FieldInfo, fields, replace

from accmon.model import secrets
from accmon.model.metrics import all_with_reason, metrics_of, with_reason
from accmon.model.snapshot import (
    SCHEMA,
    BadSnapshot,
    Device,
    Finding,
    Host,
    Instance,
    Job,
    Process,
    Snapshot,
    Timing,
    Xid,
)
from accmon.model.times import epoch

# Parsed JSON that nothing has checked yet.
JsonObject = dict[str, Any]

_decoder = msgspec.json.Decoder(Snapshot)
_started = attrgetter("started")
_Row = TypeVar("_Row", Host, Process, Job)


class NewerSchema(BadSnapshot):
    pass


def decode(line: bytes | str, previous: Snapshot | None = None) -> Snapshot:
    """What is unchanged since `previous`, the last that this gave, is not checked again."""
    try:
        return _checked(_decoder.decode(line), previous)
    except (ValueError, RecursionError):
        # msgspec's parser refuses the whole line for one lone surrogate, NaN or bad reading.
        return to_snapshot(parse(line))


def parse(line: bytes | str) -> object:
    try:
        return json.loads(line)
    except (ValueError, RecursionError) as error:
        raise BadSnapshot(f"not JSON ({error})") from None


def to_snapshot(raw: object) -> Snapshot:
    """From parsed JSON. Unknown keys are dropped, and a bad reading becomes an unknown one."""
    if not isinstance(raw, dict) or type(raw.get("schema")) is not int:
        raise BadSnapshot("not an accmon snapshot")
    _require_known_schema(raw["schema"])
    try:
        try:
            return _checked(msgspec.convert(raw, Snapshot))
        except ValueError:
            return _checked(msgspec.convert(_without_bad_readings(raw, Snapshot), Snapshot))
    except (ValueError, RecursionError) as error:
        raise BadSnapshot(str(error)) from None


_NESTED_RECORDS: dict[str, type[Struct]] = {
    "host": Host,
    "devices": Device,
    "instances": Instance,
    "timings": Timing,
    "processes": Process,
    "jobs": Job,
    "xids": Xid,
    "findings": Finding,
}
# One of these that cannot be mended is left out. Without any other, the rest would mislead.
_DISPENSABLE = Timing, Xid, Finding
_TIMES = "started", "time", "since"


def _without_bad_readings(raw: object, record: type[Struct]) -> object:
    """`raw` is the JSON of one such record, or of a list of them."""
    if isinstance(raw, list):
        rows = [_without_bad_readings(each, record) for each in raw]
        return [each for each in rows if record not in _DISPENSABLE or _is_sound(each, record)]
    if not isinstance(raw, dict) or not isinstance(raw.get("missing", {}), dict):
        return raw
    mended = dict(raw)
    for key in raw.keys() & _NESTED_RECORDS.keys():
        mended[key] = _without_bad_readings(raw[key], _NESTED_RECORDS[key])
    if record is Snapshot or _is_sound(mended, record):
        return mended
    for field in _optional_fields(record):
        if raw.get(field.name) is not None and not _is_valid(raw[field.name], field):
            mended[field.name] = None
            if field.name in metrics_of(record):
                mended["missing"] = mended.get("missing", {}) | {field.name: "invalid"}
    return mended


@cache
def _optional_fields(record: type[Struct]) -> list[FieldInfo]:
    """The fields that may be unknown. Cached, as msgspec takes 0.4 ms to list a device's."""
    return [field for field in fields(record) if field.default is None]


def _is_sound(raw: object, record: type[Struct]) -> bool:
    try:
        read = msgspec.convert(raw, record)
        for name in _TIMES:
            if (when := getattr(read, name, None)) is not None:
                epoch(when)
    except (ValueError, OverflowError):
        return False
    return True


def _is_valid(value: object, field: FieldInfo) -> bool:
    try:
        msgspec.convert(value, field.type)
        if field.name == "started" and isinstance(value, str):
            epoch(value)
    except (ValueError, OverflowError):
        return False
    return True


def _require_known_schema(schema: int) -> None:
    if schema > SCHEMA:
        raise NewerSchema(f"schema {schema} needs a newer accmon")


def _checked(snapshot: Snapshot, previous: Snapshot | None = None) -> Snapshot:
    """Checks what the types cannot, and explains the readings that another version left out."""
    _require_known_schema(snapshot.schema)
    earlier = previous.processes if previous else ()
    times = {snapshot.time, *map(_started, snapshot.processes), *map(_started, snapshot.jobs)}
    times.difference_update([None], map(_started, earlier))
    times.update(finding.since for job in snapshot.jobs for finding in job.findings)
    times.update(xid.time for device in snapshot.devices for xid in device.xids)
    try:
        for each in times:
            epoch(each)
    except (ValueError, OverflowError):
        raise BadSnapshot("a time is not in ISO form with a zone") from None
    rows = _without_secrets(snapshot.processes, earlier, "command", "parents")
    jobs = _without_secrets(snapshot.jobs, previous.jobs if previous else (), "name", "application")
    (host,) = _without_secrets([snapshot.host], (), "detail")
    return replace(
        snapshot,
        host=with_reason(host, "unreported"),
        devices=all_with_reason(snapshot.devices, "unreported"),
        processes=all_with_reason(rows, "unreported"),
        jobs=tuple(jobs),
    )


def _without_secrets(rows: Sequence[_Row], earlier: Sequence[_Row], *keys: str) -> Sequence[_Row]:
    """An older accmon, on another host or in a recording, hid fewer."""
    for key in keys:
        text_of = attrgetter(key)
        texts = set(map(text_of, rows)).difference(map(text_of, earlier))
        if changed := {old: new for old in texts if old and (new := _hidden(old)) != old}:
            rows = [replace(r, **{key: changed.get(text_of(r), text_of(r))}) for r in rows]
    return rows


# A chunk's snapshots are checked one by one, and mostly have the same texts.
@lru_cache(maxsize=1024)
def _hidden(text: str | tuple[str, ...]) -> str | tuple[str, ...]:
    return secrets.hide(text) if isinstance(text, str) else tuple(map(secrets.hide, text))
