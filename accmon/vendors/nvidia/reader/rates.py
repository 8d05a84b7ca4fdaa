"""Traffic over PCIe and NVLink, from counters or from samples."""

import time
from collections.abc import Mapping
from functools import partial

import pynvml as nvml

from accmon.model.metrics import Missing
from accmon.system.tasks import HUNG_SECONDS, Failed, Task
from accmon.vendors.nvidia.reader.library import DriverError, Handle
from accmon.vendors.nvidia.reader.probes import OFTEN, SOMETIMES, TICK
from accmon.vendors.nvidia.reader.schedule import (
    ALL_LINKS,
    EARLY_SECONDS,
    Field,
    FieldValues,
    Probe,
)

_NVLINK_FIELDS = (
    Field(nvml.NVML_FI_DEV_NVLINK_THROUGHPUT_DATA_RX, ALL_LINKS),
    Field(nvml.NVML_FI_DEV_NVLINK_THROUGHPUT_DATA_TX, ALL_LINKS),
)
_PCIE_FIELDS = (
    Field(nvml.NVML_FI_DEV_PCIE_COUNT_RX_BYTES),
    Field(nvml.NVML_FI_DEV_PCIE_COUNT_TX_BYTES),
)
_PENDING = Missing("pending")
# A GPU that is busy, with its memory at rest, may be copying or may hang. Only its traffic tells,
# so that is then sampled more often. On every tick would pass the limit on driver calls.
_BUSY_PERCENT, _RESTING_MEMORY_PERCENT = 20, 20

# Bytes a second, in and out.
Rates = tuple[int | Missing, ...]


def probes(pcie: "PcieTraffic") -> list[Probe]:
    """For one GPU, beside the PROBES that all share."""
    nvlink = _CounterRates(_NVLINK_FIELDS, 1024)
    return [
        Probe(TICK, "pcie_rx_bytes_per_second pcie_tx_bytes_per_second", pcie.read, _PCIE_FIELDS),
        Probe(
            TICK,
            "nvlink_rx_bytes_per_second nvlink_tx_bytes_per_second",
            nvlink.read,
            _NVLINK_FIELDS,
        ),
    ]


class _CounterRates:
    def __init__(self, counters: tuple[Field, Field], bytes_per_count: int) -> None:
        self._counters, self._bytes_per_count = counters, bytes_per_count
        self._last: tuple[float, list[int]] | None = None

    def read(self, _: Handle, fields: FieldValues) -> Rates:
        last, self._last = self._last, None
        counts = [fields[counter] for counter in self._counters]
        self._last = fields.fetched_at, counts
        if last is None:
            return _PENDING, _PENDING
        scale = self._bytes_per_count / (fields.fetched_at - last[0])
        # The counters wrap at a width that is not documented, so a fall tells nothing.
        return tuple(
            three_digits((count - before) * scale) if count >= before else _PENDING
            for count, before in zip(counts, last[1], strict=True)
        )


def three_digits(rate: float) -> int:
    """Further digits would be the jitter of our own clock, and would swell a recording."""
    return int(float(f"{rate:.3g}"))


class PcieTraffic:
    """From counters where those can be trusted, and else from a call that sleeps, off the tick."""

    def __init__(self, handle: Handle, task_name: str) -> None:
        self._counters = _CounterRates(_PCIE_FIELDS, 1)
        self.sampler = Task(task_name, partial(_sample, handle.for_reading("pcie traffic")))
        self._sampled: Rates | Missing = _PENDING
        self._needs_samples = False
        self._period = SOMETIMES

    def set_pace(self, readings: Mapping[str, object], has_other_source: bool) -> None:
        """After `read`, with all of that tick's readings."""
        utilization, traffic = readings["utilization_percent"], readings["memory_bandwidth_percent"]
        is_busy = isinstance(utilization, int) and utilization >= _BUSY_PERCENT
        is_suspect = is_busy and isinstance(traffic, int) and traffic < _RESTING_MEMORY_PERCENT
        self._period = OFTEN if is_suspect else SOMETIMES
        if has_other_source:
            self._needs_samples, self._sampled = False, _PENDING

    @property
    def wants_sample(self) -> bool:
        """Asks the owner to run `sampler`, which it does for all GPUs in turn."""
        is_due = time.monotonic() - self.sampler.started_at >= self._period - EARLY_SECONDS
        return self._needs_samples and is_due and not self.sampler.in_flight

    def read(self, handle: Handle, fields: FieldValues) -> Rates | Missing:
        # Some drivers keep 32 bits of a 64-bit field, and at full speed that wraps six times a
        # second. Only a count beyond 32 bits shows that this one does not.
        if any(fields.get(counter, 0) >> 32 for counter in _PCIE_FIELDS):
            self._needs_samples = False
            return self._counters.read(handle, fields)
        outcome = self.sampler.outcome
        if self._needs_samples and not self.sampler.in_flight:
            self._sampled = Missing(outcome.reason) if isinstance(outcome, Failed) else outcome
        self._needs_samples = True
        return Missing("timeout") if self.sampler.stalled_seconds >= HUNG_SECONDS else self._sampled


def _sample(handle: Handle) -> Rates | Missing:
    ways = nvml.NVML_PCIE_UTIL_RX_BYTES, nvml.NVML_PCIE_UTIL_TX_BYTES
    try:
        return tuple(handle.ask(nvml.nvmlDeviceGetPcieThroughput, way) * 1024 for way in ways)
    except DriverError as error:
        return error.missing
