"""Keeps a running job's last minutes, tick by tick, and judges its findings and its limit."""

import re
from collections.abc import Sequence
from math import ceil
from zlib import crc32

from msgspec import Struct

from accmon.accounts.findings import rules
from accmon.accounts.findings.rule_input import (
    BURST_PERCENT,
    CHIP_KEYS,
    COPYING_BYTES_PER_SECOND,
    LASTING_SECONDS,
    WAITING_PERCENT,
    Baseline,
    ChipSums,
    DeviceWindow,
    Minute,
    MinuteStats,
    RuleInput,
    minutes_in,
)
from accmon.accounts.limit.rule import judge
from accmon.accounts.limit.use import JobUse, use_of
from accmon.accounts.usage import JobPlace, Usage
from accmon.model.device import HEAT_AND_BRAKES, Device
from accmon.model.snapshot import Finding, Job, Limit, Process, Snapshot

# A window outlasts a restart or a dropped connection, but not a break in which much may change.
_LONGEST_GAP_SECONDS = 300
_SAMPLE_SECONDS = 9.5
# A reading without the driver's mean is one glance, and speaks for no longer than this.
_LONGEST_GLANCE_SECONDS = 150
_MOST_MINUTES = 30
# A job's limit is of its last half minute or more, and is first given after the shorter time.
RECENT_SECONDS, _LEAST_RECENT_SECONDS = 30, 18
# Power and memory traffic are glances, and so is utilisation where the driver gives no mean.
_RECENT_TICKS, _LEAST_TICKS = 8, 3
# Of the highest clock. A card at its power limit keeps above a third.
_CRAWLING_SHARE = 0.3

INITS = frozenset({"systemd", "init", "tini", "docker-init", "dumb-init", "launchd"})
# Commands that nobody starts by hand.
_WORKER = re.compile(r"^(VLLM|sglang)::|from multiprocessing\.(spawn|forkserver) import")
# A list of parents this long may have been cut.
_MOST_PARENTS = 12


class JobWindow(Struct, array_like=True, gc=False):
    """Recordings store it by position, as `evidence`: add new fields at the end, with a default."""

    last_seen: float
    last_worked: float
    sampled_at: float = 0.0
    judge_at: float = 0.0
    current: Minute | None = None
    minutes: tuple[Minute, ...] = ()
    # By device id.
    baselines: dict[str, Baseline] = {}
    orphaned_since: float | None = None
    findings: tuple[Finding, ...] = ()
    limit: Limit | None = None
    # The end of the last gap. What came before it says nothing of the job's limit now.
    resumed_at: float = 0.0

    def reaches(self, now: float, seconds: float) -> bool:
        """Whether a tick of `seconds` that ends `now` carries on from this window."""
        return 0 <= now - self.last_seen <= seconds + _LONGEST_GAP_SECONDS

    @property
    def is_long_enough(self) -> bool:
        """Whether every rule has had the time that it needs."""
        return bool(self.minutes) and self.last_seen - self.minutes[0].start >= LASTING_SECONDS

    def add(self, snapshot: Snapshot, job: Job, usage: Usage, now: float, seconds: float) -> None:
        if now - self.last_seen > seconds + RECENT_SECONDS:
            self._resume(now)
        self.last_seen, places = now, usage.judged_places
        if (
            usage.peak
            or usage.may_have_worked
            or any(p.utilization and p.utilization[1] for p in places)
        ):
            self.last_worked = now
            if self.findings:
                self.findings = tuple(each for each in self.findings if each.kind != "idle")
        if not seconds:
            return
        if (minute := self.current) is None:
            minute = self.current = Minute(round(now - seconds, 3))
            self.judge_at, self.sampled_at = _end_of_minute(job, minute.start), 0.0
        if seconds > _LONGEST_GLANCE_SECONDS and any(
            place.device.utilization_mean_percent is None for place in places
        ):
            seconds = _LONGEST_GLANCE_SECONDS
        minute.ticks += 1
        minute.milliseconds += round(1000 * seconds)
        if is_sampled := now - self.sampled_at >= _SAMPLE_SECONDS:
            self.sampled_at = now
        for place in places:
            id = place.device.id
            stats = minute.by_device.get(id) or minute.by_device.setdefault(id, MinuteStats())
            baseline = self.baselines.get(id) or self.baselines.setdefault(id, Baseline())
            _add_utilization(stats, baseline, place)
            if place.owns_readings:
                _add_chip(stats, baseline, place.device)
            if is_sampled:
                _add_sample(stats, baseline, place)
        if is_sampled or (self.limit is None and usage.computing):
            use = self.recent_use(job, usage, RECENT_SECONDS, _LEAST_RECENT_SECONDS)
            self.limit = judge(use).limit if use else None
        if now >= self.judge_at:
            self._close(minute)
            self._judge(snapshot, job, usage, now)

    def recent_use(
        self, job: Job, usage: Usage, seconds: float, least_seconds: float = 0
    ) -> JobUse | None:
        """Of the last whole minutes that cover `seconds`. None if too little has been seen."""
        recent: list[Minute] = []
        ticks = milliseconds = 0
        for minute in filter(None, (self.current, *reversed(self.minutes))):
            is_enough = milliseconds >= 1000 * seconds and ticks >= _RECENT_TICKS
            if is_enough or minute.start < self.resumed_at - 1:
                break
            recent.append(minute)
            ticks, milliseconds = ticks + minute.ticks, milliseconds + minute.milliseconds
        if ticks < _LEAST_TICKS or milliseconds < 1000 * least_seconds:
            return None
        return use_of(job, usage.judged_places, self.baselines, recent)

    def _resume(self, now: float) -> None:
        self.limit, self.resumed_at = None, now
        if self.current:
            self._close(self.current)

    def _close(self, minute: Minute) -> None:
        for id, stats in minute.by_device.items():
            if stats.ticks:
                self.baselines[id].learn(stats, minute.milliseconds / 1000)
        self.current = None
        minutes = (*self.minutes, minute)
        self.minutes = minutes[-(minutes_in(minutes, LASTING_SECONDS) or _MOST_MINUTES) :]

    def _judge(self, snapshot: Snapshot, job: Job, usage: Usage, now: float) -> None:
        windows = [
            self._window_on(place)
            for place in usage.judged_places
            if not place.rows or any(row.type != "G" for row in place.rows)
        ]
        orphans = _orphans_among(job, [row for place in usage.places for row in place.rows])
        self.orphaned_since = (self.orphaned_since or now) if orphans else None
        given = RuleInput(
            snapshot,
            job,
            now,
            self.minutes,
            windows,
            self.last_worked,
            orphans,
            self.orphaned_since,
        )
        self.findings = rules.apply(given, self.findings)

    def _window_on(self, place: JobPlace) -> DeviceWindow:
        id = place.device.id
        return DeviceWindow(place, self.baselines[id], [each.known(id) for each in self.minutes])


