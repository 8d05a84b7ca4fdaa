"""Readings that need an earlier one: traffic, and GPM's activity."""

import time
from functools import partial

import pynvml as nvml

from accmon.model.metrics import Missing
from accmon.model.settings import Settings
from accmon.system.tasks import HUNG_SECONDS, Failed, Task
from accmon.vendors.nvidia import codes
from accmon.vendors.nvidia.reader.library import DriverError, Handle, attempt, call
from accmon.vendors.nvidia.reader.probes import ONCE, SOMETIMES, TICK
from accmon.vendors.nvidia.reader.schedule import ALL_LINKS, Field, FieldValues, Probe

_NVLINK_FIELDS = (
    Field(nvml.NVML_FI_DEV_NVLINK_THROUGHPUT_DATA_RX, ALL_LINKS),
    Field(nvml.NVML_FI_DEV_NVLINK_THROUGHPUT_DATA_TX, ALL_LINKS),
)
_PCIE_FIELDS = (
    Field(nvml.NVML_FI_DEV_PCIE_COUNT_RX_BYTES),
    Field(nvml.NVML_FI_DEV_PCIE_COUNT_TX_BYTES),
)
_PENDING = Missing("pending")
# The driver needs its two GPM samples further apart than this.
_GPM_SPACING_SECONDS = 0.1

# Bytes a second, in and out.
Rates = tuple[int | Missing, ...]


def probes(pcie: "PcieTraffic", gpm: "Gpm", settings: Settings) -> list[Probe]:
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
        Probe(
            TICK if settings.gpm else ONCE,
            "sm_activity_percent tensor_activity_percent",
            lambda gpu, _: gpm.read(gpu) if settings.gpm else Missing("off"),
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
            _three_digits((count - before) * scale) if count >= before else _PENDING
            for count, before in zip(counts, last[1], strict=True)
        )


def _three_digits(rate: float) -> int:
    """Further digits would be the jitter of our own clock, and would swell a recording."""
    return int(float(f"{rate:.3g}"))


class PcieTraffic:
    """From counters where those can be trusted, and else from a call that sleeps, off the tick."""

    def __init__(self, handle: Handle, task_name: str) -> None:
        self._counters = _CounterRates(_PCIE_FIELDS, 1)
        self.sampler = Task(task_name, partial(_sample, handle.for_reading("pcie traffic")))
        self._sampled: Rates | Missing = _PENDING
        self._is_first = True
        self._needs_samples = False

    @property
    def wants_sample(self) -> bool:
        """Asks the owner to run `sampler`, which it does for all GPUs in turn."""
        is_due = time.monotonic() - self.sampler.started_at >= SOMETIMES
        return self._needs_samples and is_due and not self.sampler.in_flight

    def read(self, handle: Handle, fields: FieldValues) -> Rates | Missing:
        is_first, self._is_first = self._is_first, False
        # Some drivers keep 32 bits of a 64-bit field, and at full speed that wraps six times a
        # second. Only a count beyond 32 bits shows that this one does not.
        if any(fields.get(counter, 0) >> 32 for counter in _PCIE_FIELDS):
            self._needs_samples = False
            return self._counters.read(handle, fields)
        outcome = self.sampler.outcome
        if not self.sampler.in_flight:
            self._sampled = Missing(outcome.reason) if isinstance(outcome, Failed) else outcome
        # Not on the first tick, so that a one-shot run does not wait for it on the way out.
        self._needs_samples = not is_first
        return Missing("timeout") if self.sampler.stalled_seconds >= HUNG_SECONDS else self._sampled


def _sample(handle: Handle) -> Rates | Missing:
    ways = nvml.NVML_PCIE_UTIL_RX_BYTES, nvml.NVML_PCIE_UTIL_TX_BYTES
    try:
        return tuple(handle.ask(nvml.nvmlDeviceGetPcieThroughput, way) * 1024 for way in ways)
    except DriverError as error:
        return error.missing


class Gpm:
    """SM and tensor activity between this tick's sample and the one before."""

    def __init__(self, gpu_instance: int | None = None) -> None:
        self._gpu_instance = gpu_instance
        # The older sample, and the newer.
        self._samples: list[object] = []
        self._sampled_at: float | None = None

    def read(self, handle: Handle) -> tuple[float | Missing, ...]:
        if not self._samples:
            if not handle.ask(nvml.nvmlGpmQueryDeviceSupport).isSupportedDevice:
                raise DriverError(codes.NOT_SUPPORTED)
            self._samples = [call(handle.purpose, nvml.nvmlGpmSampleAlloc) for _ in range(2)]
        if self._sampled_at and time.monotonic() - self._sampled_at <= _GPM_SPACING_SECONDS:
            return _PENDING, _PENDING
        had_sample, self._sampled_at = self._sampled_at is not None, None
        self._samples.reverse()
        if self._gpu_instance is None:
            handle.ask(nvml.nvmlGpmSampleGet, self._samples[1])
        else:
            handle.ask(nvml.nvmlGpmMigSampleGet, self._gpu_instance, self._samples[1])
        self._sampled_at = time.monotonic()
        return self._activity(handle) if had_sample else (_PENDING, _PENDING)

    def _activity(self, handle: Handle) -> tuple[float | Missing, ...]:
        request = nvml.c_nvmlGpmMetricsGet_t()
        request.version, request.numMetrics = nvml.NVML_GPM_METRICS_GET_VERSION, 2
        request.sample1, request.sample2 = self._samples
        request.metrics[0].metricId = nvml.NVML_GPM_METRIC_SM_UTIL
        request.metrics[1].metricId = nvml.NVML_GPM_METRIC_ANY_TENSOR_UTIL
        call(handle.purpose, nvml.nvmlGpmMetricsGet, request)
        return tuple(_percent(each.nvmlReturn, each.value) for each in request.metrics[:2])

    def close(self) -> None:
        while self._samples:
            attempt(lambda: call("closing", nvml.nvmlGpmSampleFree, self._samples.pop()))


def _percent(code: int, value: float) -> float | Missing:
    if code:
        return DriverError(code).missing
    return round(value, 1) if 0 <= value <= 100 else Missing("invalid")
