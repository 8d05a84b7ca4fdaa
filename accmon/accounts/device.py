"""One device's account, and the meter that gives it the energy of each tick."""

import math
from collections.abc import Mapping

from msgspec import Struct, field

from accmon.accounts.job import LONE_SAMPLE_SECONDS, added, larger
from accmon.accounts.periods import length, union, without
from accmon.accounts.profile import Point, Profile
from accmon.accounts.utilization import CLEAR_WORK_PERCENT, device_utilization
from accmon.model.device import Device
from accmon.model.metrics import Missing, with_readings

# A card may pass its limit for a moment, by up to twice. Some laptops report 17 times theirs.
_MOST_TIMES_LIMIT = 3
# No counter's steps are this far apart.
_STUCK_SECONDS, _STUCK_JOULES = 5.0, 100.0
_LEAST_DORMANT_SECONDS = 0.05
_INVALID = Missing("invalid")


class DeviceAccount(Struct, gc=False):
    """The fields after `profile` are stored by position in recordings: add new ones at the end."""

    profile: Profile = field(default_factory=Profile)
    id: str = ""
    kind: str = ""
    index: int = 0
    name: str = ""
    bus_id: str | None = None
    watched_seconds: float = 0.0
    measured_seconds: float = 0.0
    percent_seconds: float = 0.0
    peak_percent: float | None = None
    peak_memory_bytes: int | None = None
    idle_seconds: float | None = None
    joules: float | None = None
    throttled_seconds: float | None = None
    peak_celsius: float | None = None
    # Empty in recordings from before it was stored.
    vendor: str = ""
    # The part of `throttled_seconds` with no reason but a power cap. 0 in older recordings.
    capped_seconds: float = 0.0

    def add(
        self, device: Device, joules: float | None, now: float, seconds: float, with_profile: bool
    ) -> None:
        self._describe(device)
        watched = seconds if device.is_read and device.covers_interval else 0.0
        self.watched_seconds += watched
        mean, peak = device_utilization(device, fresh=seconds > 0)
        if mean is not None:
            weight = seconds or LONE_SAMPLE_SECONDS
            self.measured_seconds += weight
            self.percent_seconds += mean * weight
            self.peak_percent = max(self.peak_percent or 0, peak or 0)
            if with_profile:
                self.profile.add(now, weight, mean)
        # A sleeping GPU and a TPU with no job report no utilisation, and are idle all the same.
        if mean is not None or device.is_dormant:
            self.idle_seconds = (self.idle_seconds or 0.0) + (0.0 if peak else watched)
        if device.memory_used_bytes is not None:
            self.peak_memory_bytes = max(self.peak_memory_bytes or 0, device.memory_used_bytes)
        self.peak_celsius = larger(self.peak_celsius, device.temperature_celsius)
        if seconds and joules is not None:
            self.joules = (self.joules or 0.0) + joules
        if device.throttle_reasons is not None:
            slowed = seconds if device.slowdowns else 0.0
            self.throttled_seconds = (self.throttled_seconds or 0.0) + slowed
            if slowed and not device.brakes:
                self.capped_seconds += seconds

    def _describe(self, device: "Device | DeviceAccount") -> None:
        self.id, self.kind, self.index = device.id, device.kind, device.index
        self.name, self.bus_id, self.vendor = device.name, device.bus_id, device.vendor

    def merge(self, later: "DeviceAccount") -> None:
        self._describe(later)
        self.profile.extend(later.profile.points)
        self.watched_seconds += later.watched_seconds
        self.measured_seconds += later.measured_seconds
        self.percent_seconds += later.percent_seconds
        self.peak_percent = larger(self.peak_percent, later.peak_percent)
        self.peak_memory_bytes = larger(self.peak_memory_bytes, later.peak_memory_bytes)
        self.peak_celsius = larger(self.peak_celsius, later.peak_celsius)
        self.idle_seconds = added(self.idle_seconds, later.idle_seconds)
        self.joules = added(self.joules, later.joules)
        self.throttled_seconds = added(self.throttled_seconds, later.throttled_seconds)
        self.capped_seconds += later.capped_seconds

    def count_dormancy(self, until: float) -> None:
        """Count as 0% the time asleep, or with no job on a TPU. For a piece that ends `until`."""
        unmeasured = self.watched_seconds - self.measured_seconds
        if unmeasured < _LEAST_DORMANT_SECONDS or (self.idle_seconds or 0) < 0.9 * unmeasured:
            return
        measured = union((each.start, each.end) for each in self.profile.points)
        holes = without([(until - self.watched_seconds, until)], measured)
        scale = unmeasured / (length(holes) or 1)
        idle = [Point(start, end, (end - start) * scale, 0) for start, end in holes]
        self.profile.points = sorted(self.profile.points + idle)
        self.measured_seconds += unmeasured
        self.peak_percent = self.peak_percent or 0

    @property
    def braked_seconds(self) -> float | None:
        """How long heat or a brake slowed it. A healthy job runs at a power cap."""
        return self.throttled_seconds and max(self.throttled_seconds - self.capped_seconds, 0.0)

    @property
    def label(self) -> str:
        return f"{self.kind.upper()} {self.index}"

    @property
    def mean_percent(self) -> float | None:
        # A TPU that gives no utilisation is measured only between its jobs.
        if not self.percent_seconds and self.measured_seconds < self.watched_seconds / 2:
            return None
        return self.percent_seconds / self.measured_seconds if self.measured_seconds else None


