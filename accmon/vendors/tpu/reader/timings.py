"""Percentiles from libtpu's histograms of microseconds."""

from typing import Any

from accmon.model.device import Timing

# protobuf's messages have no type annotations.
Message = Any

_QUANTILES = (0.5, 0.9, 0.95, 0.999)
_MAX_BUCKETS = 1024
_LONGEST_MICROSECONDS = 1e15


def timing_of(name: str, distribution: Message) -> Timing | None:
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


def _bounds(options: Message) -> list[float]:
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
