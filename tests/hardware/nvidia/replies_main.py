"""Prints NVML's raw replies about one GPU, until it is ended.

The first line describes the calls. Each other line is a poll, with the replies that have changed.
Clocks, temperature, fan, PCIe and the graphics and MPS lists are read once a second, and settings
once. One GPU is recorded, and none in MIG mode.

The kit's file of replies is JSON lines, a recording each, with these keys:

format, name, gpu   1; the check or --name; the UUID
jobs                What each did, and when by the monotonic clock; its `pids`; nvidia-smi's figures
                    for it; NVML's utilisation and power meanwhile
neighbour           Why the GPU was not the kit's alone, or null
in_container        Whether the kit was in a PID namespace
pids                For each pid or thread that the driver named, its process, or null if the kit
                    could see none
symbols             Which calls the driver has
layouts, versions   Their outputs, as formats of `struct`; the versions of their structs
polls               Each is [time, {call and its arguments: [return code, output, ...]}]. A call for
                    samples has a list of [since, return code, rows]
"""

import ctypes
import json
import os
import struct
import sys
import time
from collections import deque
from collections.abc import Iterator
from itertools import count
from typing import Any

import pynvml as nvml

from tests.hardware.commands import Record, status_number

_POLL_SECONDS = 0.2
_SLOW_POLLS = 5
_MOST_ROWS = 1024
_TEXT_BYTES = 96
_INITIAL_PID_NAMESPACE = "pid:[4026531836]"


def _device_calls(*groups: tuple[str, str]) -> dict[str, str]:
    return {
        f"nvmlDeviceGet{call}": layout for layout, calls in groups for call in calls.split(", ")
    }


# From a call and its arguments after the handle, to the `struct` format of each of its outputs.
_EVERY_POLL = _device_calls(
    ("II", "UtilizationRates"),
    ("QQQ", "MemoryInfo"),
    ("IQQQQ", "MemoryInfo_v2"),
    ("I", "PowerUsage"),
    ("Q", "TotalEnergyConsumption"),
    ("I I", "EncoderUtilization, DecoderUtilization, JpgUtilization, OfaUtilization"),
)
_EVERY_SECOND = _device_calls(
    ("I", "Temperature 0, FanSpeed, PerformanceState, ClockInfo 0, ClockInfo 1, ClockInfo 2"),
    ("I", "CurrPcieLinkGeneration, CurrPcieLinkWidth, PcieThroughput 0, PcieThroughput 1"),
    ("IIi", "TemperatureV"),
    ("Q", "CurrentClocksEventReasons, CurrentClocksThrottleReasons"),
)
_ONCE = _device_calls(
    (f"{_TEXT_BYTES}s", "Name, UUID"),
    ("16s5I32s", "PciInfo_v3"),
    ("I", "MinorNumber, NumaNodeId, ComputeMode, PersistenceMode, DisplayActive"),
    ("I", "EnforcedPowerLimit, PowerManagementLimit, RetiredPagesPendingStatus"),
    ("I", "MaxClockInfo 1, MaxClockInfo 2, MaxPcieLinkGeneration, MaxPcieLinkWidth"),
    ("I I", "MigMode, EccMode, CudaComputeCapability"),
    ("I I I I", "RemappedRows"),
    ("Q", "TotalEccErrors 0 0, TotalEccErrors 1 0"),
    ("16BIIB", "GpuFabricInfo"),
) | {
    "nvmlSystemGetDriverVersion": f"{_TEXT_BYTES}s",
    "nvmlSystemGetCudaDriverVersion": "i",
    "nvmlGpmQueryDeviceSupport": "II",
}
# What the first word of these calls' structs must hold.
_VERSIONS = {
    "nvmlDeviceGetMemoryInfo_v2": nvml.nvmlMemory_v2,
    "nvmlDeviceGetTemperatureV": nvml.nvmlTemperature_v1,
    "nvmlGpmQueryDeviceSupport": nvml.NVML_GPM_SUPPORT_VERSION,
}
# A driver with only the first of these has 32-byte entries in its _v3 process lists.
_MARKERS = "nvmlDeviceGetConfComputeMemSizeInfo", "nvmlDeviceGetRunningProcessDetailList"
_SAMPLES = "nvmlDeviceGetSamples"
_SHARES, _NEWER_SHARES = "nvmlDeviceGetProcessUtilization", "nvmlDeviceGetProcessesUtilizationInfo"
# The driver averages a process's load since the stamp that it is given, so each poll asks with
# 0, and with stamps of this long ago.
_WINDOW_SECONDS = 0.4, 0.9, 1.4, 2.4, 5
# Memory temperature, energy, power, throttled time, PCIe and NVLink bytes, and recovery.
_FIELDS = [(id, 0) for id in (82, 83, 185, 186, 74, 75, 197, 198, 230)]
_FIELDS += [(id, 0xFFFFFFFF) for id in (138, 139)]
_FIELD = struct.Struct("IIqqIIQ")
# Graphics, SM, occupancy, each arithmetic unit, DRAM, and PCIe.
_GPM_METRICS = 1, 2, 3, 4, 5, 6, 7, 9, 10, 11, 12, 13, 20, 21


