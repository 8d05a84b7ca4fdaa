"""Readings that need an earlier sample: traffic, the sample buffer and GPM.

Each class has a `read` for a Probe. It may return the reason for a missing value, as `Absent`.
"""

import time
from ctypes import byref
from typing import Any

import pynvml as nvml

from accmon.model.snapshot import FIRST_WINDOW_SECONDS
from accmon.system.lanes import Lane
from accmon.vendors.nvidia import library
from accmon.vendors.nvidia.library import Handle

_NVLINK_FIELDS, _PCIE_FIELDS = (139, 138), (198, 197)
_GPM_SM_ACTIVITY, _GPM_TENSOR_ACTIVITY = 2, 5


class Absent(str):
    """A reason, in place of a value."""


PENDING = Absent("pending")


class Window:
    """The stretch of time that a tick covers: never under a second, the driver's slowest step."""

    def __init__(self) -> None:
        self._last: float | None = None

    def advance(self) -> float:
        """When it began, in seconds since 1970."""
        last, self._last = self._last, time.monotonic()
        return time.time() - (FIRST_WINDOW_SECONDS if last is None else max(self._last - last, 1))


class RecentUtilization:
    def __init__(self) -> None:
        self._window = Window()

    def read(self, handle: Handle) -> Any:
        samples = library.utilization_samples(handle, self._window.advance())
        if not samples:
            return Absent("no_samples")
        return round(sum(samples) / len(samples), 1), max(samples)


class CounterRates:
    """Bytes a second, in and out, from two counters."""

    def __init__(self, fields: tuple[int, int], scale: int, scope: int = 0) -> None:
        self._fields, self._scale, self._scope = fields, scale, scope
        self._last: tuple[float, list[int]] | None = None

    def read(self, handle: Handle) -> Any:
        last, self._last = self._last, None
        # A counter of 32 bits would go round several times within a tick.
        counts = library.field_values(handle, *self._fields, scope=self._scope, min_bytes=8)
        now = time.monotonic()
        self._last = now, counts
        if last is None:
            return PENDING
        # The counters wrap at a width that is not documented, so a fall tells nothing.
        return tuple(
            _three_digits((count - before) * self._scale / (now - last[0]))
            if count >= before
            else PENDING
            for count, before in zip(counts, last[1], strict=True)
        )


def _three_digits(rate: float) -> int:
    """Further digits would be the jitter of our own clock, and would swell a recording."""
    return int(float(f"{rate:.3g}"))


def nvlink_traffic() -> CounterRates:
    return CounterRates(_NVLINK_FIELDS, 1024, scope=library.NO_ID)


class PcieTraffic:
    """Counters where the driver has them. Otherwise a call that sleeps, in a lane of its own."""

    PERIOD, UNATTENDED_PERIOD = 5.0, 15.0

    def __init__(self, lane_name: str, unattended: bool) -> None:
        self._period = self.UNATTENDED_PERIOD if unattended else self.PERIOD
        self._counters: CounterRates | None = CounterRates(_PCIE_FIELDS, 1)
        self._handle: Handle = None
        self.lane = Lane(lane_name, self._measure)
        self._rates: Any = PENDING
        self._asked = False

    def read(self, handle: Handle) -> Any:
        if self._counters:
            try:
                rates = self._counters.read(handle)
                # One that is seen to wrap is narrower than its type, and cannot be trusted.
                if rates is PENDING or PENDING not in rates:
                    return rates
            except nvml.NVMLError as error:
                if error.value not in library.UNSUPPORTED:
                    raise
            self._counters = None
        self._handle = handle
        # Not on the first tick, so that a one-shot run does not wait for it on the way out.
        asked, self._asked = self._asked, True
        try:
            self._rates = self.lane.take() or self._rates
        except nvml.NVMLError:
            self._rates = PENDING
            raise
        if asked and time.monotonic() - self.lane.started_at >= self._period:
            self.lane.start()
        return Absent("timeout") if self.lane.seconds_out > self.PERIOD else self._rates

    def _measure(self) -> tuple[int, ...]:
        counters = nvml.NVML_PCIE_UTIL_RX_BYTES, nvml.NVML_PCIE_UTIL_TX_BYTES
        return tuple(nvml.nvmlDeviceGetPcieThroughput(self._handle, c) * 1024 for c in counters)


class Gpm:
    """SM and tensor activity between this tick's sample and the one before."""

    def __init__(self, gpu_instance: int | None = None) -> None:
        self._gpu_instance = gpu_instance
        self._samples: list[Any] = []
        self._sampled_at: float | None = None
        self._request: Any = None

    def read(self, handle: Handle) -> Any:
        if not self._samples:
            if not nvml.nvmlGpmQueryDeviceSupport(handle).isSupportedDevice:
                raise nvml.NVMLError(library.NOT_SUPPORTED)
            self._samples = [nvml.nvmlGpmSampleAlloc(), nvml.nvmlGpmSampleAlloc()]
            self._request = nvml.c_nvmlGpmMetricsGet_t()
        # The driver needs its two samples more than 100 ms apart.
        if self._sampled_at is not None and time.monotonic() - self._sampled_at <= 0.1:
            return PENDING
        had_sample, self._sampled_at = self._sampled_at is not None, None
        self._samples.reverse()
        if self._gpu_instance is None:
            nvml.nvmlGpmSampleGet(handle, self._samples[1])
        else:
            nvml.nvmlGpmMigSampleGet(handle, self._gpu_instance, self._samples[1])
        self._sampled_at = time.monotonic()
        return self._activity() if had_sample else PENDING

    def _activity(self) -> tuple[Any, ...]:
        request = self._request
        request.version, request.numMetrics = nvml.NVML_GPM_METRICS_GET_VERSION, 2
        request.sample1, request.sample2 = self._samples
        request.metrics[0].metricId = _GPM_SM_ACTIVITY
        request.metrics[1].metricId = _GPM_TENSOR_ACTIVITY
        library.check(library.call("nvmlGpmMetricsGet", byref(request)))
        return tuple(
            round(each.value, 1)
            if not each.nvmlReturn and 0 <= each.value <= 100
            else Absent(library.reason_for(each.nvmlReturn))
            for each in request.metrics[:2]
        )

    def close(self) -> None:
        while self._samples:
            library.optional(nvml.nvmlGpmSampleFree, self._samples.pop())
