"""What a rule is given: a job's last minutes, each summed up for each of its devices.

Recordings store `ChipSums`, `MinuteStats`, `Baseline` and `Minute` by position: add new fields at
the end, with a default. The sums are integers, so that a fold that is taken up from a recording
decides exactly as the first did.
"""

from collections.abc import Sequence
from operator import add
from typing import NamedTuple

from msgspec import Struct, field

from accmon.accounts.usage import JobPlace
from accmon.model.device import Device
from accmon.model.snapshot import Finding, Job, Process, Snapshot
from accmon.model.times import epoch

# Longer than a compilation, a checkpoint or an evaluation usually takes, and short enough that
# a pattern is found within 15 minutes.
LASTING_SECONDS = 12 * 60
WAITING_PERCENT = 15
BURST_PERCENT = 50
# A minute counts only if this share of its ticks have a figure.
_ENOUGH_KNOWN = 0.8
# A finding stands while one of this many last minutes shows it, so that it does not flap.
_GRACE_MINUTES = 3
# Of a loader worker's time: on a core, or waiting for one or for storage.
SATURATED_PERCENT = 85
# Copies read 100% at idle power too. An H100 that only copies moves 7 to 16 GB/s.
COPYING_BYTES_PER_SECOND = 1 << 30
# The readings that `ChipSums` keeps, each with the unit that it is counted in. Add at the end.
CHIP_KEYS = {
    "power_watts": 1,
    "memory_bandwidth_percent": 1,
    "pcie_rx_bytes_per_second": 10**7,
    "pcie_tx_bytes_per_second": 10**7,
    "sm_activity_percent": 1,
    "tensor_activity_percent": 1,
    "dram_activity_percent": 1,
    "fp32_activity_percent": 1,
    "fp64_activity_percent": 1,
}
_PLACE_OF_KEY = {key: n for n, key in enumerate(CHIP_KEYS)}


class ChipSums(Struct, array_like=True, gc=False):
    """A device's own readings, over the ticks in which they were one job's."""

    ticks: int = 0
    # It read as busy, and did next to nothing; or nothing but copy.
    empty_ticks: int = 0
    copying_ticks: int = 0
    # In the order of CHIP_KEYS.
    counts: list[int] = field(default_factory=lambda: [0] * len(CHIP_KEYS))
    sums: list[int] = field(default_factory=lambda: [0] * len(CHIP_KEYS))

    def share(self, ticks: int) -> float:
        return ticks / self.ticks if ticks else 0

    def mean(self, key: str) -> float | None:
        n = _PLACE_OF_KEY[key]
        return CHIP_KEYS[key] * self.sums[n] / self.counts[n] if self.counts[n] else None

    def plus(self, other: "ChipSums") -> "ChipSums":
        return ChipSums(
            self.ticks + other.ticks,
            self.empty_ticks + other.empty_ticks,
            self.copying_ticks + other.copying_ticks,
            list(map(add, self.counts, other.counts)),
            list(map(add, self.sums, other.sums)),
        )


class MinuteStats(Struct, array_like=True, gc=False):
    """One job on one device for about a minute. None is unknown."""

    # The ticks that have a figure for its utilisation.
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
    # Of the clock's samples, those at full utilisation and a small part of its highest clock.
    crawling_samples: int = 0
    # Taken with its CPU's samples.
    most_loader_workers: int = 0
    loader_cpu_sum: int = 0
    loader_queue_sum: int = 0
    # These are of each tick again.
    resting_ticks: int = 0
    others_percent_sum: int = 0
    device_percent_sum: int = 0
    chip: ChipSums | None = None

    @staticmethod
    def total(parts: Sequence["MinuteStats"]) -> "MinuteStats":
        """As far as the rule for `limit` reads it."""
        total = MinuteStats()
        for each in parts:
            total.ticks += each.ticks
            total.percent_sum += each.percent_sum
            total.peak_percent = max(total.peak_percent, each.peak_percent)
            total.clock_samples += each.clock_samples
            total.megahertz_sum += each.megahertz_sum
            total.braked_samples += each.braked_samples
            total.crawling_samples += each.crawling_samples
            total.cpu_samples += each.cpu_samples
            total.cpu_percent_sum += each.cpu_percent_sum
            total.most_loader_workers = max(total.most_loader_workers, each.most_loader_workers)
            total.loader_cpu_sum += each.loader_cpu_sum
            total.loader_queue_sum += each.loader_queue_sum
            total.resting_ticks += each.resting_ticks
            total.others_percent_sum += each.others_percent_sum
            total.device_percent_sum += each.device_percent_sum
            if each.chip:
                total.chip = total.chip.plus(each.chip) if total.chip else each.chip
        return total

    @property
    def percent(self) -> float:
        return self.percent_sum / self.ticks

    @property
    def megahertz(self) -> float:
        return self.megahertz_sum / self.clock_samples


