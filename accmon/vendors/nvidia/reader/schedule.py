"""Reads a GPU's probes when they are due: by their periods, and again after a failure.

The field values that the due probes need are fetched together, in one call.
"""

import ctypes
import struct
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Container, Iterable
from typing import NamedTuple

from msgspec import Struct

from accmon import log
from accmon.backoff import Backoff
from accmon.model.metrics import UNSUPPORTED, Missing
from accmon.vendors.nvidia import codes
from accmon.vendors.nvidia.reader.library import DriverError, Handle, Value, attempt, symbol

# So that a period of 5 s is every fifth tick and not every sixth.
EARLY_SECONDS = 0.1
ALL_LINKS = 0xFFFFFFFF
# nvmlFieldValue_t without its two times: id, scope, the value's type, return code and value.
# pynvml's own class for it reads each member in Python, which was a twentieth of a tick.
_FIELD_VALUE = struct.Struct("II16xII8s")
# By nvmlValueType_t.
_VALUES = [struct.Struct(each) for each in "dILQqiH"]


class Field(NamedTuple):
    id: int
    scope: int = 0


Read = Callable[[Handle, "FieldValues"], object]


class Probe(Struct, frozen=True):
    period: float
    # Keys of Device, apart by spaces. With several, `read` returns a tuple of as many values.
    keys: str
    # It may return Missing in place of a value, or raise DriverError.
    read: Read
    # The field values that `read` looks at.
    fields: tuple[Field, ...] = ()
    # Whether it is also read at once when work begins or ends, or throttling changes.
    follows_utilization: bool = False


class Schedule:
    def __init__(self, handle: Handle, probes: Iterable[Probe]) -> None:
        # By key of Device, a value or Missing.
        self.readings: dict[str, object] = {}
        # By key, NVML's code for each reading that is failing now.
        self.error_codes: dict[str, int] = {}
        self._handle = handle.for_reading("its field values")
        self._entries = [_ScheduledProbe(probe, handle) for probe in probes]
        self._fields = FieldValues()
        self._activity: object = None
        self._last_due: list[_ScheduledProbe] = []

    def run_due(self) -> None:
        """Raises DriverError where the device as a whole is out."""
        is_first = not self.readings
        mig_before, activity_before = self.readings.get("mig_enabled"), self._activity
        now = time.monotonic()
        due = self._last_due = [each for each in self._entries if now >= each.due_at]
        self._run(due)
        utilization = self.readings["utilization_percent"]
        is_busy = utilization > 0 if isinstance(utilization, int) else utilization
        self._activity = is_busy, self.readings["throttle_reasons"]
        if is_first:
            return
        if self.readings["mig_enabled"] != mig_before:
            # What is supported changes with the MIG mode.
            self._fields = FieldValues()
            self._run([each for each in self._entries if each.retry.problem or each not in due])
        elif self._activity != activity_before:
            # Clocks and the PCIe link follow the work, and old readings would look like faults.
            followers = [each for each in self._entries if each.probe.follows_utilization]
            self._run([each for each in followers if each.retry.is_due and each not in due])

    def refresh(self, keys: Container[str]) -> None:
        """After `run_due`: read these too, unless that has just done so."""
        entries = (each for each in self._entries if each.keys[0] in keys and each.retry.is_due)
        self._run([each for each in entries if each not in self._last_due])

    def _run(self, entries: list["_ScheduledProbe"]) -> None:
        self._fields.fetch(self._handle, [field for each in entries for field in each.probe.fields])
        readings, now = self.readings, time.monotonic()
        for entry in entries:
            result = self._read(entry, now)
            if len(entry.keys) == 1:
                readings[entry.keys[0]] = result
            elif isinstance(result, tuple):
                readings.update(zip(entry.keys, result, strict=True))
            else:
                readings.update(dict.fromkeys(entry.keys, result))

    def _read(self, entry: "_ScheduledProbe", now: float) -> object:
        if self.error_codes:
            self.error_codes.pop(entry.keys[0], None)
        try:
            result = entry.probe.read(entry.handle, self._fields)
        except DriverError as error:
            if error.code in codes.FATAL:
                raise
            if error.missing.reason == "error":
                self.error_codes[entry.keys[0]] = error.code
            if entry.probe.fields:
                # The log has the call that fetched it only by the field's number.
                log.note(f"{entry.handle.purpose}: error {error.code}")
            problem = error.missing
        except Exception as error:
            log.exception(entry.handle.purpose, error)
            problem = Missing("error")
        else:
            entry.retry.succeeded()
            entry.due_at = now + entry.probe.period - EARLY_SECONDS
            return result
        entry.retry.failed(problem)
        entry.due_at = entry.retry.retry_at
        return problem


