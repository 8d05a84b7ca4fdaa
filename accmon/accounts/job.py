"""One job's totals, called its account. Totals for consecutive periods can be added."""

from collections import Counter
from collections.abc import Collection
from operator import attrgetter
from typing import TypeVar

from msgspec import Struct, field
from msgspec.structs import asdict, replace

from accmon.accounts.findings.rule_input import LASTING_SECONDS
from accmon.accounts.totals import DeviceTime
from accmon.accounts.usage import JobPlace, Usage
from accmon.model.filters import Filters
from accmon.model.snapshot import Finding, Job, Limit, Verdict
from accmon.model.times import instant

# The weight of a snapshot that follows a gap. It covers no time, yet is all that --once has.
LONE_SAMPLE_SECONDS = 0.001
# A job is called idle only if at least this share of its ticks could be judged.
_ENOUGH_SEEN = 0.9
# A tick in which its device clearly worked, perhaps for it, weighs as many ticks that went unseen.
_CONTESTED_TICK_WEIGHT = 60
_PIDS_KEPT = 64
_COMMAND_KEPT = 2000
# The reasons for these are the fold's to give.
_JUDGED = frozenset({"findings", "limit", "device_memory_bytes", "utilization_percent"})

_Quantity = TypeVar("_Quantity", int, float)


class Mean(Struct, array_like=True, frozen=True, gc=False):
    """A percentage over time. Recordings store it by position."""

    milliseconds: int
    percent_milliseconds: int

    @staticmethod
    def of(percent: float | None, milliseconds: int) -> "Mean | None":
        return None if percent is None else Mean(milliseconds, round(percent * milliseconds))

    @property
    def percent(self) -> float:
        return self.percent_milliseconds / self.milliseconds


class JobOnDevice(Struct, array_like=True, gc=False):
    """One job's account on one of its devices.

    Recordings store it by position: add new fields at the end. Whole numbers store smaller.
    """

    opened: bool = False
    percent_milliseconds: int = 0
    # Time that counts towards the job's mean, in which its share of this device was not known.
    unknown_milliseconds: int = 0
    peak_percent: int | float | None = None
    peak_memory_bytes: int | None = None
    # The device's memory, or that of the MIG instances that the job is on.
    capacity_bytes: int | None = None
    # Whether heat or a brake ever slowed the device.
    braked: bool = False
    # When it last worked there, in whole seconds since 1970.
    last_used: int | None = None

    def add(self, place: JobPlace, milliseconds: int, now: float) -> None:
        if place.utilization is None:
            self.unknown_milliseconds += milliseconds
        else:
            mean, peak = place.utilization
            self.percent_milliseconds += round(mean * milliseconds)
            if peak:
                self.last_used = int(now)
            self.peak_percent = larger(self.peak_percent, peak)
        self.opened = self.opened or bool(place.rows)
        self.braked = self.braked or bool(place.rows and place.device.brakes)
        sizes = [r.device_memory_bytes for r in place.rows if r.device_memory_bytes is not None]
        memory = sum(sizes) if sizes else None
        if self.peak_memory_bytes is None or (memory or 0) > self.peak_memory_bytes:
            self.peak_memory_bytes, self.capacity_bytes = memory, _capacity(place)

    def plus(self, later: "JobOnDevice") -> "JobOnDevice":
        is_fuller = (
            self.peak_memory_bytes is None
            or (later.peak_memory_bytes or 0) > self.peak_memory_bytes
        )
        fullest = later if is_fuller else self
        return JobOnDevice(
            self.opened or later.opened,
            self.percent_milliseconds + later.percent_milliseconds,
            self.unknown_milliseconds + later.unknown_milliseconds,
            larger(self.peak_percent, later.peak_percent),
            fullest.peak_memory_bytes,
            fullest.capacity_bytes,
            self.braked or later.braked,
            later.last_used or self.last_used,
        )


