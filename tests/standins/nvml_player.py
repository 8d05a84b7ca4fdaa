"""Answers NVML's calls from a recording of `make hardware`. nvml_player.c runs it in the caller.

$PLAYED_NVML is a folder with recording.json, and state.json: the live pid for each recorded one,
and how far the host's clock is `ahead` of the recording's. A process's first call leaves a
file reader-PID there, and waits until there is a state.

What a caller gets:

- For a reading, a field value or a process list: the last reply before that moment, with its code.
- For the device's samples since a stamp: the whole buffer as it then was, less the older rows.
  Stamps stay as the driver gave them.
- For the processes' utilisation since a stamp: the driver averages this, so each poll asked about
  the last 0.4, 0.9, 1.4, 2.4 and 5 s, and about all that it had. The caller gets the shortest of
  those that covers its question, less the older rows.
- For GPM's metrics: the mean of the polls between its two samples.
- For anything else, such as topology or Xids: no such function, or "not supported". A test compares
  accmon's readings from the stand-in driver with those from its replies, and so fails when the
  recorder lacks a new call.

The time that calls take is not played, nor a job's CPU use or stacks.
"""

import ctypes
import json
import os
import struct
import time
from bisect import bisect_right
from collections import defaultdict
from pathlib import Path
from statistics import fmean

NOT_SUPPORTED, NOT_FOUND, INSUFFICIENT_SIZE, VERSION_MISMATCH = 3, 6, 7, 25
# They need no recording: the machine has the one GPU.
OWN_FUNCTIONS = (
    *("nvmlInitWithFlags", "nvmlInit_v2", "nvmlShutdown", "nvmlDeviceGetCount_v2"),
    *(f"nvmlDeviceGetHandleBy{key}" for key in ("Index_v2", "UUID", "PciBusId_v2")),
)
_HANDLE = 0x1000
_UINT = 0xFFFFFFFF
_FIELD, _METRIC_BYTES = "IIqqIIQ", 40


def _read(layout, address):
    return struct.unpack(layout, ctypes.string_at(address, struct.calcsize(layout)))


def _write(layout, address, *values):
    data = struct.pack(layout, *(v.encode("latin-1") if isinstance(v, str) else v for v in values))
    ctypes.memmove(address, data, len(data))


