"""One device's account."""

from msgspec import Struct, field

from accmon.accounts.job import LONE_SAMPLE_SECONDS, added, larger
from accmon.accounts.load import device_load
from accmon.accounts.profile import Profile
from accmon.model.device import Device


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
        mean, peak = device_load(device, fresh=seconds > 0)
        if mean is not None:
            weight = seconds or LONE_SAMPLE_SECONDS
            self.measured_seconds += weight
            self.percent_seconds += mean * weight
            self.peak_percent = max(self.peak_percent or 0, peak or 0)
            if with_profile:
                self.profile.add(now, weight, mean)
        # A sleeping GPU and a TPU with no job report no load, and are idle all the same.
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

    @property
    def braked_seconds(self) -> float | None:
        """How long heat or a brake slowed it. A healthy job runs at a power cap."""
        return self.throttled_seconds and max(self.throttled_seconds - self.capped_seconds, 0.0)

    @property
    def label(self) -> str:
        return f"{self.kind.upper()} {self.index}"

    @property
    def mean_percent(self) -> float | None:
        return self.percent_seconds / self.measured_seconds if self.measured_seconds else None
