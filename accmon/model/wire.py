"""Records to JSON, and snapshots from it. What comes in is untrusted: every value is checked.

msgspec is 16 times as fast as json, but cannot escape, and refuses a lone surrogate or a NaN. So
json takes over for those. It is imported only then, which most runs of `--once` never need.
"""

from functools import cache, lru_cache
from typing import Any

import msgspec
from msgspec import Struct
from msgspec.structs import FieldInfo, fields, replace

from accmon.model import secrets
from accmon.model.device import Device, Instance, Timing, Xid
from accmon.model.metrics import Missing, Record, metrics_of, with_readings, with_reason
from accmon.model.snapshot import SCHEMA, BadSnapshot, Finding, Host, Job, Process, Snapshot
from accmon.model.times import epoch

# Parsed JSON that nothing has checked yet.
JsonObject = dict[str, Any]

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
_TIMES = "started", "time", "since", "until"

# The least and the most that a reading can be. Rounding may take a share just past the whole.
_SHARE = 0, 101
_RANGE_BY_UNIT = {"percent": _SHARE, "celsius": (-273, 1000), "watts": (0, 100_000)}
_OPEN_ENDED = {(Device, "fan_percent"), (Process, "cpu_percent")}
_JOB_RANGES = {
    "progress_percent": _SHARE,
    "elapsed_seconds": (0, 10**10),
    "remaining_seconds": (0, 10**10),
}


class NewerSchema(BadSnapshot):
    pass


def encode(value: object) -> str:
    """JSON in ASCII, which survives any locale, and can hold a lone surrogate."""
    try:
        text = msgspec.json.encode(value).decode()
    except UnicodeEncodeError:
        return _encode_with_escapes(value)
    return text if text.isascii() and "\x7f" not in text else _encode_with_escapes(value)


def parse(text: bytes | str) -> Any:
    """What `encode` wrote, or any other JSON. Raises ValueError or RecursionError."""
    try:
        return msgspec.json.decode(text)
    except ValueError:
        import json

        return json.loads(text)


def decode(line: bytes | str) -> Snapshot:
    """Unknown keys are dropped, and a bad reading becomes an unknown one. Raises BadSnapshot."""
    try:
        return _checked(msgspec.json.decode(line, type=Snapshot))
    except (ValueError, RecursionError):
        # One bad reading fails the whole line.
        try:
            raw = parse(line)
        except (ValueError, RecursionError) as error:
            raise BadSnapshot(f"not JSON ({error})") from None
        return to_snapshot(raw)


def to_snapshot(raw: object) -> Snapshot:
    """`decode`, for JSON that has been parsed."""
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


def without_impossible_readings(snapshot: Snapshot) -> Snapshot:
    """Those that are of the right type, and yet cannot be right, become unknown."""
    devices = (
        replace(_within_ranges(each), instances=tuple(map(_within_ranges, each.instances)))
        for each in snapshot.devices
    )
    return replace(
        snapshot,
        host=_within_ranges(snapshot.host),
        devices=tuple(devices),
        processes=tuple(map(_within_ranges, snapshot.processes)),
        jobs=tuple(map(_within_ranges, snapshot.jobs)),
    )


# The same texts come again in each snapshot.
@lru_cache(maxsize=4096)
def without_secrets(text: str) -> str:
    """An older accmon, on another host or in a recording, hid fewer."""
    return secrets.hide(text)


def _encode_with_escapes(value: object) -> str:
    import json

    return json.dumps(msgspec.to_builtins(value), separators=(",", ":"))


def _require_known_schema(schema: int) -> None:
    if schema > SCHEMA:
        raise NewerSchema(f"schema {schema} needs a newer accmon")


def _checked(snapshot: Snapshot) -> Snapshot:
    """Checks what the types cannot, and makes up for what another version left out."""
    _require_known_schema(snapshot.schema)
    _require_sound_times(snapshot)
    host = snapshot.host
    host = replace(host, detail=host.detail and without_secrets(host.detail))
    return replace(
        snapshot,
        host=with_reason(host, "unreported"),
        devices=tuple(map(_checked_device, snapshot.devices)),
        processes=tuple(map(_checked_process, snapshot.processes)),
        jobs=tuple(map(_checked_job, snapshot.jobs)),
    )


def _require_sound_times(snapshot: Snapshot) -> None:
    times = [snapshot.time]
    times += (row.started for row in snapshot.processes if row.started is not None)
    times += (job.started for job in snapshot.jobs if job.started is not None)
    for finding in (each for job in snapshot.jobs for each in job.findings):
        times += [finding.since] if finding.until is None else [finding.since, finding.until]
    times += (xid.time for device in snapshot.devices for xid in device.xids)
    try:
        for each in times:
            epoch(each)
    except (ValueError, OverflowError):
        raise BadSnapshot("a time is not in ISO form with a zone") from None


def _checked_device(device: Device) -> Device:
    if device.instances:
        instances = tuple(with_reason(each, "unreported") for each in device.instances)
        device = replace(device, instances=instances)
    return with_reason(device, "unreported")


def _checked_process(row: Process) -> Process:
    command = row.command and without_secrets(row.command)
    row = replace(row, command=command, parents=tuple(map(without_secrets, row.parents)))
    return with_reason(row, "unreported")


def _checked_job(job: Job) -> Job:
    application = job.application and without_secrets(job.application)
    command = job.command and without_secrets(job.command)
    job = replace(job, name=without_secrets(job.name), application=application, command=command)
    if job.state == "running" and job.detail and job.pid is None and not job.devices:
        # That is all that accmon 0.2 says of a job whose processes it could not all find.
        job = replace(job, missing={"verdict": "unreported"} | job.missing)
    return job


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


def _within_ranges(record: Record) -> Record:
    for key, (least, most) in _ranges_of(type(record)).items():
        value = getattr(record, key)
        if value is None or least <= value <= most:
            continue
        if key in metrics_of(type(record)):
            record = with_readings(record, {key: Missing("invalid")})
        else:
            record = replace(record, **{key: None})
    return record


@cache
def _ranges_of(record: type[Struct]) -> dict[str, tuple[int, int]]:
    if record is Job:
        return _JOB_RANGES
    return {
        key: _RANGE_BY_UNIT[metric.unit]
        for key, metric in metrics_of(record).items()
        if metric.unit in _RANGE_BY_UNIT and (record, key) not in _OPEN_ENDED
    }
