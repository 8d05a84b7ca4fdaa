"""Runs one GPU's probes, each when it is due, and keeps their latest readings."""

import sys
import time
from collections.abc import Container, Iterable

from accmon import log
from accmon.model.metrics import Missing
from accmon.vendors.nvidia import codes
from accmon.vendors.nvidia.reader.fields import FieldValues
from accmon.vendors.nvidia.reader.library import DriverError, Handle
from accmon.vendors.nvidia.reader.probes import Probe
from accmon.vendors.nvidia.reader.retry import Retry

# So that a period of 5 s is every fifth tick and not every sixth.
_EARLY_SECONDS = 0.1


class _Entry:
    def __init__(self, probe: Probe, handle: Handle) -> None:
        self.probe = probe
        # msgspec finds a field by an interned name without comparing it to each of the others.
        self.keys = [sys.intern(key) for key in probe.keys.split()]
        self.handle = handle.for_reading(self.keys[0])
        # Of the next reading, or after a failure the next try.
        self.due_at = 0.0
        self.retry = Retry()


class Schedule:
    def __init__(self, handle: Handle, probes: Iterable[Probe]) -> None:
        # By key of Device, a value or Missing.
        self.readings: dict[str, object] = {}
        # By key, NVML's code for each reading that is failing now.
        self.error_codes: dict[str, int] = {}
        self._handle = handle.for_reading("its field values")
        self._entries = [_Entry(probe, handle) for probe in probes]
        self._fields = FieldValues()
        self._activity: object = None
        self._last_due: list[_Entry] = []

    def run_due(self) -> None:
        """Raises DriverError where the device as a whole is out."""
        is_first = not self.readings
        mig_before, activity_before = self.readings.get("mig_enabled"), self._activity
        now = time.monotonic()
        due = self._last_due = [each for each in self._entries if now >= each.due_at]
        self._run(due)
        load = self.readings["utilization_percent"]
        is_busy = load > 0 if isinstance(load, int) else load
        self._activity = is_busy, self.readings["throttle_reasons"]
        if is_first:
            return
        if self.readings["mig_enabled"] != mig_before:
            # What is supported changes with the MIG mode.
            self._fields = FieldValues()
            self._run([each for each in self._entries if each.retry.problem or each not in due])
        elif self._activity != activity_before:
            # Clocks and the PCIe link follow the load, and old readings would look like faults.
            followers = [each for each in self._entries if each.probe.follows_load]
            self._run([each for each in followers if each.retry.is_due and each not in due])

    def refresh(self, keys: Container[str]) -> None:
        """After `run_due`: read these too, unless that has just done so."""
        entries = (each for each in self._entries if each.keys[0] in keys and each.retry.is_due)
        self._run([each for each in entries if each not in self._last_due])

    def _run(self, entries: list[_Entry]) -> None:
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

    def _read(self, entry: _Entry, now: float) -> object:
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
            entry.due_at = now + entry.probe.period - _EARLY_SECONDS
            return result
        entry.retry.failed(problem)
        entry.due_at = entry.retry.retry_at
        return problem
