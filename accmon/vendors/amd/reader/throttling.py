"""What holds an AMD GPU's clocks down, from its gpu_metrics."""

from accmon.model.metrics import UNSUPPORTED, Missing
from accmon.vendors.amd.reader.metrics import Metrics, Values
from accmon.vendors.drm.files import PENDING

_POWER, _CURRENT, _HEAT = "power limit", "current limit", "thermal limit"
_PROCHOT = "hardware thermal slowdown"


def _bits(first: int, last: int) -> int:
    return (1 << last + 1) - (1 << first)


_REASONS_BY_BITS = {
    _bits(0, 7): _POWER,
    _bits(16, 23): _CURRENT,
    _bits(32, 45): _HEAT,
    _bits(46, 47): _PROCHOT,
    _bits(56, 57): "reliability limit",
}
_HOTSPOT_BIT = 1 << 36
_MI300_COUNTS = (_PROCHOT, _POWER, _HEAT, _HEAT, _HEAT)
_APU_COUNTS = (_PROCHOT, _POWER, _POWER, _POWER, _HEAT, _HEAT, _HEAT)
# A few throttled samples in a thousand cost no speed.
_LEAST_SHARE = 0.01


class Throttling:
    def __init__(self) -> None:
        self._before: tuple[int | Missing, Values] | None = None

    def reasons(self, metrics: Metrics, is_hot: bool) -> tuple[str, ...] | Missing:
        """RDNA 3 and 4 set the hotspot's bit for no reason, so it counts only if `is_hot`."""
        if isinstance(bits := metrics.value("throttle_bits"), int):
            bits &= -1 if is_hot else ~_HOTSPOT_BIT
            return tuple(reason for mask, reason in _REASONS_BY_BITS.items() if bits & mask)
        if counts := metrics.throttled():
            return self._from_counts(metrics.value("samples"), counts, _MI300_COUNTS)
        return self._from_counts(UNSUPPORTED, metrics.values("apu_throttled"), _APU_COUNTS)

    def _from_counts(
        self, samples: int | Missing, counts: Values, names: tuple[str, ...]
    ) -> tuple[str, ...] | Missing:
        """Only a rise means anything."""
        if all(count is None for count in counts):
            return UNSUPPORTED
        before, self._before = self._before, (samples, counts)
        if before is None:
            return PENDING
        least = 1.0
        if isinstance(samples, int) and isinstance(before[0], int):
            if samples <= before[0]:
                return Missing("no_samples")
            least = max(least, _LEAST_SHARE * (samples - before[0]))
        risen = (
            name
            for name, new, old in zip(names, counts, before[1], strict=False)
            if new is not None and old is not None and new - old >= least
        )
        return tuple(dict.fromkeys(risen))