class Baseline(Struct, array_like=True, gc=False):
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
    # What it has held for most of the minutes since it last worked, and by how many that leads.
    idle_mib: int = 0
    idle_lead: int = 0

    def learn(self, stats: MinuteStats, seconds: float) -> None:
        self.busy_seconds += round(seconds * stats.percent / 100)
        if stats.peak_percent:
            self.idle_lead = 0
        elif (held := stats.least_mib) is not None:
            # Boyer and Moore's majority vote.
            self.idle_mib = self.idle_mib if self.idle_lead else held
            self.idle_lead += 1 if abs(held - self.idle_mib) <= held / 10 else -1
        if stats.clock_samples and not (stats.braked_samples or stats.crawling_samples):
            self.free_megahertz = round(stats.megahertz)
        if stats.most_watts and stats.most_traffic_percent and stats.peak_percent >= BURST_PERCENT:
            self.working_watts = max(self.working_watts or 0, stats.most_watts)
            self.working_traffic_percent = max(
                self.working_traffic_percent or 0, stats.most_traffic_percent
            )


class Minute(Struct, array_like=True, gc=False):
    """At a longer interval than a minute, it is one tick."""

    start: float
    milliseconds: int = 0
    ticks: int = 0
    by_device: dict[str, MinuteStats] = {}

    def known(self, device_id: str) -> MinuteStats | None:
        stats = self.by_device.get(device_id)
        return stats if stats and stats.ticks >= _ENOUGH_KNOWN * self.ticks else None


class DeviceWindow(NamedTuple):
    """The job's last minutes on one device."""

    # The last tick's.
    place: JobPlace
    baseline: Baseline
    # One for each of the job's minutes, or None where its utilisation is unknown, as under MIG.
    # A rule that needs no utilisation reads `by_device` in each of `RuleInput.minutes`.
    minutes: list[MinuteStats | None]

    @property
    def device(self) -> Device:
        return self.place.device

    @property
    def rows(self) -> tuple[Process, ...]:
        return self.place.rows

    @property
    def known(self) -> list[MinuteStats]:
        return [stats for stats in self.minutes if stats]

    @property
    def percent(self) -> float:
        return sum(stats.percent for stats in self.known) / len(self.known)


class RuleInput(Struct, frozen=True):
    snapshot: Snapshot
    job: Job
    now: float
    # The oldest first.
    minutes: Sequence[Minute]
    # Without the devices on which it only draws.
    windows: list[DeviceWindow]
    last_worked: float
    # Its workers whose launcher has died, and since when it has had any.
    orphans: Sequence[Process]
    orphaned_since: float | None
    # What this same rule found a minute ago.
    standing: Finding | None = None

    def lasts(self, shows: Sequence[bool]) -> bool:
        """Whether a pattern that these minutes show, or do not, is a finding."""
        if self.standing:
            return any(shows[-_GRACE_MINUTES:])
        return shows[0] and shows[-1] and shows.count(True) >= 0.8 * len(shows)

    def since(self, began: float | None = None) -> float:
        """A finding keeps its date. A new one is from `began`, or else from the first minute."""
        if self.standing:
            return epoch(self.standing.since)
        return self.minutes[0].start if began is None else began


def is_slowed(stats: MinuteStats | None, baseline: Baseline, device: Device) -> bool:
    """Whether its clock was far below the card's, or well below it under heat or a brake."""
    if stats is None or not stats.clock_samples:
        return False
    if 2 * stats.crawling_samples > stats.clock_samples:
        return True
    if stats.braked_samples < stats.clock_samples / 3:
        return False
    if baseline.free_megahertz:
        return stats.megahertz <= 0.88 * baseline.free_megahertz
    # Many cards never reach their highest clock, so it takes a greater loss against that.
    return stats.megahertz <= 0.8 * (device.sm_clock_max_hertz or 0) / 1e6


def minutes_in(minutes: Sequence[Minute], seconds: float) -> int | None:
    """How many of the last minutes cover that time, and three at least. None if there are fewer."""
    # Ticks come a little early or late.
    wanted, covered = 990 * seconds, 0
    for count, minute in enumerate(reversed(minutes), 1):
        covered += minute.milliseconds
        if covered >= wanted and count >= 3:
            return count
    return None