def is_whole(snapshot: Snapshot, job: Job, usage: Usage) -> bool:
    """False where a filter has left out some of the job's devices or processes."""
    if len(usage.places) < len(job.devices):
        return False
    if not snapshot.hidden_devices:
        return True
    shown = {device.id for device in snapshot.devices}
    return shown.issuperset(job.devices + (job.assigned_devices or ()))


def _end_of_minute(job: Job, start: float) -> float:
    """Tied to the clock, so that two monitors agree, at a second that spreads the jobs' judging."""
    second = crc32(job.id.encode(errors="surrogatepass")) % 60
    return start + 60 - (start - second) % 60


def _add_utilization(stats: MinuteStats, baseline: Baseline, place: JobPlace) -> None:
    """Called on every tick."""
    device = place.device
    utilization = place.utilization or _share_if_all_rest(device)
    if utilization is None:
        return
    mean, peak = utilization
    stats.ticks += 1
    stats.percent_sum += round(mean)
    stats.others_percent_sum += round(place.others_percent)
    stats.device_percent_sum += round(place.device_percent)
    if peak > stats.peak_percent:
        stats.peak_percent = ceil(peak)
    # The device's latest reading shows a wait that the mean over a long tick hides.
    latest = device.utilization_percent
    if latest is None:
        latest = mean
    if not (latest and mean):
        stats.resting_ticks += 1
    if latest <= WAITING_PERCENT:
        stats.waiting_ticks += 1
        if baseline.is_waiting and peak >= BURST_PERCENT:
            stats.bursts += 1
        baseline.is_waiting = True
    elif (level := latest if place.alone else mean) >= BURST_PERCENT:
        stats.burst_ticks += 1
        stats.burst_percent_sum += round(level)
        if baseline.is_waiting or mean <= 0.65 * level:
            stats.bursts += 1
        baseline.is_waiting = False


def _share_if_all_rest(device: Device) -> tuple[float, float] | None:
    """On a device that does nothing, each job does nothing, whether or not it has a figure."""
    rests = device.utilization_percent == 0 and not device.utilization_peak_percent
    return (0, 0) if rests and device.is_read and device.covers_interval else None


def _add_chip(stats: MinuteStats, baseline: Baseline, device: Device) -> None:
    """Called on every tick in which the device's readings are the job's."""
    chip = stats.chip = stats.chip or ChipSums()
    chip.ticks += 1
    for n, (key, unit) in enumerate(CHIP_KEYS.items()):
        if (value := getattr(device, key)) is not None:
            chip.counts[n] += 1
            chip.sums[n] += round(value / unit)
    utilization = device.utilization_percent or 0
    if utilization >= 80 and _copies(device):
        chip.copying_ticks += _only_copies(device, baseline)
    elif utilization >= 95 and not _crawls(device):
        chip.empty_ticks += _is_empty(device, baseline)


def _copies(device: Device) -> bool:
    rates = device.pcie_rx_bytes_per_second or 0, device.pcie_tx_bytes_per_second or 0
    return sum(rates) >= COPYING_BYTES_PER_SECOND


