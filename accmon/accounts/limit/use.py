"""A job's mean use of its devices over its last seconds or minutes: the rule's input."""

from collections.abc import Iterable, Mapping, Sequence

from msgspec import Struct

from accmon.accounts.findings.rule_input import Baseline, ChipSums, Minute, MinuteStats
from accmon.accounts.usage import JobPlace
from accmon.formatting import units
from accmon.formatting.words import named
from accmon.model.snapshot import Job

# A process that works elsewhere often leaves a context of less than this on the first device.
_CONTEXT_BYTES = 1 << 30
# Where a job's devices differ by this much utilisation, their mean describes none of them.
_UNEVEN_PERCENT = 30


class DeviceUse(Struct, gc=False):
    # The last tick's.
    place: JobPlace
    baseline: Baseline
    stats: MinuteStats
    # Its mean share. None where most ticks have no figure.
    percent: float | None
    others_percent: float
    # Empty unless the device's own readings were the job's for most of the time.
    chip: ChipSums

    @property
    def rests(self) -> bool:
        return self.percent is not None and not self.stats.peak_percent

    @property
    def working_percent(self) -> float:
        """Its share, less the time in which the device only read as busy."""
        return (self.percent or 0) * (1 - self.chip.share(self.chip.empty_ticks))


class JobUse(Struct, gc=False):
    job: Job
    # Those that it computes on. There is at least one.
    devices: list[DeviceUse]
    # Who else works on them.
    neighbours: str = "other work"

    @property
    def is_measured(self) -> bool:
        return all(each.percent is not None for each in self.devices)

    @property
    def percent(self) -> float:
        return mean(each.percent or 0 for each in self.devices)

    @property
    def percent_in_words(self) -> str:
        ordered = sorted(self.devices, key=lambda each: each.percent or 0)
        least, most = ordered[0], ordered[-1]
        if (most.percent or 0) - (least.percent or 0) < _UNEVEN_PERCENT:
            return f"{units.percent(self.percent)} of the time"
        return (
            f"{units.percent(most.percent)} of the time on {names([most])}, "
            f"but {units.percent(least.percent)} on {names([least])}"
        )

    @property
    def working_percent(self) -> float:
        return mean(each.working_percent for each in self.devices)

    @property
    def pids(self) -> set[int]:
        return {row.pid for each in self.devices for row in each.place.rows}

    @property
    def cpu_percent(self) -> float | None:
        """Of the busiest process on each device."""
        sampled = [each.stats for each in self.devices if each.stats.cpu_samples]
        return mean(s.cpu_percent_sum / s.cpu_samples for s in sampled) if sampled else None

    def reading(self, key: str) -> float | None:
        """The mean of one of CHIP_KEYS. None unless each device has it."""
        values = [value for each in self.devices if (value := each.chip.mean(key)) is not None]
        return mean(values) if len(values) == len(self.devices) else None

    @property
    def power_percent(self) -> float | None:
        """Of the limit. An integrated GPU's power is its CPU's too."""
        devices = [each.place.device for each in self.devices]
        limits = [each.power_limit_watts or 0 for each in devices if not each.integrated]
        watts = self.reading("power_watts")
        if watts is None or len(limits) < len(devices) or not all(limits):
            return None
        return 100 * watts / mean(limits)


def use_of(
    job: Job,
    places: Iterable[JobPlace],
    baselines: Mapping[str, Baseline],
    minutes: Sequence[Minute],
) -> JobUse | None:
    """None for a job that computes on no device."""
    ticks = sum(minute.ticks for minute in minutes)
    devices = []
    for place in places:
        id = place.device.id
        parts = [stats for minute in minutes if (stats := minute.by_device.get(id))]
        if parts and any(row.type != "G" for row in place.rows):
            devices.append(_on_device(place, baselines[id], MinuteStats.total(parts), ticks))
    in_use = [
        each
        for each in devices
        if not each.rests or (each.place.held_bytes or _CONTEXT_BYTES) >= _CONTEXT_BYTES
    ]
    return JobUse(job, in_use or devices) if devices else None


def _on_device(place: JobPlace, baseline: Baseline, stats: MinuteStats, ticks: int) -> DeviceUse:
    # The driver's share for a process is sampled, and often falls short of the device's figure.
    left = stats.device_percent_sum - stats.others_percent_sum if stats.peak_percent else 0
    own = max(stats.percent_sum, left)
    percent = own / stats.ticks if 2 * stats.ticks > ticks else None
    others = stats.others_percent_sum / stats.ticks if stats.ticks else 0
    chip = stats.chip if stats.chip and 2 * stats.chip.ticks > ticks else ChipSums()
    return DeviceUse(place, baseline, stats, percent, others, chip)


def names(devices: Iterable[DeviceUse]) -> str:
    return named(each.place.device for each in devices)


def mean(values: Iterable[float]) -> float:
    listed = list(values)
    return sum(listed) / len(listed)
