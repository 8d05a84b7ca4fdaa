"""Talks to one libtpu metrics server, which lives inside the job's own process."""

import math
import os
import re
import time
from typing import Any, Literal, NamedTuple

from accmon.model.device import Timing
from accmon.system.tasks import Task

# gRPC's core would write to stderr, and would ask a name server about "localhost".
os.environ.setdefault("GRPC_VERBOSITY", "NONE")
os.environ.setdefault("GRPC_DNS_RESOLVER", "native")

import grpc
from tpu_info.proto import tpu_metric_service_pb2 as messages
from tpu_info.proto.tpu_metric_service_pb2_grpc import RuntimeMetricServiceStub

_DEADLINE_SECONDS = 1.0
# The runtime itself samples every 5 s.
_EXTRAS_SECONDS = 5.0

CORE_GAUGES = {
    "memory_total_bytes": "tpu.runtime.hbm.memory.total.bytes",
    "memory_used_bytes": "tpu.runtime.hbm.memory.usage.bytes",
    "utilization_percent": "tpu.runtime.tensorcore.dutycycle.percent",
}
EXTRA_GAUGES = {
    "memory_bandwidth_percent": "tpu.runtime.hbm.utilization.percent",
    "idle_seconds": "tpu.runtime.tensorcore.idle_duration.seconds",
    "hlo_queue_size": "hlo.queue.size.gauge",
}
_ERRORS = {"errors": "megascale.error.detected.gauge"}
_EXECUTIONS = "HLO execution"
_DISTRIBUTIONS = {_EXECUTIONS: "hlo.execution.timing.distribution.microseconds"} | {
    title: f"megascale.{name}.microsecond.cumulative.distribution"
    for title, name in {
        "DCN transfer": "dcn_transfer_latencies",
        "DCN inbound transfer": "dcn_inbound_transfer_latencies",
        "host to device": "host_to_device_transfer_latencies",
        "device to host": "device_to_host_transfer_latencies",
        "collective": "collective_end_to_end_latencies",
        "MXLA compute": "mxla_compute_latencies",
        "TCP round trip": "grpc_tcp_min_rtt",
    }.items()
}
_OPTIONS = (
    ("grpc.enable_http_proxy", 0),
    # Uncapped, the back-off takes many seconds to notice a new job.
    ("grpc.initial_reconnect_backoff_ms", 400),
    ("grpc.max_reconnect_backoff_ms", 400),
)
_LOCAL = re.compile(r"(localhost|127\.0\.0\.1|\[::1\]):(\d+)$")
# The labels that tell one metric's rows apart.
_VARIANT_LABELS = ("buffer-size", "buffer_size", "input_size", "core_type")
_QUANTILES = (0.5, 0.9, 0.95, 0.999)
_MAX_BUCKETS = 1024
_LONGEST_MICROSECONDS = 1e15

# protobuf's messages have no type annotations.
_Message = Any
_Rows = list[tuple[int, float]]


class Reply(NamedTuple):
    state: Literal["answering", "refused", "silent"]
    # By Device field: its rows of (id, value), or the reason why there are none.
    gauges: dict[str, _Rows | str]
    # With the device's ordinal, or None for one that covers the whole job.
    timings: list[tuple[int | None, Timing]]
    is_hung: bool = False


class Endpoint:
    def __init__(self, target: str) -> None:
        self.target = target
        self.port = local_port(target)
        self.answering_since: float | None = None
        self.task = Task(f"tpu/{target}", self._read)
        if self.port or target.startswith("unix:"):
            self._channel = grpc.secure_channel(target, grpc.local_channel_credentials(), _OPTIONS)
        else:
            self._channel = grpc.insecure_channel(target, _OPTIONS)
        self._get = RuntimeMetricServiceStub(self._channel).GetRuntimeMetric
        self._extras: dict[str, _Rows | str] = {}
        self._timings: list[tuple[int | None, Timing]] = []
        self._extras_at = 0.0
        self._is_hung = False
        self._executions: int | None = None

    def close(self) -> None:
        self._channel.close()

    def _read(self) -> Reply:
        deadline = time.monotonic() + _DEADLINE_SECONDS
        core = self._fetch(CORE_GAUGES, deadline)
        failures = [each for each in core.values() if each in ("refused", "timeout")]
        if len(failures) == len(core):
            self.answering_since, self._extras_at = None, 0.0
            return Reply("silent" if "timeout" in failures else "refused", {}, [])
        self.answering_since = self.answering_since or time.monotonic()
        if time.monotonic() >= self._extras_at:
            self._extras_at = time.monotonic() + _EXTRAS_SECONDS
            fetched = self._fetch(
                EXTRA_GAUGES | _ERRORS | _DISTRIBUTIONS, min(deadline, time.monotonic() + 0.4)
            )
            self._extras = {key: _rows(fetched[key]) for key in EXTRA_GAUGES}
            self._timings = [each for t in _DISTRIBUTIONS for each in _timings(t, fetched[t])]
            self._note_hang(fetched["errors"], fetched[_EXECUTIONS])
        gauges = {key: _rows(value) for key, value in core.items()}
        return Reply("answering", gauges | self._extras, self._timings, self._is_hung)

    def _note_hang(self, errors: list[_Message] | str, runs: list[_Message] | str) -> None:
        """The signal may outlast a hang, so programs that still finish overrule it."""
        count = None if isinstance(runs, str) else sum(each.distribution.count for each in runs)
        before, self._executions = self._executions, count
        goes_on = count is not None and before is not None and count > before
        self._is_hung = not (goes_on or isinstance(errors, str)) and any(
            _labels(each).get("error_type") == "HANG_DETECTED" and _plain(each.gauge)
            for each in errors
        )

    def _fetch(self, names: dict[str, str], deadline: float) -> dict[str, list[_Message] | str]:
        """Each metric's rows, or a reason. One that is absent loses only itself."""
        timeout = max(deadline - time.monotonic(), 0.2)
        calls = {
            key: self._get.future(messages.MetricRequest(metric_name=name), timeout=timeout)
            for key, name in names.items()
        }
        return {key: _outcome(call) for key, call in calls.items()}