def _only_copies(device: Device, baseline: Baseline) -> bool:
    if (sm := device.sm_activity_percent) is None:
        traffic = device.memory_bandwidth_percent
        return traffic is not None and traffic <= 10 and _draws_little(device, baseline)
    # A collective over PCIe takes some SMs too, and sends as much as it receives.
    less, more = sorted(
        (device.pcie_rx_bytes_per_second or 0, device.pcie_tx_bytes_per_second or 0)
    )
    return sm <= 5 or (sm <= 40 and more >= 4 * max(less, COPYING_BYTES_PER_SECOND))


def _is_empty(device: Device, baseline: Baseline) -> bool:
    """As while a collective's kernel waits for another rank."""
    if (sm := device.sm_activity_percent) is None:
        return device.memory_bandwidth_percent == 0 and _draws_little(device, baseline)
    return sm <= 40 and max(device.compute_percent or 0, device.dram_activity_percent or 0) < 1


def _draws_little(device: Device, baseline: Baseline) -> bool:
    most = max(0.35 * (device.power_limit_watts or 0), 0.65 * (baseline.working_watts or 0))
    return device.power_watts is not None and device.power_watts <= most and not device.integrated


def _crawls(device: Device) -> bool:
    clock, highest = device.sm_clock_hertz, device.sm_clock_max_hertz or 0
    is_full = (device.utilization_percent or 0) >= 80 and not _copies(device)
    return is_full and clock is not None and 0 < clock <= _CRAWLING_SHARE * highest


def _add_sample(stats: MinuteStats, baseline: Baseline, place: JobPlace) -> None:
    """Called every few seconds, for the readings that change slowly."""
    device = place.device
    if not place.rows or not device.is_read:
        return
    if (held := place.held_bytes) is not None:
        stats.least_mib = (
            held >> 20 if stats.least_mib is None else min(stats.least_mib, held >> 20)
        )
        if place.utilization and baseline.is_waiting:
            baseline.waiting_mib = _smoothed(baseline.waiting_mib, held >> 20)
        elif place.utilization:
            baseline.working_mib = _smoothed(baseline.working_mib, held >> 20)
    rates = device.pcie_rx_bytes_per_second, device.pcie_tx_bytes_per_second
    if rates != (None, None):
        copied = sum(filter(None, rates)) >> 20
        stats.most_pcie_mib_per_second = max(stats.most_pcie_mib_per_second or 0, copied)
    if cpus := [row.cpu_percent for row in place.rows if row.cpu_percent is not None]:
        stats.cpu_samples += 1
        stats.cpu_percent_sum += round(max(cpus))
        if loaders := [row.loader for row in place.rows if row.loader]:
            loader = max(loaders, key=lambda each: each.cpu_percent + each.queue_percent)
            stats.most_loader_workers = max(stats.most_loader_workers, loader.workers)
            stats.loader_cpu_sum += round(loader.cpu_percent)
            stats.loader_queue_sum += round(loader.queue_percent)
    traffic = device.memory_bandwidth_percent
    if place.alone and device.power_watts is not None and traffic is not None:
        watts = round(device.power_watts)
        stats.least_watts = watts if stats.least_watts is None else min(stats.least_watts, watts)
        stats.most_watts = max(stats.most_watts or 0, watts)
        stats.most_traffic_percent = max(stats.most_traffic_percent or 0, ceil(traffic))
    # A resting device lowers its clock by itself.
    works = (
        place.utilization
        and place.utilization[0]
        and (device.utilization_percent or 0) > WAITING_PERCENT
    )
    if works and device.sm_clock_hertz:
        reasons = device.throttle_reasons
        stats.clock_samples += 1
        stats.crawling_samples += _crawls(device)
        stats.megahertz_sum += device.sm_clock_hertz // 10**6
        if reasons and (brakes := [each for each in HEAT_AND_BRAKES if each in reasons]):
            stats.braked_samples += 1
            baseline.last_brake = brakes[0]


def _smoothed(before: int | None, now: int) -> int:
    return now if before is None else (3 * before + now) // 4


def _orphans_among(job: Job, rows: Sequence[Process]) -> list[Process]:
    """A process that was started with nohup also has init for a parent, and is no orphan."""
    adopted = [row for row in rows if row.parents and row.type != "G" and _is_adopted(row)]
    if adopted and _has_lost_its_leader(job, rows):
        return adopted
    return [
        row
        for row in adopted
        if row.parents[0].partition(" ")[2] in INITS and _WORKER.search(row.command or "")
    ]


def _is_adopted(row: Process) -> bool:
    """Whether init is its parent, or that of the server's engine that is."""
    for parent in row.parents:
        pid, _, name = parent.partition(" ")
        if "::" not in name:
            return pid == "1" or name in INITS
    return False


def _has_lost_its_leader(job: Job, rows: Sequence[Process]) -> bool:
    # Only in a process tree does everything descend from the job's pid.
    if job.kind != "process" or job.pid is None:
        return False
    return not any(
        row.pid == job.pid
        or not 0 < len(row.parents) < _MOST_PARENTS
        or any(parent.startswith(f"{job.pid} ") for parent in row.parents)
        for row in rows
    )
