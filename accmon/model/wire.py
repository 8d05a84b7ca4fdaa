"""Snapshots to and from JSON. What comes in is untrusted: every value is checked."""

import json
from typing import Any

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from accmon.model.metrics import metrics_of, with_reason
from accmon.model.snapshot import SCHEMA, Device, Host, Instance, Process, Snapshot
from accmon.model.times import epoch

MAX_LINE_BYTES = 16 << 20

_decoder = msgspec.json.Decoder(Snapshot)


class BadSnapshot(ValueError):
    pass


class NewerSchema(BadSnapshot):
    pass


def encode(value: object) -> str:
    """JSON in ASCII, which survives any locale, and can hold a lone surrogate."""
    return json.dumps(msgspec.to_builtins(value), separators=(",", ":"))


def decode(line: bytes | str) -> Snapshot:
    try:
        snapshot = _decoder.decode(line)
    except (ValueError, RecursionError):
        # msgspec's parser refuses the whole line for one lone surrogate, NaN or bad reading.
        return to_snapshot(parse(line))
    return _checked(snapshot)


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
            snapshot = msgspec.convert(raw, Snapshot)
        except msgspec.ValidationError:
            snapshot = msgspec.convert(_without_bad_readings(raw, Snapshot), Snapshot)
    except (ValueError, RecursionError) as error:
        raise BadSnapshot(str(error)) from None
    return _checked(snapshot)


_NESTED_RECORDS: dict[str, type[Struct]] = {
    "host": Host,
    "devices": Device,
    "instances": Instance,
    "processes": Process,
}


def _without_bad_readings(raw: Any, record: type[Struct]) -> Any:
    """`raw` is the JSON of one such record, or of a list of them."""
    if isinstance(raw, list):
        return [_without_bad_readings(each, record) for each in raw]
    if not isinstance(raw, dict) or not isinstance(raw.get("missing", {}), dict):
        return raw
    mended = dict(raw)
    for key in raw.keys() & _NESTED_RECORDS.keys():
        mended[key] = _without_bad_readings(raw[key], _NESTED_RECORDS[key])
    for key, metric in metrics_of(record).items():
        try:
            msgspec.convert(raw.get(key), metric.type)
        except msgspec.ValidationError:
            mended[key] = None
            mended["missing"] = mended.get("missing", {}) | {key: "invalid"}
    return mended


def _require_known_schema(schema: int) -> None:
    if schema > SCHEMA:
        raise NewerSchema(f"schema {schema} needs a newer accmon")


def _checked(snapshot: Snapshot) -> Snapshot:
    """Checks what the types cannot, and explains the readings that another version left out."""
    _require_known_schema(snapshot.schema)
    times = {snapshot.time}
    times.update(row.started for row in snapshot.processes if row.started is not None)
    times.update(job.started for job in snapshot.jobs if job.started is not None)
    times.update(xid.time for device in snapshot.devices for xid in device.xids)
    try:
        for each in times:
            epoch(each)
    except (ValueError, OverflowError):
        raise BadSnapshot("a time is not in ISO form with a zone") from None
    return replace(
        snapshot,
        host=with_reason(snapshot.host, "unreported"),
        devices=tuple(with_reason(each, "unreported") for each in snapshot.devices),
        processes=tuple(with_reason(each, "unreported") for each in snapshot.processes),
    )