class JobAccount(Struct, gc=False):
    """The fields after `job` are stored by position in recordings: add new ones at the end."""

    job: Job
    first_seen: float
    last_seen: float
    devices: tuple[str, ...] = ()
    age: int | float | None = None
    watched_seconds: float = 0.0
    ticks: int = 0
    unseen_ticks: int = 0
    opened: bool = False
    first_used: float | None = None
    age_at_first_use: int | float | None = None
    measured_seconds: float = 0.0
    percent_seconds: float = 0.0
    active_seconds: float = 0.0
    peak_percent: int | float | None = None
    peak_memory_bytes: int | None = None
    joules: float | None = None
    joules_estimated: bool = False
    throttled_seconds: float | None = None
    # How long it has just been holding memory without working, and whether that is all it did.
    holding_seconds: float = 0.0
    only_held: bool = True
    pids: tuple[int, ...] = ()
    last_used: float | None = None
    device_time: DeviceTime = field(default_factory=DeviceTime)
    peak_celsius: int | float | None = None
    # The first and the latest finding of each kind, cleared or not.
    findings: tuple[Finding, ...] = ()
    # By device id. None for a job that has been on none, and where an older accmon kept a part.
    on_devices: dict[str, JobOnDevice] | None = None
    # That of the job's top process if it is on a device, and otherwise of the first that is.
    command: str | None = None
    # How long each kind of `limit` held.
    limit_milliseconds: dict[Limit, int] | None = None
    # Of its devices, while their readings were its own.
    compute_use: Mean | None = None
    bandwidth_use: Mean | None = None

    def add(self, job: Job, usage: Usage, now: float, seconds: float, age: float | None) -> None:
        self._describe(job, job.verdict if usage.out_of_view else "unknown")
        self.age = larger(self.age, age)
        if job.state != "running" and not usage.opened:
            self.holding_seconds, self.only_held = 0.0, False
            self.last_seen = self.last_seen if job.state == "finished" else now
            return
        self.last_seen = now
        self.watched_seconds += seconds if usage.watched else 0.0
        if usage.seen:
            self.ticks += 1
        else:
            self.miss(_CONTESTED_TICK_WEIGHT if usage.may_have_worked else 1)
        self._add_places(usage, now, seconds)
        self.opened = self.opened or usage.opened
        self._note_pids(usage.pids)
        self._add_utilization(usage, now, seconds, age)
        self.peak_memory_bytes = larger(self.peak_memory_bytes, usage.memory_bytes)
        for place in usage.places:
            if place.rows:
                self.peak_celsius = larger(self.peak_celsius, place.device.temperature_celsius)
        if usage.joules is not None and seconds:
            self.joules = (self.joules or 0.0) + usage.joules
        self.joules_estimated = self.joules_estimated or usage.shared
        if usage.throttled is not None:
            slowed = seconds if usage.throttled else 0.0
            self.throttled_seconds = (self.throttled_seconds or 0.0) + slowed

    def add_use(self, limit: Limit | None, usage: Usage, seconds: float) -> None:
        """What limits it, and how well it uses its devices."""
        if not (milliseconds := round(1000 * seconds)):
            return
        if limit:
            times = self.limit_milliseconds = self.limit_milliseconds or {}
            times[limit] = times.get(limit, 0) + milliseconds
        for place in usage.judged_places:
            if place.owns_readings:
                compute, bandwidth = place.device.compute_percent, place.device.bandwidth_percent
                self.compute_use = _joined(self.compute_use, Mean.of(compute, milliseconds))
                self.bandwidth_use = _joined(self.bandwidth_use, Mean.of(bandwidth, milliseconds))

    def miss(self, ticks: int) -> None:
        self.ticks += ticks
        self.unseen_ticks += ticks

    def _add_places(self, usage: Usage, now: float, seconds: float) -> None:
        if self.command is None and usage.opened:
            rows = [row for place in usage.places for row in place.rows if row.command]
            rows.sort(key=lambda row: row.pid != self.job.pid)
            self.command = (rows[0].command or "")[:_COMMAND_KEPT] if rows else None
        if self.on_devices is None:
            if not usage.places or self._lacks_places:
                return
            self.on_devices = {}
        is_measured = usage.percents or usage.seen
        milliseconds = round(1000 * (seconds or LONE_SAMPLE_SECONDS)) if is_measured else 0
        for place in usage.places:
            if (account := self.on_devices.get(place.device.id)) is None:
                account = self.on_devices[place.device.id] = JobOnDevice()
            account.add(place, milliseconds, now)

    @property
    def _lacks_places(self) -> bool:
        return self.opened and self.on_devices is None

    def _merge_places(self, later: "JobAccount") -> None:
        self.command = self.command or later.command
        if self._lacks_places or later._lacks_places:
            self.on_devices = None
        elif later.on_devices:
            # A new dict, since a copy of this account may share the old one.
            merged = dict(self.on_devices or {})
            for id, each in later.on_devices.items():
                merged[id] = merged.get(id, JobOnDevice()).plus(each)
            self.on_devices = merged

    def _add_utilization(self, usage: Usage, now: float, seconds: float, age: float | None) -> None:
        percent, peak = usage.known_percent, usage.peak or 0.0
        if percent is not None:
            weight = seconds or LONE_SAMPLE_SECONDS
            self.measured_seconds += weight
            self.percent_seconds += percent * weight
            self.peak_percent = larger(self.peak_percent, peak)
            if peak:
                self.active_seconds += weight
                self.last_used = now
                if self.first_used is None:
                    self.first_used, self.age_at_first_use = now, age
        if peak or usage.may_have_worked or not (usage.computing and usage.memory_bytes != 0):
            self.holding_seconds, self.only_held = 0.0, False
        elif usage.seen:
            self.holding_seconds += seconds

    def _describe(self, job: Job, verdict_from_elsewhere: Verdict) -> None:
        """`job.verdict` is kept only for what the job did on devices that a filter left out."""
        if verdict_from_elsewhere == "unknown" and self.job.verdict == "used":
            verdict_from_elsewhere = "used"
        # A suspended task has no process to take its owner from.
        user = job.user or self.job.user
        self.job = replace(
            job,
            user=user,
            verdict=verdict_from_elsewhere,
            findings=(),
            limit=None,
            device_memory_bytes=None,
            utilization_percent=None,
        )
        self._note_devices(job.devices)

    def _note_devices(self, devices: tuple[str, ...]) -> None:
        if devices != self.devices:
            self.devices = tuple(dict.fromkeys(self.devices + devices))

    def _note_pids(self, pids: tuple[int, ...]) -> None:
        if pids != self.pids:
            self.pids = tuple(dict.fromkeys(self.pids + pids))[-_PIDS_KEPT:]

    def note_findings(self, findings: tuple[Finding, ...]) -> None:
        if all(each in self.findings for each in findings):
            return
        by_kind: dict[str, list[Finding]] = {}
        for each in {(f.kind, f.since): f for f in self.findings + findings}.values():
            by_kind.setdefault(each.kind, [])[1:] = [each]
        kept = (each for episodes in by_kind.values() for each in episodes)
        self.findings = tuple(sorted(kept, key=attrgetter("since", "kind")))

    def clear_findings(self, standing: tuple[Finding, ...], until: float) -> None:
        """Date the end of each finding that has none yet, and is not among those that stand."""
        kept = {(each.kind, each.since) for each in standing}
        self.findings = tuple(
            each
            if each.until or (each.kind, each.since) in kept
            else replace(each, until=instant(until))
            for each in self.findings
        )

    def merge(self, later: "JobAccount") -> None:
        if self.findings and later.first_seen >= self.last_seen:
            self.clear_findings(later.findings, self.last_seen)
        self._describe(later.job, later.job.verdict)
        self._note_devices(later.devices)
        self._note_pids(later.pids)
        if later.ticks or later.job.state != "finished":
            self.last_seen = later.last_seen
        self.age = larger(self.age, later.age)
        self.watched_seconds += later.watched_seconds
        self.ticks += later.ticks
        self.unseen_ticks += later.unseen_ticks
        self._merge_places(later)
        self.opened = self.opened or later.opened
        if self.first_used is None:
            self.first_used, self.age_at_first_use = later.first_used, later.age_at_first_use
        self.last_used = later.last_used or self.last_used
        self.measured_seconds += later.measured_seconds
        self.percent_seconds += later.percent_seconds
        self.active_seconds += later.active_seconds
        self.peak_percent = larger(self.peak_percent, later.peak_percent)
        self.peak_memory_bytes = larger(self.peak_memory_bytes, later.peak_memory_bytes)
        self.joules = added(self.joules, later.joules)
        self.joules_estimated = self.joules_estimated or later.joules_estimated
        self.throttled_seconds = added(self.throttled_seconds, later.throttled_seconds)
        self.holding_seconds = later.holding_seconds + (
            self.holding_seconds if later.only_held else 0
        )
        self.only_held = self.only_held and later.only_held
        self.device_time = self.device_time.plus(later.device_time)
        self.peak_celsius = larger(self.peak_celsius, later.peak_celsius)
        self.note_findings(later.findings)
        if later.limit_milliseconds:
            times = Counter(self.limit_milliseconds) + Counter(later.limit_milliseconds)
            self.limit_milliseconds = dict(times)
        self.compute_use = _joined(self.compute_use, later.compute_use)
        self.bandwidth_use = _joined(self.bandwidth_use, later.bandwidth_use)

    @property
    def verdict(self) -> Verdict:
        own = self._own_verdict
        return (
            self.job.verdict if own == "unknown" and self.job.verdict in ("used", "idle") else own
        )

    @property
    def _own_verdict(self) -> Verdict:
        if self.peak_percent:
            return "used"
        if self.opened:
            return (
                "idle" if self.ticks - self.unseen_ticks >= _ENOUGH_SEEN * self.ticks else "unknown"
            )
        return "never_opened" if self.ticks and not self.unseen_ticks else "unknown"

    @property
    def duration_seconds(self) -> float:
        lived = self.last_seen - self.first_seen if self.age is None else self.age
        return max(lived, self.watched_seconds)

    @property
    def is_measured(self) -> bool:
        return self.measured_seconds > 0 and self._own_verdict != "unknown"

    @property
    def mean_percent(self) -> float | None:
        return self.percent_seconds / self.measured_seconds if self.is_measured else None

    def utilization_on(self, device: str) -> tuple[float, float] | None:
        """Its mean and peak share of that device, over the same time as `mean_percent`."""
        account = (self.on_devices or {}).get(device)
        if account is None or account.peak_percent is None or not self.is_measured:
            return None
        measured = 1000 * self.measured_seconds
        known = measured - account.unknown_milliseconds
        if known <= 0 or (not account.peak_percent and known < _ENOUGH_SEEN * measured):
            return None
        return min(account.percent_milliseconds / known, account.peak_percent), account.peak_percent

    @property
    def active_percent(self) -> float | None:
        return 100 * self.active_seconds / self.measured_seconds if self.is_measured else None

    @property
    def known_peak_percent(self) -> float | None:
        return self.peak_percent if self.is_measured else None

    @property
    def compute_mean_percent(self) -> float | None:
        return self.compute_use.percent if self.compute_use else None

    @property
    def bandwidth_mean_percent(self) -> float | None:
        return self.bandwidth_use.percent if self.bandwidth_use else None

    @property
    def main_limit(self) -> tuple[Limit, float] | None:
        """What limited it for longest, and for what percentage of the time that was judged."""
        if not (times := self.limit_milliseconds):
            return None
        limit = max(times, key=times.__getitem__)
        return limit, 100 * times[limit] / sum(times.values())

    @property
    def was_only_capped(self) -> bool:
        """Whether all of its throttling was at a power cap, where a healthy job runs."""
        on_devices = (self.on_devices or {}).values()
        return bool(self.throttled_seconds and on_devices) and not any(
            each.braked for each in on_devices
        )

    @property
    def device_seconds_held(self) -> float:
        return self.device_time.own.held

    @property
    def device_seconds_busy(self) -> float | None:
        if self._own_verdict == "unknown":
            return None
        return self.device_time.own.busy if self.device_time.own.held else 0.0

    def passes(self, filters: Filters, wanted_devices: Collection[str]) -> bool:
        job = self.job
        return filters.wants_owner(job.user, (job.pid, *self.pids)) and filters.wants_place(
            self.devices + (job.assigned_devices or ()), wanted_devices
        )

    def summary(self) -> dict[str, object]:
        """The job as `report` and `run --report` give it. The keys are public."""
        figures = {
            "duration_seconds": self.duration_seconds,
            "watched_seconds": self.watched_seconds,
            "first_use_seconds": self.age_at_first_use,
            "utilization_mean_percent": self.mean_percent,
            "utilization_peak_percent": self.known_peak_percent,
            "active_percent": self.active_percent,
            "device_memory_peak_bytes": self.peak_memory_bytes,
            "energy_joules": self.joules,
            "throttled_seconds": self.throttled_seconds,
            "device_seconds_held": self.device_seconds_held,
            "device_seconds_busy": self.device_seconds_busy,
            "temperature_peak_celsius": self.peak_celsius,
        }
        is_watched_briefly = self.opened and self.watched_seconds < LASTING_SECONDS
        missing = reasons_for(self.job, self.verdict, is_watched_briefly)
        limit, _ = self.main_limit or (None, 0)
        if limit is None:
            missing["limit"] = "pending" if self.opened else "no_device"
        return (
            asdict(self.job)
            | {"devices": self.devices, "verdict": self.verdict, "findings": self.findings}
            | {"limit": limit, "missing": missing}
            | {"first_seen": instant(self.first_seen), "last_seen": instant(self.last_seen)}
            | {"first_used": None if self.first_used is None else instant(self.first_used)}
            | {key: None if value is None else round(value, 2) for key, value in figures.items()}
            | {"energy_estimated": self.joules_estimated}
        )


