"""NVML's field values. All that a tick needs of one GPU are fetched in one call."""

import time
from collections import defaultdict
from collections.abc import Iterable

import pynvml as nvml
from msgspec import Struct

from accmon import log
from accmon.vendors.nvidia import codes
from accmon.vendors.nvidia.reader.library import DriverError, Handle
from accmon.vendors.nvidia.reader.retry import Retry

ALL_LINKS = 0xFFFFFFFF
# The members of nvmlValue_t, by nvmlValueType_t.
_MEMBERS = ("dVal", "uiVal", "ulVal", "ullVal", "sllVal", "siVal", "usVal")


class Field(Struct, frozen=True):
    id: int
    scope: int = 0


def read_fields(handle: Handle, fields: list[Field]) -> list[int | DriverError]:
    """Each entry has a return code of its own."""
    try:
        entries = handle.ask(nvml.nvmlDeviceGetFieldValues, [(f.id, f.scope) for f in fields])
    except DriverError as error:
        return [error] * len(fields)
    values: list[int | DriverError] = []
    for field, entry in zip(fields, entries, strict=True):
        if entry.nvmlReturn or entry.valueType >= len(_MEMBERS):
            values.append(DriverError(entry.nvmlReturn or codes.NOT_SUPPORTED))
            log.note(f"field {field.id} for {handle.purpose}: error {entry.nvmlReturn}")
        else:
            values.append(int(getattr(entry.value, _MEMBERS[entry.valueType])))
    return values


class FieldValues:
    def __init__(self) -> None:
        self.fetched_at = 0.0
        self._values: dict[Field, int | DriverError] = {}
        self._retries: defaultdict[Field, Retry] = defaultdict(Retry)

    def fetch(self, handle: Handle, fields: Iterable[Field]) -> None:
        """A field that is unsupported is left out until its next retry."""
        wanted = [field for field in fields if self._retries[field].is_due]
        values = read_fields(handle, wanted) if wanted else []
        self.fetched_at = time.monotonic()
        for field, value in zip(wanted, values, strict=True):
            # A driver that does not know a field's number calls it an invalid argument.
            if isinstance(value, DriverError) and value.code == codes.INVALID_ARGUMENT:
                value = DriverError(codes.NOT_SUPPORTED)
            self._values[field] = value
            if not isinstance(value, DriverError):
                self._retries[field].succeeded()
            elif value.is_unsupported:
                self._retries[field].failed(value.missing)

    def __getitem__(self, field: Field) -> int:
        value = self._values[field]
        if isinstance(value, DriverError):
            raise DriverError(value.code)
        return value
