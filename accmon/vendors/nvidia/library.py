"""Loads NVML, and makes through ctypes the calls that pynvml gets wrong."""

import ctypes
import struct
from collections.abc import Callable, Iterator
from ctypes import byref, c_char, c_uint, c_ulonglong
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
_SAMPLE = struct.Struct("QI4x")
_PROCESS_SAMPLE = struct.Struct("IQI4xII")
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


def _entries(ask: Callable[[Any, Any], int], layout: struct.Struct) -> Iterator[tuple[Any, ...]]:
    """`ask` takes a buffer and a pointer to its capacity. That it is a real buffer at once saves
    the costly size probe."""
    capacity = 128
    for _ in range(5):
        # Room for the widest entry, in case the driver's is wider than `layout`.
        buffer, count = (c_char * (capacity * 32))(), c_uint(capacity)
        code = ask(buffer, byref(count))
        if code != INSUFFICIENT_SIZE:
            break
        capacity = min(2 * max(capacity, count.value), _MAX_ENTRIES)
    if code == NOT_FOUND:
        return iter(())
    check(code)
    return layout.iter_unpack(buffer[: min(count.value, capacity) * layout.size])  # type: ignore[arg-type]


def running_processes(handle: Handle, kind: str) -> list[tuple[int, int]]:
    """(pid, memory) for the Compute, Graphics or MPSCompute list.

    _v2 goes first because its layout never changed. _v3 grew to 32 bytes in early 535 drivers.
    """
    code = FUNCTION_NOT_FOUND
    for function, layout in _process_calls(kind):
        try:
            rows = _entries(lambda into, count: function(handle, count, into), layout)  # noqa: B023
        except nvml.NVMLError as error:
            if (code := error.value) not in UNSUPPORTED:
                raise
        else:
            return [row for row in rows if 0 < row[0] < NO_ID]
    raise nvml.NVMLError(code)


@cache
def _process_calls(kind: str) -> list[tuple[Any, struct.Struct]]:
    wide = _function("nvmlDeviceGetConfComputeMemSizeInfo") and not _function(
        "nvmlDeviceGetRunningProcessDetailList"
    )
    layouts = {"_v2": "IQ8x", "_v3": "IQ16x" if wide else "IQ8x", "": "IQ"}
    calls = ((_function(f"nvmlDeviceGet{kind}RunningProcesses{v}"), layouts[v]) for v in layouts)
    return [(function, struct.Struct(layout)) for function, layout in calls if function]


def process_samples(handle: Handle, since: float) -> list[tuple[int, int]]:
    """(pid, percent) for each believable sample after `since`, in seconds since 1970."""
    after, name = int(since * 1e6), "nvmlDeviceGetProcessUtilization"
    rows = _entries(
        lambda into, n: call(name, handle, into, n, c_ulonglong(after)), _PROCESS_SAMPLE
    )
    # A process that runs no kernel may still be encoding or decoding video.
    shares = [(pid, sm or max(video)) for pid, taken, sm, *video in rows if taken >= after]
    return [(pid, share) for pid, share in shares if pid and share <= 100]


def utilization_samples(handle: Handle, since: float) -> list[int]:
    """These are unsigned integers, whichever of the union's sizes the driver names."""
    after = int(since * 1e6)
    request = handle, nvml.NVML_GPU_UTILIZATION_SAMPLES, c_ulonglong(after), byref(c_uint())
    rows = _entries(lambda into, n: call("nvmlDeviceGetSamples", *request, n, into), _SAMPLE)
    return [percent for taken, percent in rows if taken > after and percent <= 100]


def field_values(handle: Handle, *fields: int, scope: int = 0, min_bytes: int = 0) -> list[Any]:
    """Raises the first entry's error, since each entry has a return code of its own."""
    request = b"".join([_FIELD.pack(field, scope, 0, 0, 0, 0, b"") for field in fields])
    buffer = ctypes.create_string_buffer(request, len(request))
    check(call("nvmlDeviceGetFieldValues", handle, len(fields), buffer))
    values = []
    for *_, kind, code, raw in _FIELD.iter_unpack(buffer.raw):
        check(code)
        values.append(_number(kind, raw, min_bytes))
    return values


def _number(kind: int, raw: bytes, min_bytes: int) -> Any:
    if kind >= len(_VALUE_FORMATS) or _VALUE_FORMATS[kind].size < min_bytes:
        raise nvml.NVMLError(NOT_SUPPORTED)
    return _VALUE_FORMATS[kind].unpack_from(raw)[0]
