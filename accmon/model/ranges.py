"""Readings that are of the right type, and yet cannot be right."""

from operator import attrgetter

from msgspec.structs import replace

from accmon.model.metrics import Missing, Record, metrics_of, with_readings
from accmon.model.snapshot import Device, Host, Instance, Job, Process, Snapshot

# Rounding may take a share just past the whole.
_SHARE = 0, 101
_BY_UNIT = {"percent": _SHARE, "celsius": (-273, 1000), "watts": (0, 100_000)}
_OPEN_ENDED = {(Device, "fan_percent"), (Process, "cpu_percent")}
_RANGES: dict[type, dict[str, tuple[float, float]]] = {
    record: {
        key: _BY_UNIT[metric.unit]
        for key, metric in metrics_of(record).items()
        if metric.unit in _BY_UNIT and (record, key) not in _OPEN_ENDED
    }
    for record in (Host, Device, Instance, Process)
}
_RANGES[Job] = {
    "progress_percent": _SHARE,
    "elapsed_seconds": (0, 1e10),
    "remaining_seconds": (0, 1e10),
}


def without_impossible_readings(snapshot: Snapshot) -> Snapshot:
    devices = _mended(snapshot.devices)
    if any(each.instances for each in devices):
        devices = tuple(replace(each, instances=_mended(each.instances)) for each in devices)
    return replace(
        snapshot,
        host=_mended((snapshot.host,))[0],
        devices=devices,
        processes=_mended(snapshot.processes),
        jobs=_mended(snapshot.jobs),
    )


def _mended(records: tuple[Record, ...]) -> tuple[Record, ...]:
    """They are all of one type, and are checked a column at a time, which is faster."""
    for key, (least, most) in _RANGES[type(records[0])].items() if records else ():
        read = attrgetter(key)
        if wrong := {value for value in map(read, records) if value and not least <= value <= most}:
            records = tuple(
                _without(each, key) if read(each) in wrong else each for each in records
            )
    return records


def _without(record: Record, key: str) -> Record:
    if key in metrics_of(type(record)):
        return with_readings(record, {key: Missing("invalid")})
    return replace(record, **{key: None})