def _exports(name: str) -> bool:
    return hasattr(nvml.nvmlLib, name)


def _call(name: str, *arguments: object) -> int:
    return int(getattr(nvml.nvmlLib, name)(*arguments))


def _row_layouts() -> dict[str, str]:
    """For each call that fills an array, the format of an entry."""
    is_wide = _exports(_MARKERS[0]) and not _exports(_MARKERS[1])
    entries = {"": "IQ", "_v2": "IQII", "_v3": "IQIIQ" if is_wide else "IQII"}
    return {_SAMPLES: "QQ", _SHARES: "IQ4I", _NEWER_SHARES: "Q7I4x"} | {
        f"nvmlDeviceGet{kind}RunningProcesses{suffix}": layout
        for kind in ("Compute", "Graphics", "MPSCompute")
        for suffix, layout in entries.items()
    }


class Recorder:
    def __init__(self, handle: Any) -> None:
        self._handle = handle
        self._rows = {name: layout for name, layout in _row_layouts().items() if _exports(name)}
        # The newest stamp of any process, at each of the last polls.
        self._stamps = deque([0], round(max(_WINDOW_SECONDS) / _POLL_SECONDS))
        self._gpm_samples = self._allocate_gpm_samples()
        self._has_gpm_sample = False
        self.pids: set[int] = set()

    def _allocate_gpm_samples(self) -> list[Any]:
        try:
            is_supported = nvml.nvmlGpmQueryDeviceSupport(self._handle).isSupportedDevice
            return [nvml.nvmlGpmSampleAlloc() for _ in range(2)] if is_supported else []
        except nvml.NVMLError as error:
            print(f"no GPM: NVML error {error.value}", file=sys.stderr)
            return []

    def description(self) -> Record:
        calls = _EVERY_POLL | _EVERY_SECOND | _ONCE
        layouts = {call.split()[0]: layout for call, layout in calls.items()} | self._rows
        gpm = [
            f"nvmlGpm{name}" for name in ("SampleAlloc", "SampleFree", "SampleGet", "MetricsGet")
        ]
        names = *layouts, *_MARKERS, *gpm, "nvmlDeviceGetFieldValues"
        return {
            "symbols": list(filter(_exports, names)),
            "layouts": layouts,
            "versions": _VERSIONS,
            "in_container": os.readlink("/proc/self/ns/pid") != _INITIAL_PID_NAMESPACE,
        }

    def poll(self, number: int) -> Record:
        is_slow = number % _SLOW_POLLS == 0
        calls = ({} if number else _ONCE) | (_EVERY_SECOND if is_slow else {}) | _EVERY_POLL
        replies = {
            call: self._plain(call, layout)
            for call, layout in calls.items()
            if _exports(call.split()[0])
        }
        for name in self._rows:
            # The graphics list takes milliseconds.
            if "RunningProcesses" in name and (is_slow or "GetCompute" in name):
                replies[name] = self._processes(name)
        return replies | self._sampled() | dict(self._fields()) | dict(self._gpm())

    def _plain(self, call: str, layout: str) -> list[Any]:
        """The return code, and the values of each output."""
        name, *numbers = call.split()
        handle = [] if name.startswith("nvmlSystem") else [self._handle]
        first_word = struct.pack("I", _VERSIONS.get(name, 0))
        outputs = [ctypes.create_string_buffer(first_word, 256) for _ in layout.split()]
        # Only the calls for text look at the last argument.
        if code := _call(name, *handle, *map(int, numbers), *outputs, _TEXT_BYTES):
            return [code]
        return [0] + [
            [
                each.partition(b"\0")[0].decode("latin-1") if isinstance(each, bytes) else each
                for each in values
            ]
            for values in map(struct.unpack_from, layout.split(), outputs)
        ]

    def _array(self, name: str, since: int = 0) -> tuple[int, list[tuple[int, ...]]]:
        size = struct.calcsize(self._rows[name])
        buffer, length = (
            ctypes.create_string_buffer(2 * _MOST_ROWS * size),
            ctypes.c_uint(_MOST_ROWS),
        )
        after, found = ctypes.c_ulonglong(since), ctypes.byref(length)
        if name == _SAMPLES:
            request = nvml.NVML_GPU_UTILIZATION_SAMPLES, after, ctypes.byref(ctypes.c_uint())
            code = _call(name, self._handle, *request, found, buffer)
        elif name == _SHARES:
            code = _call(name, self._handle, buffer, found, after)
        elif name == _NEWER_SHARES:
            words = nvml.ProcessesUtilizationInfo_v1, _MOST_ROWS, since, ctypes.addressof(buffer)
            info = ctypes.create_string_buffer(struct.pack("IIQP", *words))
            code, length = _call(name, self._handle, info), ctypes.c_uint.from_buffer(info, 4)
        else:
            code = _call(name, self._handle, found, buffer)
        filled = buffer.raw[: 0 if code else length.value * size]
        return code, list(struct.iter_unpack(self._rows[name], filled))

    def _processes(self, name: str) -> list[Any]:
        code, rows = self._array(name)
        self.pids.update(row[0] for row in rows)
        return [code, rows]

    def _sampled(self) -> Record:
        """For each stamp that was asked with: that stamp, the return code and the rows."""
        code, rows = self._array(_SAMPLES)
        replies: Record = {_SAMPLES: [[0, code, rows]]}
        asked, newest = self._stamps_to_ask([stamp for stamp, _ in rows]), self._stamps[-1]
        for name, pid, stamp in ((_SHARES, 0, 1), (_NEWER_SHARES, 1, 0)):
            if name in self._rows:
                replies[name] = [[since, *self._array(name, since)] for since in asked]
                rows = [row for *_, each in replies[name] for row in each]
                self.pids.update(row[pid] for row in rows)
                # A stamp of 2**63 or more is rubbish, and every later request would name it.
                newest = max([newest, *(r[stamp] for r in rows if r[stamp] < 2**63)])
        self._stamps.append(newest)
        return replies

    def _stamps_to_ask(self, of_device: list[int]) -> list[int]:
        """By the device's clock and by the processes' own, which may be another."""
        asked = {0}
        for seconds in _WINDOW_SECONDS:
            start = max(of_device, default=0) - seconds * 1e6
            asked.add(max((each for each in of_device if each <= start), default=0))
            asked.add(self._stamps[max(len(self._stamps) - round(seconds / _POLL_SECONDS), 0)])
        return sorted(asked)

    def _fields(self) -> Iterator[tuple[str, list[Any]]]:
        request = b"".join(_FIELD.pack(*field, 0, 0, 0, 0, 0) for field in _FIELDS)
        entries = ctypes.create_string_buffer(request, len(request))
        code = _call("nvmlDeviceGetFieldValues", self._handle, len(_FIELDS), entries)
        for (id, scope), entry in zip(_FIELDS, _FIELD.iter_unpack(entries), strict=True):
            yield f"nvmlDeviceGetFieldValues {id} {scope}", [code, entry]

    def _gpm(self) -> Iterator[tuple[str, list[Any]]]:
        """Each metric's return code and value, between the last poll's sample and this one's."""
        if not self._gpm_samples:
            return
        self._gpm_samples.reverse()
        code = _call("nvmlGpmSampleGet", self._handle, self._gpm_samples[1])
        yield "nvmlGpmSampleGet", [code]
        had_sample, self._has_gpm_sample = self._has_gpm_sample, not code
        if code or not had_sample:
            return
        request = nvml.c_nvmlGpmMetricsGet_t()
        request.version, request.numMetrics = nvml.NVML_GPM_METRICS_GET_VERSION, len(_GPM_METRICS)
        request.sample1, request.sample2 = self._gpm_samples
        for metric, id in zip(request.metrics, _GPM_METRICS, strict=False):
            metric.metricId = id
        code = _call("nvmlGpmMetricsGet", ctypes.byref(request))
        for metric, id in zip(request.metrics, _GPM_METRICS, strict=False):
            yield f"nvmlGpmMetricsGet {id}", [code, [metric.nvmlReturn, metric.value]]


def _lineage(pid: int) -> list[int]:
    """The process that has this pid or thread id, and its ancestors. Empty if there is none."""
    found, each = [], status_number(pid, "Tgid")
    while each:
        found.append(each)
        each = status_number(each, "PPid")
    return found


def main() -> None:
    nvml.nvmlInit()
    recorder = Recorder(nvml.nvmlDeviceGetHandleByUUID(sys.argv[1]))
    print(json.dumps(recorder.description()), flush=True)
    last: Record = {}
    known_pids = {0}
    for number in count():
        began, replies = time.monotonic(), recorder.poll(number)
        changed = {call: reply for call, reply in replies.items() if reply != last.get(call)}
        lineages = {pid: _lineage(pid) for pid in recorder.pids - known_pids}
        last |= changed
        known_pids |= recorder.pids
        now = time.monotonic()
        print(json.dumps({"time": now, "replies": changed, "lineages": lineages}), flush=True)
        # GPM's samples must be over 0.1 s apart, even after a slow poll.
        time.sleep(max(began + _POLL_SECONDS - now, 0.11))


if __name__ == "__main__":
    main()
