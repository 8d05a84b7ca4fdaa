"""GPM: how much of a GPU, or of a MIG instance, was at work between two samples.

One task makes every GPM call. NVML can crash when several threads take first samples at once.
And a crash or a hang in a task of its own costs no other reading.
"""

import time
from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import partial

import pynvml as nvml

from accmon.model.metrics import UNSUPPORTED, Missing
from accmon.model.settings import Settings
from accmon.system import tasks
from accmon.system.tasks import Failed, Task
from accmon.vendors.nvidia.reader.library import DriverError, Handle, call
from accmon.vendors.nvidia.reader.rates import three_digits
from accmon.vendors.nvidia.reader.schedule import RetriedCall

_ACTIVITY = {
    "sm_activity_percent": nvml.NVML_GPM_METRIC_SM_UTIL,
    "sm_occupancy_percent": nvml.NVML_GPM_METRIC_SM_OCCUPANCY,
    "tensor_activity_percent": nvml.NVML_GPM_METRIC_ANY_TENSOR_UTIL,
    "dram_activity_percent": nvml.NVML_GPM_METRIC_DRAM_BW_UTIL,
    "fp32_activity_percent": nvml.NVML_GPM_METRIC_FP32_UTIL,
    "fp64_activity_percent": nvml.NVML_GPM_METRIC_FP64_UTIL,
}
# In MiB a second.
_TRAFFIC = {
    "pcie_rx_bytes_per_second": nvml.NVML_GPM_METRIC_PCIE_RX_PER_SEC,
    "pcie_tx_bytes_per_second": nvml.NVML_GPM_METRIC_PCIE_TX_PER_SEC,
}
_OF_GPU = _ACTIVITY | _TRAFFIC
# The share of the time in which any kernel ran. NVML has no other such figure for an instance.
_OF_INSTANCE = _ACTIVITY | {"utilization_percent": nvml.NVML_GPM_METRIC_GRAPHICS_UTIL}

# The driver refreshes its counters this often. Two samples that are closer read as no work.
_REFRESH_SECONDS = 0.1
_FIRST_SNAPSHOT_SECONDS = 0.25
_PENDING = Missing("pending")

# By key of Device or Instance, a value or Missing.
Activity = Mapping[str, object]


class GpuActivity:
    """One open GPU's. Its methods that call the driver run in GpmReader's task."""

    def __init__(self, handle: Handle) -> None:
        self._handle = handle.for_reading("its activity")
        # None until the driver has said.
        self.is_supported: bool | None = None
        self._support = RetriedCall()
        self.gpu_instances: set[int | None] = set()
        # By GPU instance, and under None the whole GPU's.
        self._pairs: dict[int | None, _SamplePair] = {}

    def sample(self) -> None:
        if self.is_supported is None:
            answer = self._support.run(self._ask_for_support)
            if answer is True or answer in (False, UNSUPPORTED):
                self.is_supported = answer is True
        wanted = {None, *self.gpu_instances} if self.is_supported else set()
        for gone in self._pairs.keys() - wanted:
            self._pairs.pop(gone).close()
        for each in wanted:
            if each not in self._pairs:
                self._pairs[each] = _SamplePair(self._handle, each)
            self._pairs[each].sample()

    def _ask_for_support(self) -> bool:
        return bool(self._handle.ask(nvml.nvmlGpmQueryDeviceSupport).isSupportedDevice)

    def latest(self, gpu_instance: int | None) -> Activity | Missing:
        if pair := self._pairs.get(gpu_instance):
            return pair.latest
        return UNSUPPORTED if self.is_supported is False else self._support.problem or _PENDING

    def close(self) -> None:
        while self._pairs:
            self._pairs.popitem()[1].close()