def larger(one: _Quantity | None, other: _Quantity | None) -> _Quantity | None:
    return other if one is None or (other is not None and other > one) else one


def added(one: float | None, other: float | None) -> float | None:
    """None only if both are unknown."""
    return one if other is None else (one or 0.0) + other


def _joined(one: Mean | None, other: Mean | None) -> Mean | None:
    if one is None or other is None:
        return one or other
    return Mean(
        one.milliseconds + other.milliseconds, one.percent_milliseconds + other.percent_milliseconds
    )


def reasons_for(job: Job, verdict: Verdict, is_watched_briefly: bool) -> dict[str, str]:
    """The job's `missing`, once it has been judged."""
    reasons = {
        key: why
        for key, why in job.missing.items()
        if key not in _JUDGED and (key != "verdict" or verdict == "unknown")
    }
    return reasons | {"findings": "watched_briefly"} if is_watched_briefly else reasons


def _capacity(place: JobPlace) -> int | None:
    if not (place.rows and place.device.partitions):
        return place.device.memory_total_bytes
    used = {row.instance for row in place.rows}
    # The compute instances of one GPU instance share its memory.
    totals = {
        each.id if each.gpu_instance_id is None else each.gpu_instance_id: each.memory_total_bytes
        for each in place.device.partitions
        if each.id in used
    }
    return None if None in totals.values() else sum(filter(None, totals.values())) or None
