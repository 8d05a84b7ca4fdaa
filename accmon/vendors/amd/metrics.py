"""Decodes amdgpu's binary gpu_metrics, and tells from it what holds the clocks down.

Revisions move fields, so only known ones are decoded.
"""

import struct
from functools import lru_cache

from msgspec import Struct

from accmon.model.metrics import UNSUPPORTED, Missing
from accmon.vendors.drm.files import INVALID, PENDING

# None is "not available", which the file spells with all ones.
_Values = tuple[int | None, ...]
# By name, a field's offset, its struct code, and how many values it has.
_Layout = dict[str, tuple[int, str, int]]

_HEADER = struct.Struct("<HBB")
_DIES = _PARTITIONS = 8
_NOT_AVAILABLE = {code: (1 << 8 * struct.calcsize(code)) - 1 for code in "BHIQ"}


def _u16(**offsets: int) -> _Layout:
    return {name: (offset, "H", 1) for name, offset in offsets.items()}


_RADEON = _u16(edge=4, junction=6, memory_celsius=8, utilization=16, memory_percent=18, watts=22)
_RADEON |= _u16(clock=54, memory_clock=58, lanes=74, speed=76)
_MI300 = _u16(junction=4, memory_celsius=6, watts=10, utilization=12, memory_percent=14)


def _early_mi300(energy: int, lanes: int, clock: int) -> _Layout:
    clocks = _u16(clock=clock, memory_clock=clock + 40)
    return _MI300 | clocks | _u16(lanes=lanes, speed=lanes + 2) | {"energy": (energy, "Q", 1)}


def _later_mi300(shift: int, at: int, step: int) -> _Layout:
    """From 1.7 on, all moves by `shift`. The clocks are `at`, and partitions `step` apart."""
    return {
        **_MI300,
        **_u16(lanes=60 + shift, speed=62 + shift, clock=at, memory_clock=at + 40),
        "energy": (16 + shift, "Q", 1),
        "samples": (32 + shift, "I", 1),
        "throttled": (36 + shift, "I", 5),
        **{f"partition {n}": (at + 48 + n * step, "I", _DIES) for n in range(_PARTITIONS)},
    }


# An APU's utilisation and power have units that differ by firmware, and its other files have those.
_APU: _Layout = {"throttle_bits": (120, "Q", 1)}
# By format and revision, the least size and the layout.
_LAYOUTS: dict[tuple[int, int], tuple[int, _Layout]] = {
    (1, 1): (78, _RADEON),
    (1, 2): (78, _RADEON),
    (1, 3): (120, _RADEON | {"throttle_bits": (112, "Q", 1)}),
    (1, 4): (288, _early_mi300(24, 48, 240)),
    (1, 5): (360, _early_mi300(88, 112, 312)),
    (1, 6): (1664, _later_mi300(0, 264, 168)),
    (1, 7): (2208, _later_mi300(8, 296, 232)),
    (1, 8): (3872, _later_mi300(8, 296, 440)),
    (2, 1): (120, {}),
    (2, 2): (128, _APU),
    (2, 3): (152, _APU),
    (2, 4): (168, _APU),
    (3, 0): (264, {"apu_throttled": (228, "I", 7)}),
}

_SELF_DESCRIBING = 1, 9
_NAMES_BY_ID = {
    0: "junction",
    1: "memory_celsius",
    3: "watts",
    4: "utilization",
    5: "memory_percent",
    7: "energy",
    9: "samples",
    **{10 + n: f"throttled {n}" for n in range(5)},
    16: "lanes",
    17: "speed",
    33: "clock",
    37: "memory_clock",
    40: "dies",
}
# By a tag's type. Signed values are read as unsigned, since all ones means the same in both.
_CODES = "BBHHIIQQ"
_TAG = struct.Struct("<Q")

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


class Metrics(Struct, frozen=True):
    data: bytes
    layout: _Layout

    def values(self, name: str) -> _Values:
        if name not in self.layout:
            return ()
        offset, code, count = self.layout[name]
        raw = struct.unpack_from(f"<{count}{code}", self.data, offset)
        return tuple(None if each == _NOT_AVAILABLE[code] else each for each in raw)

    def value(self, name: str) -> int | Missing:
        """The first that is available: an MI300 has a clock for each die."""
        return next((each for each in self.values(name) if each is not None), UNSUPPORTED)

    def throttled(self) -> _Values:
        """An MI300's counts of samples held by PROCHOT, power, and three kinds of heat."""
        if "throttled 0" not in self.layout:
            return self.values("throttled")
        return tuple(next(iter(self.values(f"throttled {n}")), None) for n in range(5))

    def partition_utilization(self, partition: int, dies: int) -> float | Missing:
        percents = self.values(f"partition {partition}")[:dies]
        percents = percents or self.values("dies")[partition * dies : (partition + 1) * dies]
        if not percents or None in percents:
            return UNSUPPORTED
        if max(filter(None, percents), default=0) > 100:
            return INVALID
        return round(sum(filter(None, percents)) / len(percents), 1)


def decode(data: bytes) -> Metrics | Missing:
    if len(data) < _HEADER.size:
        return INVALID
    size, *version = _HEADER.unpack_from(data)
    if tuple(version) == _SELF_DESCRIBING:
        return Metrics(data, _described_layout(data))
    if (known := _LAYOUTS.get((version[0], version[1]))) is None:
        return UNSUPPORTED
    least_size, layout = known
    return Metrics(data, layout) if min(size, len(data)) >= least_size else INVALID


class Throttling:
    def __init__(self) -> None:
        self._before: tuple[int | Missing, _Values] | None = None

    def reasons(self, metrics: Metrics, is_hot: bool) -> tuple[str, ...] | Missing:
        """RDNA 3 and 4 set the hotspot's bit for no reason, so it counts only if `is_hot`."""
        if isinstance(bits := metrics.value("throttle_bits"), int):
            bits &= -1 if is_hot else ~_HOTSPOT_BIT
            return tuple(reason for mask, reason in _REASONS_BY_BITS.items() if bits & mask)
        if counts := metrics.throttled():
            return self._from_counts(metrics.value("samples"), counts, _MI300_COUNTS)
        return self._from_counts(UNSUPPORTED, metrics.values("apu_throttled"), _APU_COUNTS)

    def _from_counts(
        self, samples: int | Missing, counts: _Values, names: tuple[str, ...]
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


def _described_layout(data: bytes) -> _Layout:
    """After a count, each entry is a tag and its values, with no padding."""
    layout: _Layout = {}
    offset = _HEADER.size + 4
    for _ in range(int.from_bytes(data[_HEADER.size : offset], "little", signed=True)):
        if offset + _TAG.size > len(data):
            break
        if (entry := _entry(_TAG.unpack_from(data, offset)[0])) is None:
            break
        name, code, count, length = entry
        start, offset = offset + _TAG.size, offset + _TAG.size + length
        if name and offset <= len(data):
            layout[name] = start, code, count
    return layout


@lru_cache(256)
def _entry(tag: int) -> tuple[str | None, str, int, int] | None:
    """None for a type whose width is not known, after which nothing can be found."""
    count, id, type = tag & 0x3FF, tag >> 10 & 0x3FF, tag >> 20 & 0xF
    if type >= len(_CODES):
        return None
    return _NAMES_BY_ID.get(id), _CODES[type], count, count * struct.calcsize(_CODES[type])