class Player:
    def __init__(self):
        self._folder = Path(os.environ["PLAYED_NVML"])
        self._recording = json.loads((self._folder / "recording.json").read_text())
        self._times, self._replies = defaultdict(list), defaultdict(list)
        for moment, replies in self._recording["polls"]:
            for call, reply in replies.items():
                self._times[call].append(moment)
                self._replies[call].append(reply)
        self._input_counts = {call.split()[0]: call.count(" ") for call in self._replies}
        self._gpm_moments = []
        (self._folder / f"reader-{os.getpid()}").touch()
        while not (self._folder / "state.json").exists():
            time.sleep(0.005)
        self._state = json.loads((self._folder / "state.json").read_text())

    def _now(self):
        return time.monotonic() - self._state["ahead"]

    def _reply(self, *call, moment=None):
        """The latest that had been given by then. A call that was never made is unsupported."""
        call = " ".join(map(str, call))
        if call not in self._replies:
            return [NOT_SUPPORTED]
        position = bisect_right(self._times[call], moment or self._now())
        return self._replies[call][max(position - 1, 0)]

    def answer(self, name, *arguments):
        if "RunningProcesses" in name:
            return self._fill(name, *self._reply(name), *arguments[1:3], pid_column=0)
        if name.startswith("nvmlDeviceGetHandleBy"):
            _write("P", arguments[1], _HANDLE)
        elif name == "nvmlDeviceGetCount_v2":
            _write("I", arguments[0], 1)
        elif special := getattr(self, name, None):
            return special(name, *arguments)
        elif name not in (*OWN_FUNCTIONS, "nvmlGpmSampleFree"):
            return self._plain(name, arguments if name.startswith("nvmlSystem") else arguments[1:])
        return 0

    def _plain(self, name, arguments):
        count = self._input_counts.get(name, 0)
        code, *outputs = self._reply(name, *(each & _UINT for each in arguments[:count]))
        if code:
            return code
        version = self._recording["versions"].get(name)
        if version and _read("I", arguments[0]) != (version,):
            return VERSION_MISMATCH
        layouts = self._recording["layouts"][name].split()
        for layout, address, values in zip(layouts, arguments[count:], outputs, strict=False):
            # The caller's buffer for text may be shorter than the recorder's.
            is_text = layout[:-1].isdigit() and layout.endswith("s")
            _write(f"{len(values[0]) + 1}s" if is_text else layout, address, *values)
        return 0

    def _fill(self, name, code, rows, length, array, pid_column=None):
        if code:
            return code
        (capacity,) = _read("I", length) if array else (0,)
        _write("I", length, len(rows))
        if len(rows) > capacity:
            return INSUFFICIENT_SIZE
        layout = self._recording["layouts"][name]
        for n, row in enumerate(map(list, rows)):
            if pid_column is not None:
                row[pid_column] = self._state["pids"].get(str(row[pid_column]), row[pid_column])
            _write(layout, array + n * struct.calcsize(layout), *row)
        return 0

    def _since(self, name, since, stamp_column):
        """The reply to the nearest earlier stamp that the recorder asked with, less older rows."""
        asked, code, rows = [each for each in self._reply(name) if each[0] <= since][-1]
        if asked == since or not rows:
            return code, rows
        rows = [row for row in rows if row[stamp_column] > since]
        return (code if rows else NOT_FOUND), rows

    def nvmlDeviceGetSamples(self, name, _, kind, since, value_type, length, array):
        if kind & _UINT != 1:
            return NOT_SUPPORTED
        _write("I", value_type, 1)
        code = self._fill(name, *self._since(name, since, 0), length, array)
        return 0 if code == INSUFFICIENT_SIZE and not array else code

    def nvmlDeviceGetProcessUtilization(self, name, _, array, length, since, *__):
        return self._fill(name, *self._since(name, since, 1), length, array, pid_column=0)

    def nvmlDeviceGetProcessesUtilizationInfo(self, name, _, request, *__):
        since, array = _read("8xQP", request)
        return self._fill(name, *self._since(name, since, 0), request + 4, array, pid_column=1)

    def nvmlDeviceGetFieldValues(self, name, _, count, entries, *__):
        for n in range(count & _UINT):
            address = entries + n * struct.calcsize(_FIELD)
            field = _read("II", address)
            code, *entry = self._reply(name, *field)
            if code and entry:
                return code
            _write(_FIELD, address, *(entry[0] if entry else (*field, 0, 0, 0, code, 0)))
        return 0

    def nvmlGpmSampleAlloc(self, _, sample, *__):
        self._gpm_moments.append(0)
        _write("P", sample, len(self._gpm_moments))
        return 0

    def nvmlGpmSampleGet(self, name, _, sample, *__):
        self._gpm_moments[sample - 1] = self._now()
        return self._reply(name)[0]

    def nvmlGpmMetricsGet(self, name, request, *_):
        """The mean of the polls between the two samples. No other figure is worked out."""
        count, *samples = _read("4xIPP", request)
        first, last = (self._gpm_moments[each - 1] for each in samples)
        moments = [each for each, _ in self._recording["polls"] if first < each <= last] or [last]
        for address in range(request + 24, request + 24 + count * _METRIC_BYTES, _METRIC_BYTES):
            (id,) = _read("I", address)
            replies = [self._reply(name, id, moment=each) for each in moments]
            if replies == [[NOT_SUPPORTED]] * len(moments):
                _write("IId", address, id, NOT_SUPPORTED, 0)
            elif code := max(code for code, _ in replies):
                return code
            else:
                codes, values = zip(*(metric for _, metric in replies), strict=True)
                _write("IId", address, id, max(codes), fmean(values))
        return 0
