"""What the rules look at: a job's last minutes, each summed up for each of its devices.

Recordings store these records by position: add new fields at the end, with a default. The sums
are integers, so that a fold that is taken up from a recording decides exactly as the first did.
"""

from math import ceil

from msgspec import Struct

from accmon.accounts.usage import Place
from accmon.model.device import HEAT_AND_BRAKES, Device

WAITING_PERCENT = 15
BURST_PERCENT = 50
# A minute counts only if this share of its ticks have a figure.
_ENOUGH_KNOWN = 0.8


class Use(Struct, array_like=True, gc=False):
    """One job on one device for about a minute. None is unknown."""

    # The ticks that have a figure for its load.
    ticks: int = 0
    percent_sum: int = 0
    peak_percent: int = 0
    waiting_ticks: int = 0
    burst_ticks: int = 0
    burst_percent_sum: int = 0
    # How often work followed a wait.
    bursts: int = 0
    # The rest are sampled every few seconds.
    least_mib: int | None = None
    least_watts: int | None = None
    most_watts: int | None = None
    most_traffic_percent: int | None = None
    # Taken while it worked.
    clock_samples: int = 0
    megahertz_sum: int = 0
    braked_samples: int = 0
    cpu_samples: int = 0
    cpu_percent_sum: int = 0
    # Both ways together.
    most_pcie_mib_per_second: int | None = None

    @property
    def percent(self) -> float:
        return self.percent_sum / self.ticks

    @property
    def megahertz(self) -> float:
        return self.megahertz_sum / self.clock_samples


class Past(Struct, array_like=True, gc=False):
    """What is remembered of one job on one device for longer than its last minutes."""

    is_waiting: bool = False
    busy_seconds: int = 0
    # The most that it drew while it worked, and its clock when nothing braked it.
    working_watts: int | None = None
    working_traffic_percent: int | None = None
    free_megahertz: int | None = None
    last_brake: str | None = None
    # What it has lately held while it worked, and while it waited.
    working_mib: int | None = None
    waiting_mib: int | None = None

    def learn(self, use: Use, seconds: float) -> None:
        self.busy_seconds += round(seconds * use.percent / 100)
        if use.clock_samples and not use.braked_samples:
            self.free_megahertz = round(use.megahertz)
        if use.most_watts and use.most_traffic_percent and use.peak_percent >= BURST_PERCENT:
            self.working_watts = max(self.working_watts or 0, use.most_watts)
            self.working_traffic_percent = max(
                self.working_traffic_percent or 0, use.most_traffic_percent
            )


class Minute(Struct, array_like=True, gc=False):
    """At a longer interval than a minute, it is one tick."""

    start: float
    milliseconds: int = 0
    ticks: int = 0
    # By device id.
    uses: dict[str, Use] = {}

    def known(self, device_id: str) -> Use | None:
        use = self.uses.get(device_id)
        return use if use and use.ticks >= _ENOUGH_KNOWN * self.ticks else None


def add_load(use: Use, past: Past, place: Place) -> None:
    """Called on every tick."""
    device = place.device
    load = place.load or _load_if_all_rest(device)
    if load is None:
        return
    mean, peak = load
    use.ticks += 1
    use.percent_sum += round(mean)
    if peak > use.peak_percent:
        use.peak_percent = ceil(peak)
    # The device's latest reading shows a wait that the mean over a long tick hides.
    latest = device.utilization_percent
    if latest is None:
        latest = mean
    if latest <= WAITING_PERCENT:
        use.waiting_ticks += 1
        if past.is_waiting and peak >= BURST_PERCENT:
            use.bursts += 1
        past.is_waiting = True
    elif (level := latest if place.alone else mean) >= BURST_PERCENT:
        use.burst_ticks += 1
        use.burst_percent_sum += round(level)
        if past.is_waiting or mean <= 0.65 * level:
            use.bursts += 1
        past.is_waiting = False


def _load_if_all_rest(device: Device) -> tuple[float, float] | None:
    """On a device that does nothing, each job does nothing, whether or not it has a figure."""
    rests = device.utilization_percent == 0 and not device.utilization_peak_percent
    return (0, 0) if rests and device.is_read and device.covers_interval else None


def add_sample(use: Use, past: Past, place: Place) -> None:
    """Called every few seconds, for the readings that change slowly."""
    device = place.device
    if not place.rows or not device.is_read:
        return
    if (held := held_bytes(place)) is not None:
        use.least_mib = held >> 20 if use.least_mib is None else min(use.least_mib, held >> 20)
        if place.load and past.is_waiting:
            past.waiting_mib = _smoothed(past.waiting_mib, held >> 20)
        elif place.load:
            past.working_mib = _smoothed(past.working_mib, held >> 20)
    rates = device.pcie_rx_bytes_per_second, device.pcie_tx_bytes_per_second
    if rates != (None, None):
        copied = sum(filter(None, rates)) >> 20
        use.most_pcie_mib_per_second = max(use.most_pcie_mib_per_second or 0, copied)
    if cpus := [row.cpu_percent for row in place.rows if row.cpu_percent is not None]:
        use.cpu_samples += 1
        use.cpu_percent_sum += round(max(cpus))
    traffic = device.memory_bandwidth_percent
    if place.alone and device.power_watts is not None and traffic is not None:
        watts = round(device.power_watts)
        use.least_watts = watts if use.least_watts is None else min(use.least_watts, watts)
        use.most_watts = max(use.most_watts or 0, watts)
        use.most_traffic_percent = max(use.most_traffic_percent or 0, ceil(traffic))
    # A resting device lowers its clock by itself.
    works = place.load and place.load[0] and (device.utilization_percent or 0) > WAITING_PERCENT
    if works and device.sm_clock_hertz and (reasons := device.throttle_reasons) is not None:
        use.clock_samples += 1
        use.megahertz_sum += device.sm_clock_hertz // 10**6
        if reasons and (brakes := [each for each in HEAT_AND_BRAKES if each in reasons]):
            use.braked_samples += 1
            past.last_brake = brakes[0]


def _smoothed(before: int | None, now: int) -> int:
    return now if before is None else (3 * before + now) // 4


def held_bytes(place: Place) -> int | None:
    sizes = [row.device_memory_bytes for row in place.rows if row.device_memory_bytes is not None]
    if len(sizes) == len(place.rows):
        return sum(sizes)
    device = place.device
    return device.memory_used_bytes if place.alone and not device.memory_shared else None