class _Standstill(Struct):
    """Since a counter last moved: how long, and the energy that was taken from the power."""

    seconds: float = 0.0
    joules: float = 0.0


class EnergyMeter:
    """Holds each device's counter, power and limit against each other."""

    def __init__(self) -> None:
        # By device id, for the last tick. A device whose energy is unknown is left out.
        self.joules: dict[str, float] = {}
        self._standstills: dict[str, _Standstill] = {}
        self._too_fast: set[str] = set()

    def add(
        self, devices: tuple[Device, ...], before: Mapping[str, Device], seconds: float
    ) -> tuple[Device, ...]:
        """Takes a tick of `seconds`. Returns the devices without a power that cannot be right."""
        devices = tuple(
            with_readings(each, {"power_watts": _INVALID}) if _has_impossible_power(each) else each
            for each in devices
        )
        self.joules, self._too_fast = {}, set()
        for device in devices:
            if (joules := self._joules_of(device, before.get(device.id), seconds)) is not None:
                self.joules[device.id] = joules
        return devices

    def without_wrong_counters(self, devices: tuple[Device, ...]) -> tuple[Device, ...]:
        wrong = self._too_fast | {
            id
            for id, still in self._standstills.items()
            if still.seconds >= _STUCK_SECONDS and still.joules >= _STUCK_JOULES
        }
        return tuple(
            with_readings(each, {"energy_joules": _INVALID}) if each.id in wrong else each
            for each in devices
        )

    def _joules_of(self, device: Device, before: Device | None, seconds: float) -> float | None:
        from_power = None if device.power_watts is None else device.power_watts * seconds
        still = self._standstills.pop(device.id, None) or _Standstill()
        if not (seconds and before) or device.energy_joules is None or before.energy_joules is None:
            return from_power
        rise = device.energy_joules - before.energy_joules
        if rise == 0:
            still.seconds += seconds
            still.joules += from_power or 0
            self._standstills[device.id] = still
        # A second is added for a counter that moves in steps, unless the power is wrong too.
        slack = 0 if device.missing.get("power_watts") == "invalid" else 1
        if rise > _most_watts(device) * (still.seconds + seconds + slack):
            self._too_fast.add(device.id)
        elif rise > 0:
            return max(rise - still.joules, 0)
        # It falls when the driver restarts.
        return from_power


def _most_watts(device: Device) -> float:
    return _MOST_TIMES_LIMIT * (device.power_limit_watts or math.inf)


def _has_impossible_power(device: Device) -> bool:
    if device.power_watts == 0:
        return (device.utilization_percent or 0) >= CLEAR_WORK_PERCENT
    return (device.power_watts or 0) > _most_watts(device)