class GpmReader:
    def __init__(self, settings: Settings) -> None:
        self.task = Task("nvidia/gpm", self._sample)
        self._is_on = settings.uses_gpm
        self._delays_first_snapshot = settings.gpm is True
        self._gpus: list[GpuActivity] = []
        self._sampled: list[GpuActivity] = []
        self._problem: Missing | None = None if self._is_on else Missing("off")

    def update(self, gpus: Iterable[GpuActivity]) -> None:
        """Once a tick, with the GPUs that have answered on it."""
        if not self._is_on or self.task.in_flight:
            return
        self._gpus = [each for each in gpus if each.is_supported is not False]
        if self._gpus or self._sampled:
            tasks.run_all([self.task])
            outcome = self.task.outcome
            self._problem = Missing(outcome.reason) if isinstance(outcome, Failed) else None

    def _sample(self) -> None:
        # An earlier sample of a GPU that has been out, or asleep, would span that time.
        for gpu in self._sampled:
            if gpu not in self._gpus:
                gpu.close()
        self._sampled = self._gpus
        samples_twice, self._delays_first_snapshot = self._delays_first_snapshot, False
        self._sample_each()
        if samples_twice and any(gpu.is_supported for gpu in self._gpus):
            time.sleep(_FIRST_SNAPSHOT_SECONDS)
            self._sample_each()

    def _sample_each(self) -> None:
        for gpu in self._gpus:
            try:
                gpu.sample()
            except DriverError:
                # The whole GPU is out, which its own next reading will find and report.
                gpu.close()

    def of_gpu(self, gpu: GpuActivity) -> Activity:
        """It has PCIe traffic only where GPM gives that, since there are other ways to it."""
        found = self._latest(gpu, None)
        if isinstance(found, Missing):
            return dict.fromkeys(_ACTIVITY, found)
        return {k: v for k, v in found.items() if k in _ACTIVITY or not isinstance(v, Missing)}

    def of_instance(self, gpu: GpuActivity, gpu_instance: int | None) -> Activity:
        found = UNSUPPORTED if gpu_instance is None else self._latest(gpu, gpu_instance)
        return dict.fromkeys(_OF_INSTANCE, found) if isinstance(found, Missing) else found

    def _latest(self, gpu: GpuActivity, gpu_instance: int | None) -> Activity | Missing:
        if gpu.is_supported is False:
            return UNSUPPORTED
        return self._problem or gpu.latest(gpu_instance)

    def close(self) -> None:
        while self._sampled:
            self._sampled.pop().close()


class _SamplePair:
    def __init__(self, handle: Handle, gpu_instance: int | None) -> None:
        self.latest: Activity | Missing = _PENDING
        self._handle, self._gpu_instance = handle, gpu_instance
        self._retry = RetriedCall()
        # The older sample, and the newer.
        self._samples: list[object] = []
        self._sampled_at: float | None = None
        metrics = _OF_GPU if gpu_instance is None else _OF_INSTANCE
        self._request = nvml.c_nvmlGpmMetricsGet_t(nvml.NVML_GPM_METRICS_GET_VERSION, len(metrics))
        self._results = dict(zip(metrics, self._request.metrics[: len(metrics)], strict=True))
        for key, result in self._results.items():
            result.metricId = metrics[key]

    def sample(self) -> None:
        if self._sampled_at is None or time.monotonic() - self._sampled_at > _REFRESH_SECONDS:
            self.latest = self._retry.run(self._read)

    def _read(self) -> Activity | Missing:
        ask = partial(call, self._handle.purpose)
        while len(self._samples) < 2:
            self._samples.append(ask(nvml.nvmlGpmSampleAlloc))
        had_sample, self._sampled_at = self._sampled_at is not None, None
        self._samples.reverse()
        if self._gpu_instance is None:
            self._handle.ask(nvml.nvmlGpmSampleGet, self._samples[1])
        else:
            self._handle.ask(nvml.nvmlGpmMigSampleGet, self._gpu_instance, self._samples[1])
        self._sampled_at = time.monotonic()
        if not had_sample:
            return dict.fromkeys(self._results, _PENDING)
        self._request.sample1, self._request.sample2 = self._samples
        ask(nvml.nvmlGpmMetricsGet, self._request)
        return {
            key: _reading(key, each.nvmlReturn, each.value) for key, each in self._results.items()
        }

    def close(self) -> None:
        while self._samples:
            with suppress(DriverError):
                call("closing", nvml.nvmlGpmSampleFree, self._samples.pop())


def _reading(key: str, code: int, value: float) -> float | Missing:
    if code:
        return DriverError(code).missing
    if key in _TRAFFIC:
        return three_digits(value * (1 << 20)) if 0 <= value < 1 << 30 else Missing("invalid")
    if not 0 <= value < 100.5:
        return Missing("invalid")
    # A tenth tells one busy multiprocessor from none. Further up it would only swell a recording.
    return round(value, 1) if 0 < value < 10 else round(value)