class _ScheduledProbe:
    def __init__(self, probe: Probe, handle: Handle) -> None:
        self.probe = probe
        # msgspec finds a field by an interned name without comparing it to each of the others.
        self.keys = [sys.intern(key) for key in probe.keys.split()]
        self.handle = handle.for_reading(self.keys[0])
        # Of the next reading, or after a failure the next try.
        self.due_at = 0.0
        self.retry = RetriedCall()


class RetriedCall:
    """Why an NVML call fails, and when to make it again. No failure is taken as final."""

    def __init__(self) -> None:
        self.problem: Missing | None = None
        self._has_worked = False
        self._after_error = Backoff(first=1, longest=15)
        self._while_unsupported = Backoff(first=15, longest=300)

    @property
    def retry_at(self) -> float:
        return max(self._after_error.retry_at, self._while_unsupported.retry_at)

    @property
    def is_due(self) -> bool:
        return self.problem is None or time.monotonic() >= self.retry_at

    def run(self, read: Callable[[], Value]) -> Value | Missing:
        """The value, or else the problem that it had when it was last tried."""
        if self.problem and not self.is_due:
            return self.problem
        value = attempt(read)
        if isinstance(value, Missing):
            self.failed(value)
        else:
            self.succeeded()
        return value

    def succeeded(self) -> None:
        if self.problem:
            self._after_error.succeeded()
            self._while_unsupported.succeeded()
        self.problem, self._has_worked = None, True

    def failed(self, problem: Missing) -> None:
        """A first error is not waited out."""
        if problem == UNSUPPORTED and not self._has_worked:
            self._while_unsupported.failed()
        elif self.problem:
            self._after_error.failed()
        self.problem = problem


class FieldValues:
    def __init__(self) -> None:
        self.fetched_at = 0.0
        self._values: dict[Field, int | DriverError] = {}
        self._retries: defaultdict[Field, RetriedCall] = defaultdict(RetriedCall)

    def fetch(self, handle: Handle, fields: Iterable[Field]) -> None:
        """A field that is unsupported is left out until its next retry."""
        wanted = [field for field in fields if self._retries[field].is_due]
        values = read_fields(handle, wanted) if wanted else []
        self.fetched_at = time.monotonic()
        for field, value in zip(wanted, values, strict=True):
            if isinstance(value, int):
                self._retries[field].succeeded()
            else:
                # A driver that does not know a field's number calls it an invalid argument.
                if value.code == codes.INVALID_ARGUMENT:
                    value = DriverError(codes.NOT_SUPPORTED)
                if value.is_unsupported:
                    self._retries[field].failed(value.missing)
            self._values[field] = value

    def first_supported(self, *fields: Field) -> int | None:
        """None where none is. Raises DriverError for any other error."""
        for field in fields:
            value = self._values[field]
            if isinstance(value, int) or not value.is_unsupported:
                return self[field]
        return None

    def get(self, field: Field, default: int) -> int:
        value = self._values[field]
        return value if isinstance(value, int) else default

    def __getitem__(self, field: Field) -> int:
        value = self._values[field]
        if isinstance(value, int):
            return value
        raise DriverError(value.code)


def read_fields(handle: Handle, fields: list[Field]) -> list[int | DriverError]:
    """Each entry has a return code of its own."""
    request = b"".join([_FIELD_VALUE.pack(id, scope, 0, 0, b"") for id, scope in fields])
    entries = ctypes.create_string_buffer(request, len(request))
    try:
        handle.ask(symbol("nvmlDeviceGetFieldValues"), len(fields), entries)
    except DriverError as error:
        return [error] * len(fields)
    values: list[int | DriverError] = []
    for id, _, value_type, code, value in _FIELD_VALUE.iter_unpack(entries):
        if code or value_type >= len(_VALUES):
            values.append(DriverError(code or codes.NOT_SUPPORTED))
            log.note(f"field {id} for {handle.purpose}: error {code}")
        else:
            values.append(int(_VALUES[value_type].unpack_from(value)[0]))
    return values
