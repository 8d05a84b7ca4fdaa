"""How a reading is declared. Every output derives its columns, names and help from this."""

from collections.abc import Mapping
from functools import cache
from typing import Annotated, TypeVar, get_args

from msgspec import Meta, Struct
from msgspec.structs import replace

# A key ends in its unit. Longer suffixes come first.
UNITS = ("bytes_per_second", "bytes", "percent", "celsius", "watts", "joules", "hertz", "seconds")

REASONS = {
    "unsupported": "this device or driver does not report it",
    "denied": "this user may not read it",
    "error": "the driver returned an error",
    "timeout": "no answer came in time",
    "pending": "not measured yet",
    "off": "it is not being measured; --gpm turns that on",
    "lost": "the device is lost",
    "asleep": "the device is asleep, and reading it would wake it",
    "resting": "the device is idle, and is left unread so that it can go to sleep",
    "rocm": "the driver does not measure a ROCm process's share",
    "no_samples": "the driver has no samples for it",
    "partial": "the driver's samples cover only part of the interval",
    "invalid": "the value that was given cannot be right",
    "gone": "the process has ended, or is hidden from this user",
    "other_namespace": "the pid may belong to another PID namespace",
    "kernel_memory": "the kernel manages the device's memory, and its page cache has no owner",
    "outside_wsl": "programs in Windows hold memory too, and WSL does not list them",
    "wddm": "Windows manages the device's memory (WDDM), and does not tell the driver whose it is",
    "no_device": "the job is on no device",
    "no_job": "no job is running",
    "no_metrics": "the job serves no metrics",
    "no_libtpu": "it takes libtpu, in a Python job of this user's or installed beside accmon",
    "warming_up": "the job is still warming up",
    "not_answering": "the job's metrics server is not answering",
    "owner_hidden": "the owner is not visible to this user",
    "unmatched": "the runtime's rows cannot be matched to chips",
    "numbering": "a batch job's GPU number may be the index or the minor number, which differ here",
    "work_of_others": "a process outside the job may be working for it",
    "other_engine": "the GPU works on an engine that has no figure for each process",
    "watched_briefly": "findings take up to 15 minutes of watching, as by `accmon record`",
    "unreported": "the accmon that took this snapshot does not report it",
}

# The bounds keep sums and products of readings finite. A number may be an int or a float, so
# that 41 is still 41, and not 41.0, when it is printed again.
Integer = Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)]
Count = Annotated[int, Meta(ge=0, le=2**63 - 1)]
Number = Integer | Annotated[float, Meta(gt=-1e20, lt=1e20)]
Amount = Count | Annotated[float, Meta(ge=0, lt=1e20)]

Record = TypeVar("Record", bound=Struct)


class Metric(Struct, frozen=True):
    """Marks a field as a reading, which may be unknown: `Annotated[Amount | None, Metric(...)]`."""

    title: str
    help: str
    # The one kind of device that can have it. Empty where any can.
    only: str = ""
    counter: bool = False
    # `metrics_of` fills in these three from the field.
    key: str = ""
    unit: str = ""
    type: object = None

    def applies_to(self, kind: str) -> bool:
        return self.only in ("", kind)


class Missing(Struct, frozen=True):
    """Stands in place of a reading that is unknown. `reason` is a key of REASONS."""

    reason: str


UNSUPPORTED = Missing("unsupported")


def unit_of(key: str) -> str:
    return next((unit for unit in UNITS if key.endswith("_" + unit)), "")


@cache
def metrics_of(record: type[Struct]) -> dict[str, Metric]:
    """A record's readings by key, in the order of their declaration."""
    metrics = {}
    for key, annotation in record.__annotations__.items():
        match get_args(annotation):
            case value_type, Metric() as note:
                metrics[key] = replace(note, key=key, unit=unit_of(key), type=value_type)
    return metrics


def with_readings(record: Record, readings: Mapping[str, object]) -> Record:
    """A copy with these readings, each a value or Missing. A misspelt key raises TypeError."""
    values, missing = dict(readings), dict(_reasons_of(record))
    for key, value in readings.items():
        if type(value) is Missing:
            values[key], missing[key] = None, value.reason
        else:
            missing.pop(key, None)
    return replace(record, missing=missing, **values)


def with_reason(record: Record, reason: str) -> Record:
    """The record, with this reason for each unknown reading that has none yet."""
    missing, keys = _reasons_of(record), metrics_of(type(record))
    added = {key: reason for key in keys if key not in missing and getattr(record, key) is None}
    return replace(record, missing=added | missing) if added else record


def _reasons_of(record: Struct) -> dict[str, str]:
    return record.missing  # type: ignore[attr-defined, no-any-return]


def explain(reason: str | None) -> str:
    return REASONS.get(reason or "unreported", reason or "")
