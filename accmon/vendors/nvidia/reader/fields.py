"""NVML's field values. All that a tick needs of one GPU are fetched in one call."""

import ctypes
import struct
import time
from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from accmon import log
from accmon.vendors.nvidia import codes
from accmon.vendors.nvidia.reader.library import DriverError, Handle, symbol
from accmon.vendors.nvidia.reader.retry import Retry

ALL_LINKS = 0xFFFFFFFF
# nvmlFieldValue_t without its two times: id, scope, the value's type, return code and value.
# pynvml's own class for it reads each member in Python, which was a twentieth of a tick.
_ENTRY = struct.Struct("II16xII8s")
# By nvmlValueType_t.
_VALUES = [struct.Struct(each) for each in "dILQqiH"]


class Field(NamedTuple):
    id: int
    scope: int = 0


def read_fields(handle: Handle, fields: list[Field]) -> list[int | DriverError]:
    """Each entry has a return code of its own."""
    request = b"".join([_ENTRY.pack(id, scope, 0, 0, b"") for id, scope in fields])
    entries = ctypes.create_string_buffer(request, len(request))
    try:
        handle.ask(symbol("nvmlDeviceGetFieldValues"), len(fields), entries)
    except DriverError as error:
        return [error] * len(fields)
    values: list[int | DriverError] = []
    for id, _, value_type, code, value in _ENTRY.iter_unpack(entries):
        if code or value_type >= len(_VALUES):
            values.append(DriverError(code or codes.NOT_SUPPORTED))
            log.note(f"field {id} for {handle.purpose}: error {code}")
        else:
            values.append(int(_VALUES[value_type].unpack_from(value)[0]))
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
