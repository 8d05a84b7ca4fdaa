"""Loads NVML, and makes through ctypes the calls that pynvml gets wrong."""

import ctypes
import struct
from collections.abc import Callable
from ctypes import byref, c_uint, c_ulonglong
from functools import cache
from typing import Any

import pynvml as nvml

from accmon.system.files import system_path

Handle = Any

NAME = "libnvidia-ml.so.1"
_WSL_PATH = "/usr/lib/wsl/lib/" + NAME

NOT_SUPPORTED, NO_PERMISSION, NOT_FOUND, INSUFFICIENT_SIZE, TIMEOUT = 3, 4, 6, 7, 10
FUNCTION_NOT_FOUND, GPU_IS_LOST, UNKNOWN = 13, 15, 999
# With an invalid argument, a wrong struct version and a withdrawn feature.
UNSUPPORTED = frozenset({2, NOT_SUPPORTED, FUNCTION_NOT_FOUND, 25, 26})

NO_VALUE = 2**64 - 1
NO_ID = 2**32 - 1

# By nvmlValueType_t.
_VALUE_FORMATS = tuple(struct.Struct(code) for code in "dILQqiH")
_FIELD = struct.Struct("IIqqII8s")
_SAMPLE = struct.Struct("Q8s")
_PROCESS_SAMPLE = struct.Struct("IQIIII")
_MAX_ENTRIES = 1 << 16


def load() -> None:
    """Raises OSError with the loader's own reason, which pynvml would hide."""
    if nvml.nvmlLib is None:
        try:
            nvml.nvmlLib = ctypes.CDLL(NAME)
        except OSError as error:
            try:
                nvml.nvmlLib = ctypes.CDLL(system_path(_WSL_PATH))
            except OSError:
                raise error from None


@cache
def _function(name: str) -> Any:
    return getattr(nvml.nvmlLib, name, None)


def call(name: str, *arguments: Any) -> int:
    function = _function(name)
    return FUNCTION_NOT_FOUND if function is None else int(function(*arguments))


def check(code: int) -> None:
    if code:
        raise nvml.NVMLError(code)


def reason_for(code: int) -> str:
    """An error code as a reason in `missing`."""
    if code in UNSUPPORTED:
        return "unsupported"
    return {NO_PERMISSION: "denied", NOT_FOUND: "no_samples", TIMEOUT: "timeout"}.get(code, "error")


def optional(function: Callable[..., Any], *arguments: Any) -> Any:
    """The call's result, or None for any NVML error."""
    try:
        return function(*arguments)
    except (nvml.NVMLError, UnicodeDecodeError):
        return None


def first_supported(*attempts: Callable[[Handle], Any]) -> Callable[[Handle], Any]:
    """Try the newer form of a call, and then the older ones."""

    def read(handle: Handle) -> Any:
        for attempt in attempts[:-1]:
            try:
                return attempt(handle)
            except nvml.NVMLError as error:
                if error.value not in UNSUPPORTED:
                    raise
        return attempts[-1](handle)

    return read


def text(name: str, *arguments: Any) -> str | None:
    """A string, or None where it is not UTF-8: some WSL drivers return rubbish for a name."""
    buffer = ctypes.create_string_buffer(96)
    check(call(name, *arguments, buffer, c_uint(len(buffer))))
    try:
        return buffer.value.decode() or None
    except UnicodeDecodeError:
        return None


def _entries(attempt: Callable[[Any, c_uint], int], stride: int) -> tuple[Any, int]:
    """Fill a buffer that grows as needed. Passing one at once saves the costly size probe."""
    capacity = 128
    for _ in range(5):
        buffer, count = ctypes.create_string_buffer(capacity * stride), c_uint(capacity)
        code = attempt(buffer, count)
        if code != INSUFFICIENT_SIZE:
            break
        capacity = min(2 * max(capacity, count.value), _MAX_ENTRIES)
    if code == NOT_FOUND:
        return buffer, 0
    check(code)
    return buffer, min(count.value, len(buffer) // stride)


def running_processes(handle: Handle, kind: str) -> list[tuple[int, int]]:
    """(pid, memory) for the Compute, Graphics or MPSCompute list.

    _v2 goes first because its layout never changed. _v3 grew to 32 bytes in early 535 drivers.
    """
    code = FUNCTION_NOT_FOUND
    for suffix in ("_v2", "_v3", ""):
        function = _function(f"nvmlDeviceGet{kind}RunningProcesses{suffix}")
        if function is None:
            continue
        try:
            buffer, count = _entries(lambda into, n, ask=function: ask(handle, byref(n), into), 32)  # type: ignore[misc]
        except nvml.NVMLError as error:
            code = error.value
            if code in UNSUPPORTED:
                continue
            raise
        layout = _process_layout(suffix)
        rows = layout.iter_unpack(memoryview(buffer)[: count * layout.size])
        return [(row[0], row[1]) for row in rows if 0 < row[0] < NO_ID]
    raise nvml.NVMLError(code)


@cache
def _process_layout(suffix: str) -> struct.Struct:
    if not suffix:
        return struct.Struct("IQ")
    wide = _function("nvmlDeviceGetConfComputeMemSizeInfo") and not _function(
        "nvmlDeviceGetRunningProcessDetailList"
    )
    return struct.Struct("IQII8x" if suffix == "_v3" and wide else "IQII")


def process_samples(handle: Handle, since: float) -> list[tuple[int, int]]:
    """(pid, percent) for each believable sample after `since`, in seconds since 1970."""
    after = int(since * 1e6)
    buffer, count = _entries(
        lambda into, n: call(
            "nvmlDeviceGetProcessUtilization", handle, into, byref(n), c_ulonglong(after)
        ),
        _PROCESS_SAMPLE.size,
    )
    rows = _PROCESS_SAMPLE.iter_unpack(memoryview(buffer)[: count * _PROCESS_SAMPLE.size])
    return [(row[0], row[2]) for row in rows if row[0] and row[1] >= after and row[2] <= 100]


def utilization_samples(handle: Handle, since: float) -> list[float]:
    after, kind = int(since * 1e6), c_uint()
    sampling = nvml.NVML_GPU_UTILIZATION_SAMPLES
    buffer, count = _entries(
        lambda into, n: call(
            "nvmlDeviceGetSamples",
            handle,
            sampling,
            c_ulonglong(after),
            byref(kind),
            byref(n),
            into,
        ),
        _SAMPLE.size,
    )
    rows = _SAMPLE.iter_unpack(memoryview(buffer)[: count * _SAMPLE.size])
    values = (_number(kind.value, raw) for taken, raw in rows if taken > after)
    return [value for value in values if 0 <= value <= 100]


def field_values(handle: Handle, *fields: int, scope: int = 0) -> list[Any]:
    """Raises the first entry's error, since each entry has a return code of its own."""
    request = b"".join([_FIELD.pack(field, scope, 0, 0, 0, 0, b"") for field in fields])
    buffer = ctypes.create_string_buffer(request, len(request))
    check(call("nvmlDeviceGetFieldValues", handle, len(fields), buffer))
    values = []
    for *_, kind, code, raw in _FIELD.iter_unpack(buffer.raw):
        check(code)
        values.append(_number(kind, raw))
    return values


def _number(kind: int, raw: bytes) -> Any:
    if kind >= len(_VALUE_FORMATS):
        raise nvml.NVMLError(NOT_SUPPORTED)
    return _VALUE_FORMATS[kind].unpack_from(raw)[0]
