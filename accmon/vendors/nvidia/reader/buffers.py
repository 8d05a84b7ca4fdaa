"""The NVML calls that fill a buffer: process lists and samples.

pynvml asks for the size first, which doubles the cost, leaves no room for a list that grows in
between, and misreads some drivers' entries. So these go through ctypes.
"""

import ctypes
import struct
from collections.abc import Callable
from ctypes import Array, byref, c_char, c_uint, c_ulonglong
from functools import partial
from operator import attrgetter

import pynvml as nvml
from msgspec import Struct

from accmon.vendors.nvidia import codes
from accmon.vendors.nvidia.reader.library import (
    DriverError,
    Handle,
    first_supported,
    has_symbol,
    symbol,
)

_VALUE_NOT_AVAILABLE = 2**64 - 1
_NO_PID = 2**32 - 1
_FIRST_CAPACITY, _LARGEST_CAPACITY = 128, 1 << 16
# Room for the widest entry, in case a driver's is wider than expected.
_ENTRY_BYTES = 40
_stamp = attrgetter("stamp")


class Sample(Struct, frozen=True, gc=False):
    # Microseconds on the driver's clock, which need not be the host's.
    stamp: int
    percent: int
    # 0 in a sample of the whole device.
    pid: int = 0


# Makes the call with a buffer and its capacity, which the driver turns into a count.
_Fill = Callable[[Array[c_char], c_uint], object]


def _entries(fill: _Fill, layout: str) -> list[tuple[int, ...]]:
    capacity = _FIRST_CAPACITY
    for _ in range(5):
        buffer, count = (c_char * (capacity * _ENTRY_BYTES))(), c_uint(capacity)
        try:
            fill(buffer, count)
        except DriverError as error:
            if error.code != codes.INSUFFICIENT_SIZE:
                raise
            capacity = min(2 * max(capacity, count.value), _LARGEST_CAPACITY)
        else:
            size = min(count.value, capacity) * struct.calcsize(layout)
            return list(struct.iter_unpack(layout, memoryview(buffer)[:size]))
    raise DriverError(codes.INSUFFICIENT_SIZE)


def running_processes(handle: Handle, kind: str) -> list[tuple[int, int | None]]:
    """Each pid and its memory in bytes, from the Compute, Graphics or MPSCompute list."""
    try:
        # _v2 goes first because its layout never changed.
        rows = _listed(handle, kind, "_v2", "IQ8x")
    except DriverError as error:
        if not error.is_unsupported:
            raise
        rows = first_supported(
            partial(_listed, handle, kind, "_v3", "IQ16x" if _has_wide_entries() else "IQ8x"),
            partial(_listed, handle, kind, "", "IQ"),
        )
    return [
        (pid, None if size == _VALUE_NOT_AVAILABLE else size)
        for pid, size in rows
        if 0 < pid < _NO_PID
    ]


def _listed(handle: Handle, kind: str, suffix: str, layout: str) -> list[tuple[int, ...]]:
    function = symbol(f"nvmlDeviceGet{kind}RunningProcesses{suffix}")
    return _entries(lambda buffer, count: handle.ask(function, byref(count), buffer), layout)


def _has_wide_entries() -> bool:
    """Early 535 drivers have, and only their symbols tell."""
    return has_symbol("nvmlDeviceGetConfComputeMemSizeInfo") and not has_symbol(
        "nvmlDeviceGetRunningProcessDetailList"
    )


def _sampled(fill: _Fill, layout: str) -> list[tuple[int, ...]]:
    try:
        return _entries(fill, layout)
    except DriverError as error:
        if error.code == codes.NOT_FOUND:
            return []
        raise


def _believable(samples: list[Sample], since: int) -> list[Sample]:
    kept = [each for each in samples if each.stamp > since and each.percent <= 100]
    kept.sort(key=_stamp)
    return kept


def load_samples(handle: Handle, since: int) -> list[Sample]:
    """The device's, oldest first. `since` is a stamp that this GPU gave, or 0 for all it has."""
    function = symbol("nvmlDeviceGetSamples")
    request = nvml.NVML_GPU_UTILIZATION_SAMPLES, c_ulonglong(since), byref(c_uint())
    rows = _sampled(lambda buffer, n: handle.ask(function, *request, byref(n), buffer), "QI4x")
    return _believable([Sample(stamp, percent) for stamp, percent in rows], since)


def process_samples(handle: Handle, since: int) -> list[Sample]:
    """For each process that worked, its mean since then. One that did not has no row."""
    function, after = symbol("nvmlDeviceGetProcessUtilization"), c_ulonglong(since)
    rows = _sampled(lambda buffer, n: handle.ask(function, buffer, byref(n), after), "IQI4xII")
    # A process that runs no kernel may still be encoding or decoding.
    samples = [Sample(stamp, sm or max(video), pid) for pid, stamp, sm, *video in rows if pid]
    return _believable(samples, since)


def newer_process_samples(handle: Handle, since: int) -> list[Sample]:
    """The same from the call that driver 550 added, which is right where the older gives 0."""

    def fill(buffer: Array[c_char], count: c_uint) -> None:
        request = nvml.c_nvmlProcessesUtilizationInfo_v1_t(0)
        request.version, request.lastSeenTimeStamp = nvml.ProcessesUtilizationInfo_v1, since
        request.processSamplesCount = count.value
        request.procUtilArray = ctypes.cast(buffer, type(request.procUtilArray))
        try:
            handle.ask(symbol("nvmlDeviceGetProcessesUtilizationInfo"), byref(request))
        finally:
            count.value = request.processSamplesCount

    rows = _sampled(fill, "QII4xIIII4x")
    samples = [Sample(stamp, sm or max(video), pid) for stamp, pid, sm, *video in rows if pid]
    return _believable(samples, since)