def local_port(target: str) -> int | None:
    match = _LOCAL.match(target)
    return int(match[2]) if match else None


def _outcome(call: grpc.Future) -> list[_Message] | str:
    try:
        return list(call.result().metric.metrics)
    except grpc.RpcError as error:
        code = error.code()
        if code == grpc.StatusCode.UNAVAILABLE:
            # A stopped process still accepts connections, and then never shakes hands.
            return "timeout" if "timed out" in (error.details() or "").lower() else "refused"
        if code == grpc.StatusCode.DEADLINE_EXCEEDED:
            return "timeout"
        absent = grpc.StatusCode.NOT_FOUND, grpc.StatusCode.UNIMPLEMENTED
        return "unsupported" if code in absent else "error"


def _plain(value: _Message) -> object:
    kind = value.WhichOneof(value.DESCRIPTOR.oneofs[0].name)
    return getattr(value, kind) if kind else None


def _labels(metric: _Message) -> dict[str, object]:
    pairs = metric.attribute.value.kvlist_attr.attributes
    return {pair.key: _plain(pair.value) for pair in pairs}


def _row_id(metric: _Message) -> int | None:
    """Newer runtimes give an ordinal as a string."""
    value = _labels(metric).get("device_ordinal", _plain(metric.attribute.value))
    return int(str(value)) if re.fullmatch("[0-9]{1,9}", str(value)) else None


def _rows(metrics: list[_Message] | str) -> _Rows | str:
    if isinstance(metrics, str):
        return "error" if metrics == "refused" else metrics
    rows = ((_row_id(metric), _plain(metric.gauge)) for metric in metrics)
    return [
        (id, value)
        for id, value in rows
        if id is not None
        and isinstance(value, int | float)
        and not isinstance(value, bool)
        and math.isfinite(value)
        and 0 <= value < 1e18
    ]


# Percentiles from libtpu's histograms of microseconds


def _timings(title: str, metrics: list[_Message] | str) -> list[tuple[int | None, Timing]]:
    found = []
    for metric in [] if isinstance(metrics, str) else metrics[:256]:
        labels = _labels(metric)
        variant = next(filter(None, map(labels.get, _VARIANT_LABELS)), None)
        if timing := _timing_of(f"{title} {variant}" if variant else title, metric.distribution):
            found.append((_row_id(metric) if "device_ordinal" in labels else None, timing))
    return found


def _timing_of(name: str, distribution: _Message) -> Timing | None:
    """None for an empty distribution, which has no percentiles."""
    if distribution.count <= 0 or not 0 <= distribution.mean < _LONGEST_MICROSECONDS:
        return None
    counts = list(distribution.bucket_counts[:_MAX_BUCKETS])
    try:
        bounds = _bounds(distribution.bucket_options)
    except OverflowError:
        bounds = []
    percentiles = [_percentile(each, counts, bounds) for each in _QUANTILES]
    return Timing(name, distribution.count, _seconds(distribution.mean), *percentiles)


def _seconds(microseconds: float) -> float:
    return float(f"{microseconds / 1e6:.4g}")


def _bounds(options: _Message) -> list[float]:
    """The upper edge of every bucket but the last, which has none."""
    if options.HasField("exponential_buckets"):
        shape = options.exponential_buckets
        steps = range(min(shape.num_finite_buckets, _MAX_BUCKETS) + 1)
        return [shape.scale * shape.growth_factor**step for step in steps]
    if options.HasField("linear_buckets"):
        shape = options.linear_buckets
        steps = range(min(shape.num_finite_buckets, _MAX_BUCKETS) + 1)
        return [shape.offset + shape.width * step for step in steps]
    return list(options.explicit_buckets.bounds[:_MAX_BUCKETS])


def _percentile(quantile: float, counts: list[int], bounds: list[float]) -> float | None:
    """Interpolated within its bucket. None where it lies in the open-ended last one."""
    rank = quantile * sum(counts)
    for lower, upper, count in zip([0.0, *bounds], bounds, counts, strict=False):
        if count > 0 and rank <= count:
            value = lower + (upper - lower) * rank / count
            return _seconds(value) if 0 <= value < _LONGEST_MICROSECONDS else None
        rank -= count
    return None
